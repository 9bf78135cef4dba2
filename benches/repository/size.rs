//! What a node costs with 100,000 snapshots in its repository, beside one with 100.

use std::time::Duration;

use crate::compare::{Comparison, Scale, node_with_template, sides};
use crate::directory_store::{DirectoryStore, UseCounter};
use crate::harness::Node;

const IDLE_TIME: Duration = Duration::from_secs(10);
/// Long enough for what a node does in the background after a request.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// No refresh and no trace falls between the requests that are counted.
const QUIET: &str = "snapshot = { refresh_seconds = 600, prefetch_seconds = 0 }";

/// Times `work`, and counts its use of the repository.
async fn measure<T>(
    comparison: &mut Comparison,
    what: &str,
    (side, counter): (usize, &UseCounter),
    work: impl Future<Output = T>,
) -> T {
    counter.take();
    let outcome = comparison.time(what, side, work).await;
    tokio::time::sleep(SETTLING_TIME).await;
    add_use(comparison, what, side, counter);
    outcome
}

fn add_use(comparison: &mut Comparison, what: &str, side: usize, counter: &UseCounter) {
    let used = counter.take();
    comparison.add(&format!("{what}, requests"), side, used.requests as f64);
    comparison.add(&format!("{what}, KiB"), side, used.bytes as f64 / 1024.0);
}

pub async fn run(scale: Scale) {
    let (counts, rounds) = scale.pick(([100, 100_000], 31), ([100, 2000], 3));
    let (stores, mut makers) = (counts.map(|_| DirectoryStore::new()), Vec::new());
    for (store, count) in stores.iter().zip(counts) {
        let node = node_with_template(&(store.config() + QUIET)).await;
        let guest = node.sandbox().await;
        let forged = store.forge_snapshots(&guest.snapshot(None).await.snapshot_id, count - 1);
        guest.kill().await;
        // The copies are as good as real ones.
        node.sandbox_from(&forged).await.kill().await;
        makers.push(node);
    }
    let counters = stores.each_ref().map(DirectoryStore::count_use);

    let mut comparison = Comparison::default();
    for side in (0..rounds).flat_map(sides) {
        let (on, config) = ((side, &counters[side]), stores[side].config() + QUIET);
        let guest = makers[side].sandbox().await;
        guest.sh("head -c 65536 /dev/urandom > /data").await;
        let snapshot = measure(&mut comparison, "a publish", on, guest.snapshot(None)).await;
        guest.kill().await;
        let node = measure(&mut comparison, "a node's start", on, Node::empty(&config)).await;
        let start = node.sandbox_from(&snapshot.snapshot_id);
        measure(&mut comparison, "a sandbox's start", on, start).await.kill().await;
    }

    for (node, store) in makers.iter_mut().zip(&stores) {
        node.configure(&(store.config() + "snapshot.refresh_seconds = 1"));
        node.restart().await;
    }
    // The first refresh after a start renews the node's pins.
    tokio::time::sleep(Duration::from_secs(2)).await;
    counters.iter().for_each(|counter| _ = counter.take());
    tokio::time::sleep(IDLE_TIME).await;
    for (side, counter) in counters.iter().enumerate() {
        add_use(&mut comparison, "ten idle refreshes", side, counter);
    }
    let [few, many] = counts.map(|count| format!("with {count}"));
    scale.judge(comparison.report([&few, &many]));
}
