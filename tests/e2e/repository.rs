//! Nodes that share a repository, and load from it on demand.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use ortet_store::{Digest, Space};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{
    Fault, Guest, Image, Layer, Node, ObjectStore, Stop, TEMPLATE, drop_caches, in_containers,
    needs_vm, noise, until,
};

const MIB: u64 = 1 << 20;

/// An image with this much data that does not compress, in `/data`, and that data's SHA-256.
fn large_image(mib: u64) -> (Image, String) {
    let data = noise(mib);
    let sum = Digest::of(&data).to_string();
    (Image::busybox().layer(Layer::default().file("data", 0o644, data)), sum)
}

fn files(dir: &Path) -> Space {
    Space::of_folder("files", dir)
}

async fn pause_and_publish(node: &Node, guest: &Guest) {
    guest.pause().await;
    until_published(node, guest).await;
}

async fn until_published(node: &Node, guest: &Guest) {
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

    // What the node loses of a published pause comes back from the repository.
    pause_and_publish(&first, &guest).await;
    first.stop(Stop::PauseSandboxes).await;
    let paths = fs::read_dir(first.data_dir().join("layers")).unwrap().map(|it| it.unwrap().path());
    let published =
        paths.filter(|it| it.extension().is_none() && it.with_extension("remote").exists());
    assert_ne!(published.map(|layer| fs::remove_file(layer).unwrap()).count(), 0);
    first.serve().await;
    guest.resume().await;
    assert_eq!(guest.sh(&check).await, "parent child second first");

    pause_and_publish(&first, &guest).await;
    first.stop(Stop::PauseSandboxes).await;
    fs::remove_dir_all(first.data_dir()).unwrap();
    moved.resume().await;
    assert_eq!(moved.sh(&check).await, "parent child second first");
    assert_eq!(second.cli(&["fsck"]).await.json()["problems"], json!([]));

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

    traffic.set_fault(Some(Fault::Cut));
    let outage = async {
        until("the node has tried many times", async || traffic.spoiled.load(Relaxed) > 12).await;
        traffic.set_fault(None);
    };
    let (read, ()) = tokio::join!(guest.sh("sha256sum < /data"), outage);
    assert_eq!(read, format!("{sum}  -"));
    assert!((1..=8 * MIB * 11 / 10).contains(&files(&node.data_dir().join("cache")).bytes));

    // The start of the file has left the cache. So while this fork copies RAM ahead, a read of the
    // disk is nearly always under way, whose data lands in pages that count as written already.
    if in_containers() {
        // A new container has a new page cache.
        guest.pause().await;
        guest.resume().await;
    }
    guest.sh(&format!("{}; md5sum /bin/busybox", drop_caches())).await;
    traffic.delay_ms.store(200, Relaxed);
    let (read, before) = ("head -c 6291456 /data | md5sum", traffic.sent.load(Relaxed));
    let (expected, child) = tokio::join!(guest.sh(read), async {
        until("the guest reads", async || traffic.sent.load(Relaxed) > before + MIB).await;
        let child = guest.fork(1).await.remove(0);
        traffic.delay_ms.store(0, Relaxed);
        child
    });
    assert_eq!(child.sh(read).await, expected);
    child.kill().await;
    guest.kill().await;

    let source = image.write(&node.path("again"));
    let log = node.cli(&["pull", &source, "--name", "again"]).await.stderr;
    assert!(log.contains("All layers are converted already"), "{log}");
    node.stop(Stop::PauseSandboxes).await;
}

#[tokio::test]
async fn a_pause_outlives_a_crash_in_the_middle_of_its_withdrawal() {
    let Some(store) = ObjectStore::start().await else { return };
    let (mut first, traffic) = (Node::with_config(&store.config()).await, &store.traffic);
    let guest = first.sandbox().await;
    let pid = guest.spawn("exec sleep 100000").await;
    pause_and_publish(&first, &guest).await;

    let after_a_write = Some(Fault::SilenceAfter("PUT /snapshots/records/sandboxes/"));
    let is_silent = async || traffic.fault() == Some(Fault::Silence);
    for crashes_again in [false, true] {
        traffic.set_fault(after_a_write);
        let change = first.http(Method::PUT, &format!("/sandboxes/{}/network", guest.id()));
        let change = tokio::spawn(change.header("x-api-key", first.key()).json(&json!({})).send());
        until("the record is withdrawn", is_silent).await;
        first.stop(Stop::Crash).await;
        assert!(change.await.unwrap().is_err(), "it had finished before the kill");
        if crashes_again {
            traffic.set_fault(after_a_write);
            first.serve().await;
            until("the record is opened again", is_silent).await;
            first.stop(Stop::Crash).await;
        }
        traffic.set_fault(None);
        first.serve().await;
        until_published(&first, &guest).await;
    }

    let mut second = Node::empty(&store.config()).await;
    let moved = guest.on(&second);
    moved.resume().await;
    moved.sh(&format!("kill -0 {pid}")).await;
    let again = first.client().connect(guest.id(), &Default::default()).await;
    assert_eq!(again.unwrap_err().status(), Some(404));
    // Dropping a node would block this thread, and with it the way to the store.
    moved.kill().await;
    tokio::join!(first.stop(Stop::PauseSandboxes), second.stop(Stop::PauseSandboxes));
}

