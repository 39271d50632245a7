//! Text generation on dlkern.

fn main() {}
