//! RMS and layer normalisation.

use super::Cpu;
use super::reduce::sum_of;
use super::rows::{Rows, each_span};
use super::simd::{Simd, Wide, on_isa};
use crate::Result;
use crate::backend::{Args, Norm};

#[derive(Clone, Copy)]
struct Affine {
    kind: Norm,
    eps: f32,
    weight: Rows,
    bias: Option<Rows>,
}

impl Cpu {
    pub(super) unsafe fn norm(&self, kind: Norm, eps: f32, args: Args<'_>) -> Result<()> {
        let affine = Affine {
            kind,
            eps,
            weight: Rows::of(&args[2], 0),
            bias: args.get(3).map(|bias| Rows::of(bias, 0)),
        };
        // SAFETY: all are floats of one shape, and the affine terms have its last axis.
        unsafe {
            let normalise =
                |out, a, len| on_isa!(self.features, |S| normalise::<S>(affine, out, a, len));
            let (Some(residual), Some(sum)) = (args.get(4), args.get(5)) else {
                let (operands, _copies) = self.with_adjacent_rows([&args[0], &args[1]])?;
                return self.map_rows(operands.each_ref(), 8, &|&[out, a], count, len| {
                    (0..count).for_each(|row| normalise(out.row(row), a.row(row), len));
                    Ok(())
                });
            };
            let (operands, _copies) = self.with_adjacent_rows([sum, &args[1], residual])?;
            let [sum, a, residual] = operands.each_ref();
            self.map_rows([&args[0], a, residual, sum], 12, &|rows, count, len| {
                for row in 0..count {
                    let [out, a, residual, sum] = rows.map(|rows| rows.row(row));
                    on_isa!(self.features, |S| add::<S>(sum, a, residual, len));
                    normalise(out, sum, len);
                }
                Ok(())
            })
        }
    }
}

#[inline(always)]
unsafe fn add<S: Simd>(sum: Rows, a: Rows, residual: Rows, len: usize) {
    // SAFETY: all have `len` floats.
    each_span!(len, |span| unsafe {
        sum.store(span, a.load::<S>(span) + residual.load(span))
    });
}

#[inline(always)]
unsafe fn normalise<S: Simd>(
    Affine {
        kind,
        eps,
        weight,
        bias,
    }: Affine,
    out: Rows,
    a: Rows,
    len: usize,
) {
    // SAFETY: all have `len` floats.
    unsafe {
        let mean = match kind {
            Norm::Rms => 0.0,
            Norm::Layer => sum_of!(S, len, |span| a.load(span)) / len as f32,
        };
        let squares = sum_of!(S, len, |span| {
            let centred = (a.load::<S>(span) - mean).first(span.len, 0.0);
            centred * centred
        });
        let scale = Wide::<S>::splat((squares / len as f32 + eps).sqrt().recip());
        each_span!(len, |span| {
            let scaled = (a.load(span) - mean) * scale * weight.load(span);
            out.store(
                span,
                if let Some(bias) = bias {
                    scaled + bias.load(span)
                } else {
                    scaled
                },
            );
        });
    }
}
