//! Opening shared libraries and checking their symbols.
