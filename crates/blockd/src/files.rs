//! The FUSE mount, and which image each of its files shows.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fuser::{Config, INodeNo, MountOption, Notifier, Session, SessionACL};
use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, unmount};
use rustix::time::{ClockId, clock_gettime};

use crate::content::{Content, Table};
use crate::fuse::ImageFs;
use crate::workers::Workers;
use crate::{Error, Result};

pub(crate) struct Files {
    mount_point: PathBuf,
    table: Table,
    next_inode: AtomicU64,
    /// Sends the keeper process the names of removed files, so that it invalidates them in the
    /// kernel. It answers each with one byte.
    invalidator: Mutex<UnixStream>,
    kernel: Notifier,
}

/// Unmounts when dropped.
pub(crate) struct Mount(PathBuf);

/// A file on the mount, which goes when this is dropped.
pub(crate) struct MountedFile {
    files: Arc<Files>,
    inode: u64,
    name: String,
    path: PathBuf,
}

/// Mounts an empty filesystem in place of any that a dead daemon left. The caller runs the session.
pub(crate) fn mount(
    mount_point: &Path,
    table: Table,
    workers: Workers,
) -> Result<(Mount, Session<ImageFs>)> {
    detach(mount_point);
    fs::create_dir_all(mount_point).map_err(Error::file("create", mount_point))?;

    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName("ortet".into()),
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
    ];
    // Each VMM has a user of its own.
    config.acl = SessionACL::All;
    // More threads than cores, since they wait for the disk. They share one descriptor, because
    // the kernel fails the requests of any that is closed.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    config.n_threads = Some((2 * cores).clamp(8, 64));

    let session = Session::new(ImageFs::new(table, workers), mount_point, &config)
        .map_err(Error::file("mount FUSE (which needs root and /dev/fuse) on", mount_point))?;
    Ok((Mount(mount_point.to_owned()), session))
}

impl Files {
    pub fn new(
        mount_point: PathBuf,
        table: Table,
        invalidator: UnixStream,
        kernel: Notifier,
    ) -> Self {
        // Microseconds since boot, so that no path that an earlier worker gave out comes again.
        let now = clock_gettime(ClockId::Boottime);
        let next_inode =
            AtomicU64::new((now.tv_sec * 1_000_000 + now.tv_nsec / 1000).unsigned_abs());
        Self { mount_point, table, next_inode, invalidator: invalidator.into(), kernel }
    }

    /// A number that nothing on this mount has had.
    pub fn new_number(&self) -> u64 {
        self.next_inode.fetch_add(1, Relaxed)
    }

    pub fn add_file(self: &Arc<Self>, inode: u64, content: Content) -> MountedFile {
        let name = content.name(inode);
        self.table.write().insert(inode, content);
        MountedFile { files: self.clone(), inode, path: self.mount_point.join(&name), name }
    }

    /// Has the kernel drop a name, and the file's pages with it.
    fn invalidate(&self, name: &str) {
        let mut keeper = self.invalidator.lock();
        let asked = keeper.write_all(format!("{name}\n").as_bytes());
        if asked.and_then(|()| keeper.read_exact(&mut [0])).is_err() {
            let _ = self.kernel.inval_entry(INodeNo::ROOT, name.as_ref());
        }
    }
}

impl MountedFile {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn inode(&self) -> u64 {
        self.inode
    }
}

impl Drop for MountedFile {
    fn drop(&mut self) {
        let _content = self.files.table.write().remove(&self.inode);
        self.files.invalidate(&self.name);
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        detach(&self.0);
    }
}

/// Removes all mounts on a path, without waiting for their users.
pub(crate) fn detach(path: &Path) {
    while unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
}
