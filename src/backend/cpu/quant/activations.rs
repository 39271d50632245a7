//! Activations as 8-bit blocks.

use super::panel::{CHUNK, STEP, bias};
use crate::backend::cpu::rows::{Rows, Span};
use crate::backend::cpu::simd::{LANES, Simd, VECTOR, Wide, prefetch};
use crate::data::blocks::BlockSpec;

/// One step of one row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Record {
    pub codes: [[u8; 4]; STEP / 4],
    pub scale: f32,
    /// For each of the weight's groups within the step. Where the format has offsets, the bits of
    /// the f32 sum of the values; otherwise the i32 that cancels the weight codes' bias.
    pub sums: [u32; 2],
}

/// Quantises `len` values, at most a chunk, to every `stride`th record from `to`.
///
/// Maxima and sums are taken for all steps at once, by turning each step into a lane.
///
/// # Safety
/// The row and the records must be that long, and the call inlined into `on_int8!`.
#[inline(always)]
pub(super) unsafe fn quantize<S: Simd>(
    spec: &BlockSpec,
    to: *mut Record,
    stride: usize,
    from: Rows,
    len: usize,
) {
    const { assert!(CHUNK == LANES * STEP) };
    let span = |step: usize| Span {
        at: step * STEP,
        len: STEP,
    };
    let steps = (len / STEP).min(LANES);
    // SAFETY: the caller's promise; the two local matrices have sixteen rows.
    unsafe {
        let mut peaks = [S::zero(); LANES];
        for step in 0..steps {
            prefetch(
                from.start
                    .wrapping_add(from.dtype.block_bytes() * (CHUNK + step * STEP)),
            );
            let values = from.load::<S>(span(step));
            let (sizes, [low, high]) = (values.abs().0, values.0);
            // Zero times an infinity or a NaN is NaN, which then reaches the result through the scale.
            peaks[step] = low.mul_add(S::zero(), high.mul_add(S::zero(), sizes[0].max(sizes[1])));
        }
        let mut peak = Wide::<S>::splat(0.0);
        for quad in 0..4 {
            let [a, b, c, d] = S::load_columns(peaks.as_ptr().cast::<u8>().add(16 * quad), VECTOR);
            peak = peak.maximum(Wide([a, b]).maximum(Wide([c, d])));
        }
        let peak = peak.maximum(Wide([peak.0[1], peak.0[0]])).0[0];
        let scale = peak.div(S::splat(127.0));
        let inverses = scale
            .if_less(
                S::splat(f32::MIN_POSITIVE),
                S::zero(),
                S::splat(127.0).div(peak),
            )
            .to_array();

        let mut codes = [[[0u8; LANES]; 2]; LANES];
        for step in 0..steps {
            let [low, high] = (from.load::<S>(span(step)) * inverses[step])
                .round_to_bits()
                .0;
            codes[step] = [low.low_bytes(), high.low_bytes()];
        }
        let mut sums = [S::zero(); 2];
        for half in 0..2 {
            for quad in S::load_columns(codes.as_ptr().cast::<u8>().add(LANES * half), STEP) {
                sums[half] = sums[half].dot_i8::<4>(S::splat_bits(0x0101_0101), quad);
            }
        }
        let mut sums =
            Wide([sums[0].dot_i8_total::<4>(), sums[1].dot_i8_total::<4>()]).int_to_float();
        if spec.group == STEP {
            sums = sums + Wide([sums.0[1], sums.0[0]]);
        }
        let sums = match spec.offset {
            Some(_) => sums * Wide([scale; 2]),
            None => (sums * -f32::from(bias::<S>(spec))).round_to_int(),
        };

        let (scales, sums) = (scale.to_array(), sums.to_array());
        for step in 0..steps {
            let sums = [sums[step].to_bits(), sums[LANES + step].to_bits()];
            to.add(step * stride).write(Record {
                codes: bytemuck::cast(codes[step]),
                scale: scales[step],
                sums,
            });
        }
    }
}
