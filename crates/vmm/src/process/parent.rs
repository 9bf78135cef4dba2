//! The process that keeps a VMM's exit status while no server runs.
//!
//! The kernel forgets how a process ended once its parent has reaped it, and an orphan is reaped at
//! once. So each VMM is the child of a tiny program that outlives the server, and that reaps it only
//! when a server says so. Until then the VMM is a zombie whose status is in `/proc`, and the parent
//! holds the console's pipe open. Nothing is written, so this works on a full disk too.
//!
//! The parent is in the VMM's cgroup, which is how a node finds those that nothing else names. It
//! is outside the VMM's pid namespace and reads no input, so a guest cannot reach it.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};

use super::await_end;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vmm-parent"));

/// The parent's program, on a tmpfs that is mounted nowhere, since the data directory may forbid
/// execution.
pub(crate) struct ParentProgram(OwnedFd);

impl ParentProgram {
    pub(crate) fn new() -> io::Result<Self> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "mode", "700")?;
        mount::fsconfig_create(&context)?;
        let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID;
        let tmpfs = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
        File::from(openat(&tmpfs, Parent::NAME, flags, Mode::RWXU)?).write_all(PROGRAM)?;
        Ok(Self(tmpfs))
    }

    /// The folder that has it as [`Parent::NAME`].
    pub(crate) fn folder(&self) -> &OwnedFd {
        &self.0
    }
}

/// A running parent. Dropping this leaves it running.
pub(crate) struct Parent {
    pidfd: OwnedFd,
}

impl Parent {
    pub(crate) const NAME: &CStr = c"vmm-parent";
    /// The descriptor at which it keeps the reading end of the console.
    pub(crate) const CONSOLE_FD: i32 = 0;
    /// Tells it to reap the VMM and exit.
    pub(crate) const RELEASE: Signal = Signal::USR1;

    pub(crate) fn new(pidfd: OwnedFd) -> Self {
        Self { pidfd }
    }

    /// Whether the process `pid` is a VMM's parent. A VMM can take its name, but not its user.
    pub(crate) fn runs_as(pid: u32) -> bool {
        let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        read("comm").trim_end().as_bytes() == Self::NAME.to_bytes()
            && read("status").lines().any(|line| line.starts_with("Uid:\t0\t"))
    }

    /// Lets go of a VMM that has ended, and returns once both processes are gone. This blocks.
    pub(crate) fn release(&self) {
        // This fails only if it has ended.
        let _ = pidfd_send_signal(&self.pidfd, Self::RELEASE);
        let _ = await_end(&self.pidfd);
        // This fails for one that an earlier server started, which init reaps.
        let _ = waitid(
            WaitId::PidFd(self.pidfd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }
}
