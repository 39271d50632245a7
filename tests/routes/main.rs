//! Ops on a device that has a kernel library attached, whole or stale.
#![cfg(all(unix, feature = "cpu", not(target_feature = "crt-static")))]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the tests attach only their own fixtures"
)]

#[path = "../common/mod.rs"]
mod common;
#[cfg(target_os = "linux")]
mod cpu_only;
mod custom;
mod repeat_interleave;
mod stale;

use std::path::Path;

use dlkern::{Device, Tensor};

fn attach(library: &Path) -> Device {
    unsafe { Device::cpu().unwrap().attach(library) }.unwrap()
}

/// A tensor whose element `i`, in memory order, is `value(i)`.
fn tensor(device: &Device, shape: &[usize], value: impl Fn(usize) -> f32) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
    Tensor::from_slice(device, &values, shape).unwrap()
}
