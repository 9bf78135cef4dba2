//! Every failure has an event, with the right blame.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use futures_util::future::join_all;
use ortet_api::client::Exec;
use ortet_api::{ConnectRequest, ForkRequest, PauseRequest, SandboxOptions, SandboxState};

use crate::harness::{Guest, Node, Stop, TEMPLATE, in_time, needs_vm};

fn disk_only() -> ForkRequest {
    ForkRequest { memory: Some(false), ..ForkRequest::default() }
}

#[tokio::test]
async fn a_guest_that_panics_keeps_its_disk_and_is_never_taken_for_a_paused_one() {
    if needs_vm("a container has no kernel of its own to crash") {
        return;
    }
    let node = Node::start().await;
    let client = node.client();
    let to_be_deleted = SandboxOptions { auto_pause: Some(false), ..SandboxOptions::default() };
    let guest = Guest::create(node.client(), TEMPLATE, to_be_deleted).await;
    let (id, envd) = (guest.id(), guest.envd());
    let panic = Exec::shell("echo answer >/file; sync; echo c >/proc/sysrq-trigger");
    assert!(in_time("the command to break off", envd.run(&panic)).await.is_err());
    assert_eq!(guest.events().await[1..], ["guest_panic guest", "paused guest"]);

    let refusals = [
        envd.run(&Exec::shell("true")).await.unwrap_err(),
        client.connect(id, &ConnectRequest::default()).await.unwrap_err(),
        client.fork(id, &ForkRequest::default()).await.unwrap_err(),
        client.pause(id, &PauseRequest::default()).await.unwrap_err(),
    ];
    assert_eq!(refusals.each_ref().map(|it| it.status().unwrap()), [502, 409, 409, 503]);
    for refusal in refusals.map(|it| it.to_string()) {
        assert!(refusal.contains(&format!("ortet events {id}")), "{refusal}");
    }
    let child = client.fork(id, &disk_only()).await.unwrap().remove(0).sandbox.unwrap();
    assert_eq!(Guest::of(node.client(), child).sh("cat /file").await, "answer");
}

#[tokio::test]
async fn a_guest_that_wrecks_its_disk_or_hangs_is_blamed_for_the_requests_that_fail() {
    if needs_vm("a container has no block device to write to") {
        return;
    }
    let node = Node::start().await;
    let wrecked = node.sandbox().await;
    // ext4 would write its own copy of the superblock back, unless it is read-only.
    let wreck = "mount -o remount,ro /; dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync";
    wrecked.sh(wreck).await;
    let children = node.client().fork(wrecked.id(), &disk_only()).await;
    assert!(children.iter().flatten().all(|child| child.sandbox.is_none()), "{children:?}");
    assert_eq!(wrecked.events().await[1..], ["guest_error guest"]);
    drop(node);

    let node = Node::with_config("sandbox.agent_timeout_seconds = 5").await;
    let hung = node.sandbox().await;
    hung.unplug(&node).await;
    let strict = PauseRequest { require_healthy_guest: Some(true), ..PauseRequest::default() };
    let refusal = node.client().pause(hung.id(), &strict).await.unwrap_err();
    assert_eq!(refusal.status(), Some(503), "{refusal}");
    assert_eq!(hung.state().await, SandboxState::Running);
    assert_eq!(hung.last_event().await, "guest_error guest");
    hung.kill().await;
}

#[tokio::test]
async fn a_vmm_that_refuses_and_a_damaged_layer_are_the_platforms_each_by_its_kind() {
    let node = Node::start().await;
    let (client, guest) = (node.client(), node.sandbox().await);
    if !needs_vm("it is about VMMs") {
        let scratch = node.vmms()[0].proc("root/run");
        let usual = fs::metadata(&scratch).unwrap().permissions();
        fs::set_permissions(&scratch, Permissions::from_mode(0o500)).unwrap();
        let refusal = client.pause(guest.id(), &PauseRequest::default()).await.unwrap_err();
        assert_eq!(refusal.status(), Some(500), "{refusal}");
        assert_eq!(guest.last_event().await, "vmm_error platform");
        fs::set_permissions(&scratch, usual).unwrap();
    }
    let earlier = guest.events().await.len();

    let layers = || -> HashSet<PathBuf> {
        let files = fs::read_dir(node.data_dir().join("layers")).unwrap().flatten();
        files.map(|file| file.path()).filter(|path| path.is_file()).collect()
    };
    let before = layers();
    guest.pause().await;
    for layer in layers().difference(&before) {
        File::options().write(true).open(layer).unwrap().set_len(100).unwrap();
    }
    assert!(client.connect(guest.id(), &ConnectRequest::default()).await.is_err());
    for request in [ForkRequest::default(), disk_only()] {
        let children = client.fork(guest.id(), &request).await;
        assert!(children.iter().flatten().all(|child| child.sandbox.is_none()), "{children:?}");
    }
    assert_eq!(guest.events().await[earlier + 1..], ["storage_error platform"; 3]);
    let counted = r#"ortet_events_total{kind="storage_error",blame="platform"} 3"#;
    assert!(client.prometheus().await.unwrap().contains(counted));
}

#[tokio::test]
async fn a_restart_stop_or_drain_is_the_platforms_failure_only_where_it_cuts_a_connection() {
    let mut node = Node::start().await;
    let (busy, idle) = tokio::join!(node.sandbox(), node.sandbox());
    idle.sh("true").await;
    let ways = [Some(Stop::LeaveSandboxes), Some(Stop::Crash), Some(Stop::PauseSandboxes), None];
    for (cuts, way) in (1..).zip(ways) {
        let command = busy.envd().start(&Exec::shell("sleep 3600")).await.unwrap();
        match way {
            Some(way) => {
                node.stop(way).await;
                node.serve().await;
            }
            None => drop(node.client().drain().await.unwrap()),
        }
        assert!(in_time("the command to break off", command.output()).await.is_err());
        for (guest, expected) in [(&busy, cuts), (&idle, 0)] {
            let mut events = guest.events().await;
            events.retain(|event| !event.ends_with(" client"));
            assert_eq!(events, vec!["connections_cut platform"; expected]);
        }
        node.client().end_drain().await.unwrap();
        tokio::join!(busy.resume(), idle.resume());
    }
}

#[tokio::test]
async fn a_guest_that_is_slow_under_many_requests_is_not_taken_for_frozen() {
    let config = "sandbox = { frozen_after_seconds = 2, metrics_interval_seconds = 1 }";
    let node = Node::with_config(config).await;
    let guest = node.sandbox().await;
    let envd = guest.envd();
    guest.sh("head -c 200000 /dev/zero >/file").await;
    join_all((0..300).map(|_| guest.sh("true"))).await;
    for file in in_time("the downloads", join_all((0..300).map(|_| envd.read_file("/file")))).await
    {
        assert_eq!(file.unwrap().len(), 200_000);
    }
    guest.assert_untouched().await;
}
