//! What a read of a guest's disk costs, on the node that wrote its layers and on another.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use ortet_overlaybd::Volume;

use super::fleet::{Member, noise, two_nodes};
use super::*;
use crate::Kind;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator. The other methods call these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had the memory from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn open_files_in(dir: &Path) -> usize {
    let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
    links.filter(|it| fs::read_link(it.path()).is_ok_and(|file| file.starts_with(dir))).count()
}

/// Publishes a stack, and gives it as the other node has it.
fn share(from: &Member, to: &Member, name: &str, stack: &Stack) -> Stack {
    from.try_put(Kind::Template, name, stack).unwrap().unwrap();
    to.get(name).unwrap()
}

#[test]
fn a_read_of_a_disk_allocates_nothing() {
    let (_shared, a, b) = two_nodes();
    let mut content = noise(1, MIB);
    let (lower, mut top) =
        (a.stack(&Stack::default(), &content), a.layers.create(1 << 20).unwrap());
    for offset in (0..MIB / 2).step_by(12 * KIB) {
        content[offset..][..4096].copy_from_slice(&noise(offset as u64, 4096));
        top.write(offset as u64, &content[offset..][..4096]).unwrap();
    }
    let stack = lower.with(top.finish().unwrap());
    let _held = share(&a, &b, "t", &stack);
    content[300_000..320_000].fill(7);

    for node in [&a, &b] {
        let image = node.daemon().open(&stack.record().layers).unwrap();
        let disk = Volume::new(image, stack.size, node.dir.path().join("upper"));
        disk.write(300_000, &[7; 10_000]).unwrap();
        disk.cut();
        disk.write(310_000, &[7; 10_000]).unwrap();
        let (before, mut buf) = (ALLOCATIONS.get(), vec![0; MIB]);
        assert_eq!(ALLOCATIONS.get(), before + 1);
        let mut allocations = || {
            let (before, mut random) = (ALLOCATIONS.get(), fastrand::Rng::with_seed(1));
            for len in [MIB, 128 * KIB, 4096, 512, 10_001] {
                for unit in [1, 512, 4096].into_iter().cycle().take(30) {
                    let offset = random.usize(..=MIB - len) / unit * unit;
                    disk.read(offset as u64, &mut buf[..len]).unwrap();
                    assert!(buf[..len] == content[offset..][..len]);
                }
            }
            ALLOCATIONS.get() - before
        };
        // The first reads load checksums and fill caches.
        allocations();
        assert_eq!(allocations(), 0);
    }
}

#[test]
fn a_disk_is_published_in_small_blocks_and_memory_in_large_ones() {
    let (shared, a, b) = two_nodes();
    for (name, expected) in [("disk", 4096_u32), ("memory", 32768)] {
        let content = noise(expected.into(), MIB);
        let stack = a.stack(&Stack::default(), &content);
        if name == "memory" {
            stack.mark_memory();
        }
        let theirs = share(&a, &b, name, &stack);
        let pointer = theirs.layers[0].pointer().unwrap();
        let blob = fs::read(shared.path().join(format!("layers/{}", pointer.digest))).unwrap();
        // Where a ZFile's header has the size of its blocks, and its trailer the table's place.
        assert_eq!(blob[72..76], expected.to_le_bytes());
        let table_at = pointer.size - pointer.tail_len();
        assert_eq!(blob[blob.len() - 512 + 40..][..8], table_at.to_le_bytes());
        assert!(b.read(&theirs) == content);
    }
}

#[test]
fn a_chunk_in_use_outlasts_the_others_and_no_evicted_or_unused_file_stays_open() {
    let (_shared, a, mut b) = two_nodes();
    let content = noise(1, 8 * MIB);
    let stack = share(&a, &b, "t", &a.stack(&Stack::default(), &content));
    b.config.cache.remote_blocks.max_size_gb = 1.5 / 1024.0;
    let (images, cache) = (b.daemon(), b.dir.path().canonicalize().unwrap().join("cache"));
    let image = images.open(&stack.record().layers).unwrap();
    let fetches = |offset: usize| {
        let (before, mut buf) = (b.bucket.reads.load(Relaxed), [0; 4096]);
        for _ in 0..2 {
            image.read(offset as u64, &mut buf).unwrap();
            assert!(buf == content[offset..][..4096]);
        }
        b.bucket.reads.load(Relaxed) - before
    };
    assert!(fetches(MIB + 64 * KIB) > 0);
    for offset in (2 * MIB..7 * MIB).step_by(MIB / 2) {
        assert!(fetches(offset + 64 * KIB) > 0);
        assert_eq!(fetches(MIB + 64 * KIB), 0);
    }
    assert!(fetches(2 * MIB + 64 * KIB) > 0);
    assert!((2..=6).contains(&open_files_in(&cache)));
    drop(image);
    assert_eq!(open_files_in(&cache), 0);
}

#[test]
fn a_chunk_that_is_damaged_or_cut_short_while_it_is_open_is_fetched_again() {
    let (_shared, a, b) = two_nodes();
    let content = noise(1, MIB);
    let stack = share(&a, &b, "t", &a.stack(&Stack::default(), &content));
    let image = b.daemon().open(&stack.record().layers).unwrap();
    let entries = |dir: &Path| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let harms: [fn(File); 2] =
        [|file| file.write_all_at(b"damage", 600).unwrap(), |file| file.set_len(100).unwrap()];
    let check = || {
        let mut found = vec![0; MIB];
        image.read(0, &mut found).unwrap();
        assert!(found == content);
    };
    for harm in harms {
        check();
        check();
        let before = b.bucket.reads.load(Relaxed);
        for folder in entries(&b.dir.path().join("cache/v1")) {
            let chunks = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            chunks.for_each(|chunk| harm(File::options().write(true).open(chunk).unwrap()));
        }
        check();
        assert!(b.bucket.reads.load(Relaxed) > before);
    }
}
