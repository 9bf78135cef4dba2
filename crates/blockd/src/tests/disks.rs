use rustix::fs::{FallocateFlags, fallocate};

use super::*;

pub(super) async fn a_seal_holds_what_was_written_before_the_cut(node: &Node) {
    let client = node.connect().await;
    let base = node.stack(1);
    let mut expected = node.content(&base);
    let path = client.open_disk("a", 0, &base, false).await.unwrap();
    let disk = open_rw(&path);

    // Nothing here is synced or aligned.
    disk.write_all_at(&vec![2; 3_000_000], 700_001).unwrap();
    expected[700_001..3_700_001].fill(2);
    let keep = FallocateFlags::KEEP_SIZE;
    fallocate(&disk, FallocateFlags::PUNCH_HOLE | keep, 512, 16384).unwrap();
    expected[512..16896].fill(0);
    fallocate(&disk, FallocateFlags::ZERO_RANGE | keep, 1 << 20, 8192).unwrap();
    expected[1 << 20..][..8192].fill(0);
    disk.write_all_at(b"last", 40_000).unwrap();
    expected[40_000..40_004].copy_from_slice(b"last");

    client.cut("a").await.unwrap();
    disk.write_all_at(b"later", 700_001).unwrap();
    disk.sync_all().unwrap();
    let sealed = client.seal("a").await.unwrap();
    assert_eq!((sealed.len(), sealed[0].0, sealed[0].1.layers.len()), (1, 0, 2));
    assert!(node.content(&sealed[0].1) == expected);

    expected[700_001..700_006].copy_from_slice(b"later");
    assert!(fs::read(&path).unwrap() == expected);
    assert!(disk.write_all_at(b"beyond", SIZE).is_err());
    drop(disk);
    client.release("a").await.unwrap();
    // A device is deleted later, and its number may go to a spare one.
    assert!(fs::read(&path).is_err());
}

pub(super) async fn clones_do_not_see_each_others_writes(node: &Node, count: u8) {
    let client = node.connect().await;
    let base = node.stack(255);
    let names: Vec<_> = (0..count).map(|n| n.to_string()).collect();
    let opens = names.iter().map(|name| client.open_disk(name, 0, &base, false));
    let paths = futures_util::future::try_join_all(opens).await.unwrap();
    std::thread::scope(|scope| {
        for (path, byte) in paths.iter().zip(0..) {
            scope.spawn(move || open_rw(path).write_all_at(&[byte; 5000], 0).unwrap());
        }
    });
    for (path, byte) in paths.iter().zip(0..) {
        assert_eq!(read(&open_rw(path), 4999, 2), [byte, 255]);
    }
    futures_util::future::try_join_all(names.iter().map(|name| client.release(name)))
        .await
        .unwrap();
    assert_eq!((entries(&node.path("mnt")), entries(&node.path("uppers"))), (0, 0));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", node.pids()[1])).unwrap();
    let mut open_files = descriptors.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    assert!(!open_files.any(|path| path.starts_with(node.layers.dir())));
}

#[tokio::test]
async fn a_seal_holds_what_was_written_to_a_file_before_the_cut() {
    a_seal_holds_what_was_written_before_the_cut(&Node::new(Frontend::Fuse)).await;
}

#[tokio::test]
async fn a_hundred_clones_are_separate_and_leave_nothing_behind() {
    clones_do_not_see_each_others_writes(&Node::new(Frontend::Fuse), 100).await;
}

#[tokio::test]
async fn only_a_disk_that_was_written_gets_a_layer() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let base = node.stack(1);
    let written = client.open_disk("a", 0, &base, false).await.unwrap();
    client.open_disk("a", 1, &base, false).await.unwrap();
    let read_only = client.open_disk("a", 2, &base, true).await.unwrap();
    assert!(File::options().write(true).open(read_only).is_err());

    // Two cuts without a seal between them, as after a capture that failed.
    for byte in [2, 3] {
        open_rw(&written).write_all_at(&[byte], byte.into()).unwrap();
        client.cut("a").await.unwrap();
    }
    let sealed = client.seal("a").await.unwrap();
    assert_eq!(node.content(&sealed[0].1)[..5], [1, 1, 2, 3, 1]);
    assert_eq!(sealed[1..], [(1, base.clone()), (2, base)]);
    client.cut("a").await.unwrap();
    assert_eq!(client.seal("a").await.unwrap(), sealed);
}

#[tokio::test]
async fn a_restack_keeps_what_is_not_sealed_yet() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let disk = open_rw(&client.open_disk("a", 0, &node.stack(1), false).await.unwrap());
    disk.write_all_at(&[2], 0).unwrap();
    let equal = node.stack(1);
    client.restack("a", 0, &equal).await.unwrap();
    assert_eq!(read(&disk, 0, 2), [2, 1]);
    client.cut("a").await.unwrap();
    assert_eq!(client.seal("a").await.unwrap()[0].1.layers[0], equal.layers[0]);
}

#[tokio::test]
async fn a_damaged_layer_is_an_error_for_the_guest() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let base = node.stack(1);
    open_rw(&base.layers[0].path_in(node.layers.dir())).write_all_at(&[0], 4096 + 100).unwrap();
    let disk = open_rw(&client.open_disk("a", 0, &base, false).await.unwrap());
    assert_eq!(disk.read_at(&mut [0; 512], 0).unwrap_err().raw_os_error(), Some(5));
    assert_eq!(read(&disk, 4096, 1), [1]);
}
