//! What Firecracker has left to do once its guest is paused.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ortet_vmm::{Config, HeadStart};

use crate::rig::{Guest, MIB, Rig};

/// A block device on a file.
struct LoopDevice(PathBuf);

impl LoopDevice {
    fn on(file: &Path) -> Self {
        let free = Command::new("losetup").arg("-f").output().unwrap().stdout;
        let path = PathBuf::from(String::from_utf8(free).unwrap().trim());
        assert!(Command::new("losetup").arg(&path).arg(file).status().unwrap().success());
        Self(path)
    }

    fn bytes_written(&self) -> u64 {
        let stat = Path::new("/sys/block").join(self.0.file_name().unwrap()).join("stat");
        let stat = fs::read_to_string(stat).unwrap();
        stat.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup").arg("-d").arg(&self.0).status();
    }
}

/// Writes 32 MiB of new RAM and 8 MiB of disk, and captures the guest. Gives the bytes that were
/// allocated for the diff, and those that were written to the device, while it was paused.
async fn work_while_paused(guest: &mut Guest, disk: &LoopDevice, prepared: bool) -> (u64, u64) {
    let fill = format!("dd if=/dev/zero of=/mem/{prepared} bs=1M count=32 status=none");
    let write = format!("dd if=/mem/{prepared} of=/dev/vda bs=1M count=8 oflag=direct status=none");
    guest.run(&format!("{fill}; {write}")).await;
    let mut head_start = HeadStart::default();
    if prepared {
        head_start = guest.vm.copy_ahead(head_start).await.unwrap();
    }
    let diff = format!("/proc/{}/root/run/pages", guest.vm.record().pid());
    let allocated = || fs::metadata(&diff).map_or(0, |file| file.blocks() * 512);
    let before = (allocated(), disk.bytes_written());
    guest.vm.pause().await.unwrap();
    guest.vm.capture(head_start).await.unwrap();
    let work = (allocated() - before.0, disk.bytes_written() - before.1);
    guest.vm.resume().await.unwrap();
    work
}

#[tokio::test(flavor = "multi_thread")]
async fn firecracker_neither_allocates_new_pages_nor_syncs_old_writes_while_paused() {
    // Straight to stderr, which the test harness does not swallow.
    let say = |line: &str| writeln!(std::io::stderr(), "{line}").unwrap();
    if std::env::var("ORTET_TEST_VMM").as_deref() != Ok("firecracker") {
        return say("SKIPPED: a test of Firecracker's pause, since the VMM is QEMU");
    }
    let rig = Rig::new(Config::default());
    let mut booted = rig.boot().await;
    booted.run("true").await;
    let origin = rig.snapshot(&mut booted).await;
    booted.vm.kill().await;

    let disk = LoopDevice::on(&rig.file(16 * MIB));
    let mut guest = rig.restore_on(&origin, disk.0.clone()).await.unwrap();
    let prepared = work_while_paused(&mut guest, &disk, true).await;
    let unprepared = work_while_paused(&mut guest, &disk, false).await;
    say(&format!("bytes allocated and synced: {prepared:?} if prepared, else {unprepared:?}"));
    assert!(unprepared.0 >= 24 * MIB);
    assert!(prepared.0 < 4 * MIB && prepared.1 == 0);

    // Pages that were reserved and never written must not hide those of the image.
    let checksums = "md5sum /busybox; head -c 1000000 /mem/true | md5sum";
    let expected = guest.run(checksums).await;
    let snapshot = rig.snapshot(&mut guest).await;
    guest.vm.kill().await;
    assert_eq!(rig.restore(&snapshot).await.unwrap().run(checksums).await, expected);
}
