//! The `ortet` binary.

fn main() {}
