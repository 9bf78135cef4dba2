//! The FUSE mount, and which image each of its files shows.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fuser::{Config, INodeNo, MountOption, Notifier, Session, SessionACL};
use ortet_overlaybd::Volume;
use parking_lot::RwLock;
use rustix::mount::{UnmountFlags, unmount};

use crate::disk::Drive;
use crate::fuse::ImageFs;
use crate::ram::Ram;
use crate::workers::Workers;
use crate::{Error, Result};

/// The files by inode number. A number is never used twice, so no cached page can outlive its image.
pub(crate) type Table = Arc<RwLock<BTreeMap<u64, Content>>>;

#[derive(Clone)]
pub(crate) enum Content {
    Ram(Arc<Ram>),
    Disk { drive: Arc<Drive>, read_only: bool },
}

impl Content {
    pub fn name(&self, inode: u64) -> String {
        match self {
            Self::Ram(_) => format!("ram-{inode}"),
            Self::Disk { .. } => format!("disk-{inode}"),
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Ram(ram) => ram.size,
            Self::Disk { drive, .. } => drive.volume.size(),
        }
    }

    pub fn writable(&self) -> Option<&Volume> {
        match self {
            Self::Disk { drive, read_only: false } => Some(&drive.volume),
            _ => None,
        }
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ortet_overlaybd::Result<()> {
        match self {
            Self::Ram(ram) => ram.read(offset, buf),
            Self::Disk { drive, .. } => drive.read(offset, buf),
        }
    }

    /// Whether a read may have to wait for a network.
    pub fn is_remote(&self) -> bool {
        match self {
            Self::Ram(ram) => ram.image().is_some_and(|image| image.is_remote()),
            Self::Disk { drive, .. } => drive.is_remote,
        }
    }
}

pub(crate) struct Files {
    mount_point: PathBuf,
    table: Table,
    next_inode: AtomicU64,
    kernel: Notifier,
}

/// Unmounts when dropped.
pub(crate) struct Mount(PathBuf);

/// A file on the mount, which goes when this is dropped.
pub(crate) struct Shown {
    files: Arc<Files>,
    inode: u64,
    path: PathBuf,
}

impl Files {
    /// Mounts an empty filesystem in place of any that a dead daemon left. The caller runs the session.
    pub fn mount(
        mount_point: PathBuf,
        workers: Workers,
    ) -> Result<(Arc<Self>, Mount, Session<ImageFs>)> {
        detach(&mount_point);
        fs::create_dir_all(&mount_point).map_err(Error::file("create", &mount_point))?;

        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName("ortet".into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
        ];
        // Each VMM has a user of its own.
        config.acl = SessionACL::All;
        // More threads than cores, since they wait for the disk.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        config.n_threads = Some((2 * cores).clamp(8, 64));
        config.clone_fd = true;

        let table = Table::default();
        let session = Session::new(ImageFs::new(table.clone(), workers), &mount_point, &config)
            .map_err(Error::file("mount FUSE (which needs root and /dev/fuse) on", &mount_point))?;
        let mount = Mount(mount_point.clone());
        let next_inode = AtomicU64::new(INodeNo::ROOT.0 + 1);
        Ok((
            Arc::new(Self { mount_point, table, next_inode, kernel: session.notifier() }),
            mount,
            session,
        ))
    }

    pub fn show(self: &Arc<Self>, content: Content) -> Shown {
        let inode = self.next_inode.fetch_add(1, Relaxed);
        let path = self.mount_point.join(content.name(inode));
        self.table.write().insert(inode, content);
        Shown { files: self.clone(), inode, path }
    }
}

impl Shown {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        let _content = self.files.table.write().remove(&self.inode);
        if let Some(name) = self.path.file_name() {
            // The kernel drops the file's pages with its name. It fails if it never knew the name.
            let _ = self.files.kernel.inval_entry(INodeNo::ROOT, name);
        }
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
