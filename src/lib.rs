//! A checked `dlopen` shim, typed kernel tables and tensor ops.
#![deny(unsafe_code)]
#![warn(missing_docs)]

#[allow(unsafe_code)]
pub mod driver;
#[allow(unsafe_code)]
pub mod loader;
#[allow(unsafe_code)]
mod platform;
#[allow(unsafe_code)]
pub mod table;

#[cfg(feature = "cpu")]
#[allow(unsafe_code)]
mod backend;
#[cfg(feature = "cpu")]
mod data;
#[cfg(feature = "cpu")]
#[allow(unsafe_code)]
mod device;
#[cfg(feature = "cpu")]
mod error;
#[cfg(feature = "formats")]
#[allow(unsafe_code)]
pub mod formats;
#[cfg(feature = "cpu")]
#[allow(unsafe_code)]
pub mod ops;
#[cfg(feature = "cpu")]
#[allow(unsafe_code)]
mod tensor;

#[cfg(feature = "cpu")]
pub use {
    backend::DeviceId,
    backend::cpu::{Isa, Threads},
    data::{DType, Element, Layout, MAX_RANK, Quant},
    device::*,
    error::{Error, Result},
    half::{bf16, f16},
    tensor::{Tensor, View, ViewMut},
};
