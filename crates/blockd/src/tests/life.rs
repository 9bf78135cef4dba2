use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ortet_store::Fault;

use super::*;
use crate::Holding;

#[tokio::test]
async fn the_daemon_outlives_its_client_while_images_are_open_and_then_cleans_up() {
    let node = Node::new(Frontend::Fuse);
    let (ram, base) = (node.stack(1), node.stack(2));
    let client = node.connect().await;
    client.open_ram("a", &ram).await.unwrap();
    let disk = open_rw(&client.open_disk("a", 3, &base, false).await.unwrap());
    drop(client);
    disk.write_all_at(&[9], 0).unwrap();

    let client = node.connect().await;
    let holding = Holding { holder: "a".into(), ram: Some(ram), disks: vec![(3, base)] };
    assert_eq!(client.holders().await.unwrap(), [holding]);
    assert_eq!(read(&disk, 0, 2), [9, 2]);
    client.release("a").await.unwrap();
    client.release("a").await.unwrap();
    drop(client);
    eventually(|| !node.is_running());
    assert!(!node.is_mounted());
}

#[tokio::test]
async fn a_daemon_that_died_is_replaced_along_with_its_mount_and_uppers() {
    let node = Node::new(Frontend::Fuse);
    let base = node.stack(1);
    let client = node.connect().await;
    open_rw(&client.open_disk("a", 0, &base, false).await.unwrap()).write_all_at(&[2], 0).unwrap();
    node.kill_daemon();

    assert_eq!(client.holders().await.unwrap(), []);
    assert_eq!(entries(&node.path("uppers")), 0);
    assert_eq!(read(&open_rw(&client.open_disk("a", 0, &base, false).await.unwrap()), 0, 1), [1]);
}

/// Kills the worker again and again under a writer, between cuts, seals and reads of RAM.
pub(super) async fn no_acknowledged_write_is_lost_with_a_worker(node: &Node) {
    let (ram, base) = (node.stack(7), node.stack(1));
    let client = node.connect().await;
    let memory = File::open(client.open_ram("a", &ram).await.unwrap()).unwrap();
    let path = client.open_disk("a", 0, &base, false).await.unwrap();
    let disk = open_rw(&path);
    disk.write_all_at(&[2], 0).unwrap();
    client.cut("a").await.unwrap();
    disk.write_all_at(&[3], 0).and_then(|()| disk.sync_data()).unwrap();
    node.kill_worker();
    if !node.is_running() {
        assert!(fs::read_to_string(node.path("blockd.log")).unwrap().contains("Linux 6.9"));
        let skipped = b"SKIPPED: riding through a worker's death, which takes Linux 6.9\n";
        return std::io::Write::write_all(&mut std::io::stderr(), skipped).unwrap();
    }
    assert_eq!(node.content(&client.seal("a").await.unwrap()[0].1)[0], 2);

    let stop = Arc::new(AtomicBool::new(false));
    let (mut model, stopped) = (node.content(&base), stop.clone());
    model[0] = 3;
    let writer = std::thread::spawn(move || {
        for round in (1_usize..).take_while(|_| !stopped.load(Relaxed)) {
            let (at, data) = (round * 12_289 % (4 << 20), round.to_le_bytes().repeat(700));
            disk.write_all_at(&data, at as u64).and_then(|()| disk.sync_data()).unwrap();
            model[at..][..data.len()].copy_from_slice(&data);
        }
        model
    });
    for round in 0..5 {
        client.cut("a").await.unwrap();
        let (sealed, ()) = tokio::join!(client.seal("a"), async { node.kill_worker() });
        sealed.unwrap();
        assert_eq!(read(&memory, round * 200_000, 1), [7]);
    }
    stop.store(true, Relaxed);
    let model = writer.join().unwrap();
    assert!(fs::read(&path).unwrap() == model);
    client.cut("a").await.unwrap();
    assert!(node.content(&client.seal("a").await.unwrap()[0].1) == model);
    assert_eq!(client.stats().await.unwrap().restarts, 6);
    client.release("a").await.unwrap();
    assert_eq!(entries(&node.path("uppers")), 0);
}

#[tokio::test]
async fn files_ride_through_the_death_of_the_worker() {
    no_acknowledged_write_is_lost_with_a_worker(&Node::new(Frontend::Fuse)).await;
}

#[tokio::test]
async fn bad_requests_name_their_cause_and_hold_nothing() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let stack = node.stack(1);
    fs::remove_file(stack.layers[0].path_in(node.layers.dir())).unwrap();
    let missing = client.open_ram("a", &stack).await.unwrap_err();
    assert_eq!(missing.fault(), Fault::Missing);
    let missing = missing.to_string();
    assert!(missing.contains(&format!("{} is missing", stack.layers[0])), "{missing}");
    let odd = StackRecord { layers: vec![], size: 1000 };
    assert!(client.open_disk("a", 0, &odd, false).await.unwrap_err().to_string().contains("1000"));
    assert!(client.cut("a").await.unwrap_err().to_string().contains("no open image"));
    assert_eq!(client.seal("a").await.unwrap_err().fault(), Fault::Other);
    let cut_short = node.stack(1);
    open_rw(&cut_short.layers[0].path_in(node.layers.dir())).set_len(5000).unwrap();
    assert_eq!(client.open_ram("a", &cut_short).await.unwrap_err().fault(), Fault::Damaged);
    assert_eq!(client.holders().await.unwrap(), []);
}

#[tokio::test]
async fn a_daemon_that_cannot_start_is_quoted() {
    let node = Node::new(Frontend::Fuse);
    let mut command = Command::new("sh");
    command.args(["-c", "echo no FUSE here >&2; exit 3"]);
    let error = Client::connect_or_spawn(&node.options, command).await.unwrap_err();
    assert!(error.to_string().contains("no FUSE here"), "{error}");
}
