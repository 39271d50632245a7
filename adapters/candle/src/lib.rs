#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]
#![warn(missing_docs)]

pub mod attention;
#[allow(unsafe_code)]
mod bridge;
mod device;
#[allow(unsafe_code)]
mod memory;
pub mod ops;
pub mod quantized;
pub mod rotary_emb;

pub use device::{device, set_device};
#[doc(no_inline)]
pub use dlkern;
