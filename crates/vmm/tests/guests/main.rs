//! The VMM with real guests. These tests need root.

mod ahead;
mod rig;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ortet_vmm::{Config, DirtyTracking, Error, HeadStart, RateLimit};
use rig::{Guest, MIB, Rig, wait_for};

/// Reads the disk itself, not the guest's cache of it.
const CHECKSUMS: &str =
    "md5sum /mem/*; dd if=/dev/vda bs=1M count=4 iflag=direct status=none | md5sum";

/// Overwrites, zeroes, frees and allocates memory, and writes the disk.
async fn churn(guest: &Guest, round: u32) {
    let dd = "dd bs=256k status=none conv=notrunc";
    let script = format!(
        "{dd} if=/dev/urandom of=/mem/kept count=2 seek={round}
         {dd} if=/dev/zero of=/mem/kept count=1 seek={round}
         rm -f /mem/new*; {dd} if=/dev/urandom of=/mem/new{round} count=4
         {dd} if=/dev/urandom of=/dev/vda count=1 seek={round} oflag=direct"
    );
    guest.run(&script).await;
}

async fn a_chain_of_clones_keeps_every_write(dirty_tracking: DirtyTracking, vcpus: u32) {
    let mut rig = Rig::new(Config { dirty_tracking, ..Config::default() });
    rig.vcpus = vcpus;
    let mut guest = rig.boot().await;
    assert_eq!(guest.run("nproc").await, vcpus.to_string());
    for generation in 0..2 {
        churn(&guest, generation * 4).await;
        guest.run("dd if=/dev/zero bs=1M count=16 status=none | tr '\\0' x > /mem/big").await;
        rig.snapshot(&mut guest).await;

        churn(&guest, generation * 4 + 1).await;
        let outdated = guest.vm.copy_ahead(HeadStart::default()).await.unwrap();
        churn(&guest, generation * 4 + 2).await;
        // A capture that is read and then fails to be stored.
        guest.vm.pause().await.unwrap();
        let failed = guest.vm.capture(HeadStart::default()).await.unwrap();
        failed.pages.for_each(|_, _| Ok(())).unwrap();
        guest.vm.resume().await.unwrap();

        let head_start = match generation {
            0 => outdated,
            _ => guest.vm.copy_ahead(HeadStart::default()).await.unwrap(),
        };
        churn(&guest, generation * 4 + 3).await;
        let expected = guest.run(CHECKSUMS).await;
        let snapshot = rig.snapshot_after(&mut guest, head_start).await;
        assert!(snapshot.size < 16 * MIB, "{} bytes is not incremental", snapshot.size);
        guest.vm.kill().await;
        guest = rig.restore(&snapshot).await.unwrap();
        assert_eq!(guest.run(CHECKSUMS).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_keep_every_write() {
    a_chain_of_clones_keeps_every_write(DirtyTracking::Auto, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_keep_every_write_on_a_host_without_write_protection() {
    a_chain_of_clones_keeps_every_write(DirtyTracking::Compare, 1).await;
}

/// The sizes of the pieces of the RAM image that a VMM has mapped.
fn ram_pieces(guest: &Guest) -> Vec<u64> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", guest.vm.record().pid())).unwrap();
    let size = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    maps.lines().filter(|line| line.ends_with(" /ram")).filter_map(size).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn freed_memory_returns_to_the_host_and_can_be_used_again() {
    let rig = Rig::new(Config::default());
    let mut parent = rig.boot().await;
    churn(&parent, 0).await;
    let mut guest = rig.restore(&rig.snapshot(&mut parent).await).await.unwrap();
    parent.vm.kill().await;

    guest.run("dd if=/dev/zero of=/mem/big bs=1M count=120 status=none").await;
    rig.snapshot(&mut guest).await;
    let full = guest.private_bytes();
    guest.run("rm /mem/big").await;
    wait_for("freed memory", || (guest.private_bytes() < full - 60 * MIB).then_some(()));
    // Only Firecracker splits its mapping, and only at multiples of the smallest reported block.
    let pieces = ram_pieces(&guest);
    match &*rig.vmm.fingerprint().vmm {
        "qemu" => assert_eq!(pieces, [256 * MIB]),
        _ => assert!(pieces.len() > 1 && pieces.iter().all(|it| it % (MIB / 8) == 0), "{pieces:?}"),
    }

    guest.run("dd if=/dev/zero of=/mem/zeros bs=1M count=16 status=none").await;
    churn(&guest, 1).await;
    let expected = guest.run(CHECKSUMS).await;
    let clone = rig.restore(&rig.snapshot(&mut guest).await).await.unwrap();
    assert_eq!(clone.run(CHECKSUMS).await, expected);
}

/// Leaves the guest paused, as a server that dies in a capture does, and takes it over again.
async fn readopt(rig: &Rig, mut guest: Guest) -> Guest {
    guest.vm.pause().await.unwrap();
    let record = guest.vm.record();
    guest.vm.detach();
    rig.vmms.reap(std::slice::from_ref(&record)).unwrap();
    Guest { vm: rig.vmms.adopt(&record).await.unwrap(), ..guest }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_adopted_guest_runs_on_and_its_first_capture_is_whole() {
    let rig = Rig::new(Config::default());
    let mut booted = rig.boot().await;
    churn(&booted, 0).await;
    rig.snapshot(&mut booted).await;
    let ram = fs::File::options().write(true).open(&booted.stored_ram).unwrap();
    let size = ram.metadata().unwrap().len();
    ram.set_len(0).and_then(|()| ram.set_len(size)).unwrap();
    let mut booted = readopt(&rig, booted).await;
    let origin = rig.snapshot(&mut booted).await;
    booted.vm.kill().await;

    let mut guest = rig.restore(&origin).await.unwrap();
    churn(&guest, 2).await;
    rig.snapshot(&mut guest).await;
    rig.forget_since(&mut guest, &origin);
    let mut guest = readopt(&rig, guest).await;
    rig.snapshot(&mut guest).await;
    churn(&guest, 4).await;
    let expected = guest.run(CHECKSUMS).await;
    let snapshot = rig.snapshot(&mut guest).await;
    assert!(snapshot.size < 16 * MIB, "{} bytes is not incremental", snapshot.size);
    assert_eq!(rig.restore(&snapshot).await.unwrap().run(CHECKSUMS).await, expected);
}

/// The folders of the cgroups that the jail made for a process.
fn cgroups(pid: u32) -> Vec<PathBuf> {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let folder = |line: &str| {
        let (controller, path) = line.split_once(':')?.1.split_once(":/")?;
        Some(Path::new("/sys/fs/cgroup").join(controller).join(path))
    };
    membership.lines().filter(|line| line.contains("/ortet-")).filter_map(folder).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vmm_leaves_nothing_however_it_ends() {
    let rig = Rig::new(Config::default());
    let mut first = rig.boot().await;
    first.run("true").await;
    let mut snapshot = rig.snapshot(&mut first).await;
    first.vm.kill().await;

    for end in ["kill", "drop", "reap", "panic", "reboot"] {
        let mut guest = rig.restore(&snapshot).await.unwrap();
        let (record, exited) = (guest.vm.record(), guest.vm.exited());
        let cgroups = cgroups(record.pid());
        assert!(!cgroups.is_empty() && cgroups.iter().all(|folder| folder.exists()));
        match end {
            "kill" => guest.vm.kill().await,
            "drop" => drop(guest),
            "reap" => rig.vmms.reap(&[]).unwrap(),
            "panic" => drop(guest.start("echo c > /proc/sysrq-trigger").await),
            _ => drop(guest.start("reboot -f").await),
        }
        let exit = exited.await;
        match end {
            "panic" | "reboot" => assert_eq!(exit.code, Some(0), "{end}: {exit}"),
            // Reaping is for VMMs that nobody watches, so it does not wait for the status to be read.
            "reap" => assert_eq!(exit.code, None, "{exit}"),
            _ => assert_eq!(exit.signal, Some(9), "{end}: {exit}"),
        }
        assert_eq!(exit.console.contains("Kernel panic"), end == "panic", "{end}: {exit}");
        assert!(cgroups.iter().all(|folder| !folder.exists()), "{end}: {cgroups:?}");
        assert!(matches!(rig.vmms.adopt(&record).await, Err(Error::Gone(_))));
    }

    snapshot.state[..4].copy_from_slice(b"junk");
    assert!(rig.restore(&snapshot).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn disks_come_in_order_and_obey_their_settings() {
    let mut rig = Rig::new(Config::default());
    let mut guest = rig.boot().await;
    let facts = guest.run("cd /sys/block; cat vda/size vda/ro vdb/size vdb/ro | xargs").await;
    assert_eq!(facts, "32768 0 2048 1");
    // Firecracker's disks have no discard.
    if rig.vmm.fingerprint().vmm == "qemu" {
        let blocks = || fs::metadata(&guest.place.disk).unwrap().blocks();
        churn(&guest, 0).await;
        assert!(blocks() > 0);
        guest.run("blkdiscard /dev/vda").await;
        assert_eq!(blocks(), 0);
    }

    // The first 20 may come in a burst. A busy host can only make this take longer.
    rig.limit = Some(RateLimit { bytes_per_second: None, ops_per_second: Some(10) });
    let limited = rig.restore(&rig.snapshot(&mut guest).await).await.unwrap();
    limited.run("true").await;
    let started = Instant::now();
    limited.run("dd if=/dev/vda of=/dev/null bs=4k count=70 iflag=direct").await;
    assert!(started.elapsed() > Duration::from_secs(4));
}
