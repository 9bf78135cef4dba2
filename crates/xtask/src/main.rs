//! The project's chores, run as `cargo xtask`.

mod artifacts;
mod chaos;
mod chart;
mod cluster;
mod compare;
mod fuzz;
mod nested;

use std::path::{Path, PathBuf};

use clap::Parser;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Runs tests in an emulated machine that has KVM and ublk
    Nested(nested::Options),
    /// Runs random operations and faults on a real node, and checks that nothing is lost
    Chaos(chaos::Options),
    /// Runs real programs on the host, in a sandbox and through captures, and compares the results
    Compare(compare::Options),
    /// Brings up two gateways, two schedulers and three nodes, in network namespaces
    Cluster(cluster::Options),
    /// Fuzzes what reads layers, and what reads a guest's bytes
    Fuzz(fuzz::Options),
    /// Draws the chart of the performance page
    Chart(chart::Options),
}

fn main() -> anyhow::Result<()> {
    match Chore::parse() {
        Chore::Nested(options) => nested::run(&options),
        Chore::Chaos(options) => chaos::run(&options),
        Chore::Chart(options) => chart::run(&options),
        Chore::Cluster(options) => cluster::run(&options),
        Chore::Compare(options) => compare::run(&options),
        Chore::Fuzz(options) => fuzz::run(&options),
    }
}

/// The workspace's folder.
fn root() -> PathBuf {
    // Without `..`, since the nested host has only some of the folders.
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .take(3)
        .last()
        .unwrap_or(Path::new("/"))
        .into()
}

/// Where tests keep what they need again in the next run.
fn test_cache() -> PathBuf {
    std::env::var_os("ORTET_TEST_CACHE").unwrap_or(nested::CACHE.into()).into()
}
