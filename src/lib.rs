//! Fast tensor kernels, on a `dlopen` shim that cannot call a missing symbol.
//!
//! | To | Start at |
//! |---|---|
//! | Bind a shared library's functions | [`kernel_table!`] and [`loader::Library`] |
//! | Ask whether there is a GPU, or why not | [`driver`] |
#![cfg_attr(
    feature = "cpu",
    doc = "| Compute with tensors | [`Device`] and [`Tensor`] |",
    doc = "| Run a kernel on your own slices and threads | [`ops`], [`View`] and [`Threads`] |"
)]
#![cfg_attr(
    feature = "formats",
    doc = "| Read safetensors or GGUF | [`formats`] |"
)]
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
pub mod testing;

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
#[cfg(feature = "cpu")]
#[allow(unsafe_code)]
mod exchange;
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
    data::{DType, Dispatch, Element, Layout, MAX_RANK, Op, Quant, Route, Skip},
    device::*,
    error::{Error, Result},
    half::{bf16, f16},
    tensor::{Tensor, View, ViewMut},
};

#[cfg(any(feature = "cuda", feature = "opencl"))]
pub use {
    backend::gpu::Grid,
    ops::Argument,
    ops::module::{Function, Module, Param},
};

#[cfg(feature = "dlpack")]
#[doc(no_inline)]
pub use dlpark;
#[cfg(feature = "rayon")]
pub use exchange::Rayon;

#[cfg(all(doctest, feature = "cpu"))]
#[doc = include_str!("../README.md")]
struct Readme;
