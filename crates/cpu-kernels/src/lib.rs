//! An example kernel library: every launcher that dlkern's ops know, and one that they do not.
//!
//! The loops are plain, to be read; dlkern's built-in kernels are faster. For every launcher the
//! caller passes buffers of the documented sizes, and outputs that overlap nothing.
#![allow(
    dead_code,
    reason = "a build that omits launchers leaves their helpers unused"
)]

use dlkern::table::Stream;

fn len(dims: &[i32]) -> usize {
    let size = |&dim| usize::try_from(dim).expect("sizes are not negative");
    dims.iter().map(size).product()
}

/// Borrows each pointer as a slice with as many elements as the dimensions call for.
macro_rules! slices {
    ($($input:ident $input_dims:tt),* => $($output:ident $output_dims:tt),*) => {
        // SAFETY: the caller passes buffers of these sizes.
        $(let $input = unsafe { std::slice::from_raw_parts($input, len(&$input_dims)) };)*
        // SAFETY: as above, and an output overlaps nothing.
        $(let $output = unsafe { std::slice::from_raw_parts_mut($output, len(&$output_dims)) };)*
    };
}

unsafe fn zip(
    a: *const f32,
    b: *const f32,
    out: *mut f32,
    n: i32,
    f: impl Fn(f32, f32) -> f32,
) -> i32 {
    slices!(a[n], b[n] => out[n]);
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = f(a, b);
    }
    0
}

/// Output slice `i` is input slice `i / repeats`.
fn repeat_slices(input: &[f32], out: &mut [f32], slice_len: usize, repeats: i32) -> i32 {
    for (index, slice) in out.chunks_exact_mut(slice_len.max(1)).enumerate() {
        slice.copy_from_slice(&input[index / repeats as usize * slice_len..][..slice_len]);
    }
    0
}

/// Normalises one row, and returns its factor.
fn rms_norm(row: &[f32], weight: &[f32], out: &mut [f32], eps_bits: u32) -> f32 {
    let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64;
    let scale = (mean as f32 + f32::from_bits(eps_bits)).sqrt().recip();
    for ((out, x), weight) in out.iter_mut().zip(row).zip(weight) {
        *out = x * scale * weight;
    }
    scale
}

