//! Rotary position embedding.

use super::rows::{Rows, Span, each_span};
use super::simd::{Simd, WIDE, Wide, on_isa};
use super::{Cpu, index};
use crate::Result;
use crate::backend::{Args, Operand};

impl Cpu {
    pub(super) unsafe fn rope(&self, interleaved: bool, args: Args<'_>) -> Result<()> {
        let (&[batch, heads, seq, _], &[rows, half]) = (args[0].shape(), args[2].shape()) else {
            unreachable!("four axes, and two")
        };
        // SAFETY: the position is checked, and the tables are then given the leading axes of `a`.
        unsafe {
            let start = args
                .get(4)
                .map_or(Ok(0), |at| index::position("rope", at, seq, rows))?;
            let table = |table: &Operand| -> Result<_> {
                Ok(table.with(
                    table
                        .layout
                        .narrow(0, start..start + seq)?
                        .broadcast("rope", &[batch, heads, seq, half])?,
                ))
            };
            let (mut operands, _copies) = self.with_adjacent_rows([
                &args[0],
                &args[1],
                &table(&args[2])?,
                &table(&args[3])?,
            ])?;
            // Follow the input's memory, which is often [B, S, H, D].
            if operands[1].strides()[1] < operands[1].strides()[2] {
                for operand in &mut operands {
                    operand.layout = operand.layout.transpose(1, 2)?;
                }
            }
            self.map_rows(operands.each_ref(), 6, &|rows, count, len| {
                on_isa!(self.features, |S| rotate::<S>(
                    interleaved,
                    *rows,
                    count,
                    half
                ));
                let [out, a] = [rows[0], rows[1]].map(|rows| rows.column(2 * half));
                if len == 2 * half || out.start == a.start {
                    Ok(())
                } else {
                    self.convert_rows([out, a], count, len - 2 * half)
                }
            })
        }
    }
}

#[inline(always)]
unsafe fn rotate<S: Simd>(
    interleaved: bool,
    [out, a, cos, sin]: [Rows; 4],
    count: usize,
    half: usize,
) {
    for row in 0..count {
        let (out, a, cos, sin) = (out.row(row), a.row(row), cos.row(row), sin.row(row));
        // SAFETY: the tables' rows have `half` floats, and the others at least twice as many.
        each_span!(half, |span| unsafe {
            let (first, second) = match interleaved {
                true => (
                    Span::clipped(2 * span.at, 2 * (span.at + span.len)),
                    Span::clipped(2 * span.at + WIDE, 2 * (span.at + span.len)),
                ),
                false => (span, span.plus(half)),
            };
            let (mut x, mut y) = (a.load::<S>(first), a.load::<S>(second));
            if interleaved {
                let (low, high) = (S::unzip(x.0), S::unzip(y.0));
                (x, y) = (Wide([low[0], high[0]]), Wide([low[1], high[1]]));
            }
            let (cos, sin) = (cos.load::<S>(span), sin.load::<S>(span));
            (x, y) = (x.mul_add(cos, -(y * sin)), x.mul_add(sin, y * cos));
            if interleaved {
                (x, y) = (
                    Wide(S::zip([x.0[0], y.0[0]])),
                    Wide(S::zip([x.0[1], y.0[1]])),
                );
            }
            out.store(first, x);
            out.store(second, y);
        });
    }
}
