//! Nodes that share a repository, and load from it on demand.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ortet_store::{Digest, Space};
use tempfile::TempDir;

use crate::harness::{Guest, Image, Layer, Node, ObjectStore, Stop, TEMPLATE, until};

const MIB: u64 = 1 << 20;

/// An image with this much data that does not compress, in `/data`, and that data's SHA-256.
fn large_image(mib: u64) -> (Image, String) {
    let mut data = Vec::new();
    File::open("/dev/urandom").unwrap().take(mib * MIB).read_to_end(&mut data).unwrap();
    let sum = Digest::of(&data).to_string();
    (Image::busybox().layer(Layer::default().file("data", 0o644, data)), sum)
}

fn files(dir: &Path) -> Space {
    Space::of_folder("files", dir)
}

async fn pause_and_publish(node: &Node, guest: &Guest) {
    guest.pause().await;
    let published = async || node.client().sandbox(guest.id()).await.unwrap().published;
    until("the pause is published", async || published().await == Some(true)).await;
}

#[tokio::test]
async fn sandboxes_and_snapshots_move_between_nodes_and_the_last_deletion_empties_the_repository() {
    let shared = TempDir::new().unwrap();
    let config = format!("backend.posix_fs.snapshot_store = {:?}", shared.path());
    let mut first = Node::with_config(&config).await;
    let guest = first.sandbox().await;
    let pid = guest.spawn("exec sleep 100000").await;
    guest.sh("echo parent > /note").await;
    guest.snapshot(Some("parent")).await;
    guest.sh("echo child >> /note").await;
    guest.snapshot(Some("child")).await;
    let check = format!("kill -0 {pid} && echo $(cat /note)");

    let second = Node::empty(&config).await;
    second.cli(&["snapshot", "rm", "parent"]).await.ok();
    second.cli(&["gc"]).await.ok();
    let copy = second.sandbox_from("child").await;
    assert_eq!(copy.sh(&check).await, "parent child");
    copy.kill().await;

    // There and back while both nodes live: each gives up its copy to the other.
    pause_and_publish(&first, &guest).await;
    let moved = guest.on(&second);
    moved.resume().await;
    moved.sh("echo second >> /note").await;
    let again = first.client().connect(guest.id(), &Default::default()).await;
    assert_eq!(again.unwrap_err().status(), Some(404));
    pause_and_publish(&second, &moved).await;
    guest.resume().await;
    guest.sh("echo first >> /note").await;

    pause_and_publish(&first, &guest).await;
    first.stop(Stop::PauseSandboxes).await;
    fs::remove_dir_all(first.data_dir()).unwrap();
    moved.resume().await;
    assert_eq!(moved.sh(&check).await, "parent child second first");
    assert_eq!(second.cli(&["fsck"]).await.json()["problems"], serde_json::json!([]));

    second.cli(&["template", "rm", "child", TEMPLATE]).await.ok();
    assert_ne!(second.cli(&["gc"]).await.json()["layersInUse"], 0);
    assert_eq!(moved.sh("cat /bin/busybox /note | tail -c 6").await, "first");
    moved.kill().await;
    let layers = shared.path().join("layers");
    let before = files(&layers).files;
    assert_ne!(second.cli(&["gc", "--dry-run"]).await.json()["layers"], 0);
    assert_eq!(files(&layers).files, before);
    until("a collection leaves no layer", async || {
        second.cli(&["gc"]).await.ok();
        files(&layers).files == 0
    })
    .await;
}

