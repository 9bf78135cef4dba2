//! The means by which a node is fast and dense, and the benchmark. No test here asserts a speed.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{
    Guest, Image, Node, Ran, cache, in_containers, needs_container, needs_vm, until,
};

#[tokio::test]
async fn a_sandbox_from_the_pool_is_like_any_other_and_the_pool_goes_with_its_template() {
    let node = Node::with_config("sandbox = { pool_size = 1, pool_idle_seconds = 3600 }").await;
    let client = node.client();
    let source = node.sandbox().await;
    let sleeper = source.spawn("exec sleep 100000").await;
    let snapshot = source.snapshot(None).await.snapshot_id;
    source.kill().await;
    let metric = async |line: &str| client.prometheus().await.unwrap().lines().any(|it| it == line);

    let mut randomness = HashSet::new();
    for round in 0..5 {
        if round >= 3 {
            until("the pool is full", async || metric("ortet_pooled_sandboxes 1").await).await;
        }
        let options = serde_json::from_value(json!({"envVars": {"ROUND": round.to_string()}}));
        let guest = Guest::create(node.client(), &snapshot, options.unwrap()).await;
        assert_eq!(
            guest.sh("echo $ROUND $E2B_SANDBOX_ID").await,
            format!("{round} {}", guest.id())
        );
        randomness.insert(
            guest.sh(&format!("kill -0 {sleeper} && head -c 16 /dev/urandom | md5sum")).await,
        );
        let cgroup = if in_containers() { "0::/" } else { "0::/commands" };
        assert_eq!(guest.sh("grep ^0: /proc/self/cgroup").await, cgroup);
        assert_eq!(guest.fork(1).await[0].sh("echo $ROUND").await, round.to_string());
    }
    assert_eq!(randomness.len(), 5);
    assert!(metric(r#"ortet_stage_seconds_count{operation="create",stage="claim"} 2"#).await);

    until("the pool is full", async || node.machines().len() == 11).await;
    client.delete_template(&snapshot).await.unwrap();
    until("the pool is empty", async || node.machines().len() == 10).await;
}

#[tokio::test]
async fn an_idle_guest_gives_back_the_cache_of_the_files_that_it_read() {
    if needs_vm("it measures a VMM's memory") {
        return;
    }
    let config = "sandbox = { reclaim_after_seconds = 2, metrics_interval_seconds = 2 }";
    let node = Node::with_config(config).await;
    let guest = node.sandbox().await;
    let private_mib = || node.machines()[0].private_kib() >> 10;
    guest.sh("true").await;
    let before = private_mib();
    // A guest that only waits for its disk counts as idle, so this one spins meanwhile.
    let fill = "while :; do :; done >/dev/null 2>&1 & renice 19 -p $! >/dev/null
        dd if=/dev/zero of=/file bs=1M count=150 conv=fsync status=none; echo $!";
    let spinner = guest.sh(fill).await;
    assert!(private_mib() > before + 120);
    guest.sh(&format!("kill {spinner}")).await;
    until("most of that is back", async || private_mib() < before + 70).await;
    assert_eq!(guest.sh("tail -c 5 /file | wc -c").await, "5");
}

/// This also runs in the nested host.
#[tokio::test]
async fn the_quick_benchmark_of_containers_measures_each_of_its_targets() {
    if needs_container() {
        return;
    }
    let node = Node::unstarted(&format!("image.base.cache_dir = {:?}", cache().join("base")));
    let mut bench = tokio::process::Command::new(crate::harness::binary());
    bench.args(["bench", "--quick", "--runtime=process", "--json"]).arg(node.path("bench.json"));
    bench.arg("--config").arg(node.path("config.toml")).arg("--scratch").arg(node.path(""));
    let text = Ran::of(&bench.kill_on_drop(true).output().await.unwrap()).ok();
    let report: Value =
        serde_json::from_slice(&fs::read(node.path("bench.json")).unwrap()).unwrap();
    let targets = report["targets"].as_array().unwrap();
    assert!(targets.len() == 13 && targets.iter().all(|it| it["value"].is_number()), "{text}");
}

#[tokio::test]
async fn the_quick_benchmark_measures_every_target() {
    if needs_vm("it measures VMs") {
        return;
    }
    let node = Node::empty("").await;
    let image = Image::busybox().write(&node.path("image"));
    let mut bench = tokio::process::Command::new(crate::harness::binary());
    bench.args(["bench", "--quick", "--image", &image, "--json"]).arg(node.path("bench.json"));
    bench.arg("--config").arg(node.path("config.toml")).arg("--scratch").arg(node.path(""));
    // It takes longer than the harness waits for one command, where guests are emulated twice.
    let output = bench.kill_on_drop(true).output().await.unwrap();
    let text = Ran::of(&output).ok();
    assert!(text.contains("create, in demand / stock restore"), "{text}");

    let report: Value =
        serde_json::from_slice(&fs::read(node.path("bench.json")).unwrap()).unwrap();
    let targets = report["targets"].as_array().unwrap();
    assert!(targets.len() >= 17, "{text}");
    let mut ratios = targets.iter().filter(|it| it["name"].as_str().unwrap().contains(" / "));
    assert!(ratios.all(|target| target["value"].as_f64() > Some(0.0)), "{text}");
    assert!(report["stages"]["starts, pooled: create"]["claim"].is_number(), "{text}");
    println!("{text}");

    let mut bench = tokio::process::Command::new(crate::harness::binary());
    bench.args(["bench", "--quick", "--image", &image, "--beside"]).arg(crate::harness::binary());
    bench.arg("--config").arg(node.path("config.toml")).arg("--scratch").arg(node.path(""));
    let text = Ran::of(&bench.kill_on_drop(true).output().await.unwrap()).ok();
    assert!(text.contains("create, in demand (this) / create, in demand (other)"), "{text}");
}
