//! A folder in memory, with a limit of its own. It is attached nowhere, so it goes with the server.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};

pub(crate) struct Tmpfs(OwnedFd);

impl Tmpfs {
    pub(crate) fn new(most_bytes: u64) -> io::Result<Self> {
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "size", most_bytes.to_string())?;
        // Large pages halve the time that it takes to write a dump. Not every kernel has them.
        let _ = fsconfig_set_string(&context, "huge", "within_size");
        fsconfig_create(&context)?;
        Ok(Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    /// The folder's path, which is valid only in this process.
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub(crate) fn is_full(&self) -> bool {
        rustix::fs::fstatvfs(&self.0).is_ok_and(|room| room.f_bavail * room.f_frsize < 4 << 20)
    }
}
