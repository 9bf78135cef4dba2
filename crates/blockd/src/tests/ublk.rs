use std::io::Write;
use std::os::unix::fs::FileTypeExt;

use super::disks::{
    a_seal_holds_what_was_written_before_the_cut, clones_do_not_see_each_others_writes,
};
use super::*;
use crate::probe_frontend;

/// Device numbers are shared by the whole host and soon used again, so these tests take turns.
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Set for a test that another runs in namespaces.
const INNER: &str = "ORTET_TEST_IN_NAMESPACES";

/// The node comes second, so that it is dropped first and its devices are gone by the next turn.
async fn ublk_node() -> Option<(impl Drop, Node)> {
    match probe_frontend(Frontend::Ublk) {
        (Frontend::Ublk, _) => Some((TURN.lock().await, Node::new(Frontend::Ublk))),
        (_, why) => {
            assert!(std::env::var_os("ORTET_REQUIRE_UBLK").is_none(), "ublk is required: {why}");
            // Straight to stderr, which the test harness does not swallow.
            writeln!(std::io::stderr(), "SKIPPED: a ublk test, since {why}").unwrap();
            None
        }
    }
}

async fn open_device(client: &Client, stack: &StackRecord) -> PathBuf {
    let path = client.open_disk("a", 0, stack, false).await.unwrap();
    assert!(fs::metadata(&path).unwrap().file_type().is_block_device(), "{path:?}");
    path
}

fn devices() -> usize {
    entries(Path::new("/sys/class/ublk-char"))
}

#[tokio::test]
async fn a_disk_is_served_whether_or_not_the_host_has_ublk() {
    let _turn = TURN.lock().await;
    let node = Node::new(Frontend::Ublk);
    let client = node.connect().await;
    let disk = open_rw(&client.open_disk("a", 0, &node.stack(1), false).await.unwrap());
    let is_device = disk.metadata().unwrap().file_type().is_block_device();
    assert_eq!(is_device, probe_frontend(Frontend::Auto).0 == Frontend::Ublk);
    assert_eq!(read(&disk, 0, 1), [1]);
    assert_eq!(client.stats().await.unwrap().ublk_failures, 0);
    drop(disk);
    client.release("a").await.unwrap();
}

/// Runs one test of this module again, in new namespaces, after the shell command `setup`.
fn passes_in_namespaces(setup: &str, test: &str) {
    let mut unshare = Command::new("unshare");
    unshare.args(["-p", "-f", "--mount-proc", "sh", "-ec", &format!("{setup}; \"$@\""), "sh"]);
    unshare.arg(std::env::current_exe().unwrap()).arg("--exact");
    let ran = unshare.arg(format!("tests::ublk::{test}")).env(INNER, "1").output().unwrap();
    let said = [ran.stdout, ran.stderr].map(|it| String::from_utf8(it).unwrap()).concat();
    assert!(said.contains(" 1 passed"), "{said}");
}

#[tokio::test]
async fn devices_are_made_and_recovered_in_a_pid_namespace_as_in_a_pod() {
    let Some((_turn, _node)) = ublk_node().await else { return };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if (15..=18).any(|minor| release.starts_with(&format!("6.{minor}."))) {
        let why = "SKIPPED: ublk in a pid namespace, which this kernel may refuse";
        return writeln!(std::io::stderr(), "{why}").unwrap();
    }
    passes_in_namespaces("true", "a_disk_is_served_whether_or_not_the_host_has_ublk");
    passes_in_namespaces("true", "devices_ride_through_the_death_of_the_worker");
}

#[tokio::test]
async fn a_disk_whose_device_cannot_be_made_is_served_over_fuse_and_counted() {
    let Some((_turn, node)) = ublk_node().await else { return };
    if std::env::var_os(INNER).is_none() {
        // As in a container that was given the driver, and sees no device that is made later.
        let hide_devices = "mount -t tmpfs tmpfs /dev/shm; \
                            cp -a /dev/null /dev/fuse /dev/ublk-control /dev/shm; \
                            mount -o bind /dev/shm /dev";
        let test = "a_disk_whose_device_cannot_be_made_is_served_over_fuse_and_counted";
        return passes_in_namespaces(hide_devices, test);
    }
    let client = node.connect().await;
    let disk = open_rw(&client.open_disk("a", 0, &node.stack(1), false).await.unwrap());
    assert!(disk.metadata().unwrap().is_file());
    assert_eq!(read(&disk, 0, 1), [1]);
    assert_eq!(client.stats().await.unwrap().ublk_failures, 1);
}

#[tokio::test]
async fn a_seal_holds_what_was_in_a_devices_page_cache_at_the_cut() {
    let Some((_turn, node)) = ublk_node().await else { return };
    a_seal_holds_what_was_written_before_the_cut(&node).await;
}

#[tokio::test]
async fn cloned_devices_are_separate_and_leave_nothing_behind() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let before = devices();
    clones_do_not_see_each_others_writes(&node, 8).await;
    node.until_gone();
    assert_eq!(devices(), before);
}

async fn until_spares(client: &Client, count: u64) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while client.stats().await.unwrap().ublk_spares != count {
        assert!(Instant::now() < deadline, "the pool did not fill in two minutes");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn block_devices() -> Vec<PathBuf> {
    let paths = fs::read_dir("/dev").unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_str().unwrap().starts_with("/dev/ublkb")).collect()
}

