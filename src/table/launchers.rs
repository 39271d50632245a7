//! The launchers that dlkern's ops look for in a kernel library.

use super::Stream;

crate::kernel_table! {
    /// The launchers that ops take from an attached kernel library.
    ///
    /// All are optional. Each returns a status, 0 for success, and works on contiguous `f32`s
    /// in the device's memory.
    pub struct Launchers {
        /// `out = a + b` over `n` elements.
        optional fn launch_add(a: *const f32, b: *const f32, out: *mut f32, n: i32, stream: Stream) -> i32;
        /// `out = a - b` over `n` elements.
        optional fn launch_sub(a: *const f32, b: *const f32, out: *mut f32, n: i32, stream: Stream) -> i32;
        /// `out = a * b` over `n` elements.
        optional fn launch_mul(a: *const f32, b: *const f32, out: *mut f32, n: i32, stream: Stream) -> i32;
        /// `out = a / b` over `n` elements.
        optional fn launch_div(a: *const f32, b: *const f32, out: *mut f32, n: i32, stream: Stream) -> i32;
        /// Repeats the middle axis of `[outer, axis, inner]`. Some builds repeat each slice and
        /// others tile, so dlkern calls it only with `axis` = 1, where they agree.
        optional fn launch_repeat(
            input: *const f32, out: *mut f32, outer: i32, axis: i32, inner: i32, repeats: i32,
            stream: Stream,
        ) -> i32;
        /// Repeats each head of `[batch, kv_heads, seq, dim]`: head `h` of `out` is head
        /// `h / repeats` of `input`.
        optional fn launch_repeat_interleave_f32(
            input: *const f32, out: *mut f32, batch: i32, kv_heads: i32, seq: i32, dim: i32,
            repeats: i32, stream: Stream,
        ) -> i32;
        /// Softmax along the middle axis of `[outer, axis, inner]`. Note the arguments' order.
        optional fn launch_softmax(
            input: *const f32, out: *mut f32, outer: i32, inner: i32, axis: i32, stream: Stream,
        ) -> i32;
        /// RMS norm of each row of `[rows, dim]`. Writes each row's factor to `scales[rows]`.
        /// `eps_bits` is the encoding of a float.
        optional fn launch_rmsnorm(
            input: *const f32, weight: *const f32, out: *mut f32, scales: *mut f32, eps_bits: u32,
            rows: i32, dim: i32, stream: Stream,
        ) -> i32;
        /// `sum = input + residual`, and `normed` is the RMS norm of each row of `sum`.
        optional fn fused_add_rmsnorm_f32(
            input: *const f32, residual: *const f32, weight: *const f32, normed: *mut f32,
            sum: *mut f32, eps_bits: u32, rows: i32, dim: i32, stream: Stream,
        ) -> i32;
        /// `out = silu(gate) * up` over `n` elements.
        optional fn fused_swiglu_f32(
            gate: *const f32, up: *const f32, out: *mut f32, n: i32, stream: Stream,
        ) -> i32;
        /// Rotary embedding of `[batch, seq, dim]` in split halves: element `i` pairs with
        /// `i + half_rotary`, and those past `2 * half_rotary` are copied. A position's angles
        /// start at `position * cos_stride`.
        optional fn fused_rope_f32(
            input: *const f32, cos: *const f32, sin: *const f32, out: *mut f32, batch: i32,
            seq: i32, dim: i32, half_rotary: i32, cos_stride: i32, stream: Stream,
        ) -> i32;
    }
}
