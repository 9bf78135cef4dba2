//! Puts a node on a disk of its own, which a test can fill.

use std::ffi::CString;
use std::fs::{self, File};
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::{Node, Stop};

/// A file on that disk.
pub struct Ballast(pub File);

impl Ballast {
    /// Grows until no more than `bytes` are free.
    pub fn leave_free(&self, bytes: u64) {
        let free = || fstatvfs(&self.0).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        while let excess @ 1.. = free().saturating_sub(bytes) {
            // This fails if the node has taken some of it meanwhile.
            let end = self.0.metadata().unwrap().len();
            let _ = fallocate(&self.0, FallocateFlags::empty(), end, excess.min(16 << 20));
        }
    }

    pub fn empty(&self) {
        self.0.set_len(0).unwrap();
    }
}

impl Node {
    /// Stops the node, has `mount` put a filesystem on its data directory, and moves it there.
    pub async fn move_to(&mut self, mount: impl FnOnce(&std::path::Path)) {
        self.stop(Stop::PauseSandboxes).await;
        let (data, moved) = (self.data_dir(), self.path("moved"));
        fs::rename(&data, &moved).unwrap();
        fs::create_dir(&data).unwrap();
        mount(&data);
        assert!(Command::new("cp").arg("-aT").args([&moved, &data]).status().unwrap().success());
        self.serve().await;
    }

    pub async fn move_to_small_disk(&mut self, mib: u64) -> Ballast {
        let size = CString::new(format!("size={mib}m")).unwrap();
        self.move_to(|data| mount("tmpfs", data, "tmpfs", MountFlags::empty(), &*size).unwrap())
            .await;
        Ballast(File::create(self.data_dir().join("ballast")).unwrap())
    }

    /// Stops a node that was moved, and takes its disk away.
    pub async fn leave_disk(mut self) {
        self.stop(Stop::PauseSandboxes).await;
        unmount(self.data_dir(), UnmountFlags::DETACH).unwrap();
    }
}
