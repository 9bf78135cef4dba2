//! What a sandbox survives, and who is blamed when it does not.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use futures_util::future::join_all;
use ortet_api::client::Exec;
use ortet_api::{
    ConnectRequest, ForkRequest, PauseRequest, SandboxEvent, SandboxQuery, SandboxState,
    SnapshotRequest,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Signal, kill_process};

use crate::harness::{Guest, Node, Process, Stop, in_time, until};

/// Waits until the sandbox is gone, and gives its last event.
async fn ending(node: &Node, guest: &Guest) -> SandboxEvent {
    let client = node.client();
    let gone = async || client.sandbox(guest.id()).await.is_err_and(|e| e.status() == Some(404));
    until("the sandbox is gone", gone).await;
    client.events(guest.id()).await.unwrap().pop().unwrap()
}

#[tokio::test]
async fn a_panic_is_the_guests_doing_and_a_killed_vmm_the_platforms() {
    let node = Node::start().await;
    let shot = node.sandbox().await;
    let vmm = node.vmms()[0].pid;
    let (wrecked, neighbour) = (node.sandbox().await, node.sandbox().await);

    kill_process(vmm, Signal::KILL).unwrap();
    let event = ending(&node, &shot).await;
    assert_eq!((&*event.kind, &*event.blame), ("vmm_exit", "platform"), "{event:?}");

    let panic = Exec::shell("echo c >/proc/sysrq-trigger");
    assert!(in_time("the command to break off", wrecked.envd().run(&panic)).await.is_err());
    let event = ending(&node, &wrecked).await;
    assert_eq!((&*event.kind, &*event.blame), ("guest_panic", "guest"), "{event:?}");
    assert!(event.detail.contains("Kernel panic"), "{}", event.detail);

    assert_eq!(neighbour.sh("echo alive").await, "alive");
}

#[tokio::test]
async fn a_killed_storage_daemon_ends_running_sandboxes_and_spares_paused_ones() {
    let node = Node::start().await;
    let (running, paused) = (node.sandbox().await, node.sandbox().await);
    paused.sh("echo work | tee /on-disk >/dev/shm/in-ram").await;
    paused.pause().await;

    let is_daemon = |process: &&Process| {
        fs::read(process.proc("cmdline")).is_ok_and(|line| line.starts_with(b"ortet\0blockd"))
    };
    kill_process(node.processes().iter().find(is_daemon).unwrap().pid, Signal::KILL).unwrap();
    assert_eq!(ending(&node, &running).await.blame, "platform");

    paused.resume().await;
    assert_eq!(paused.sh("cat /on-disk /dev/shm/in-ram").await, "work\nwork");
}

#[tokio::test]
async fn a_pause_on_a_full_volume_fails_and_loses_nothing() {
    let mut node = Node::start().await;
    node.stop(Stop::PauseSandboxes).await;
    let (data, moved) = (node.data_dir(), node.path("moved"));
    fs::rename(&data, &moved).unwrap();
    fs::create_dir(&data).unwrap();
    mount("tmpfs", &data, "tmpfs", MountFlags::empty(), c"size=512m").unwrap();
    let copy = Command::new("cp").arg("-aT").args([&moved, &data]).status().unwrap();
    assert!(copy.success());
    node.serve().await;

    let guest = node.sandbox().await;
    let sum = guest.sh("head -c 2000000 /dev/urandom | tee /dev/shm/work | md5sum; sync").await;
    let mut ballast = File::create(data.join("ballast")).unwrap();
    while ballast.write_all(&[1; 1 << 16]).is_ok() {}
    let error = node.client().pause(guest.id(), &PauseRequest::default()).await.unwrap_err();
    assert!(error.to_string().contains("No space left"), "{error}");
    assert_eq!(guest.state().await, SandboxState::Running);
    assert_eq!(guest.sh("echo thawed").await, "thawed");

    // The pages of the failed capture must be in the next.
    ballast.set_len(0).unwrap();
    guest.pause().await;
    guest.resume().await;
    assert_eq!(guest.sh("md5sum </dev/shm/work").await, sum);

    guest.kill().await;
    node.stop(Stop::PauseSandboxes).await;
    unmount(&data, UnmountFlags::DETACH).unwrap();
}

#[tokio::test]
async fn racing_requests_on_one_sandbox_get_only_valid_answers() {
    let node = Node::start().await;
    let (client, guest) = (node.client(), node.sandbox().await);
    let id = guest.id();
    guest.sh("echo work >/dev/shm/file").await;
    let request = async |which: usize| {
        let result = match which {
            0 => client.pause(id, &PauseRequest::default()).await,
            1 => client.connect(id, &ConnectRequest::default()).await.map(drop),
            2 => client.fork(id, &ForkRequest::default()).await.map(drop),
            3 => client.snapshot(id, &SnapshotRequest::default()).await.map(drop),
            4 => client.set_timeout(id, 3600).await,
            _ => client.kill(id).await,
        };
        result.err().map(|error| (error.status(), error.to_string()))
    };

    let answers = in_time("the first race", join_all((0..15).map(|n| request(n % 5)))).await;
    assert!(answers.iter().flatten().all(|(status, _)| *status == Some(409)), "{answers:?}");
    guest.resume().await;
    assert_eq!(guest.sh("cat /dev/shm/file").await, "work");

    let answers =
        in_time("the race with a delete", join_all((0..12).map(|n| request(n % 6)))).await;
    let valid = |(status, _): &(_, _)| matches!(status, Some(404 | 409));
    assert!(answers.iter().flatten().all(valid), "{answers:?}");
    assert_eq!(ending(&node, &guest).await.kind, "killed");
    for child in client.sandboxes(&SandboxQuery::default()).await.unwrap() {
        client.kill(&child.sandbox_id).await.unwrap();
    }
    assert!(node.vmms().is_empty());
}
