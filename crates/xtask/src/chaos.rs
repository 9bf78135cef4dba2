//! Runs the chaos test of `tests/e2e` for as long as asked.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::artifacts::Artifacts;

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the operations and faults. How they interleave is still up to the host
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long faults go on
    #[arg(long, default_value_t = 1)]
    minutes: u32,
}

pub fn run(Options { seed, minutes }: &Options) -> Result<()> {
    let mut test = Command::new(crate::root().join("scripts/as-root"));
    test.arg(Artifacts::build()?.test("e2e")?);
    test.args(["--exact", "chaos::no_fault_loses_what_was_acknowledged", "--nocapture"]);
    test.env("ORTET_CHAOS_SEED", seed.to_string());
    test.env("ORTET_CHAOS_SECONDS", (u64::from(*minutes) * 60).to_string());
    ensure!(test.status()?.success(), "chaos with seed {seed} found a fault");
    Ok(())
}
