//! A checked `dlopen` shim, typed kernel tables and tensor ops.
#![deny(unsafe_code)]
#![warn(missing_docs)]

#[allow(unsafe_code)]
pub mod driver;
#[cfg(feature = "formats")]
#[allow(unsafe_code)]
pub mod formats;
#[allow(unsafe_code)]
pub mod loader;
#[allow(unsafe_code)]
mod platform;
#[allow(unsafe_code)]
pub mod table;
