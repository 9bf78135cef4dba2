//! Booted kernels, which a VM that has only disks restores in place of a boot.

use std::collections::HashSet;
use std::fs::{self, File};

use ortet_api::{ConnectRequest, ForkRequest, NewColdSandbox, PauseRequest, SandboxQuery};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Guest, Node, Stop, TEMPLATE, needs_vm, until};
use crate::keeping::layers;

/// What a program can find out about its machine. A template's kernel has booted on its own disk.
const FACTS: &str = "cat /sys/block/vda/size /proc/mounts /etc/hosts; grep MemTotal /proc/meminfo
    stat -f -c %b /; ls /dev/.ortet; grep -c ^processor /proc/cpuinfo";

async fn disk_only_forks(node: &Node, parent: &Guest, count: u32) -> Vec<Guest> {
    let (memory, count) = (Some(false), Some(count));
    let request = ForkRequest { memory, count, timeout: Some(3600), ..ForkRequest::default() };
    let results = node.client().fork(parent.id(), &request).await.unwrap();
    let child = |result: ortet_api::ForkResult| {
        Guest::of(node.client(), result.sandbox.unwrap_or_else(|| panic!("{:?}", result.error)))
    };
    results.into_iter().map(child).collect()
}

/// How many kernels were booted to be kept, and how many machines have booted for a fork.
async fn boots(node: &Node) -> [u32; 2] {
    let metrics = node.client().prometheus().await.unwrap();
    [("build", "kernel"), ("fork", "boot")].map(|(operation, stage)| {
        let name =
            format!(r#"ortet_stage_seconds_count{{operation="{operation}",stage="{stage}"}} "#);
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap_or(0)
    })
}

async fn kill_all(node: &Node) {
    for sandbox in node.client().sandboxes(&SandboxQuery::default()).await.unwrap() {
        node.client().kill(&sandbox.sandbox_id).await.unwrap();
    }
}

#[tokio::test]
async fn a_guest_on_a_kept_kernel_answers_as_a_booted_one_and_the_kernel_is_replaced_if_damaged() {
    if needs_vm("a container has no kernel of its own") {
        return;
    }
    let node = Node::start().await;
    node.cli(&["gc"]).await.ok();
    let before = layers(&node);
    let parent = node.sandbox().await;
    let facts = parent.sh(&format!("echo unsynced >/file; {FACTS}")).await;
    let mut distinct = HashSet::new();
    for child in disk_only_forks(&node, &parent, 2).await {
        assert_eq!(child.sh(FACTS).await, facts);
        let earliest = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - 1;
        let own = "cat /file /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum";
        let own = child.sh(&format!("test $(date +%s) -ge {earliest} && {own}")).await;
        distinct.extend(own.lines().map(str::to_owned));
    }
    assert!(distinct.contains("unsynced") && distinct.len() == 5, "{distinct:?}");
    assert_eq!(boots(&node).await, [1, 0]);

    kill_all(&node).await;
    until("only the kernel is left", async || layers(&node).difference(&before).count() == 1).await;
    let kernel = layers(&node).difference(&before).next().unwrap().clone();
    File::options().write(true).open(&kernel).unwrap().set_len(100).unwrap();
    let parent = node.sandbox().await;
    assert_eq!(disk_only_forks(&node, &parent, 1).await[0].sh(FACTS).await, facts);
    assert_eq!(boots(&node).await, [1, 1]);
    until("the damaged kernel is gone", async || !kernel.exists()).await;
}

#[tokio::test]
async fn one_kernel_takes_disks_of_any_size_and_its_pauses_go_on_elsewhere() {
    if needs_vm("a container has no kernel of its own") {
        return;
    }
    let shared = TempDir::new().unwrap();
    let config = format!("backend.posix_fs.snapshot_store = {:?}", shared.path());
    let mut first = Node::with_config(&config).await;
    let parent = first.sandbox().await;
    // The repository has the kernel's layer for this pause, and loses it again.
    let child = disk_only_forks(&first, &parent, 1).await.remove(0);
    let published = async |id| first.client().sandbox(id).await.unwrap().published == Some(true);
    child.pause().await;
    until("the pause is published", async || published(child.id()).await).await;
    kill_all(&first).await;
    first.cli(&["gc"]).await.ok();

    let mut guests = Vec::new();
    for mib in [20_480_u64, 12_288] {
        let request = json!({"image": TEMPLATE, "diskSizeMB": mib});
        let guest = first.cold(serde_json::from_value::<NewColdSandbox>(request).unwrap()).await;
        assert_eq!(guest.sh("cat /sys/block/vda/size").await, (mib << 11).to_string());
        guests.push(guest);
    }
    let guest = &guests[0];
    guest.sh("echo on disk >/file").await;
    let disk_only = PauseRequest { memory: Some(false), ..PauseRequest::default() };
    first.client().pause(guest.id(), &disk_only).await.unwrap();
    guest.resume().await;
    assert_eq!(boots(&first).await, [2, 0]);
    guest.sh("echo in memory >/dev/shm/file").await;
    guest.pause().await;
    until("the pause is published", async || published(guest.id()).await).await;
    first.stop(Stop::PauseSandboxes).await;
    fs::remove_dir_all(first.data_dir()).unwrap();

    let second = Node::empty(&config).await;
    second.client().connect(guest.id(), &ConnectRequest::default()).await.unwrap();
    guest.on(&second).expect(&[("cat /file /dev/shm/file", "on disk in memory")]).await;
}
