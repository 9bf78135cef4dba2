//! Mount namespaces for the baselines, so that no mount of theirs shows on the host or outlives them.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Dropping it unmounts all that was mounted in it.
pub struct Mounts(File);

impl Mounts {
    /// A private copy of the calling thread's mounts, in which `prepare` has run.
    pub fn new(prepare: impl FnOnce() -> Result<()> + Send) -> Result<Self> {
        on_own_thread(UnshareFlags::NEWNS, || {
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            let namespace = File::open("/proc/thread-self/ns/mnt")?;
            prepare().map(|()| Self(namespace))
        })
    }

    /// Runs `work` on a thread that sees these mounts, as do the programs that it starts.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(UnshareFlags::FS, || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Mount))?;
            work()
        })
    }
}

fn on_own_thread<T: Send>(own: UnshareFlags, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let unshared = || {
        // SAFETY: the thread gets its own mounts or root folder, and goes on sharing descriptors.
        unsafe { unshare_unsafe(own) }.context("cannot make a mount namespace")?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(unshared).join()).map_err(|_| anyhow!("it panicked"))?
}
