//! What an operator relies on: draining, admission, metrics, and a node that does not wear out.

use std::fs;

use futures_util::{StreamExt, stream};
use ortet_api::{SandboxOptions, SandboxState};
use reqwest::Method;
use serde_json::json;

use crate::harness::{Guest, Node, Process, Reply, TEMPLATE, full_size, in_containers, until};

async fn create(node: &Node) -> Reply {
    node.call(&node.key(), Method::POST, "/sandboxes", json!({"templateID": TEMPLATE})).await
}

#[tokio::test]
async fn a_drain_pauses_everything_and_metrics_count_it() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    parent.sh("echo work >/dev/shm/file").await;
    let children = parent.fork(2).await;
    parent.snapshot(None).await;
    assert_eq!(node.cli(&["drain"]).await.json()["paused"].as_array().unwrap().len(), 3);
    assert!(node.machines().is_empty());
    create(&node).await.assert_error(503, "drained");
    node.cli(&["drain", "--undo"]).await.ok();
    children[1].resume().await;
    assert_eq!(children[1].sh("cat /dev/shm/file").await, "work");

    let events = node.cli(&["events", children[1].id()]).await.json();
    let kinds: Vec<_> = events.as_array().unwrap().iter().map(|event| &event["kind"]).collect();
    assert_eq!(kinds, ["created", "paused", "resumed"]);
    let metrics = node.client().prometheus().await.unwrap();
    for line in [
        r#"ortet_stage_seconds_count{operation="create",stage="vmm"} 1"#,
        r#"ortet_stage_seconds_count{operation="fork",stage="agent"} 2"#,
        r#"ortet_stage_seconds_count{operation="snapshot",stage="copy"} 1"#,
        r#"ortet_stage_seconds_count{operation="pause",stage="flush"} 3"#,
        r#"ortet_stage_seconds_count{operation="resume",stage="images"} 1"#,
        r#"ortet_events_total{kind="paused",blame="client"} 3"#,
        "ortet_paused_sandboxes 2",
        "ortet_storage_restarts_total 0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in\n{metrics}");
    }
}

#[tokio::test]
async fn memory_in_use_refuses_starts_and_the_sandbox_that_outgrows_the_node_is_paused() {
    let node = Node::with_config(
        "sandbox = { memory_budget_mb = 170, admission_wait_seconds = 1, set_aside = 'never' }",
    );
    let node = node.await;
    let mut guests = Vec::new();
    let refusal = loop {
        let reply = create(&node).await;
        if reply.status != 201 {
            break reply;
        }
        let guest = Guest::of(node.client(), serde_json::from_value(reply.json()).unwrap());
        if in_containers() {
            // An idle one takes next to nothing.
            guest.sh("dd if=/dev/zero of=/dev/shm/x bs=1M count=20").await;
        }
        guests.push(reply.field("sandboxID"));
        assert!(guests.len() < 100, "no start was refused");
    };
    refusal.assert_error(429, "budget of 170 MiB");
    assert_eq!(refusal.headers["retry-after"], "1");
    // Together they were promised more than the budget.
    assert!(guests.len() >= 2);
    for id in guests {
        node.client().kill(&id).await.unwrap();
    }

    let (small, large) = (node.sandbox().await, node.sandbox().await);
    large
        .spawn("dd if=/dev/zero of=/dev/shm/x bs=1M count=100; dd if=/dev/zero bs=80M | sleep 3600")
        .await;
    until("the large one is paused", async || large.state().await == SandboxState::Paused).await;
    assert_eq!(large.last_event().await, "paused platform");
    assert_eq!(small.sh("echo alive").await, "alive");
}

#[tokio::test]
async fn a_busy_host_refuses_starts() {
    let node =
        Node::with_config("sandbox = { max_load_per_cpu = 1e-6, admission_wait_seconds = 0 }");
    create(&node.await).await.assert_error(429, "threads are waiting");
}

#[tokio::test]
async fn creating_running_and_deleting_for_ever_uses_up_nothing() {
    let node = Node::start().await;
    let client = node.client();
    let cycle = async |_| {
        let guest = Guest::create(client.clone(), TEMPLATE, SandboxOptions::default()).await;
        guest.sh("echo work >/file; sync").await;
        guest.kill().await;
    };
    let cycles = async |count: u32| stream::iter(0..count).for_each_concurrent(4, cycle).await;
    let total = |measure: fn(&Process) -> u64| -> u64 {
        node.processes().iter().filter(|process| !process.is_machine()).map(measure).sum()
    };
    let descriptors = || total(|process| fs::read_dir(process.proc("fd")).unwrap().count() as u64);
    let memory_kib = || total(Process::private_kib);
    let (first, later) = if full_size() { (200, 1800) } else { (10, 20) };

    cycles(first).await;
    let before = (descriptors(), memory_kib(), node.allocated_bytes());
    cycles(later).await;
    // Pools refill, and connections close, in their own time.
    until("no descriptor is left over", async || descriptors() <= before.0 + 8).await;
    let after = (descriptors(), memory_kib(), node.allocated_bytes());
    println!("descriptors, KiB of memory, bytes on disk: {before:?} and then {after:?}");
    assert!(after.1 < before.1 + (8 << 10), "memory grew from {before:?} to {after:?}");
    // A sandbox's events and its history are kept for a while.
    let kept = (1 << 20) + u64::from(later) * (8 << 10);
    assert!(after.2 < before.2 + kept, "the disk's use grew from {before:?} to {after:?}");
}
