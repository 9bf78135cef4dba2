//! The guest, be it a VM or a container, and all that the host may later do to it as a whole.

pub mod cgroup;
pub mod clock;
pub mod container;
pub mod disk;
pub mod erase;
mod filesystems;
pub mod incidents;
mod isolation;
mod links;
pub mod listeners;
pub mod machine;
pub mod metrics;
pub mod modules;
pub mod mounts;
pub mod network;
pub mod plain_machine;
mod programs;
mod reclaim;
pub mod step_mounts;
pub mod volumes;

use std::cell::RefCell;
use std::fs::{self, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use ortet_agent_proto::control::Mount;
use rustix::fs::{Timespec, Timestamps};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use isolation::{Isolation, Placement, Step};
pub use network::Listeners;
pub use reclaim::reclaim;

use crate::error::{Context, Result, invalid, on_file};

/// Threads for file transfers and other calls that block. More such calls wait their turn.
pub const MAX_THREADS: usize = 256;

/// Removing a tree recurses as deep as the tree goes. Untouched stack costs nothing.
pub const STACK_BYTES: usize = 32 << 20;

/// The soft limit that commands inherit. A higher one slows programs that close every descriptor.
pub const OPEN_FILES: u64 = 1 << 16;

pub struct System {
    pub isolation: Isolation,
    pub disk: Arc<disk::Disk>,
    pub filesystems: filesystems::Filesystems,
    pub clock: clock::RunningClock,
    pub meter: metrics::Meter,
    pub incident_watcher: incidents::IncidentWatcher,
    pub memory_bytes: u64,
    /// Empty in a container, whose programs the host sees.
    pub programs: programs::ProgramLog,
    pub step_mounts: Arc<Mutex<step_mounts::StepMounts>>,
    pub volumes: Arc<volumes::Volumes>,
    hostname: RefCell<String>,
    attached: RefCell<Vec<u32>>,
}

/// Changes a kernel setting below `/proc/sys`.
pub fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).doing(on_file("set", name))
}

/// The times of a file, in the form in which they can be set again.
pub fn times_of(found: &Metadata) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: found.atime(), tv_nsec: found.atime_nsec() },
        last_modification: Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() },
    }
}

/// Registers a descriptor with the event loop.
pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an OwnedFd is open, and stays the same, for as long as the AsyncFd owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

impl System {
    pub fn new(
        isolation: Isolation,
        disk: Arc<disk::Disk>,
        incident_watcher: incidents::IncidentWatcher,
        memory_bytes: u64,
    ) -> Result<Self> {
        let system = Self {
            isolation,
            disk,
            filesystems: filesystems::Filesystems::default(),
            clock: clock::RunningClock::new(),
            meter: metrics::Meter::default(),
            incident_watcher,
            memory_bytes,
            programs: programs::ProgramLog::default(),
            step_mounts: Arc::default(),
            volumes: Arc::default(),
            hostname: RefCell::default(),
            attached: RefCell::default(),
        };
        system.set_hostname("sandbox").map(|()| system)
    }

    pub fn set_hostname(&self, name: &str) -> Result<()> {
        let mut current = self.hostname.borrow_mut();
        if name.is_empty() || *current == name {
            return Ok(());
        }
        if !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid(format!("{name:?} is not a host name")));
        }
        rustix::system::sethostname(name.as_bytes())
            .doing(on_file("set the host name to", name))?;
        mounts::write_names(&current, name)?;
        name.clone_into(&mut current);
        Ok(())
    }

    /// Mounts a drive, unless that has been done. Gives whether it did.
    pub fn attach(&self, drive: &Mount) -> Result<bool> {
        // A container's drives are mounted as it starts, and it is the host that flushes them.
        let Isolation::Machine(_) = self.isolation else { return Ok(false) };
        if self.attached.borrow().contains(&drive.slot) {
            return Ok(false);
        }
        mounts::mount_drive(drive)?;
        self.attached.borrow_mut().push(drive.slot);
        if !drive.read_only {
            self.filesystems.add(&drive.path)?;
        }
        Ok(true)
    }

    /// Mounts drives while the guest waits in the pool. A mount needs the kernel's threads, which
    /// cannot run while user processes are held.
    pub fn attach_ahead(&self, drives: &[Mount]) -> Result<()> {
        match &self.isolation {
            Isolation::Machine(cgroups) if !cgroups.has_user_processes() => {
                drives.iter().try_for_each(|drive| self.attach(drive).map(drop))
            }
            _ => Ok(()),
        }
    }
}