#[tokio::test]
async fn a_pooled_device_shows_only_its_own_disk_and_only_while_that_is_open() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let (before, others) = (devices(), block_devices());
    let client = node.connect().await;
    let (mut stale, mut held) = (Vec::<File>::new(), Vec::new());
    for (byte, size) in [(1, SIZE), (2, SIZE), (3, 2 * SIZE), (4, SIZE), (5, 2 * SIZE)] {
        let stack = StackRecord { size, ..node.stack(byte) };
        let path = open_device(&client, &stack).await;
        let mut expected = vec![0; usize::try_from(size).unwrap()];
        expected[..1 << 20].fill(byte);
        assert!(fs::read(&path).unwrap() == expected, "disk {byte} reads wrongly");

        // As a VMM that is not gone yet would, these write through the devices of earlier disks.
        for old in &stale {
            assert!(old.write_all_at(&[99; 4096], 0).and_then(|()| old.sync_data()).is_err());
        }
        let disk = open_rw(&path);
        disk.write_all_at(&[byte + 100; 4096], 4096).unwrap();
        expected[4096..8192].fill(byte + 100);
        client.cut("a").await.unwrap();
        assert!(node.content(&client.seal("a").await.unwrap()[0].1) == expected);

        until_spares(&client, if byte < 3 { 2 } else { 4 }).await;
        // As udev does, this reads the spare devices. Holding them open keeps what they cached.
        let unused = block_devices().into_iter().filter(|it| *it != path && !others.contains(it));
        for spare in unused.filter_map(|path| File::open(path).ok()) {
            assert!(!matches!(spare.read_at(&mut [0; 4096], 0), Ok(1..)));
            held.push(spare);
        }
        client.release("a").await.unwrap();
        stale.push(disk);
        eventually(|| !path.exists());
    }
    let stats = client.stats().await.unwrap();
    assert_eq!((stats.ublk_pool_hits, stats.ublk_failures), (3, 0));
    eventually(|| devices() == before + 4);
    drop(client);
    node.until_gone();
    assert_eq!(devices(), before);
}

#[tokio::test]
async fn a_new_worker_keeps_a_pooled_device_that_is_in_use_and_deletes_the_spare_ones() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let before = devices();
    let client = node.connect().await;
    open_device(&client, &node.stack(1)).await;
    client.release("a").await.unwrap();
    until_spares(&client, 2).await;
    let disk = open_rw(&open_device(&client, &node.stack(2)).await);
    assert_eq!(client.stats().await.unwrap().ublk_pool_hits, 1);
    until_spares(&client, 2).await;
    node.kill_worker();
    if !node.is_running() {
        let why = "SKIPPED: riding through a worker's death, which takes Linux 6.9";
        return writeln!(std::io::stderr(), "{why}").unwrap();
    }
    assert_eq!(read(&disk, 0, 1), [2]);
    eventually(|| devices() == before + 1);
    drop(disk);
    client.release("a").await.unwrap();
}

#[tokio::test]
async fn a_new_device_never_shows_the_pages_of_an_old_one() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let client = node.connect().await;
    let mut still_open = Vec::new();
    for byte in 1..5 {
        let stack = node.stack(byte);
        let path = open_device(&client, &stack).await;
        still_open.extend((byte % 2 == 0).then(|| open_rw(&path)));
        assert!(fs::read(&path).unwrap() == node.content(&stack));
        client.release("a").await.unwrap();
    }
}

#[tokio::test]
async fn a_discard_becomes_a_zeroed_range() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let client = node.connect().await;
    let disk = open_rw(&open_device(&client, &node.stack(1)).await);
    const BLKDISCARD: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0x12, 119);
    // SAFETY: BLKDISCARD reads an offset and a length, each a u64.
    unsafe {
        rustix::ioctl::ioctl(&disk, rustix::ioctl::Setter::<BLKDISCARD, _>::new([4096_u64, 8192]))
    }
    .unwrap();
    client.cut("a").await.unwrap();
    let sealed = node.content(&client.seal("a").await.unwrap()[0].1);
    assert_eq!([4095, 4096, 12287, 12288].map(|at| sealed[at]), [1, 0, 0, 1]);
    drop(disk);
    client.release("a").await.unwrap();
}

#[tokio::test]
async fn the_host_does_not_parse_a_guests_partition_table() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let mut mbr = [0; 512];
    mbr[446..462].copy_from_slice(&[0, 0, 0, 0, 0x83, 0, 0, 0, 8, 0, 0, 0, 64, 0, 0, 0]);
    mbr[510..].copy_from_slice(&[0x55, 0xaa]);
    let mut layer = node.layers.create(SIZE).unwrap();
    layer.write(0, &mbr).unwrap();
    let stack = StackRecord { layers: vec![layer.finish().unwrap().id()], size: SIZE };
    let client = node.connect().await;
    let path = open_device(&client, &stack).await;
    assert!(!Path::new(&format!("{}p1", path.display())).exists());
    client.release("a").await.unwrap();
}

#[tokio::test]
async fn devices_ride_through_the_death_of_the_worker() {
    let Some((_turn, node)) = ublk_node().await else { return };
    super::life::no_acknowledged_write_is_lost_with_a_worker(&node).await;
}

#[tokio::test]
async fn the_devices_of_a_daemon_that_died_are_deleted_by_the_next() {
    let Some((_turn, node)) = ublk_node().await else { return };
    let before = devices();
    let client = node.connect().await;
    open_device(&client, &node.stack(1)).await;
    until_spares(&client, 2).await;
    node.kill_daemon();
    assert_eq!(client.holders().await.unwrap(), []);
    eventually(|| devices() == before);
}
