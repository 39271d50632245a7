//! The only calls to the system loader.
