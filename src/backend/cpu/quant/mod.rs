//! Quantised formats. Every kernel here is driven by the descriptions in `data::blocks`.

mod activations;
mod decode;
mod encode;
mod kernels;
mod panel;
mod product;

pub(super) use decode::dequantize;

use super::rows::{Kind, Rows};
use super::{Cpu, elementwise};
use crate::data::Quant;

/// Evaluates `$body` with the constant `$F` as the format's place in [`Quant::ALL`], so that its
/// description folds into the code.
macro_rules! per_format {
    ($format:expr, |$F:ident| $body:expr) => {
        $crate::backend::cpu::quant::per_format!($format, $F, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13)
    };
    ($format:expr, $F:ident, $body:expr, $($place:literal)*) => {{
        const { assert!([$($place),*].len() == $crate::data::Quant::ALL.len()) };
        match $format as usize {
            $($place => {
                const $F: usize = $place;
                $body
            })*
            _ => unreachable!("the places cover all formats"),
        }
    }};
}
use per_format;

/// Quantises `count` rows of `len` floats.
pub(super) unsafe fn quantize(
    cpu: &Cpu,
    format: Quant,
    [out, a]: [Rows; 2],
    count: usize,
    len: usize,
) {
    const PIECE: usize = 1024;
    let mut values = [0f32; PIECE];
    for row in 0..count {
        for start in (0..len).step_by(PIECE) {
            let (to, len) = (out.row(row).column(start).start, PIECE.min(len - start));
            // SAFETY: both rows have this piece, which is whole blocks. Its bytes are set before
            // they are borrowed.
            unsafe {
                let mut from = a.row(row).column(start);
                if from.kind != Kind::F32 {
                    let staged = Rows::floats(values.as_mut_ptr().cast(), 0);
                    elementwise::convert(cpu, [staged, from], 1, len);
                    from = staged;
                }
                let values = std::slice::from_raw_parts(from.start.cast(), len);
                to.write_bytes(0, out.dtype.bytes(len));
                let blocks = std::slice::from_raw_parts_mut(to, out.dtype.bytes(len));
                encode::encode(cpu, format, values, blocks);
            }
        }
    }
}
