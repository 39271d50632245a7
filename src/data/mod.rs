//! Dtypes, layouts, block formats and routes: plain descriptions that every back end shares.

pub(crate) mod blocks;
mod dtype;
mod layout;
mod quant;
mod route;

pub use dtype::{DType, Element, Number};
pub(crate) use layout::{Dims, axis_index, broadcast_shapes, coalesce};
pub use layout::{Layout, MAX_RANK};
pub use quant::Quant;
pub use route::{Dispatch, Op, Route, Skip};
