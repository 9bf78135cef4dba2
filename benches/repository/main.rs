//! The repository and the node's records at full size, with real nodes and a real S3 server. It
//! needs root, prints its figures, and exits with 1 if one misses its target. `docs/performance.md`
//! gives the method.
//!
//! With `--small`, the parts `cutoff`, `size` and `pruning` only show that they work.

mod backlog;
mod cache;
mod compare;
mod cutoff;
mod directory_store;
mod faults;
#[allow(dead_code, unused_imports, reason = "it also serves the end-to-end tests")]
#[path = "../../tests/e2e/harness/mod.rs"]
mod harness;
mod pruning;
mod restore;
mod size;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use futures_util::FutureExt;

use self::compare::Scale;
use self::harness::ObjectStore;

const MIB: u64 = 1 << 20;
const PARTS: [&str; 7] = ["restore", "cache", "outages", "crashes", "cutoff", "size", "pruning"];

#[tokio::main]
async fn main() -> ExitCode {
    let mut parts: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let is_small = parts.extract_if(.., |arg| arg == "--small").count() > 0;
    if parts.is_empty() {
        parts = PARTS.map(Into::into).into();
    }
    let mut outcome = ExitCode::SUCCESS;
    for part in parts {
        println!("== {part}");
        let run = run(&part, if is_small { Scale::Small } else { Scale::Full });
        // A part panics when it misses a target, and the others still run.
        if AssertUnwindSafe(Box::pin(run)).catch_unwind().await.is_err() {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}

async fn run(part: &str, scale: Scale) {
    let store = async || ObjectStore::start().await.expect("the benchmark needs SeaweedFS");
    match part {
        "restore" => restore::run(&store().await).await,
        "cache" => cache::run(&store().await).await,
        "outages" => faults::outages(&store().await).await,
        "crashes" => faults::crashes(&store().await).await,
        "cutoff" => cutoff::run([store().await, store().await], scale).await,
        "size" => size::run(scale).await,
        "pruning" => pruning::run(scale).await,
        _ => panic!("there is no part {part:?}, only {PARTS:?}"),
    }
}
