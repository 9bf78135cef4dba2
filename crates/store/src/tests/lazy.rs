//! Reading layers that are only in the repository.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::fleet::{Member, in_directory, noise};
use super::*;
use crate::{Digest, Space};

const MIB: usize = 1 << 20;

/// A node that has never seen the template that it is given, and that template's content.
fn cold_node(len: usize) -> (TempDir, Member, Stack, Vec<u8>) {
    let shared = TempDir::new().unwrap();
    let (config, content) = (in_directory(shared.path()), noise(1, len));
    Member::new(&config, "a").put("t", &content);
    let node = Member::new(&config, "b");
    let stack = node.get("t").unwrap();
    (shared, node, stack, content)
}

fn read(images: &Images, stack: &Stack, offset: usize, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let image = images.open(&stack.record().layers)?;
    image.read(offset as u64, &mut bytes).map(|()| bytes).map_err(io::Error::other)
}

fn cached_bytes(node: &Member) -> u64 {
    Space::of_folder("cache", &node.dir.path().join("cache")).bytes
}

#[test]
fn only_what_is_read_is_fetched_and_only_once_however_many_ask() {
    let (_shared, node, stack, content) = cold_node(24 * MIB);
    let images = node.daemon();
    let _open = images.open(&stack.record().layers).unwrap();
    let opening = node.bucket.reads.load(Relaxed);
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                assert!(
                    read(&images, &stack, 9 * MIB + 65536, 4096).unwrap()
                        == content[9 * MIB + 65536..][..4096]
                )
            });
        }
    });
    assert_eq!(node.bucket.reads.load(Relaxed), opening + 1);
    assert!(node.bucket.bytes_read.load(Relaxed) < content.len() as u64 / 20);
}

#[test]
fn sequential_reads_are_fetched_in_few_requests_and_survive_a_restart() {
    let (_shared, node, stack, content) = cold_node(16 * MIB);
    let scan = || {
        let images = node.daemon();
        let _open = images.open(&stack.record().layers).unwrap();
        for (offset, expected) in (0..).step_by(128 << 10).zip(content.chunks(128 << 10)) {
            assert!(read(&images, &stack, offset, expected.len()).unwrap() == expected);
        }
        node.bucket.reads.swap(0, Relaxed)
    };
    assert!((1..16).contains(&scan()));
    assert_eq!(scan(), 0);
    fs::remove_dir_all(node.dir.path().join("cache")).unwrap();
    assert!(scan() > 0);
}

#[test]
fn the_cache_keeps_to_its_size_while_ten_times_as_much_is_read() {
    let (_shared, mut node, stack, content) = cold_node(20 * MIB);
    node.config.cache.remote_blocks.max_size_gb = 2.0 / 1024.0;
    let images = node.daemon();
    std::thread::scope(|scope| {
        for (start, part) in (0..).step_by(5 * MIB).zip(content.chunks(5 * MIB)) {
            let (images, stack) = (&images, &stack);
            scope.spawn(move || {
                for (offset, expected) in (start..).step_by(MIB / 2).zip(part.chunks(MIB / 2)) {
                    assert!(read(images, stack, offset, expected.len()).unwrap() == expected);
                }
            });
        }
    });
    assert!((1 << 20..=2 << 20).contains(&cached_bytes(&node)));
}

#[test]
fn errors_short_reads_and_flipped_bits_are_waited_out() {
    let (_shared, node, stack, content) = cold_node(4 * MIB);
    let mut failures = 0..5;
    node.bucket.hook(move |_, _| failures.next().map_or(Ok(()), |_| Err(io::Error::other("500"))));
    let images = node.daemon();
    let _open = images.open(&stack.record().layers).unwrap();
    for offset in [MIB, 2 * MIB] {
        let mut attempt = 0;
        *node.bucket.mangler.lock() = Some(Box::new(move |bytes| {
            attempt += 1;
            match attempt {
                1 => bytes.truncate(1000),
                2 => bytes[100_000] ^= 4,
                _ => {}
            }
        }));
        assert!(read(&images, &stack, offset, MIB / 2).unwrap() == content[offset..][..MIB / 2]);
    }
}

#[test]
fn damage_in_the_cache_is_fetched_again_and_damage_in_the_repository_is_reported() {
    let (shared, node, stack, content) = cold_node(2 * MIB);
    let flip = |path: std::path::PathBuf, offset: u64| {
        let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    };
    let files =
        |dir: std::path::PathBuf| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    assert!(read(&node.daemon(), &stack, 0, 2 * MIB).unwrap() == content);
    files(node.dir.path().join("cache/v1")).flat_map(files).for_each(|chunk| flip(chunk, 600));
    assert!(read(&node.daemon(), &stack, 0, 2 * MIB).unwrap() == content);
    assert_eq!(node.repository.check().unwrap().problems, [""; 0]);

    files(shared.path().join("layers")).for_each(|blob| flip(blob, 1 << 20));
    fs::remove_dir_all(node.dir.path().join("cache")).unwrap();
    assert!(read(&node.daemon(), &stack, 0, 2 * MIB).unwrap_err().to_string().contains("checksum"));
    let problems = node.repository.check().unwrap().problems;
    assert!(problems.len() == 1 && problems[0].contains("records/templates/t"), "{problems:?}");
}

#[test]
fn after_a_prefetch_the_traced_reads_of_a_descendant_fetch_nothing() {
    let (_shared, mut node, stack, content) = cold_node(16 * MIB);
    node.config.snapshot.prefetch_seconds = 600;
    let (images, offsets) = (node.daemon(), [MIB, 5 * MIB, 11 * MIB + 4096]);
    let trace = images.start_trace(&stack.record().layers).unwrap();
    offsets.iter().for_each(|&offset| trace.note(offset as u64, 200_000));
    images.save_trace(&trace);

    let child = node.stack(&stack, &[1; 4096]);
    images.prefetch(&child.record().layers);
    assert!(node.bucket.bytes_read.swap(0, Relaxed) < 4 << 20);
    for offset in offsets {
        assert!(read(&images, &child, offset, 200_000).unwrap() == content[offset..][..200_000]);
    }
    assert_eq!(node.bucket.bytes_read.load(Relaxed), 0);
}

#[test]
fn a_trace_from_before_the_publish_follows_its_layer_into_the_repository() {
    let shared = TempDir::new().unwrap();
    let node = Member::new(&in_directory(shared.path()), "a");
    let (stack, images) = (node.stack(&Stack::default(), &[1; 4096]), node.daemon());
    images.save_trace(&images.start_trace(&stack.record().layers).unwrap());
    let traces = || Space::of_folder("traces", &shared.path().join("traces")).files;
    assert_eq!(traces(), 0);
    node.repository.publish(std::slice::from_ref(&stack)).unwrap();
    assert_eq!((traces(), files(&node.layers)), (1, 2));
}

#[test]
fn a_registry_that_claims_an_enormous_blob_is_refused() {
    struct Zeros;
    impl crate::Registry for Zeros {
        fn read(&self, _: &str, _: Digest, range: Range<u64>) -> io::Result<Bytes> {
            Ok(vec![0; usize::try_from(range.end - range.start).unwrap()].into())
        }
    }
    let (_dir, layers) = folder();
    layers.images().set_registry(std::sync::Arc::new(Zeros));
    let refusal = |size| layers.link("".into(), Digest::of(""), size).unwrap_err().to_string();
    assert!(refusal(1 << 60).contains("over the limit"));
    assert!(!refusal(1 << 42).contains("over the limit"));
}
