//! The machine: booting it, and all that the host may later do to it as a whole.

pub mod cgroup;
pub mod clock;
pub mod disk;
mod filesystems;
mod incidents;
pub mod listeners;
mod metrics;
pub mod modules;
pub mod mounts;
mod netlink;
mod network;

use std::cell::RefCell;
use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ortet_agent_proto::control::Mount;
use rustix::process::{Resource, Rlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use network::Listeners;

use crate::error::{Context, Result, invalid};

/// Kernel settings, each below `/proc/sys`.
const SETTINGS: &[(&str, &str)] = &[
    ("kernel/modprobe", modules::HELPER),
    // As in a Docker container, anyone may bind a low port and ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // The defaults follow the size of RAM, and are too low for watching a source tree.
    ("fs/inotify/max_user_instances", "1024"),
    ("fs/inotify/max_user_watches", "262144"),
];

pub struct System {
    pub cgroups: Arc<cgroup::Cgroups>,
    pub disk: Arc<disk::Disk>,
    pub filesystems: filesystems::Filesystems,
    pub clock: clock::RunningClock,
    pub meter: metrics::Meter,
    pub lookout: incidents::Lookout,
    pub memory_bytes: u64,
    hostname: RefCell<String>,
    attached: RefCell<Vec<u32>>,
}

/// Takes the guest from the initramfs to its root disk, ready for commands.
pub fn boot() -> Result<(System, Listeners)> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Commands inherit this. A higher soft limit slows the programs that close every descriptor.
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) },
    )
    .context("cannot raise the limit on open files")?;
    modules::load_boot_set()?;
    mounts::switch_root()?;
    let cgroups = Arc::new(cgroup::Cgroups::create()?);
    mounts::ensure()?;
    for (name, value) in SETTINGS {
        set(name, value)?;
    }
    let memory = metrics::Memory::read()?;
    cgroups.limit(memory.available)?;
    let disk = Arc::new(disk::Disk::open()?);
    let system = System {
        lookout: incidents::Lookout::new(&cgroups.sandbox, disk.clone())?,
        filesystems: filesystems::Filesystems::default(),
        clock: clock::RunningClock::new(),
        cgroups,
        disk,
        meter: metrics::Meter::default(),
        memory_bytes: memory.total,
        hostname: RefCell::default(),
        attached: RefCell::default(),
    };
    system.filesystems.add("/")?;
    system.set_hostname("sandbox")?;
    Ok((system, network::start()?))
}

/// Changes a kernel setting below `/proc/sys`.
pub fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).cannot("set", name)
}

/// Registers a descriptor with the event loop.
pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an OwnedFd is open, and stays the same, for as long as the AsyncFd owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

impl System {
    pub fn set_hostname(&self, name: &str) -> Result<()> {
        let mut current = self.hostname.borrow_mut();
        if name.is_empty() || *current == name {
            return Ok(());
        }
        if !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid(format!("{name:?} is not a host name")));
        }
        rustix::system::sethostname(name.as_bytes()).cannot("set the host name to", name)?;
        mounts::write_names(&current, name)?;
        name.clone_into(&mut current);
        Ok(())
    }

    /// Mounts a drive, unless that has been done.
    pub fn attach(&self, drive: &Mount) -> Result<()> {
        if self.attached.borrow().contains(&drive.slot) {
            return Ok(());
        }
        mounts::mount_drive(drive)?;
        self.attached.borrow_mut().push(drive.slot);
        if drive.read_only { Ok(()) } else { self.filesystems.add(&drive.path) }
    }
}
