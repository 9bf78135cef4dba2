use super::*;
use crate::{RamLayout, Sharing};

#[tokio::test]
async fn equal_ram_stacks_are_one_read_only_file() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let stack = node.stack(7);
    let path = client.open_ram("a", &stack).await.unwrap();
    assert_eq!(client.open_ram("b", &stack).await.unwrap(), path);
    assert!(File::options().write(true).open(&path).is_err());
    client.release("a").await.unwrap();
    assert!(fs::read(&path).unwrap() == node.content(&stack));

    let blank = client.open_ram("c", &StackRecord { layers: vec![], size: 8192 }).await.unwrap();
    assert_eq!(fs::read(blank).unwrap(), [0; 8192]);
}

#[tokio::test]
async fn a_ram_image_keeps_its_page_cache_between_holders() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let stack = node.stack(7);
    let path = client.open_ram("a", &stack).await.unwrap();
    let file = File::open(&path).unwrap();
    // Locking the page keeps memory pressure from evicting it, but not an invalidation.
    let (protection, flags) = (rustix::mm::ProtFlags::READ, rustix::mm::MapFlags::PRIVATE);
    let flags = flags | rustix::mm::MapFlags::LOCKED;
    // SAFETY: a new mapping at an address of the kernel's choice, which is never dereferenced.
    let page = unsafe { rustix::mm::mmap(std::ptr::null_mut(), 4096, protection, flags, file, 0) };
    client.release("a").await.unwrap();
    assert_eq!(entries(&node.path("mnt")), 0);

    // From here on, a read that reached the daemon would fail its checksum.
    open_rw(&stack.layers[0].path_in(node.layers.dir())).write_all_at(&[0], 4096).unwrap();
    assert_eq!(client.open_ram("b", &stack).await.unwrap(), path);
    assert_eq!(read(&File::open(&path).unwrap(), 0, 4096), [7; 4096]);
    // SAFETY: this is the mapping made above.
    unsafe { rustix::mm::munmap(page.unwrap(), 4096) }.unwrap();
}

const PAGE: u64 = 4096;
const SHARING: Sharing = Sharing { base_layers: 1, max_runs: 8192 };

/// `below` with one more layer, which has some runs of data and of zeros. `seed` chooses them.
fn grown(node: &Node, below: &StackRecord, seed: u64) -> StackRecord {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut random = |limit: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % limit
    };
    let (mut layer, mut page) = (node.layers.create(SIZE).unwrap(), random(100));
    while page < SIZE / PAGE * 3 / 4 {
        let is_zeros = random(4) == 0;
        for _ in 0..=random(5) {
            let word = if is_zeros { 0 } else { seed << 32 | page };
            layer.write(page * PAGE, &word.to_le_bytes().repeat(512)).unwrap();
            page += 1;
        }
        page += random(100);
    }
    let layers = [&below.layers[..], &[layer.finish().unwrap().id()]].concat();
    StackRecord { layers, size: SIZE }
}

/// What a VMM would see that mapped this layout over the image.
fn mapped(image: &Path, layout: &RamLayout) -> Vec<u8> {
    let paths = [image].into_iter().chain(layout.files.iter().map(PathBuf::as_path));
    let files = Vec::from_iter(paths.map(|path| fs::read(path).unwrap()));
    let mut ram = files[0].clone();
    for run in &layout.runs {
        let [start, len, offset] = [run.start, run.len, run.offset].map(ortet_overlaybd::to_usize);
        match run.file {
            Some(file) => ram[start..][..len].copy_from_slice(&files[file][offset..][..len]),
            None => ram[start..][..len].fill(0),
        }
    }
    ram
}

#[tokio::test]
async fn a_layout_reads_as_its_stack_does_within_any_limits() {
    let node = Node::new(Frontend::Fuse);
    let (client, mut stack) = (node.connect().await, node.stack(7));
    for depth in 1..=40 {
        stack = grown(&node, &stack, depth);
        if ![1, 5, 40].contains(&depth) {
            continue;
        }
        for (base_layers, max_runs) in [(0, 8192), (3, 8192), (1, 30), (1, 2)] {
            let sharing = Some(Sharing { base_layers, max_runs });
            let (image, layout) = client.open_shared_ram("a", &stack, sharing).await.unwrap();
            assert!(mapped(&image, &layout) == node.content(&stack), "{depth}, {sharing:?}");
            assert!(layout.runs.len() <= max_runs);
            if base_layers == 0 {
                assert_eq!(layout.files.len() as u64, 1 + depth.min(32));
            }
            client.release("a").await.unwrap();
        }
    }
    assert_eq!(entries(&node.path("mnt")), 0);
}

#[tokio::test]
async fn relatives_map_the_same_files_which_outlive_a_worker() {
    let node = Node::new(Frontend::Fuse);
    let (client, template) = (node.connect().await, node.stack(7));
    let parent = grown(&node, &template, 1);
    let (one, other) = (grown(&node, &parent, 2), grown(&node, &parent, 3));
    let base = client.open_ram("clone", &template).await.unwrap();
    let (image, first) = client.open_shared_ram("a", &one, Some(SHARING)).await.unwrap();
    let (_, second) = client.open_shared_ram("b", &other, Some(SHARING)).await.unwrap();
    assert_eq!((&first.files[0], &first.files[..2]), (&base, &second.files[..2]));
    assert_ne!(first.files[2], second.files[2]);

    node.kill_worker();
    // `life` says so if this kernel cannot ride through.
    if node.is_running() {
        let (_, again) = client.open_shared_ram("a", &one, Some(SHARING)).await.unwrap();
        assert_eq!(again.files, first.files);
        assert!(mapped(&image, &first) == node.content(&one));
    }
}

#[tokio::test]
async fn a_layer_that_splits_a_page_is_read_through_the_whole_image() {
    let node = Node::new(Frontend::Fuse);
    let (client, mut stack) = (node.connect().await, node.stack(7));
    let mut layer = node.layers.create(SIZE).unwrap();
    layer.write(512, &[1; 4096]).unwrap();
    stack.layers.push(layer.finish().unwrap().id());
    let (_, layout) = client.open_shared_ram("a", &stack, Some(SHARING)).await.unwrap();
    assert!(layout.files.is_empty() && layout.runs.is_empty());
}

#[tokio::test]
async fn a_trim_drops_the_cache_of_only_the_layers_that_nobody_else_uses() {
    let node = Node::new(Frontend::Fuse);
    let client = node.connect().await;
    let parent = grown(&node, &node.stack(7), 1);
    let child = grown(&node, &parent, 2);
    client.open_shared_ram("parent", &parent, Some(SHARING)).await.unwrap();
    let (_, layout) = client.open_shared_ram("child", &child, Some(SHARING)).await.unwrap();
    let [shared, own] = [1, 2].map(|at| File::open(&layout.files[at]).unwrap());
    let before = read(&shared, 0, 4096);
    read(&own, 0, 4096);
    // From here on, a read that reaches the daemon fails its checksum.
    for layer in &child.layers[1..] {
        open_rw(&layer.path_in(node.layers.dir())).write_all_at(&[0xff; 8], 4096).unwrap();
    }
    // A page that is still being read ahead cannot be dropped.
    let deadline = Instant::now() + Duration::from_secs(60);
    while own.read_exact_at(&mut [0; 4096], 0).is_ok() {
        assert!(Instant::now() < deadline, "its own layer is still cached");
        client.trim_ram("child".into()).await.unwrap();
    }
    assert_eq!(read(&shared, 0, 4096), before);
}
