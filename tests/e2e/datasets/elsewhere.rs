//! Datasets on other nodes than the one that made them. These are slow tests.

use std::fs::File;
use std::path::Path;

use ortet_store::Space;
use tempfile::TempDir;

use super::{make, note, start};
use crate::harness::{Node, Ran, Stop, TEMPLATE, fetch_criu, needs_vm, noise, until};

const MIB: u64 = 1 << 20;

fn config(repository: &Path) -> String {
    format!("backend.posix_fs.snapshot_store = {repository:?}")
}

async fn fetched_bytes(node: &Node) -> u64 {
    let metrics = node.client().prometheus().await.unwrap();
    let count = |line: &str| line.strip_prefix("ortet_repository_read_bytes_total ")?.parse().ok();
    metrics.lines().find_map(count).unwrap()
}

/// Writes 5 GiB of files, with a small one in their midst. Each large file repeats a quarter of a MiB
/// of noise. That keeps the archive small, and is no help to the repository, which compresses each
/// 32 KiB by itself.
fn write_large_archive(path: &Path) {
    let mut tar = tar::Builder::new(zstd::Encoder::new(File::create(path).unwrap(), 1).unwrap());
    let mut add = |name: String, content: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, name, content).unwrap();
    };
    for (number, piece) in noise(80).chunks(256 << 10).enumerate() {
        add(format!("shards/{number}"), &piece.repeat(64));
        if number == 160 {
            add("shards/small".into(), b"found");
        }
    }
    tar.into_inner().unwrap().finish().unwrap();
}

#[tokio::test]
async fn an_empty_node_fetches_under_a_hundredth_of_a_large_dataset_to_read_one_file() {
    let shared = TempDir::new().unwrap();
    // A container unpacks many times faster than an emulated VM.
    fetch_criu();
    let both = format!("{}\nruntime.allowed = ['vm', 'process']", config(shared.path()));
    let mut first = Node::with_config(&both).await;
    first.sandbox().await.snapshot(None).await;
    let before = Space::of_folder("files", shared.path()).bytes;
    write_large_archive(&first.path("large.tar.zst"));
    let mut create =
        first.command(&["dataset", "create", "large", "large.tar.zst", "--runtime=process"]);
    Ran::of(&create.output().await.unwrap()).ok();
    let stored = Space::of_folder("files", shared.path()).bytes - before;
    assert!(stored >= 5 << 30, "the repository has only {stored} bytes of it");
    // What an earlier sandbox has read must not be fetched ahead for a later one.
    let traces = || Space::of_folder("files", &shared.path().join("traces")).bytes;
    let (earlier, reader) = (traces(), start(&first, TEMPLATE, &["large:/data"]).await);
    reader.sh("cat /data/shards/1? >/dev/null").await;
    // It takes a few bytes to name each 32 KiB that was read.
    until("the reads are traced", async || traces() > earlier + 10_000).await;
    reader.kill().await;
    first.stop(Stop::PauseSandboxes).await;

    let second = Node::empty(&config(shared.path())).await;
    second.sandbox().await.sh("cat /etc/passwd").await;
    let for_the_template = fetched_bytes(&second).await;
    let guest = start(&second, TEMPLATE, &["large:/data"]).await;
    guest.expect(&[("cat /data/shards/small", "found")]).await;
    let fetched = fetched_bytes(&second).await - for_the_template;
    eprintln!("fetched {fetched} of {stored} bytes, and {for_the_template} for the template");
    assert!((1..stored / 100).contains(&fetched), "{fetched} of {stored} bytes were fetched");
    guest.expect(&[("cat /data/shards/319 | wc -c", &(16 * MIB).to_string())]).await;
}

#[tokio::test]
async fn changes_follow_a_move_and_an_export_although_the_dataset_is_deleted() {
    let shared = TempDir::new().unwrap();
    let first = Node::with_config(&config(shared.path())).await;
    make(&first, "set", note("first\n").file("dev", 0o644, "unread")).await;
    let guest = start(&first, TEMPLATE, &["set:/data:rw"]).await;
    guest.sh("echo changed >>/data/note").await;
    guest.pause().await;
    let published = async || first.client().sandbox(guest.id()).await.unwrap().published;
    until("the pause is published", async || published().await == Some(true)).await;

    let second = Node::empty(&config(shared.path())).await;
    second.cli(&["dataset", "rm", "set"]).await.ok();
    second.cli(&["gc"]).await.ok();
    let moved = guest.on(&second);
    moved.resume().await;
    let files = [("cd /data; ls -A; cat note dev", "dev note first changed unread")];
    moved.expect(&files).await;

    if needs_vm("an imported disk is never trusted") {
        return;
    }
    moved.snapshot(Some("moved")).await;
    let (file, third) = (second.path("file"), Node::empty("").await);
    for how in ["--with-memory", "--disk-only"] {
        second.cli(&["snapshot", "export", "moved", "file", how]).await.ok();
        third.cli(&["snapshot", "import", file.to_str().unwrap(), "--name=imported"]).await.ok();
        third.sandbox_from("imported").await.expect(&files).await;
    }
}
