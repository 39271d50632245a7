//! The `dlkern` command.

fn main() {}
