//! What a sandbox survives, and who is blamed when it does not.

use futures_util::future::join_all;
use ortet_api::client::Exec;
use ortet_api::{
    ConnectRequest, ForkRequest, PauseRequest, SandboxEvent, SandboxQuery, SandboxState,
    SnapshotRequest,
};
use rustix::process::{Signal, kill_process};

use crate::harness::{Guest, Node, in_time, needs_vm, until};

/// Waits until the sandbox is gone, and gives its last event.
async fn ending(node: &Node, guest: &Guest) -> SandboxEvent {
    let client = node.client();
    let gone = async || client.sandbox(guest.id()).await.is_err_and(|e| e.status() == Some(404));
    until("the sandbox is gone", gone).await;
    client.events(guest.id()).await.unwrap().pop().unwrap()
}

/// Waits until the sandbox is paused for the end of its VM, and gives the event of that end.
async fn crash(node: &Node, guest: &Guest) -> SandboxEvent {
    until("the sandbox is paused", async || guest.state().await == SandboxState::Paused).await;
    node.client().events(guest.id()).await.unwrap().into_iter().nth_back(1).unwrap()
}

#[tokio::test]
async fn a_panic_is_the_guests_doing_and_a_killed_vmm_the_platforms() {
    let mut node = Node::start().await;
    let shot = node.sandbox().await;
    let vmm = node.machines()[0].pid;
    let wrecked = node.sandbox().await;
    let neighbour = node.sandbox().await;

    kill_process(vmm, Signal::KILL).unwrap();
    let event = crash(&node, &shot).await;
    assert_eq!((&*event.kind, &*event.blame), ("vmm_exit", "platform"), "{event:?}");

    if needs_vm("a container has no kernel of its own to crash") {
        return;
    }
    // A server that has adopted a VMM is not its parent, and must still tell how it ended.
    node.restart().await;
    let panic = Exec::shell("echo c >/proc/sysrq-trigger");
    assert!(in_time("the command to break off", wrecked.envd().run(&panic)).await.is_err());
    let event = crash(&node, &wrecked).await;
    assert_eq!((&*event.kind, &*event.blame), ("guest_panic", "guest"), "{event:?}");
    assert!(event.detail.contains("Kernel panic"), "{}", event.detail);

    // QEMU would end on these as it does when its guest powers off.
    for signal in [Signal::TERM, Signal::INT] {
        kill_process(node.machines()[0].pid, signal).unwrap();
    }
    neighbour.assert_untouched().await;
}

#[tokio::test]
async fn sandboxes_outlive_the_storage_worker_and_paused_ones_the_whole_daemon() {
    let node = Node::start().await;
    let (running, paused) = (node.sandbox().await, node.sandbox().await);
    paused.sh("echo work | tee /on-disk >/dev/shm/in-ram").await;
    paused.pause().await;

    let sum = running.sh("head -c 1048576 /dev/urandom | tee /file | md5sum; sync").await;
    node.kill_storage_worker().await;
    if Node::storage_rides_through() {
        let read = "dd if=/file bs=1M iflag=direct status=none | md5sum";
        assert_eq!(running.sh(read).await, sum);
        assert_eq!(running.fork(1).await[0].sh(read).await, sum);
        assert_eq!(running.last_event().await, "forked client");
        node.kill_storage_daemon().await;
    }
    let event = ending(&node, &running).await;
    assert_eq!((&*event.kind, &*event.blame), ("storage_error", "platform"), "{event:?}");

    paused.resume().await;
    assert_eq!(paused.sh("cat /on-disk /dev/shm/in-ram").await, "work\nwork");
}

#[tokio::test]
async fn a_frozen_guest_is_paused_with_its_files_and_a_stopped_vmm_is_ended() {
    if needs_vm("a container has no network card to unplug") {
        return;
    }
    let config = "sandbox = { frozen_after_seconds = 4, metrics_interval_seconds = 1 }";
    let node = Node::with_config(config).await;
    let stopped = node.sandbox().await;
    kill_process(node.machines()[0].pid, Signal::STOP).unwrap();
    let (frozen, neighbour) = (node.sandbox().await, node.sandbox().await);

    // With its network cards gone, it is as silent as a guest whose kernel hangs.
    let hang = "echo work >/file; sync; cd /sys/bus/virtio/drivers/virtio_net; \
                for card in virtio*; do echo $card >unbind; done; sleep 3600";
    assert!(
        in_time("the command to break off", frozen.envd().run(&Exec::shell(hang))).await.is_err()
    );
    assert_eq!(frozen.state().await, SandboxState::Paused);
    assert_eq!(frozen.events().await[1..], ["guest_frozen guest", "paused guest"]);
    let reboot = ConnectRequest { memory: Some(false), ..ConnectRequest::default() };
    let refusal = node.client().connect(frozen.id(), &reboot).await.unwrap_err();
    assert!(refusal.to_string().contains("acceptLoss"), "{refusal}");
    let reboot = ConnectRequest { accept_loss: Some(true), ..reboot };
    node.client().connect(frozen.id(), &reboot).await.unwrap();
    assert_eq!(frozen.sh("cat /file").await, "work");

    let event = crash(&node, &stopped).await;
    assert_eq!((&*event.kind, &*event.blame), ("vmm_exit", "platform"), "{event:?}");
    neighbour.assert_untouched().await;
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
    // A fork that was under way has its event once its children run.
    ending(&node, &guest).await;
    assert!(guest.events().await.contains(&"killed client".into()));
    for child in client.sandboxes(&SandboxQuery::default()).await.unwrap() {
        client.kill(&child.sandbox_id).await.unwrap();
    }
    assert!(node.machines().is_empty());
}
