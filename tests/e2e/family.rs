//! Relatives share the RAM that they have inherited, and each still reads its own. This module also
//! runs in the nested host.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use ortet_api::SandboxOptions;
use ortet_api::client::Client;
use reqwest::Method;
use serde_json::json;

use crate::harness::{Guest, Node, Process, needs_vm};

const PAGE: u64 = 4096;
const INHERITED_MIB: u64 = 4;
const CHECKSUMS: &str = "md5sum /dev/shm/*";

/// Gives one of 32 blocks of a file new contents, and zeroes the block after it.
fn change(generation: u32) -> String {
    let dd = "dd of=/dev/shm/changing bs=8k count=1 conv=notrunc status=none";
    let (first, second) = (generation % 32, (generation + 1) % 32);
    format!("{dd} if=/dev/urandom seek={first} && {dd} if=/dev/zero seek={second} && {CHECKSUMS}")
}

/// The host's page frames that a VMM has mapped from the files of its RAM, and that start with
/// `mark`.
fn frames(vmm: &Process, mark: &[u8; 8]) -> HashSet<u64> {
    let [pagemap, memory] = ["pagemap", "mem"].map(|name| File::open(vmm.proc(name)).unwrap());
    let maps = fs::read_to_string(vmm.proc("maps")).unwrap();
    let pages = maps.lines().filter(|line| line.contains(" /ram")).flat_map(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap() / PAGE);
        start..end
    });
    let frame = |page: u64| {
        let (mut entry, mut start) = ([0; 8], [0; 8]);
        pagemap.read_exact_at(&mut entry, page * 8).unwrap();
        let entry = u64::from_ne_bytes(entry);
        let is_present_and_a_files = entry >> 63 == 1 && (entry >> 61) & 1 == 1;
        is_present_and_a_files.then(|| memory.read_exact_at(&mut start, page * PAGE).unwrap())?;
        (start == *mark).then_some(entry & ((1 << 55) - 1))
    };
    pages.filter_map(frame).collect()
}

/// Takes a guest through forks, pauses and rollbacks, and checks its RAM after each.
async fn descend(node: &Node, mut guest: Guest, generations: u32) -> Guest {
    for generation in 0..generations {
        let expected = guest.sh(&change(generation)).await;
        match generation % 3 {
            0 => {
                let child = guest.fork(1).await.remove(0);
                std::mem::replace(&mut guest, child).kill().await;
            }
            1 => {
                guest.pause().await;
                guest.resume().await;
            }
            _ => {
                let snapshot = guest.snapshot(None).await.snapshot_id;
                guest.sh(&change(generation + 7)).await;
                node.client().rollback(guest.id(), &snapshot).await.unwrap();
            }
        }
        assert_eq!(guest.sh(CHECKSUMS).await, expected, "in generation {generation}");
    }
    guest
}

/// Two cousins, which have both read the file that their ancestor wrote.
async fn cousins(node: &Node, generations: u32) -> [Guest; 2] {
    let ancestor = node.sandbox().await;
    let fill = "dd of=/dev/shm/inherited bs=1M iflag=fullblock status=none";
    ancestor.sh(&format!("yes 1234567 | {fill} count={INHERITED_MIB}")).await;
    let first = ancestor.fork(1).await.remove(0);
    let second = ancestor.fork(1).await.remove(0);
    ancestor.kill().await;
    first.sh(CHECKSUMS).await;
    [first, descend(node, second, generations).await]
}

fn assert_shared(node: &Node) {
    let [one, other] = &node.vmms()[..] else { panic!("not two VMMs") };
    let [one, other] = [one, other].map(|vmm| frames(vmm, b"1234567\n"));
    let (shared, all) = (one.intersection(&other).count() as u64, (INHERITED_MIB << 20) / PAGE);
    assert!(shared >= all * 9 / 10, "they share {shared} of {all} pages");
}

#[tokio::test]
async fn cousins_share_the_pages_of_their_ancestor() {
    if needs_vm("containers share no memory") {
        return;
    }
    let node = Node::start().await;
    cousins(&node, 3).await;
    assert_shared(&node);
}

#[tokio::test]
async fn deep_stacks_stay_right_and_shared_through_merges_and_restarts() {
    if needs_vm("containers share no memory") {
        return;
    }
    let mut node = Node::start().await;
    let [_, mut guest] = cousins(&node, 0).await;
    // Only layers that no snapshot holds are merged, so these come first.
    for generation in 0..30 {
        let expected = guest.sh(&change(generation)).await;
        guest.pause().await;
        guest.resume().await;
        assert_eq!(guest.sh(CHECKSUMS).await, expected, "in generation {generation}");
    }
    for generation in 0..32 {
        guest.sh(&change(generation)).await;
        guest.snapshot(None).await;
    }
    guest = descend(&node, guest, 2).await;
    if Node::storage_rides_through() {
        node.kill_storage_worker().await;
    }
    node.restart().await;
    descend(&node, guest.on(&node), 1).await;
    assert_shared(&node);
}

#[tokio::test]
async fn another_teams_vmm_cannot_read_what_a_shared_snapshot_has_overwritten() {
    if needs_vm("it is about VMMs") {
        return;
    }
    let node = Node::start().await;
    let source = node.sandbox().await;
    source.snapshot(None).await;
    source.snapshot(Some("shared")).await;
    source.kill().await;
    node.cli(&["snapshot", "share", "shared", "--team=red", "--with-memory"]).await.ok();
    let key = node.call(&node.key(), Method::POST, "/keys", json!({"team": "red"})).await;
    let red = Client::new(node.url(), &key.field("key")).unwrap();
    let theirs = Guest::create(red, "shared", SandboxOptions::default()).await;
    let files = || {
        let [vmm] = &node.vmms()[..] else { panic!("not one VMM") };
        let path = |number: u32| vmm.proc(&format!("root/ram.0{number}"));
        (1..=9).filter(|number| fs::exists(path(*number)).unwrap()).count()
    };
    assert_eq!(files(), 0);
    theirs.pause().await;
    theirs.resume().await;
    assert_eq!(files(), 2, "the shared snapshot as one image, and the pause's own layer");
}
