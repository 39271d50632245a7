//! Other libraries' memory and threads, on the CPU. `tests/gpu/streams.rs` has the CUDA side, and
//! `cargo xtask check-dlpack` has NumPy and PyTorch.

mod arrays;
mod dlpack;
mod raw;
mod threads;

use dlkern::Device;

fn cpu() -> Device {
    Device::cpu().unwrap()
}

/// Values that say where they stand.
fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|place| place as f32).collect()
}

#[track_caller]
fn assert_refused<T>(result: dlkern::Result<T>, part: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(part), "no {part:?} in: {message}");
}
