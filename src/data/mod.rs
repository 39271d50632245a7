//! Dtypes, shapes, strides and block formats: plain descriptions that every back end shares.

pub(crate) mod blocks;
mod dtype;
mod layout;
mod quant;

pub use dtype::{DType, Element};
pub(crate) use layout::{Dims, axis_index, broadcast_shapes, coalesce};
pub use layout::{Layout, MAX_RANK};
pub use quant::Quant;
