//! Power cuts.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use reqwest::Method;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Signal, kill_process};

use crate::harness::{Fault, Guest, Image, Node, ObjectStore, Stop, TEMPLATE, until};

const CHECK: &str = "cat /unsynced /dev/shm/in-ram | xargs";

/// Only the nested host can run this. It kills the machine when the test asks for that, and runs the
/// test again on the disk as it was left.
#[tokio::test]
async fn what_was_acknowledged_survives_a_power_cut() {
    let Some(disk) = std::env::var_os("ORTET_TEST_KEPT_DISK").map(PathBuf::from) else {
        let skipped = "SKIPPED: a power cut, which `cargo xtask nested` tests";
        return writeln!(std::io::stderr(), "{skipped}").unwrap();
    };
    let (node, note) = (Node::in_folder(&disk.join("data")).await, disk.join("sandbox.json"));
    if let Ok(info) = fs::read(&note) {
        let guest = Guest::of(node.client(), serde_json::from_slice(&info).unwrap());
        guest.resume().await;
        assert_eq!(guest.sh(CHECK).await, "1 2 1 2");
        assert_eq!(node.sandbox_from("kept").await.sh(CHECK).await, "1 1");
        return;
    }
    node.pull(&Image::busybox(), TEMPLATE).await;
    let guest = node.sandbox().await;
    fs::write(&note, serde_json::to_vec(&guest.info).unwrap()).unwrap();
    File::open(note).unwrap().sync_all().unwrap();
    guest.sh("echo 1 | tee /unsynced >/dev/shm/in-ram").await;
    guest.snapshot(Some("kept")).await;
    guest.sh("echo 2 | tee -a /unsynced >>/dev/shm/in-ram").await;
    guest.pause().await;
    writeln!(std::io::stderr(), "\ncut the power").unwrap();
    std::future::pending().await
}

/// The node's disk is a loop device. A copy of its file has only what the filesystem has flushed.
#[tokio::test]
async fn a_pause_outlives_a_power_cut_just_after_a_resume_has_withdrawn_it() {
    let Some(store) = ObjectStore::start().await else { return };
    if !Path::new("/dev/loop-control").exists() {
        let skipped = "SKIPPED: a power cut during a resume, which needs loop devices";
        return writeln!(std::io::stderr(), "{skipped}").unwrap();
    }
    let mut node = Node::with_config(&store.config()).await;
    let folder = node.path("");
    let sh = |script: &str| {
        assert!(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
    };
    node.move_to(|_| sh("mkfs.ext4 -q disk 1G >/dev/null; mount -o loop,commit=600 disk data"))
        .await;
    let guest = node.sandbox().await;
    let pid = guest.spawn("exec sleep 100000").await;
    guest.pause().await;
    let published = async || node.client().sandbox(guest.id()).await.unwrap().published;
    until("the pause is published", async || published().await == Some(true)).await;
    sh("sync -f data");

    store.traffic.set_fault(Some(Fault::SilenceAfter("PUT /snapshots/records/sandboxes/")));
    let resume = node.http(Method::POST, &format!("/sandboxes/{}/resume", guest.id()));
    tokio::spawn(resume.header("x-api-key", node.key()).send());
    until("the record is withdrawn", async || store.traffic.fault() == Some(Fault::Silence)).await;
    node.stop(Stop::Crash).await;
    sh("cp --sparse=always disk cut");
    until("all of the node's processes end", async || {
        let left = node.processes();
        left.iter().for_each(|process| _ = kill_process(process.pid, Signal::KILL));
        left.is_empty()
    })
    .await;
    unmount(node.data_dir(), UnmountFlags::DETACH).unwrap();
    sh("mount -o loop cut data");
    store.traffic.set_fault(None);

    node.serve().await;
    guest.resume().await;
    guest.sh(&format!("kill -0 {pid}")).await;
    guest.kill().await;
    node.leave_disk().await;
}
