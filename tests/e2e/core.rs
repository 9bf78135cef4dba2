//! The spine of the product, in few VMs: this module also runs in the slow nested host, under
//! Firecracker and ublk.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use ortet_api::SandboxState;
use ortet_api::client::Exec;

use crate::harness::{Guest, Node, PATIENCE, Stop, drop_caches, setting, until};

/// A process whose count is only in its RAM. It adds one for each question, and says who it is.
struct Counter(u32);

impl Counter {
    async fn start(guest: &Guest) -> Self {
        guest.sh("mkfifo /tmp/ask /tmp/answer").await;
        let script = "while read _ </tmp/ask; do n=$((n + 1)); echo $$ $n >/tmp/answer; done";
        Self(guest.spawn(script).await)
    }

    async fn next(&self, guest: &Guest) -> u32 {
        let answer = guest.sh("echo >/tmp/ask; cat /tmp/answer").await;
        let (pid, count) = answer.split_once(' ').unwrap();
        assert_eq!(pid, self.0.to_string());
        count.parse().unwrap()
    }
}

async fn assert_clock_is_right(guest: &Guest) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let report = guest.sh("adjtimex").await;
    let field = |name| {
        report
            .split_once(name)
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let time = field("tv_sec:") + field("tv_usec:") / 1e6;
    assert!(
        (before - 0.5..now() + 0.5).contains(&time),
        "the guest says {time}, the host {before}"
    );
}

#[tokio::test]
async fn a_sandbox_from_an_image_runs_commands_and_holds_files() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let envd = guest.envd().as_user(Some("user"));
    let mut exec = Exec::shell("echo $WORD $(id -un) $PWD; echo B >&2; exit 3");
    exec.env.insert("WORD".into(), "A".into());
    exec.cwd = Some("/etc".into());
    let output = envd.run(&exec).await.unwrap();
    assert_eq!(str::from_utf8(&output.stdout), Ok("A user /etc\n"));
    assert_eq!((&output.stderr[..], output.exit.code), (&b"B\n"[..], 3));

    let bytes: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    envd.write_file("new/bytes", bytes.clone()).await.unwrap();
    guest.sh(drop_caches()).await;
    assert!(envd.read_file("/home/user/new/bytes").await.unwrap() == bytes);
    let free_kib: u64 = guest.sh("df -Pk / | awk 'END { print $4 }'").await.parse().unwrap();
    assert!(free_kib >= 10 << 20, "only {free_kib} KiB are free");
}

#[tokio::test]
async fn fork_children_share_a_past_but_no_future_and_leave_nothing_behind() {
    // Namespaces made ahead of need could not be told from ones left behind.
    let node = Node::with_config("network.pool = 0").await;
    let before = Footprint::of(&node);
    let parent = node.sandbox().await;
    let counter = Counter::start(&parent).await;
    assert_eq!(counter.next(&parent).await, 1);
    parent.sh("echo synced >/synced; sync; echo unsynced >/file").await;

    let mut family = parent.fork(2).await;
    family.push(parent);
    assert_eq!(node.machines().len(), 3);
    let mut random = HashSet::new();
    for guest in &family {
        assert!(random.insert(guest.sh("od -An -N16 -tx8 /dev/urandom").await));
        assert_clock_is_right(guest).await;
        assert_eq!(counter.next(guest).await, 2);
        guest.sh(&format!("echo $E2B_SANDBOX_ID >>/file; {}", drop_caches())).await;
    }
    for guest in &family {
        assert_eq!(
            guest.sh("cat /synced /file").await,
            format!("synced\nunsynced\n{}", guest.id())
        );
    }

    assert_ne!(Footprint::of(&node), before);
    family[0].pause().await;
    for guest in &family {
        guest.kill().await;
    }
    // Files are deleted in the background, and a RAM image stays open a while for its next user.
    let start = Instant::now();
    while Footprint::of(&node) != before && start.elapsed() < PATIENCE {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    assert_eq!(Footprint::of(&node), before);
    only_spare_devices_are_left_and_the_next_disk_gets_one(&node).await;
}

async fn only_spare_devices_are_left_and_the_next_disk_gets_one(node: &Node) {
    let metric = async |name: &str| {
        let all = node.client().prometheus().await.unwrap();
        all.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<usize>().ok()).unwrap()
    };
    let open = || {
        let folders = node.processes().into_iter().filter_map(|p| fs::read_dir(p.proc("fd")).ok());
        let files = folders.flatten().flatten().filter_map(|fd| fs::read_link(fd.path()).ok());
        files.filter(|file| file.to_string_lossy().starts_with("/dev/ublkc")).count()
    };
    until("all devices are spare", async || metric("ortet_pooled_ublk_devices").await == open())
        .await;
    if setting("ORTET_TEST_FRONTEND", "auto") == "ublk" {
        let hits = metric("ortet_ublk_pool_hits_total").await;
        assert_eq!(node.sandbox().await.sh("test -e /synced || echo new").await, "new");
        assert_eq!(metric("ortet_ublk_pool_hits_total").await, hits + 1);
    }
}

#[tokio::test]
async fn a_pause_and_a_snapshot_outlive_the_vm_and_the_node() {
    let mut node = Node::start().await;
    let source = node.sandbox().await;
    let counter = Counter::start(&source).await;
    assert_eq!(counter.next(&source).await, 1);
    source.pause().await;
    assert_eq!(source.state().await, SandboxState::Paused);
    until("the VMM is gone", async || node.machines().is_empty()).await;
    source.resume().await;
    assert_eq!(counter.next(&source).await, 2);

    source.sh("echo kept >/file").await;
    source.snapshot(Some("saved")).await;
    assert_eq!(counter.next(&source).await, 3);
    source.kill().await;
    node.stop(Stop::PauseSandboxes).await;
    node.serve().await;

    let clone = node.sandbox_from("saved").await;
    assert_clock_is_right(&clone).await;
    assert_eq!(counter.next(&clone).await, 3);
    assert_eq!(clone.sh("cat /file").await, "kept");
}

/// What a node holds on the host.
#[derive(Debug, PartialEq)]
struct Footprint {
    programs: Vec<String>,
    mounts: Vec<PathBuf>,
    /// Open namespaces, taps and files that have been deleted.
    handles: BTreeSet<String>,
    /// All in its data directory, the images on the storage daemon's mount included. Histories are
    /// left out, since they are meant to outlive their sandboxes.
    files: BTreeSet<PathBuf>,
}

impl Footprint {
    fn of(node: &Node) -> Self {
        let processes = node.processes();
        let descriptors =
            processes.iter().filter_map(|p| fs::read_dir(p.proc("fd")).ok()).flatten().flatten();
        let handles = descriptors
            .filter_map(|fd| Some(fs::read_link(fd.path()).ok()?.display().to_string()))
            .filter(|to| {
                ["net:", "mnt:", "/dev/net/", "(deleted)"].iter().any(|kind| to.contains(kind))
            });
        let mut files = BTreeSet::new();
        list(&node.data_dir(), &mut files);
        files.retain(|path| !path.starts_with(node.data_dir().join("history")));
        Self {
            handles: handles.collect(),
            programs: processes.into_iter().map(|process| process.program).collect(),
            mounts: node.mounts(),
            files,
        }
    }
}

fn list(folder: &Path, files: &mut BTreeSet<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        list(&entry.path(), files);
        files.insert(entry.path());
    }
}
