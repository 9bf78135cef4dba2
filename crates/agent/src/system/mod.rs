//! The machine: booting it, and all that the host may later do to it as a whole.

pub mod cgroup;
pub mod disk;
pub mod freezer;
mod incidents;
mod metrics;
pub mod modules;
pub mod mounts;
mod netlink;
mod network;

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::control::Mount;
use rustix::process::{Resource, Rlimit};
use rustix::time::{ClockId, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use network::Listeners;

use crate::error::{Context, Result, check, invalid};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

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
    pub freezer: Rc<freezer::Freezer>,
    pub meter: metrics::Meter,
    pub lookout: incidents::Lookout,
    pub memory_bytes: u64,
    random: File,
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
        freezer: Rc::new(freezer::Freezer::new(cgroups.clone())?),
        cgroups,
        disk,
        meter: metrics::Meter::default(),
        memory_bytes: memory.total,
        random: File::open("/dev/urandom").cannot("open", "/dev/urandom")?,
        hostname: RefCell::default(),
        attached: RefCell::default(),
    };
    system.set_hostname("sandbox")?;
    Ok((system, network::start()?))
}

fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/{name}"), value).cannot("set", name)
}

/// Registers a descriptor with the event loop.
pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an OwnedFd is open, and stays the same, for as long as the AsyncFd owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

pub fn set_clock(since_epoch: Duration) -> Result<()> {
    let time = Timespec::try_from(since_epoch).map_err(|_| invalid("the time is out of range"))?;
    rustix::time::clock_settime(ClockId::Realtime, time).context("cannot set the clock")
}

impl System {
    /// Makes every later random byte depend on `entropy`. Adding it is not enough: the kernel would
    /// go on with its old keys, which all clones share, for up to a minute.
    pub fn reseed(&self, entropy: &[u8; 32]) -> Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: libc::c_int,
            bytes: libc::c_int,
            data: [u8; 32],
        }
        let info = PoolInfo { bits: 256, bytes: 32, data: *entropy };
        // SAFETY: `info` has the layout of rand_pool_info with the 32 bytes it declares.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &info) })
            .context("cannot add entropy")?;
        // SAFETY: this request takes no argument.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0) })
            .context("cannot reseed the kernel")
    }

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
        if drive.read_only { Ok(()) } else { self.freezer.add_filesystem(&drive.path) }
    }
}
