use super::*;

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
