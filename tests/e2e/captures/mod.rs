//! No program notices a capture, and none runs in a clone before that is distinct.

use std::collections::BTreeSet;
use std::process::Command;

use ortet_api::client::{Event, Exec};
use ortet_api::{ForkRequest, SandboxOptions};

use crate::harness::{Guest, Node, TEMPLATE, in_time, needs_vm, until};

/// Gives the pid once the program has printed something.
async fn start(guest: &Guest, program: &str, arguments: &[&str]) -> u32 {
    let mut process = guest.envd().start(&Exec::new(program, arguments)).await.unwrap();
    let first = in_time(program, process.next()).await.unwrap();
    assert!(matches!(first, Event::Output { .. }), "{first:?}");
    process.pid()
}

/// All that a process has printed when it ends.
async fn lines(guest: &Guest, pid: u32) -> BTreeSet<String> {
    let output = guest.envd().attach(pid, 0).await.unwrap().output();
    let output = in_time("a program's end", output).await.unwrap();
    assert_eq!(output.exit.code, 0, "{output:?}");
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

#[tokio::test]
async fn calls_that_wait_through_captures_return_what_they_do_on_the_host() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    let program = parent.install(&node, "waits", include_str!("waits.c")).await;
    let on_host = Command::new(program).arg("/").output().unwrap();
    assert!(on_host.status.success(), "{on_host:?}");
    let mut expected: BTreeSet<_> =
        String::from_utf8(on_host.stdout).unwrap().lines().map(str::to_owned).collect();
    let mut arguments = vec!["/go"];
    if !needs_vm("root in a container cannot mount") {
        arguments.push("/fuse");
        expected.insert("open(data, O_RDONLY): -1 No medium found".into());
    }

    let pid = start(&parent, "/waits", &arguments).await;
    let child = parent.fork(1).await.remove(0);
    let from_snapshot = node.sandbox_from(&parent.snapshot(None).await.snapshot_id).await;
    let disk_only = ForkRequest { memory: Some(false), ..ForkRequest::default() };
    assert!(node.client().fork(parent.id(), &disk_only).await.unwrap()[0].sandbox.is_some());
    parent.pause().await;
    parent.resume().await;
    for guest in [parent, child, from_snapshot] {
        guest.sh("touch /go").await;
        assert_eq!(lines(&guest, pid).await, expected);
    }
}

#[tokio::test]
async fn a_connection_that_is_made_while_its_call_is_interrupted_is_no_error() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    let program = parent.install(&node, "connect", include_str!("connect.c")).await;
    let on_host = Command::new(program).arg("/").output().unwrap().stdout;
    let on_host = String::from_utf8(on_host).unwrap();

    let pid = start(&parent, "/connect", &["/go"]).await;
    let child = parent.fork(1).await.remove(0);
    let grandchild = child.fork(1).await.remove(0);
    for guest in [parent, child, grandchild] {
        guest.sh("touch /go").await;
        assert_eq!(lines(&guest, pid).await, on_host.lines().map(str::to_owned).collect());
    }
}

#[tokio::test]
async fn a_timeout_neither_ends_early_nor_starts_over_however_often_it_is_captured() {
    let node = Node::start().await;
    let mut guest = node.sandbox().await;
    let program = guest.install(&node, "timeouts", include_str!("timeouts.c")).await;
    let on_host = Command::new(program).current_dir(node.path("")).output().unwrap().stdout;
    let on_host = String::from_utf8(on_host).unwrap();

    let pid = start(&guest, "/timeouts", &[]).await;
    until("every call has ended", async || {
        let child = guest.fork(1).await.remove(0);
        std::mem::replace(&mut guest, child).kill().await;
        // As another user, which changes the agent that starts the command.
        let as_user = guest.envd().as_user(Some("user"));
        assert_eq!(as_user.run(&Exec::shell("sleep 0.2")).await.unwrap().exit.code, 0);
        guest.sh("ls").await.contains("done")
    })
    .await;
    assert_eq!(lines(&guest, pid).await, on_host.lines().map(str::to_owned).collect());
}

#[tokio::test]
async fn a_lock_on_a_mapped_file_is_held_in_every_descendant() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    parent.install(&node, "locks", include_str!("locks.c")).await;
    let pid = start(&parent, "/locks", &[]).await;
    let child = parent.fork(1).await.remove(0);
    child.pause().await;
    child.resume().await;
    for guest in [parent, child] {
        guest.expect(&[(&format!("/locks ask; kill {pid}"), "1 120 8")]).await;
    }
}