dlkern::export_kernels! {
    device = "cpu";
    build = concat!("cpu-kernels ", env!("CARGO_PKG_VERSION"));

    #[cfg(not(omit = "launch_add"))]
    unsafe fn launch_add(a: *const f32, b: *const f32, out: *mut f32, n: i32, _stream: Stream) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(a, b, out, n, |a, b| a + b) }
    }

    #[cfg(not(omit = "launch_sub"))]
    unsafe fn launch_sub(a: *const f32, b: *const f32, out: *mut f32, n: i32, _stream: Stream) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(a, b, out, n, |a, b| a - b) }
    }

    #[cfg(not(omit = "launch_mul"))]
    unsafe fn launch_mul(a: *const f32, b: *const f32, out: *mut f32, n: i32, _stream: Stream) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(a, b, out, n, |a, b| a * b) }
    }

    #[cfg(not(omit = "launch_div"))]
    unsafe fn launch_div(a: *const f32, b: *const f32, out: *mut f32, n: i32, _stream: Stream) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(a, b, out, n, |a, b| a / b) }
    }

    #[cfg(not(omit = "fused_swiglu_f32"))]
    unsafe fn fused_swiglu_f32(
        gate: *const f32, up: *const f32, out: *mut f32, n: i32, _stream: Stream,
    ) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(gate, up, out, n, |gate, up| gate / (1.0 + (-gate).exp()) * up) }
    }

    #[cfg(not(omit = "launch_repeat"))]
    unsafe fn launch_repeat(
        input: *const f32, out: *mut f32, outer: i32, axis: i32, inner: i32, repeats: i32,
        _stream: Stream,
    ) -> i32 {
        slices!(input[outer, axis, inner] => out[outer, axis, repeats, inner]);
        repeat_slices(input, out, len(&[inner]), repeats)
    }

    #[cfg(not(omit = "launch_repeat_interleave_f32"))]
    unsafe fn launch_repeat_interleave_f32(
        input: *const f32, out: *mut f32, batch: i32, kv_heads: i32, seq: i32, dim: i32,
        repeats: i32, _stream: Stream,
    ) -> i32 {
        slices!(input[batch, kv_heads, seq, dim] => out[batch, kv_heads, repeats, seq, dim]);
        repeat_slices(input, out, len(&[seq, dim]), repeats)
    }

    #[cfg(not(omit = "launch_softmax"))]
    unsafe fn launch_softmax(
        input: *const f32, out: *mut f32, outer: i32, inner: i32, axis: i32, _stream: Stream,
    ) -> i32 {
        slices!(input[outer, axis, inner] => out[outer, axis, inner]);
        let (block, inner) = (len(&[axis, inner]), len(&[inner]));
        for lane in 0..len(&[outer]) * inner {
            let start = lane / inner * block;
            let places = (start + lane % inner..start + block).step_by(inner);
            let max = places.clone().map(|i| input[i]).fold(f32::NEG_INFINITY, f32::max);
            places.clone().for_each(|i| out[i] = (input[i] - max).exp());
            let sum = places.clone().map(|i| f64::from(out[i])).sum::<f64>() as f32;
            places.for_each(|i| out[i] /= sum);
        }
        0
    }

    #[cfg(not(omit = "launch_rmsnorm"))]
    unsafe fn launch_rmsnorm(
        input: *const f32, weight: *const f32, out: *mut f32, scales: *mut f32, eps_bits: u32,
        rows: i32, dim: i32, _stream: Stream,
    ) -> i32 {
        slices!(input[rows, dim], weight[dim] => out[rows, dim], scales[rows]);
        for (row, scale) in scales.iter_mut().enumerate() {
            let row = row * weight.len()..(row + 1) * weight.len();
            *scale = rms_norm(&input[row.clone()], weight, &mut out[row], eps_bits);
        }
        0
    }

    #[cfg(not(omit = "fused_add_rmsnorm_f32"))]
    unsafe fn fused_add_rmsnorm_f32(
        input: *const f32, residual: *const f32, weight: *const f32, normed: *mut f32,
        sum: *mut f32, eps_bits: u32, rows: i32, dim: i32, _stream: Stream,
    ) -> i32 {
        slices!(input[rows, dim], residual[rows, dim], weight[dim] => normed[rows, dim], sum[rows, dim]);
        for ((sum, x), residual) in sum.iter_mut().zip(input).zip(residual) {
            *sum = x + residual;
        }
        let dim = weight.len().max(1);
        for (row, out) in sum.chunks(dim).zip(normed.chunks_mut(dim)) {
            rms_norm(row, weight, out, eps_bits);
        }
        0
    }

    #[cfg(not(omit = "fused_rope_f32"))]
    unsafe fn fused_rope_f32(
        input: *const f32, cos: *const f32, sin: *const f32, out: *mut f32, batch: i32,
        seq: i32, dim: i32, half_rotary: i32, cos_stride: i32, _stream: Stream,
    ) -> i32 {
        slices!(input[batch, seq, dim] => out[batch, seq, dim]);
        out.copy_from_slice(input);
        let half = len(&[half_rotary]);
        for (index, row) in out.chunks_mut(len(&[dim]).max(1)).enumerate() {
            let angles = index % len(&[seq]) * len(&[cos_stride]);
            let (cos, sin) = (cos.wrapping_add(angles), sin.wrapping_add(angles));
            slices!(cos[half_rotary], sin[half_rotary] =>);
            for i in 0..half {
                let (x, y) = (row[i], row[i + half]);
                (row[i], row[i + half]) = (x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]);
            }
        }
        0
    }

    /// `out = alpha * x + y`. No op knows this kernel: it is called by name, through the manifest.
    #[cfg(not(omit = "axpy_f32"))]
    unsafe fn axpy_f32(
        alpha: f32, x: *const f32, y: *const f32, out: *mut f32, n: i32, _stream: Stream,
    ) -> i32 {
        // SAFETY: each buffer holds `n` elements.
        unsafe { zip(x, y, out, n, |x, y| alpha * x + y) }
    }
}
