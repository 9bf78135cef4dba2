//! Nothing is deleted unless somebody asked, and asking is easy.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use futures_util::stream;
use ortet_api::{ConnectRequest, ForkRequest, PauseMode, PauseRequest, SandboxQuery, SandboxState};
use serde_json::json;

use crate::harness::{Guest, Node, Stop, needs_vm};

pub(crate) fn layers(node: &Node) -> HashSet<PathBuf> {
    let files = fs::read_dir(node.data_dir().join("layers")).unwrap().flatten();
    files.map(|file| file.path()).filter(|path| path.is_file()).collect()
}

#[tokio::test]
async fn what_has_lost_a_layer_is_unavailable_until_that_is_back() {
    let mut node = Node::start().await;
    let (guest, before) = (node.sandbox().await, layers(&node));
    guest.sh("echo work | tee /on-disk >/dev/shm/in-ram; sync").await;
    // A container's captures share only their disks' layers.
    node.cli(&["snapshot", "create", guest.id(), "--disk-only"]).await.ok();
    let shared = layers(&node).difference(&before).next().unwrap().clone();
    let snapshot = guest.snapshot(None).await.snapshot_id;
    guest.pause().await;
    node.stop(Stop::PauseSandboxes).await;
    fs::rename(&shared, node.path("away")).unwrap();
    let others = layers(&node);
    node.serve().await;

    let (client, name) = (node.client(), shared.file_name().unwrap().to_str().unwrap());
    let unavailable = async || client.sandbox(guest.id()).await.unwrap().listed.unavailable;
    assert!(unavailable().await.unwrap().contains(name));
    let refusal = client.connect(guest.id(), &ConnectRequest::default()).await.unwrap_err();
    assert!(refusal.to_string().contains(name), "{refusal}");
    assert!(node.cli(&["fsck"]).await.stdout.contains(name));
    assert!(layers(&node).is_superset(&others));

    fs::rename(node.path("away"), &shared).unwrap();
    assert_eq!(unavailable().await, None);
    guest.resume().await;
    for guest in [guest, node.sandbox_from(&snapshot).await] {
        assert_eq!(guest.sh("cat /on-disk /dev/shm/in-ram").await, "work\nwork");
    }
}

