//! Typed kernel tables.
