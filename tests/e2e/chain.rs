//! No write is lost along a chain of forks. This module also runs in the nested host.

use std::fs;

use ortet_api::{SandboxOptions, SnapshotRequest};

use crate::harness::{Guest, Node, TEMPLATE, in_time, needs_vm, until};

/// `/dev/shm` is RAM. The disk is read past the guest's cache, which a snapshot would hold too.
const CHECKSUMS: &str = "md5sum /dev/shm/*; dd if=/on-disk bs=1M iflag=direct status=none | md5sum";
const BALLAST_MIB: u64 = 64;

/// Overwrites and zero-fills what earlier captures hold, and frees and allocates memory.
fn churn(round: u32) -> String {
    let (next, dd) = (round + 1, "dd bs=128k status=none conv=notrunc");
    format!(
        "set -e
         for file in /dev/shm/kept /on-disk; do
             {dd} if=/dev/urandom of=$file seek={next} count=2
             {dd} if=/dev/zero of=$file seek={round} count=1
         done
         sync; rm -f /dev/shm/new*
         {dd} if=/dev/urandom of=/dev/shm/new-random{round} count=4
         {dd} if=/dev/zero of=/dev/shm/new-zeros{round} count=16"
    )
}

/// Changes the guest, forks it, checks the child, and goes on with the child alone.
async fn next_generation(parent: Guest, round: u32) -> Guest {
    let expected = parent.sh(&format!("{}\n{CHECKSUMS}", churn(round))).await;
    let child = parent.fork(1).await.remove(0);
    parent.sh(&churn(round + 1)).await;
    parent.kill().await;
    assert_eq!(child.sh(CHECKSUMS).await, expected, "in round {round}");
    child
}

/// Has a capture fail after it has taken the written pages from the VMM.
async fn fail_a_capture(node: &Node, guest: &Guest) {
    let (layers, away) = (node.data_dir().join("layers"), node.path("layers-away"));
    fs::rename(&layers, &away).unwrap();
    let request = SnapshotRequest { name: None, memory: None };
    let outcome = in_time("a snapshot", node.client().snapshot(guest.id(), &request)).await;
    fs::rename(&away, &layers).unwrap();
    assert!(outcome.is_err(), "a snapshot was stored with nowhere to put it");
}

/// Fills memory, has it captured, and frees it until the host has taken it back.
async fn lend_and_reclaim(node: &Node, guest: &Guest) {
    let private_mib = || {
        let [vmm] = &node.vmms()[..] else { panic!("not one VMM") };
        vmm.private_kib() / 1024
    };
    let fill = format!("dd if=/dev/zero of=/dev/shm/ballast bs=1M count={BALLAST_MIB}");
    guest.sh(&fill).await;
    guest.snapshot(None).await;
    let full = private_mib();
    guest.sh("rm /dev/shm/ballast").await;
    until("freed pages are reported", async || private_mib() < full - BALLAST_MIB / 4).await;
}

async fn a_chain_keeps_every_write(vcpus: u32) {
    let node = Node::start().await;
    let options = SandboxOptions { cpu_count: Some(vcpus), ..SandboxOptions::default() };
    let mut guest = Guest::create(node.client(), TEMPLATE, options).await;
    assert_eq!(guest.sh("nproc").await, vcpus.to_string());
    guest = next_generation(guest, 0).await;

    guest.sh(&churn(4)).await;
    fail_a_capture(&node, &guest).await;
    guest = next_generation(guest, 8).await;

    if !needs_vm("it measures a VMM's memory") {
        lend_and_reclaim(&node, &guest).await;
    }
    next_generation(guest, 1).await.kill().await;
}

/// So much is stored straight from the running guest, which goes on writing to it meanwhile.
#[tokio::test]
async fn a_large_capture_of_a_guest_that_writes_on_is_whole_also_after_a_failed_one() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    // Each pass lengthens the seed, and checks that the file is as the last pass left it.
    let copies = "cat $(yes seed | head -n 12)";
    let fill = "head -c 65537 /dev/urandom | tee first >seed; cat $(yes seed | head -n 640) >big";
    guest.sh(&format!("cd /dev/shm; {fill}")).await;
    guest
        .spawn(&format!(
            "cd /dev/shm; {copies} >hot
             until test -e stop; do
                 {copies} | cmp - hot || echo torn >>result
                 echo >>seed; {copies} 1<>hot
             done; echo done >>result"
        ))
        .await;
    fail_a_capture(&node, &guest).await;
    let snapshot = guest.snapshot(None).await;
    assert!(snapshot.capture.unwrap().stored_bytes >= 40 << 20);
    guest.kill().await;

    let clone = node.sandbox_from(&snapshot.snapshot_id).await;
    let check = "cd /dev/shm; : >stop; until grep -qs done result; do sleep 0.05; done; cat result
                 cat $(yes first | head -n 640) | cmp - big";
    assert_eq!(clone.sh(check).await, "done");
}

#[tokio::test]
async fn a_chain_of_forks_with_one_vcpu_keeps_every_write() {
    a_chain_keeps_every_write(1).await;
}

#[tokio::test]
async fn a_chain_of_forks_with_two_vcpus_keeps_every_write() {
    a_chain_keeps_every_write(2).await;
}
