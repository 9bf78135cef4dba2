//! The user in the guest who makes a call.
//!
//! Root in the guest can claim to be anyone, as it can on its own disk. Other users cannot reach
//! the server but through their kernel, so permissions bind them.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use nfs3_types::rpc::auth_flavor;
use rustix::io::Errno;
use rustix::process::{Gid, getegid, geteuid, getgroups};
use rustix::thread::set_thread_groups;

use super::call::Input;

const NOBODY: u32 = 65_534;

/// The protocol's limit.
const MAX_GROUPS: u32 = 16;

pub(super) struct Caller {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

/// Gives the thread its own ids back, and these groups.
struct OwnIds(Vec<Gid>);

impl Drop for OwnIds {
    fn drop(&mut self) {
        set_file_ids(geteuid().as_raw(), getegid().as_raw());
        if let Err(error) = set_thread_groups(&self.0) {
            tracing::warn!(%error, "a thread keeps the groups of a guest's user");
        }
    }
}

fn set_file_ids(uid: u32, gid: u32) {
    // SAFETY: neither call takes a pointer, and both change only this thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

impl Caller {
    /// Reads a call's credential (RFC 5531, appendix A).
    pub fn read(input: &mut Input) -> io::Result<Self> {
        let (flavor, mut body) = (input.fixed::<u32>()?, Input(input.bytes()?));
        if flavor != auth_flavor::AUTH_UNIX as u32 {
            return Ok(Self { uid: NOBODY, gid: NOBODY, groups: Vec::new() });
        }
        let (_stamp, _host) = (body.fixed::<u32>()?, body.bytes()?);
        let (uid, gid, count) = (body.fixed()?, body.fixed()?, body.fixed::<u32>()?);
        let groups = (0..count.min(MAX_GROUPS)).map(|_| body.fixed());
        let groups: Vec<u32> = groups.collect::<io::Result<_>>()?;
        match [uid, gid].iter().chain(&groups).any(|id| *id == u32::MAX) {
            true => Err(Errno::INVAL.into()),
            false => Ok(Self { uid, gid, groups }),
        }
    }

    /// Does `work` with the caller's ids. So the host's kernel checks permissions and chooses the
    /// owners of new files, just as it does for a container.
    pub fn act<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if (self.uid, self.gid) == (0, 0) {
            return work();
        }
        let _own = OwnIds(getgroups()?);
        set_thread_groups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))?;
        set_file_ids(self.uid, self.gid);
        work()
    }

    /// Whether it may read, write and execute the file, as the three bits of a mode.
    pub fn rights(&self, file: &Metadata) -> u32 {
        let mode = file.mode();
        match self.uid {
            0 => 0o6 | u32::from(file.is_dir() || mode & 0o111 != 0),
            uid if uid == file.uid() => mode >> 6 & 0o7,
            _ if self.gid == file.gid() || self.groups.contains(&file.gid()) => mode >> 3 & 0o7,
            _ => mode & 0o7,
        }
    }
}
