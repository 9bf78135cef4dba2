//! Ten templates, read whole and at once through a cache of a tenth of their size.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;

use crate::MIB;
use crate::harness::{Image, Layer, Node, ObjectStore, noise, sha256};

const TEMPLATES: u64 = 10;
/// Of 1 MiB each, in each template.
const FILES: u64 = 16;

pub async fn run(store: &ObjectStore) {
    let builder = Node::empty(&store.config()).await;
    let mut templates = Vec::new();
    for number in 0..TEMPLATES {
        let (mut layer, mut sums) = (Layer::default().folder("data", 0o755), Vec::new());
        for file in 0..FILES {
            let (path, data) = (format!("data/{file:03}"), noise(1));
            sums.push(format!("{}  /{path}", sha256(&data)));
            layer = layer.file(&path, 0o644, data);
        }
        sums.push(format!("{}  /bin/busybox", sha256(fs::read("/bin/busybox").unwrap())));
        let name = format!("t{number}");
        builder.pull(&Image::busybox().layer(layer), &name).await;
        builder.sandbox_from(&name).await.kill().await;
        templates.push((name, sums.join("\n")));
    }
    drop(builder);

    let cap = TEMPLATES * FILES * MIB / 10;
    let limit =
        format!("image.cache.remote_blocks.max_size_gb = {}", cap as f64 / f64::from(1 << 30));
    let node = Node::empty(&(store.config() + &limit)).await;
    let (folder, done) = (node.data_dir().join("cache"), AtomicBool::new(false));
    store.traffic.sent.store(0, Relaxed);
    let read = async |(name, sums): &(String, String)| {
        let guest = node.sandbox_from(name).await;
        assert_eq!(guest.sh("sha256sum /data/* /bin/busybox").await, *sums);
        guest.kill().await;
    };
    let read_all = async {
        join_all(templates.iter().map(read)).await;
        done.store(true, Relaxed);
    };
    let sample = async {
        let mut sizes = Vec::new();
        while !done.load(Relaxed) {
            sizes.push(size_at_once(&folder));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        sizes
    };
    let ((), sizes) = tokio::join!(read_all, sample);
    let (peak, fetched) = (*sizes.iter().max().unwrap(), store.traffic.sent.load(Relaxed));
    println!(
        "{} MiB of files read with the right sums; {} MiB fetched",
        TEMPLATES * FILES,
        fetched / MIB
    );
    let share = 100 * peak / cap;
    println!(
        "cache: at most {share}% of its {} MiB in {} samples (target: 110%)",
        cap / MIB,
        sizes.len()
    );
    assert!((cap / 2..=cap * 11 / 10).contains(&peak), "a target is missed");
}

/// All names are listed before any is measured, so a chunk and the one that took its place are
/// never both counted.
fn size_at_once(dir: &Path) -> u64 {
    let entries =
        |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let chunks: Vec<_> = entries(dir.to_owned()).flat_map(entries).flat_map(entries).collect();
    chunks.iter().flat_map(fs::metadata).map(|file| file.len()).sum()
}
