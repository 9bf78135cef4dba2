//! A stopped node's data directory, made once for each build of the binary and copied by each test.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use tokio::task::spawn_blocking;

use super::image::sha256;
use super::node::settings;
use super::{Image, Node, Stop, TEMPLATE, binary, cache};

pub async fn copy_to(data_dir: &Path) {
    let folder =
        cache().join("prepared").join(&sha256(format!("{:?} {}", binary(), settings("")))[..16]);
    fs::create_dir_all(&folder).unwrap();
    // A file lock, because test runners may give each test a process of its own.
    let lock = File::create(folder.join("lock")).unwrap();
    let _lock = spawn_blocking(move || lock.lock().map(|()| lock)).await.unwrap().unwrap();

    let built = binary().metadata().unwrap().modified().unwrap();
    let wanted = format!("{}\n{built:?}", binary().display());
    let (stamp, data) = (folder.join("stamp"), folder.join("data"));
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        forget_removed_binaries();
        let _ = fs::remove_file(&stamp);
        let _ = fs::remove_dir_all(&data);
        let mut node = Node::empty("").await;
        node.pull(&Image::busybox(), TEMPLATE).await;
        node.sandbox().await.kill().await;
        node.stop(Stop::PauseSandboxes).await;
        // Each node makes these again from hard links, which costs less than a copy.
        let _ = fs::remove_dir_all(node.data_dir().join("vmm"));
        copy(&node.data_dir(), &data);
        fs::write(stamp, wanted).unwrap();
    }
    copy(&data, data_dir);
}

fn forget_removed_binaries() {
    for folder in fs::read_dir(cache().join("prepared")).unwrap().flatten() {
        let stamp = fs::read_to_string(folder.path().join("stamp")).unwrap_or_default();
        if stamp.lines().next().is_some_and(|binary| !PathBuf::from(binary).exists()) {
            let _ = fs::remove_dir_all(folder.path());
        }
    }
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}
