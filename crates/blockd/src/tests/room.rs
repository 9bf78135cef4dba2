//! Writes on a host whose disk is short of space.

use std::thread::{self, JoinHandle};

use rustix::mount::{MountFlags, mount};

use super::*;
use crate::Urgency;

const MIB: usize = 1 << 20;

/// A node on a disk of 8 MiB.
fn small_node(frontend: Frontend, reserve_bytes: u64) -> Node {
    let mut node = Node::new(frontend);
    mount("tmpfs", node.dir.path(), "tmpfs", MountFlags::empty(), c"size=8m").unwrap();
    node.layers = Layers::open(&node.options.layers).unwrap();
    node.options.reserve_bytes = reserve_bytes;
    node
}

/// Writes `count` MiB of `byte`, and returns once that waits for room.
async fn stuck_write(
    client: &Client,
    holder: &str,
    disk: &File,
    (byte, count): (u8, usize),
) -> JoinHandle<std::io::Result<()>> {
    let disk = disk.try_clone().unwrap();
    let writer = thread::spawn(move || {
        let mut offsets = (0..(count * MIB) as u64).step_by(MIB / 16);
        offsets.try_for_each(|at| disk.write_all_at(&vec![byte; MIB / 16], at))?;
        disk.sync_data()
    });
    while !client.is_waiting(holder).await.unwrap() {
        assert!(!writer.is_finished(), "the write did not wait: {:?}", writer.join());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    writer
}

async fn hurry_until_done<T>(client: &Client, urgency: Urgency, writer: JoinHandle<T>) -> T {
    while !writer.is_finished() {
        client.hurry("large", urgency).await.unwrap();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    writer.join().unwrap()
}

/// Without ublk, `Frontend::Auto` repeats the first round.
#[tokio::test]
async fn the_largest_writer_waits_at_the_reserve_while_a_small_one_goes_on() {
    for frontend in [Frontend::Fuse, Frontend::Auto] {
        let node = small_node(frontend, 4 << 20);
        let (client, blank) = (node.connect().await, StackRecord { layers: vec![], size: SIZE });
        let mut news = client.watch().await.unwrap();
        let large = open_rw(&client.open_disk("large", 0, &blank, false).await.unwrap());
        let small = open_rw(&client.open_disk("small", 0, &blank, false).await.unwrap());

        let writer = stuck_write(&client, "large", &large, (2, 5)).await;
        let trouble = news.next().await.unwrap();
        assert_eq!((&*trouble.holder, trouble.waits), ("large", true));
        small.write_all_at(&[3; 4096], 0).and_then(|()| small.sync_data()).unwrap();
        let unsealed = client.unsealed().await.unwrap();
        assert_eq!((unsealed["small"], (unsealed["large"] + (1 << 19)) >> 20), (4096, 4));

        hurry_until_done(&client, Urgency::Capture, writer).await.unwrap();
        assert!(read(&large, 0, 5 * MIB) == vec![2; 5 * MIB]);
        drop((large, small));
        for holder in ["large", "small"] {
            client.release(holder).await.unwrap();
        }
    }
}

#[tokio::test]
async fn on_a_full_disk_a_write_waits_for_room_or_for_the_end_of_its_guest() {
    let node = small_node(Frontend::Fuse, 0);
    let client = node.connect().await;
    let disk = open_rw(&client.open_disk("large", 0, &node.stack(1), false).await.unwrap());
    let ballast = node.dir.path().join("ballast");
    let fill = || fs::write(&ballast, vec![1; 8 * MIB]).unwrap_err();

    fill();
    let writer = stuck_write(&client, "large", &disk, (2, 1)).await;
    fs::remove_file(&ballast).unwrap();
    writer.join().unwrap().unwrap();

    // A seal that fails loses nothing either.
    fill();
    client.cut("large").await.unwrap();
    assert!(client.seal("large").await.unwrap_err().to_string().contains("No space left"));
    let writer = stuck_write(&client, "large", &disk, (3, 1)).await;
    hurry_until_done(&client, Urgency::End, writer).await.unwrap_err();
    fs::remove_file(&ballast).unwrap();
    let sealed = client.seal("large").await.unwrap();
    assert!(node.content(&sealed[0].1)[..MIB] == vec![2; MIB]);
}