#[tokio::test]
async fn a_new_node_reads_from_s3_only_what_its_guest_touches_and_outlasts_an_outage() {
    const DATA_MIB: u64 = 80;
    let Some(store) = ObjectStore::start().await else { return };
    let (image, sum) = large_image(DATA_MIB);
    let mut builder = Node::empty(&store.config()).await;
    builder.pull(&image, "large").await;
    builder.stop(Stop::PauseSandboxes).await;

    let traffic = &store.traffic;
    traffic.sent.store(0, Relaxed);
    let cap = "image.cache.remote_blocks.max_size_gb = 0.0078125";
    let mut node = Node::empty(&(store.config() + cap)).await;
    let guest = node.sandbox_from("large").await;
    assert_eq!(guest.sh("echo 1").await, "1");
    assert!(traffic.sent.load(Relaxed) < DATA_MIB * MIB / 2, "{:?}", traffic.sent);

    traffic.cut.store(true, Relaxed);
    let outage = async {
        until("the node has tried many times", async || traffic.refused.load(Relaxed) > 12).await;
        traffic.cut.store(false, Relaxed);
    };
    let (read, ()) = tokio::join!(guest.sh("sha256sum < /data"), outage);
    assert_eq!(read, format!("{sum}  -"));
    assert!((1..=8 * MIB * 11 / 10).contains(&files(&node.data_dir().join("cache")).bytes));
    guest.kill().await;

    let source = image.write(&node.path("again"));
    let log = node.cli(&["pull", &source, "--name", "again"]).await.stderr;
    assert!(log.contains("All layers are converted already"), "{log}");
    node.stop(Stop::PauseSandboxes).await;
}

#[tokio::test]
async fn without_a_repository_damage_is_found_and_the_build_cache_is_garbage() {
    let node = Node::start().await;
    let lines = node.cli(&["df"]).await.json();
    assert!(lines[0]["place"] == "node" && lines[0]["bytes"].as_u64() > Some(MIB), "{lines}");
    node.cli(&["fsck"]).await.ok();

    let layers = node.data_dir().join("layers");
    let paths = fs::read_dir(&layers).unwrap().map(|entry| entry.unwrap().path());
    let largest = paths.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&largest).unwrap();
    bytes[4096] ^= 1;
    fs::write(&largest, bytes).unwrap();
    node.cli(&["fsck"]).await.failed_with(largest.file_name().unwrap().to_str().unwrap());

    node.cli(&["template", "rm", TEMPLATE]).await.ok();
    assert_ne!(node.cli(&["gc"]).await.json()["layers"], 0);
    until("only the guest's modules are left", async || files(&layers).files == 1).await;
}

/// `ORTET_BENCH_MIB` sets the template's size. Only a release build's times mean much.
#[tokio::test]
#[ignore = "a benchmark: docs/storage.md says how to run it"]
async fn benchmark_a_cold_restore() {
    let Some(store) = ObjectStore::start().await else { return };
    let mib = std::env::var("ORTET_BENCH_MIB").map_or(2048, |text| text.parse().unwrap());
    let builder = Node::empty(&store.config()).await;
    builder.pull(&large_image(mib).0, "large").await;
    let first_command = async |node: &Node| {
        let began = Instant::now();
        let guest = node.sandbox_from("large").await;
        guest.sh("true").await;
        (began.elapsed(), guest)
    };
    let (local, guest) = first_command(&builder).await;
    // The trace is stored when its ten seconds are up.
    tokio::time::sleep(Duration::from_secs(12)).await;
    guest.kill().await;
    let stored = builder.cli(&["df"]).await.json();
    let stored = stored.as_array().unwrap().iter().find(|line| line["place"] == "repository");
    println!(
        "template: {} MiB; on its own node: {local:.2?}",
        stored.unwrap()["bytes"].as_u64().unwrap() / MIB
    );

    store.traffic.delay_ms.store(20, Relaxed);
    for (what, seconds) in [("without prefetch", 0), ("with prefetch", 10)] {
        let node =
            Node::empty(&format!("{}snapshot.prefetch_seconds = {seconds}", store.config())).await;
        store.traffic.sent.store(0, Relaxed);
        let (time, guest) = first_command(&node).await;
        println!("{what}: {time:.2?}, {} KiB fetched", store.traffic.sent.load(Relaxed) >> 10);
        guest.kill().await;
        if seconds > 0 {
            // A check downloads every layer, and this node has next to none of its own to read.
            let began = Instant::now();
            node.cli(&["fsck"]).await.ok();
            println!("downloading first: {:.2?}", began.elapsed() + local);
        }
    }
}
