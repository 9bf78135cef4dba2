//! The traits that the lifecycle sees, and the values that cross them.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{Error, Fingerprint, HeadStart, Pages, RamMap, Result};

/// The most disks that a machine can have. Each takes one of a few interrupt lines.
pub const MAX_DISKS: usize = 12;
/// The most vCPUs that a machine can have.
pub const MAX_VCPUS: u32 = 32;
/// The highest rate limit, which is QEMU's.
const MAX_RATE: u64 = 1_000_000_000_000_000;

/// Starts machines.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// What snapshots taken here depend on.
    fn fingerprint(&self) -> &Fingerprint;

    /// Starts a kernel, and returns once it runs. `spec.ram` must be all zeros, and both files
    /// must be readable by everyone.
    async fn boot(&self, spec: VmSpec, kernel: &Path, initramfs: &Path) -> Result<Box<dyn Vm>>;

    /// Continues a capture, and returns once the guest runs. The machine must have the captured
    /// one's size and devices; only paths and rate limits may differ, and a disk may take the
    /// place of a spare one.
    async fn restore(&self, spec: VmSpec, state: &[u8]) -> Result<Box<dyn Vm>>;
}

/// A running machine. Dropping it kills the VMM; [`detach`](Vm::detach) does not.
#[async_trait]
pub trait Vm: Send + Sync {
    /// Stops the vCPUs. Every disk write that the guest saw complete has then reached its file, or
    /// the host's cache of its device.
    async fn pause(&mut self) -> Result<()>;

    /// Copies written pages while the guest runs, if this VMM can, so that the capture which follows
    /// has only to copy those that are written from now on. After an error, resume the machine.
    ///
    /// Begin with the default head start. If the result has [a bulk](HeadStart::take_bulk), store
    /// that and call this again with the result.
    async fn copy_ahead(&mut self, so_far: HeadStart) -> Result<HeadStart>;

    /// Copies the device state and the written pages of a paused machine.
    async fn capture(&mut self, head_start: HeadStart) -> Result<Capture>;

    /// Notes that the last capture is stored. Until then its pages are in the next capture too.
    fn commit(&mut self);

    /// Starts the vCPUs again.
    async fn resume(&mut self) -> Result<()>;

    /// Tells the guest that its first disk has `bytes`, after a restore with a disk of another size.
    async fn announce_root_size(&mut self, bytes: u64) -> Result<()>;

    /// Returns when the process is gone and its jail is removed.
    async fn kill(&mut self);

    /// Completes when the VMM ends, for any reason. A guest's panic or reboot ends it.
    fn exited(&self) -> BoxFuture<'static, Exit>;

    /// What [`Vmms::adopt`](crate::Vmms::adopt) needs.
    fn record(&self) -> VmRecord;

    /// The network namespace that the VMM runs in.
    fn netns(&self) -> io::Result<OwnedFd>;

    /// Lets go of the machine, and leaves it running.
    fn detach(self: Box<Self>);
}

/// A machine to start.
#[derive(Debug)]
pub struct VmSpec {
    /// The sandbox's id, which labels the machine on the host.
    pub id: String,
    /// From 1 to [`MAX_VCPUS`].
    pub vcpus: u32,
    /// The size of RAM.
    pub memory_mib: u32,
    /// A regular file of that size, readable by everyone. It is never written.
    pub ram: PathBuf,
    /// What is mapped over that file, to share pages with machines on other images.
    pub ram_map: RamMap,
    /// The guest's `/dev/vda`, `/dev/vdb` and so on; at most [`MAX_DISKS`].
    pub disks: Vec<Disk>,
    /// How many writable disks without an image follow those. A restore can put a disk of up to
    /// 16 TiB in the place of each, which is how a guest gets one that it did not boot with.
    pub spare_disks: usize,
    /// The network cards.
    pub nics: Vec<Nic>,
    /// The network namespace that holds their taps.
    pub netns: OwnedFd,
}