#[tokio::test]
async fn a_pause_that_is_resumed_on_two_nodes_runs_once_though_its_own_is_cut_off() {
    let (shared, links) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let config = |path: &Path| format!("backend.posix_fs.snapshot_store = {path:?}");
    // Without this link the first node has lost the share, which the second still reaches.
    let link = links.path().join("share");
    symlink(shared.path(), &link).unwrap();
    let first = Node::with_config(&config(&link)).await;
    let second = Node::empty(&config(shared.path())).await;
    let [guest, killed, local] =
        [first.sandbox().await, first.sandbox().await, first.sandbox().await];
    let pid = guest.spawn("exec sleep 100000").await;
    pause_and_publish(&first, &guest).await;
    pause_and_publish(&first, &killed).await;
    fs::remove_file(&link).unwrap();

    // No other node can have a pause that was never published, so it needs no repository.
    for _ in 0..2 {
        local.pause().await;
        local.resume().await;
    }
    local.pause().await;
    local.kill().await;

    let (key, path) = (first.key(), format!("/sandboxes/{}", killed.id()));
    let resume_on_first = async || {
        let resumed = first.client().connect(guest.id(), &Default::default()).await;
        resumed.map(drop).map_err(|error| error.status())
    };
    let moved = guest.on(&second);
    let (resumed, kill, ()) = tokio::join!(
        resume_on_first(),
        first.call(&key, Method::DELETE, &path, json!(null)),
        moved.resume(),
    );
    assert_eq!((resumed, kill.status), (Err(Some(503)), 503), "{kill:?}");
    moved.sh(&format!("kill -0 {pid}")).await;

    symlink(shared.path(), &link).unwrap();
    assert_eq!(resume_on_first().await, Err(Some(404)));
    // The kill failed, so that sandbox is still there.
    killed.resume().await;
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
    let modules = if in_containers() { 0 } else { 1 };
    until("only a VM's modules are left", async || files(&layers).files == modules).await;
}

#[tokio::test]
async fn nodes_that_have_not_heard_of_each_others_work_neither_repeat_nor_undo_it() {
    let shared = TempDir::new().unwrap();
    let config = format!(
        "backend.posix_fs.snapshot_store = {:?}
         snapshot = {{ refresh_seconds = 600, prefetch_seconds = 1 }}",
        shared.path()
    );
    let [first, second] = [Node::empty(&config).await, Node::empty(&config).await];
    let source = Image::busybox().write(&first.path("image"));
    let pull = async |node: &Node, name| {
        let ran = node.cli(&["pull", &source, "--name", name]).await;
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.stderr
    };
    let logs = <[_; 2]>::from(tokio::join!(pull(&first, "a"), pull(&second, "b")));
    assert_eq!(logs.concat().matches("Converting layer").count(), 1, "{logs:#?}");

    let guest = first.sandbox_from("a").await;
    guest.sh("true").await;
    let status = async |node: &Node, method, path: &str, body| {
        node.call(&node.key(), method, path, body).await.status
    };
    // The RAM snapshot was made for this sandbox, and published only after it had started.
    let has_trace = async || {
        let records = fs::read_dir(shared.path().join("records/templates")).unwrap();
        records.flatten().flat_map(|record| fs::read(record.path())).any(|record| {
            let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
            let top =
                &record["body"]["builds"][0]["warm"][0]["snapshot"]["memory"]["ram"]["layers"][0];
            top.as_str().is_some_and(|top| shared.path().join("traces").join(top).exists())
        })
    };
    if !needs_vm("a container starts from a plain image without a snapshot of memory") {
        until("the RAM of a plain image has a trace", has_trace).await;
    }

    guest.snapshot(Some("late")).await;
    assert_eq!(status(&second, Method::GET, "/templates/aliases/late", json!(null)).await, 200);
    guest.snapshot(Some("late:newer")).await;
    second.cli(&["snapshot", "rm", "late"]).await.ok();
    first.cli(&["snapshot", "rm", "late:newer"]).await.failed_with("not found");

    // A change to a published pause goes with it, and the copy left behind answers for nothing.
    let (moved, path) = (guest.on(&second), format!("/sandboxes/{}", guest.id()));
    let (network, closed) = (format!("{path}/network"), json!({"denyOut": ["192.0.2.7"]}));
    pause_and_publish(&first, &guest).await;
    assert_eq!(status(&first, Method::PUT, &network, closed.clone()).await, 204);
    until_published(&first, &guest).await;
    moved.resume().await;
    let seen = second.call(&second.key(), Method::GET, &path, json!(null)).await;
    assert!(seen.text.contains("192.0.2.7"), "{seen:?}");
    assert_eq!(status(&first, Method::PUT, &network, closed).await, 404);

    pause_and_publish(&second, &moved).await;
    guest.resume().await;
    pause_and_publish(&first, &guest).await;
    moved.kill().await;
    let again = first.client().connect(guest.id(), &Default::default()).await;
    assert_eq!(again.unwrap_err().status(), Some(404));
}
