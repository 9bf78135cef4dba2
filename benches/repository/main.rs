//! The repository at full size, with real VMs and a real S3 server. It needs root, prints its
//! figures, and fails if one misses its target. `docs/storage.md` gives the method.

mod cache;
mod faults;
#[allow(dead_code, unused_imports, reason = "it also serves the end-to-end tests")]
#[path = "../../tests/e2e/harness/mod.rs"]
mod harness;
mod restore;

use self::harness::ObjectStore;

const MIB: u64 = 1 << 20;
const PARTS: [&str; 4] = ["restore", "cache", "outages", "crashes"];

#[tokio::main]
async fn main() {
    let mut parts: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if parts.is_empty() {
        parts = PARTS.map(Into::into).into();
    }
    for part in parts {
        println!("== {part}");
        let store = ObjectStore::start().await.expect("the benchmark needs SeaweedFS");
        match part.as_str() {
            "restore" => restore::run(&store).await,
            "cache" => cache::run(&store).await,
            "outages" => faults::outages(&store).await,
            "crashes" => faults::crashes(&store).await,
            _ => panic!("there is no part {part:?}, only {PARTS:?}"),
        }
    }
}
