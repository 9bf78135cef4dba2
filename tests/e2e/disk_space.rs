//! A node whose disk fills up, and is emptied again.

use std::io::Write;

use ortet_api::client::{Client, Exec};
use ortet_api::{ForkRequest, PauseRequest, SandboxOptions, SandboxState};
use reqwest::Method;
use serde_json::json;

use crate::harness::{Ballast, Guest, Node, TEMPLATE, in_time, until};

const MIB: u64 = 1 << 20;

async fn small_node() -> (Node, Ballast) {
    let mut node = Node::start().await;
    let ballast = node.move_to_small_disk(768).await;
    (node, ballast)
}

async fn until_it_waits(guest: &Guest) {
    until("its writes wait", async || guest.last_event().await == "disk_wait unknown").await;
}

#[tokio::test]
async fn the_largest_writer_waits_for_room_and_no_guest_loses_a_write() {
    let (node, ballast) = small_node().await;
    let (writer, neighbour) = tokio::join!(node.sandbox(), node.sandbox());
    // The reserve is 64 MiB, which leaves 16.
    ballast.leave_free(80 * MIB);
    let script = "head -c 1048576 /dev/urandom >/dev/shm/seed
        cat $(yes /dev/shm/seed | head -48) | dd of=/large bs=1M iflag=fullblock oflag=direct &&
        cat $(yes /dev/shm/seed | head -48) | cmp - /large && echo whole >/done";
    writer.spawn(script).await;
    until_it_waits(&writer).await;

    neighbour.envd().write_file("/upload", "the neighbour's").await.unwrap();
    let read = "sync; dd if=/upload iflag=direct status=none";
    assert_eq!(neighbour.sh(read).await, "the neighbour's");
    let refusal = node.client().fork(neighbour.id(), &ForkRequest::default()).await.unwrap_err();
    assert!(refusal.status() == Some(429) && refusal.to_string().contains("64 reserved"));
    neighbour.assert_untouched().await;
    let metrics = node.client().prometheus().await.unwrap();
    assert!(metrics.contains(&format!("ortet_disk_reserve_bytes {}", 64 * MIB)));

    // The reserve is there for this.
    writer.pause().await;
    ballast.empty();
    writer.resume().await;
    let done =
        "while pidof dd cmp cat >/dev/null || ! test -s /done; do sleep 0.1; done; cat /done";
    assert_eq!(writer.sh(done).await, "whole");
    assert!(writer.events().await.iter().all(|event| !event.ends_with("platform")));
    tokio::join!(writer.kill(), neighbour.kill());
    node.leave_disk().await;
}

#[tokio::test]
async fn a_pause_on_a_full_volume_fails_and_loses_nothing() {
    let (node, Ballast(mut ballast)) = small_node().await;
    let (guest, writer) = tokio::join!(node.sandbox(), node.sandbox());
    let sum = guest.sh("head -c 2000000 /dev/urandom | tee /dev/shm/work | md5sum; sync").await;
    while ballast.write_all(&[1; 1 << 16]).is_ok() {}
    let pause = async || {
        let error = node.client().pause(guest.id(), &PauseRequest::default()).await.unwrap_err();
        assert!(error.to_string().contains("No space left"), "{error}");
        assert_eq!(guest.state().await, SandboxState::Running);
        assert_eq!(guest.sh("echo thawed").await, "thawed");
        assert!(guest.events().await.contains(&"storage_error platform".into()));
    };
    pause().await;

    // A guest whose write waits can still be deleted.
    let write = Exec::shell("dd if=/dev/urandom of=/file bs=1M count=2 oflag=direct");
    let _writing = in_time("a command", writer.envd().start(&write)).await.unwrap();
    until_it_waits(&writer).await;
    writer.kill().await;
    assert_eq!(writer.last_event().await, "killed client");

    // With a little room the capture begins, and its pages must be in the next.
    while ballast.write_all(&[1; 1 << 16]).is_ok() {}
    ballast.set_len(ballast.metadata().unwrap().len() - 3 * MIB / 2).unwrap();
    pause().await;
    ballast.set_len(0).unwrap();
    guest.pause().await;
    guest.resume().await;
    assert_eq!(guest.sh("md5sum </dev/shm/work").await, sum);
    guest.kill().await;
    node.leave_disk().await;
}

#[tokio::test]
async fn a_quota_counts_what_a_running_sandbox_has_written() {
    let node = Node::with_config("quotas.teams.red.storage_mb = 8").await;
    let (admin, template) = (node.key(), format!("/v2/templates/{TEMPLATE}"));
    node.call(&admin, Method::PATCH, &template, json!({"public": true})).await;
    let key = node.call(&admin, Method::POST, "/keys", json!({"team": "red"})).await.field("key");
    let client = Client::new(node.url(), &key).unwrap();
    let guest = Guest::create(client, TEMPLATE, SandboxOptions::default()).await;
    let build = async || node.call(&key, Method::POST, "/v3/templates", json!({"name": "a"})).await;
    assert_eq!(build().await.status, 202);

    guest.sh("yes | dd of=/file bs=1M count=9 iflag=fullblock conv=fsync").await;
    until("the quota is reached", async || build().await.status == 429).await;
    guest.kill().await;
    assert_eq!(build().await.status, 202);
}