impl VmSpec {
    pub(crate) fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { vcpus, memory_mib, ram, disks, nics, .. } = self;
        let image = std::fs::metadata(ram).doing(format_args!("find {}", ram.display()))?;
        let mut limits = disks.iter().filter_map(|disk| disk.limit);
        let bad_rate = |rate: Option<u64>| rate.is_some_and(|rate| !(1..=MAX_RATE).contains(&rate));
        let disk_count = disks.len() + self.spare_disks;
        let problem = if !(1..=MAX_VCPUS).contains(vcpus) {
            format!("{vcpus} vCPUs; it can have from 1 to {MAX_VCPUS}")
        } else if disk_count > MAX_DISKS {
            format!("{disk_count} disks; it can have {MAX_DISKS}")
        } else if *memory_mib == 0 || image.len() != self.memory_bytes() {
            format!("{memory_mib} MiB of memory on a RAM image of {} bytes", image.len())
        } else if !self.ram_map.fits(self.memory_bytes()) {
            "its RAM has too many files or runs, or a run without a file".into()
        } else if limits.any(|it| bad_rate(it.bytes_per_second) || bad_rate(it.ops_per_second)) {
            format!("a disk's rate limit must be from 1 to {MAX_RATE} per second")
        } else if let Some(nic) = nics.iter().find(|nic| nic.tap.contains(',')) {
            format!("{:?} cannot be a tap's name", nic.tap)
        } else {
            return Ok(());
        };
        Err(Error::InvalidSpec(problem))
    }
}

/// A disk of a machine.
#[derive(Clone, Debug)]
pub struct Disk {
    /// A block device, or a regular file whose mode lets everyone use it.
    pub path: PathBuf,
    /// Whether writes are refused.
    pub read_only: bool,
    /// How fast the guest may use it.
    pub limit: Option<RateLimit>,
}

/// Limits on a disk's reads and writes together.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct RateLimit {
    /// Bytes per second, above zero.
    pub bytes_per_second: Option<u64>,
    /// Requests per second, above zero.
    pub ops_per_second: Option<u64>,
}

/// A network card of a machine.
#[derive(Clone, Debug)]
pub struct Nic {
    /// The name of a persistent tap of the group [`TAP_GROUP`](ortet_agent_proto::link::TAP_GROUP).
    pub tap: String,
    /// The guest's address.
    pub mac: [u8; 6],
}

impl Nic {
    pub(crate) fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// A paused machine, apart from its disks.
pub struct Capture {
    /// The state of vCPUs and devices, for [`Vmm::restore`].
    pub state: Vec<u8>,
    /// What to lay over the RAM image of the last committed capture.
    pub pages: Pages,
}

/// Names a VMM's process across restarts of the server.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct VmRecord {
    pub(crate) pid: u32,
    /// With `boot_id`, this tells the process from a later one with the same pid.
    pub(crate) start_time: u64,
    pub(crate) boot_id: String,
    pub(crate) vmm: String,
    pub(crate) memory_mib: u32,
}

impl VmRecord {
    /// The VMM's pid on the host.
    pub fn pid(&self) -> u32 {
        self.pid
    }
}

/// How a VMM ended.
#[derive(Clone, Debug, Default)]
pub struct Exit {
    /// Its exit code. Neither this nor `signal` may be known if its parent process was killed.
    pub code: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// The last lines that the guest's console and the VMM printed, without control characters.
    pub console: String,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, self.signal) {
            (Some(0), _) => write!(f, "the guest panicked, rebooted or powered off")?,
            (Some(code), _) => write!(f, "the VMM exited with code {code}")?,
            (None, Some(signal)) => write!(f, "the VMM was killed by signal {signal}")?,
            (None, None) => write!(f, "the VMM ended, and nothing recorded how")?,
        }
        if !self.console.is_empty() {
            write!(f, "; its last output:\n{}", self.console)?;
        }
        Ok(())
    }
}