/// A process that ran between a restore and the setting of the clock, which follows the reseed,
/// would have counted on. How far would differ from one clone to the next.
#[tokio::test]
async fn no_process_runs_between_a_restore_and_its_reseed_though_every_cpu_is_busy() {
    if needs_vm("a container's clock and randomness are the host's") {
        return;
    }
    let node = Node::with_config("sandbox = { pool_size = 1, pool_idle_seconds = 3600 }").await;
    let client = node.client();
    let metric = async |line: &str| client.prometheus().await.unwrap().lines().any(|it| it == line);
    for (round, priority) in (1..).zip(["0", "99"]) {
        let two_cpus = SandboxOptions { cpu_count: Some(2), ..SandboxOptions::default() };
        let source = Guest::create(node.client(), TEMPLATE, two_cpus).await;
        source.install(&node, "busy", include_str!("busy.c")).await;
        let pid = start(&source, "/busy", &[priority]).await;
        source.pause().await;
        let snapshot = source.snapshot(None).await.snapshot_id;

        let (mut counts, mut randomness) = (BTreeSet::new(), BTreeSet::new());
        let mut hear = async |clone: Guest| {
            for (count, random) in lines(&clone, pid).await.iter().flat_map(|it| it.split_once(' '))
            {
                counts.insert(count.to_owned());
                randomness.insert(random.to_owned());
            }
            // The hold has left nothing behind.
            let policies = "cut -d' ' -f41 /proc/1/stat /proc/self/stat | xargs";
            assert_eq!(clone.sh(policies).await, "0 0");
            clone.kill().await;
        };
        for number in 0..4 {
            if number == 3 {
                until("the pool is full", async || metric("ortet_pooled_sandboxes 1").await).await;
            }
            hear(node.sandbox_from(&snapshot).await).await;
        }
        let claims = r#"ortet_stage_seconds_count{operation="create",stage="claim"}"#;
        assert!(metric(&format!("{claims} {round}")).await);
        client.delete_template(&snapshot).await.unwrap();
        source.resume().await;
        hear(source).await;
        assert_eq!((counts.len(), randomness.len()), (2, 10), "{counts:?} {randomness:?}");
    }
}

#[tokio::test]
async fn a_disk_that_a_user_has_frozen_is_forked_and_stays_frozen() {
    if needs_vm("root in a container cannot freeze its disk") {
        return;
    }
    let node = Node::start().await;
    let parent = node.sandbox().await;
    parent.sh("echo answer >/file; fsfreeze --freeze /").await;
    let writer = parent.spawn("echo late >/file").await;
    let blocked = format!("until grep -q '^State:.D' /proc/{writer}/status; do sleep 0.1; done");
    parent.sh(&blocked).await;
    for memory in [false, true] {
        let request = ForkRequest { memory: Some(memory), ..ForkRequest::default() };
        let child = node.client().fork(parent.id(), &request).await.unwrap().remove(0);
        assert_eq!(
            Guest::of(node.client(), child.sandbox.unwrap()).sh("cat /file").await,
            "answer"
        );
    }
    parent.sh("fsfreeze --unfreeze /").await;
    lines(&parent, writer).await;
    assert_eq!(parent.sh("cat /file").await, "late");
}

#[tokio::test]
async fn a_paused_guest_that_is_woken_to_flush_its_disk_runs_no_process() {
    if needs_vm("a container is never woken to flush its disk") {
        return;
    }
    let node = Node::start().await;
    let parent = node.sandbox().await;
    parent.install(&node, "busy", include_str!("busy.c")).await;
    // The program prints again as soon as it runs after a restore.
    parent.spawn("exec /busy 0 >/printed").await;
    parent.sh("until [ -s /printed ]; do sleep 0.1; done").await;
    parent.pause().await;
    let disk_only = ForkRequest { memory: Some(false), ..ForkRequest::default() };
    let child = node.client().fork(parent.id(), &disk_only).await.unwrap().remove(0);
    assert_eq!(Guest::of(node.client(), child.sandbox.unwrap()).sh("cat /printed").await, "busy");
}
