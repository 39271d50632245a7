//! A shared library through which Python calls dlkern on its own arrays, without a copy.
//!
//! `check.py` is the other side, and `cargo xtask check-dlpack` runs the two.

use std::error::Error;
use std::ffi::{CStr, c_char, c_void};

use dlkern::dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use dlkern::dlpark::{Managed, ManagedTensorBase};
use dlkern::ops::{self, InPlace};
use dlkern::{Device, Tensor};

/// The size of the caller's buffer for an error.
const MESSAGE_BYTES: usize = 512;

/// # Safety
/// As for [`apply`].
unsafe fn apply_to<M: ManagedTensorBase + 'static>(
    op: &CStr,
    array: *mut M,
    device: &CStr,
    stream: *mut c_void,
) -> Result<*mut c_void, Box<dyn Error>> {
    // SAFETY: the caller hands the array over. Taking it first deletes it on every error.
    let array = unsafe { Managed::from_raw(array) }?;
    let mut device = Device::named(device.to_str()?)?;
    if !stream.is_null() {
        // SAFETY: the caller keeps the stream.
        device = unsafe { device.on_stream(stream) }?;
    }
    // SAFETY: the caller vouches for the array.
    let mut x = unsafe { Tensor::from_dlpack(&device, array) }?;
    let result = match op.to_str()? {
        "same" => x,
        "copy" => x.copy()?,
        "softmax" => x.softmax(-1)?,
        "neg_" => ops::neg(&device, InPlace, &mut x).map(|_| x)?,
        other => return Err(format!("there is no op `{other}`").into()),
    };
    Ok(result.into_dlpack::<M>()?.into_raw().cast())
}

/// Runs `op` on `array`, and returns the result in the same form, or null with a `message`.
///
/// # Safety
/// `op` and `device` are C strings, and `message` has room for 512 bytes. `array` is a true
/// `DLManagedTensorVersioned`, or with `legacy` a `DLManagedTensor`, which this takes over.
/// `stream` is null, or the CUDA stream on which `array` is ready, and it outlives the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn apply(
    op: *const c_char,
    array: *mut c_void,
    legacy: bool,
    device: *const c_char,
    stream: *mut c_void,
    message: &mut [u8; MESSAGE_BYTES],
) -> *mut c_void {
    // SAFETY: the caller's promises.
    let result = unsafe {
        let (op, device) = (CStr::from_ptr(op), CStr::from_ptr(device));
        match legacy {
            true => apply_to::<DLManagedTensor>(op, array.cast(), device, stream),
            false => apply_to::<DLManagedTensorVersioned>(op, array.cast(), device, stream),
        }
    };
    result.unwrap_or_else(|error| {
        let text = error.to_string();
        let len = text.len().min(MESSAGE_BYTES - 1);
        message[..len].copy_from_slice(&text.as_bytes()[..len]);
        message[len] = 0;
        std::ptr::null_mut()
    })
}
