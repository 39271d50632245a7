//! GPU drivers and their lazy discovery.
