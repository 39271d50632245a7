//! For your own tests: skip visibly without a GPU, and fail where one is required.
//!
#![cfg_attr(feature = "cpu", doc = "```")]
#![cfg_attr(not(feature = "cpu"), doc = "```ignore")]
//! # /*
//! #[test]
//! # */
//! fn doubles_on_the_gpu() {
//!     let Some(gpu) = dlkern::testing::gpu() else { return };
//!
//!     let x = dlkern::Tensor::from_slice(&gpu, &[1.0f32, 2.0], &[2]).unwrap();
//!     assert_eq!(x.add(&x).unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0]);
//! }
//! # doubles_on_the_gpu();
//! ```
//!
//! Rust's test harness has no way to skip at run time, so it counts such a test as passed. The skip
//! shows as a line on standard error, which `cargo test` does not capture:
//!
//! ```text
//! SKIPPED doubles_on_the_gpu (tests/gpu.rs:3): no GPU. cuda is unavailable (driver_not_found): ...
//! ```
//!
//! Set `DLKERN_REQUIRE_GPU=1` on a machine that ought to have a GPU, and each skip is a failure
//! instead. Any value counts but `0`, `false` and an empty one.
//!
//! cargo-nextest captures all that a test's process writes: pass it `--success-output=final`.
//!
//! This is the only module of the crate that prints, or that panics on purpose.

use std::fmt::Display;
use std::io::Write;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};

/// The variable that turns a skip for want of a GPU into a failure.
const REQUIRE_GPU: &str = "DLKERN_REQUIRE_GPU";

/// The GPU that [`Device::auto`](crate::Device::auto) picks, or `None` after a visible skip.
///
/// `DLKERN_DEVICE=cpu` skips without starting a driver. `DLKERN_DEVICE=opencl` runs the test on
/// OpenCL even where that is the CPU, as PoCL is.
///
/// # Panics
/// If there is no GPU and `DLKERN_REQUIRE_GPU` is set, or if `DLKERN_DEVICE` names a device that
/// cannot be opened.
#[cfg(feature = "cpu")]
#[must_use = "the test must return if there is no GPU"]
#[track_caller]
pub fn gpu() -> Option<crate::Device> {
    use crate::{Device, DeviceId};

    let asks_for_cpu = |name: String| name.trim().eq_ignore_ascii_case("cpu");
    match Device::auto() {
        Ok(device) if device.id() != DeviceId::Cpu => Some(device),
        Ok(_) if std::env::var("DLKERN_DEVICE").is_ok_and(asks_for_cpu) => {
            or_skip(Err("DLKERN_DEVICE is cpu"))
        }
        // `auto` does not say why it fell back, and this does.
        Ok(_) => or_skip(Device::gpu()),
        Err(error) => panic!("{error}"),
    }
}

/// What a search for a GPU found, or `None` after a visible skip that gives its error.
///
/// This serves a test that needs one API, and a build with `default-features = false`.
///
/// ```
/// use dlkern::driver::{Api, gpus_of};
///
/// let Some(cards) = dlkern::testing::or_skip(gpus_of(Api::Cuda)) else { return };
/// assert!(cards[0].compute_capability.is_some());
/// ```
///
/// # Panics
/// If `found` is an error and `DLKERN_REQUIRE_GPU` is set.
#[must_use = "the test must return if there is no GPU"]
#[track_caller]
pub fn or_skip<T>(found: Result<T, impl Display>) -> Option<T> {
    match found {
        Ok(found) => Some(found),
        Err(why) => {
            skip(REQUIRE_GPU, why);
            None
        }
    }
}

/// Says that the calling test checks nothing, and why: for needs other than a GPU. `required_by` is
/// the environment variable that forbids this skip.
///
/// ```
/// if !std::path::Path::new("model.gguf").exists() {
///     return dlkern::testing::skip("REQUIRE_MODEL", "it needs model.gguf");
/// }
/// ```
///
/// # Panics
/// If that variable is set to anything but `0`, `false` or nothing.
#[track_caller]
pub fn skip(required_by: &str, why: impl Display) {
    // A reason lists every folder that was searched, which is too long to repeat for each test.
    static LAST_REASON: Mutex<String> = Mutex::new(String::new());

    let value = std::env::var_os(required_by).unwrap_or_default();
    let is_off = ["", "0", "false"].map(|off| value.eq_ignore_ascii_case(off));
    assert!(
        is_off.contains(&true),
        "this test may not skip, since {required_by}={}: {why}",
        value.display()
    );

    let (why, thread, caller) = (why.to_string(), std::thread::current(), Location::caller());
    let mut last = LAST_REASON.lock().unwrap_or_else(PoisonError::into_inner);
    let line = format!(
        "SKIPPED {} ({}:{}): {}\n",
        thread.name().unwrap_or("a test"),
        caller.file(),
        caller.line(),
        if *last == why { "as above" } else { &why }
    );
    // The harness captures `eprintln!`, but not the stream itself.
    let _ = std::io::stderr().write_all(line.as_bytes());
    *last = why;
}
