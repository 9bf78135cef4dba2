//! What the tests share. Each test has a [`Node`] of its own, which costs about a second, since its
//! data directory is a copy of one that has pulled and booted [`TEMPLATE`] already.

mod build;
mod cli;
mod guest;
mod http;
mod image;
mod node;
mod object_store;
mod prepared;
mod processes;
mod registry;
mod runtime;
#[path = "../../../crates/store/src/tests/seaweed.rs"]
mod seaweed;
mod small_disk;
mod storage;
mod stream;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use self::build::{Build, Plan};
pub use self::cli::Ran;
pub use self::guest::Guest;
pub use self::http::Reply;
pub use self::image::{Image, Layer, gzip, noise, sha256};
pub use self::node::{Node, Stop};
pub use self::object_store::{Fault, ObjectStore};
pub use self::processes::Process;
pub use self::registry::{Registry, skopeo};
pub use self::runtime::{
    drop_caches, fetch_criu, in_containers, needs_container, needs_vm, skip_if,
};
pub use self::small_disk::Ballast;

/// The template that a node starts with: [`Image::busybox`], with 1 vCPU and 256 MiB.
pub const TEMPLATE: &str = "busybox";

/// How long anything may take. It only ends a test that hangs, so it suits the slowest host.
pub const PATIENCE: Duration = Duration::from_secs(300);

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until `condition` holds. `what` completes "gave up waiting until".
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Waits for `work`, but not for ever.
pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// The `ortet` under test.
pub fn binary() -> PathBuf {
    setting("ORTET_TEST_BINARY", env!("CARGO_BIN_EXE_ortet")).into()
}

/// A folder that outlives the run.
pub fn cache() -> PathBuf {
    setting("ORTET_TEST_CACHE", "/var/cache/ortet-test").into()
}

/// Whether tests that repeat something do so as often as the docs say, which takes much longer.
pub fn full_size() -> bool {
    std::env::var_os("ORTET_TEST_FULL").is_some()
}

pub fn setting(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| default.to_owned())
}
