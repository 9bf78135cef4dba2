//! The project's chores, run as `cargo xtask`.

mod nested;

use clap::Parser;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Runs tests in an emulated machine that has KVM and ublk
    Nested(nested::Options),
}

fn main() -> anyhow::Result<()> {
    match Chore::parse() {
        Chore::Nested(options) => nested::run(&options),
    }
}