#[tokio::test]
async fn a_pause_is_read_as_it_is_and_counted_by_df_and_rm_selects_by_state_age_and_label() {
    let node = Node::start().await;
    let labelled = json!({"metadata": {"job": "7"}});
    let (running, paused) = tokio::join!(node.sandbox(), node.sandbox_with(labelled));
    let snapshot = paused.snapshot(None).await.snapshot_id;
    paused.sh("echo unsynced >/root/note; echo in-ram >/dev/shm/note").await;
    paused.pause().await;
    let (id, before) = (paused.id(), node.client().sandbox(paused.id()).await.unwrap());
    for (path, content) in [("note", "unsynced\n"), ("/dev/shm/note", "in-ram\n")] {
        if path != "note" && needs_vm("a paused container is read from its disks alone") {
            continue;
        }
        node.cli(&["download", id, path]).await.ok();
        assert_eq!(fs::read_to_string(node.path("note")).unwrap(), content);
    }
    node.cli(&["download", id, "/missing"]).await.failed_with("/missing");
    assert_eq!((node.client().sandbox(id).await.unwrap(), node.machines().len()), (before, 1));
    let refusal = paused.envd().read_file("note").await.unwrap_err().to_string();
    assert!(refusal.contains("was not found: it is paused; connect"), "{refusal}");

    let reclaimable = async |kind: &str| {
        let mut lines = node.client().storage().await.unwrap().into_iter();
        lines.find(|it| it.place == "reclaimable" && it.what.starts_with(kind)).unwrap().bytes
    };
    // The two share the snapshot's layers, so deleting either alone frees none of those.
    assert!(reclaimable("paused").await > 0);
    if !needs_vm("every dump holds all of a container's memory") {
        assert_eq!(reclaimable("snapshots").await, 0);
    }
    let rm = async |args: &[&str]| node.cli(&[&["rm"], args].concat()).await.ok();
    assert_eq!(rm(&["--state=paused", "--dry-run"]).await, paused.id());
    assert_eq!(rm(&["--state=running", "--older-than=0", "--dry-run"]).await, running.id());
    assert_eq!(rm(&["--older-than=7d", "--dry-run"]).await, "");
    node.cli(&["rm", "--dry-run"]).await.failed_with("required");

    rm(&["--state=paused"]).await;
    assert!(reclaimable("paused").await == 0 && reclaimable("snapshots").await > 0);
    node.cli(&["resume", id]).await.failed_with("(it was deleted)");
    assert!(node.cli(&["snapshot", "ls", "-q"]).await.ok().contains(&snapshot));
    rm(&["--metadata=job=8", "--descendants"]).await;
    assert!(node.cli(&["snapshot", "ls", "-q"]).await.ok().contains(&snapshot));
    rm(&["--metadata=job=7", "--descendants"]).await;
    assert_eq!(node.cli(&["snapshot", "ls", "-q"]).await.ok(), "");
    assert_eq!(node.client().sandboxes(&SandboxQuery::default()).await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_overwrite_that_fails_leaves_the_old_file() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let envd = guest.envd();
    // This leaves /dev/shm room for 1 MiB.
    let free_kib = "$(df -Pk /dev/shm | awk 'END { print $4 }')";
    guest.sh(&format!("fallocate -l $(({free_kib} - 1024))K /dev/shm/ballast")).await;
    guest
        .sh("mkdir /dev/shm/small; ln -s /dev/shm/small /; echo old | tee /file >/small/file")
        .await;
    guest.sh("chown 1000:42 /file; chmod 640 /file; ln /file /link").await;
    let broken = stream::iter([Ok(vec![b'n'; 2 << 20]), Err(std::io::Error::other("it broke"))]);
    envd.write_file("/file", reqwest::Body::wrap_stream(broken)).await.unwrap_err();
    envd.write_file("/small/file", vec![b'n'; 2 << 20]).await.unwrap_err();
    fs::write(node.path("large"), vec![b'n'; 2 << 20]).unwrap();
    node.cli(&["upload", guest.id(), "large", "/small/file"]).await.failed_with("No space left");
    guest.expect(&[("cat /file /small/file", "old old"), ("ls -A /small/", "file")]).await;
    assert_eq!(guest.sh("stat -c '%u %g %a %h' /file").await, "1000 42 640 2");
    envd.write_file("/file", b"new".to_vec()).await.unwrap();
    guest.expect(&[("cat /link", "new"), ("stat -c '%a %h' /file", "640 2")]).await;
}

#[tokio::test]
async fn a_disk_only_capture_keeps_unsynced_files_in_a_mounted_image_or_else_the_ram() {
    if needs_vm("root in a container cannot mount") {
        return;
    }
    let config = "sandbox = { agent_timeout_seconds = 3, boot_timeout_seconds = 3 }";
    let mut node = Node::start().await;
    let guest = node.sandbox().await;
    let mut mkfs = Command::new("mkfs.ext4");
    assert!(mkfs.arg("-q").arg(node.path("image")).arg("4M").output().unwrap().status.success());
    guest.envd().write_file("/image", fs::read(node.path("image")).unwrap()).await.unwrap();
    let mount = "mkdir -p /inner; mount -t ext4 -o loop /image /inner";
    guest.sh(&format!("{mount} && echo answer >/inner/file")).await;
    let request = ForkRequest { memory: Some(false), timeout: Some(3600), ..Default::default() };
    let child = node.client().fork(guest.id(), &request).await.unwrap().remove(0).sandbox.unwrap();
    let child = Guest::of(node.client(), child);
    assert_eq!(child.sh(&format!("{mount} && cat /inner/file")).await, "answer");
    child.sh("echo later >/inner/file").await;
    let request = PauseRequest { memory: Some(false), ..PauseRequest::default() };
    node.client().pause(child.id(), &request).await.unwrap();
    child.resume().await;
    assert_eq!(child.sh(&format!("{mount} && cat /inner/file")).await, "later");
    child.kill().await;

    // With its network cards gone, the guest cannot be asked to flush.
    node.configure(config);
    node.restart().await;
    guest.unplug(&node).await;
    node.client().pause(guest.id(), &request).await.unwrap();
    let paused = node.client().sandbox(guest.id()).await.unwrap();
    assert_eq!(paused.listed.state, SandboxState::Paused);
    assert_eq!(paused.pause_mode, Some(PauseMode::Full));
}

#[tokio::test]
async fn the_drain_at_shutdown_needs_no_address_or_key() {
    let mut node = Node::start().await;
    let guest = node.sandbox().await;
    guest.sh("echo work >/dev/shm/file").await;
    let unit = include_str!("../../dist/ortet-drain.service");
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStop=/bin/sh -c ")).unwrap();
    // A stand-in for systemd, which would also reap the server.
    let systemctl = format!("systemctl() {{ echo {}; }}; ", node.server_pid());
    let script = systemctl + &line.trim_matches('\'').replace("$$", "$");
    let mut stop = tokio::process::Command::new("sh").args(["-c", &script]).spawn().unwrap();
    node.until_stopped(Stop::PauseSandboxes).await;
    assert!(stop.wait().await.unwrap().success());

    node.serve().await;
    assert_eq!(guest.state().await, SandboxState::Paused);
    guest.resume().await;
    assert_eq!(guest.sh("cat /dev/shm/file").await, "work");
}
