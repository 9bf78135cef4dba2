//! A power cut, which only the nested host can have. It runs this test, kills the machine when the
//! test asks for that, and runs the test again on the disk as it was left.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use crate::harness::{Guest, Image, Node, TEMPLATE};

const CHECK: &str = "cat /unsynced /dev/shm/in-ram | xargs";

#[tokio::test]
async fn what_was_acknowledged_survives_a_power_cut() {
    let Some(disk) = std::env::var_os("ORTET_TEST_KEPT_DISK").map(PathBuf::from) else {
        let skipped = "SKIPPED: a power cut, which `cargo xtask nested` tests";
        return writeln!(std::io::stderr(), "{skipped}").unwrap();
    };
    let (node, note) = (Node::in_folder(&disk.join("data")).await, disk.join("sandbox.json"));
    if let Ok(info) = fs::read(&note) {
        let guest = Guest::of(node.client(), serde_json::from_slice(&info).unwrap());
        guest.resume().await;
        assert_eq!(guest.sh(CHECK).await, "1 2 1 2");
        assert_eq!(node.sandbox_from("kept").await.sh(CHECK).await, "1 1");
        return;
    }
    node.pull(&Image::busybox(), TEMPLATE).await;
    let guest = node.sandbox().await;
    fs::write(&note, serde_json::to_vec(&guest.info).unwrap()).unwrap();
    File::open(note).unwrap().sync_all().unwrap();
    guest.sh("echo 1 | tee /unsynced >/dev/shm/in-ram").await;
    guest.snapshot(Some("kept")).await;
    guest.sh("echo 2 | tee -a /unsynced >>/dev/shm/in-ram").await;
    guest.pause().await;
    writeln!(std::io::stderr(), "\ncut the power").unwrap();
    std::future::pending().await
}
