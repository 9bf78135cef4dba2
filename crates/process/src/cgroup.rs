//! A container's limits on memory, CPU and pids.
//!
//! Every container has a cgroup v2, by which it is frozen and killed. On a host whose controllers
//! are in v1, that one is in the tree without controllers, and three more hold the limits.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};
use ortet_util::Digest;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

pub(crate) const MOUNT: &str = "/sys/fs/cgroup";
pub(crate) const V1_CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// Where a host with v1 has its v2 tree, below [`MOUNT`].
pub(crate) const UNIFIED: &str = "unified";

const CPU_PERIOD_MICROS: u32 = 100_000;

/// Few enough that a fork bomb runs out of pids before it runs out of memory.
const PIDS_PER_MIB: u64 = 4;

/// No container may take more than this fraction of the host's pids.
const HOST_PIDS_SHARE: u64 = 8;

/// A process that waits for a dead disk may outlast its SIGKILL.
const END_TIME: Duration = Duration::from_secs(30);

/// CRIU works inside a container's limits, so they are this much wider meanwhile.
const CRIU_MEMORY_MIB: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) memory_mib: u64,
    pub(crate) cpus: u32,
}

/// Where one node's containers get their cgroups.
pub(crate) struct Cgroups {
    parents: Cgroup,
    /// Begins the name of each, which is how a node finds its own after a crash.
    prefix: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    pub(crate) v2: PathBuf,
    /// None, or one for each of [`V1_CONTROLLERS`].
    pub(crate) v1: Vec<PathBuf>,
}

/// Which version has the host's controllers. An error if one is missing.
pub(crate) fn version() -> Result<u8> {
    let mount = Path::new(MOUNT);
    let listed = fs::read_to_string(mount.join("cgroup.controllers")).ok();
    let lacks = |name: &&str| match &listed {
        Some(list) => !list.split_whitespace().any(|listed| listed == *name),
        None => !mount.join(name).join("tasks").exists(),
    };
    let problem = match V1_CONTROLLERS.into_iter().find(lacks) {
        Some(name) => format!("{MOUNT} has no {name} controller; enable it"),
        None if listed.is_some() => return Ok(2),
        None if mount.join(UNIFIED).join("cgroup.procs").exists() => return Ok(1),
        None => format!("there is no cgroup v2 tree; mount cgroup2 at {MOUNT}/{UNIFIED}"),
    };
    Err(Error::host("limit sandboxes", problem))
}

impl Cgroups {
    pub(crate) fn open(node_dir: &Path) -> Result<Self> {
        let mount = Path::new(MOUNT);
        // The v2 cgroups are outside the server's own cgroup, which a service manager empties on a
        // restart.
        let parents = if version()? == 2 {
            let parent = mount.join("ortet");
            let enable = |dir: &Path| write(dir, "cgroup.subtree_control", "+memory +cpu +pids");
            enable(mount)
                .and_then(|()| fs::create_dir_all(&parent))
                .and_then(|()| enable(&parent))
                .doing(format_args!("enable controllers in {MOUNT}"))?;
            Cgroup { v2: parent, v1: Vec::new() }
        } else {
            let own = fs::read_to_string("/proc/self/cgroup").doing("read /proc/self/cgroup")?;
            Cgroup { v2: mount.join(UNIFIED), v1: V1_CONTROLLERS.map(|it| own_v1(&own, it)).into() }
        };
        let node = Digest::of(node_dir.as_os_str().as_bytes()).0;
        Ok(Self { parents, prefix: format!("ortet-p{}-", hex::encode(&node[..6])) })
    }

    pub(crate) fn version(&self) -> u8 {
        if self.parents.v1.is_empty() { 2 } else { 1 }
    }

    /// Names a new cgroup. A sandbox's next container may start before its last one is gone.
    pub(crate) fn name(&self, id: &str) -> Cgroup {
        let label: String = id.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
        self.child(&format!("{}{label}-{:08x}", self.prefix, fastrand::u32(..)))
    }

    /// All of this node's.
    pub(crate) fn list(&self) -> io::Result<Vec<Cgroup>> {
        let names = fs::read_dir(&self.parents.v2)?.flatten().map(|entry| entry.file_name());
        let names = names.filter_map(|name| name.into_string().ok());
        Ok(names.filter(|name| name.starts_with(&self.prefix)).map(|it| self.child(&it)).collect())
    }

    fn child(&self, name: &str) -> Cgroup {
        let v1 = self.parents.v1.iter().map(|dir| dir.join(name)).collect();
        Cgroup { v2: self.parents.v2.join(name), v1 }
    }
}

impl Cgroup {
    pub(crate) fn create(&self) -> io::Result<()> {
        [&self.v2].into_iter().chain(&self.v1).try_for_each(fs::create_dir)
    }

    pub(crate) fn limit(&self, limits: Limits) -> io::Result<()> {
        self.limit_memory(limits.memory_mib)?;
        let quota = limits.cpus * CPU_PERIOD_MICROS;
        let pids =
            (limits.memory_mib * PIDS_PER_MIB).min(host_pids() / HOST_PIDS_SHARE).to_string();
        let [memory_dir, cpu_dir, pids_dir] = &self.v1[..] else {
            unless(ErrorKind::NotFound, write(&self.v2, "memory.swap.max", "0"))?;
            write(&self.v2, "cpu.max", &format!("{quota} {CPU_PERIOD_MICROS}"))?;
            return write(&self.v2, "pids.max", &pids);
        };
        write(memory_dir, "memory.swappiness", "0")?;
        // v1 refuses a quota above the parent's, which then is the limit.
        unless(ErrorKind::InvalidInput, write(cpu_dir, "cpu.cfs_quota_us", &quota.to_string()))?;
        write(pids_dir, "pids.max", &pids)
    }

    fn limit_memory(&self, mib: u64) -> io::Result<()> {
        let bytes = (mib << 20).to_string();
        let Some(dir) = self.v1.first() else { return write(&self.v2, "memory.max", &bytes) };
        // The limit that includes swap may never be the lower one, so it rises first and falls last.
        let with_swap = || write(dir, "memory.memsw.limit_in_bytes", &bytes);
        let has_risen = with_swap().is_ok();
        write(dir, "memory.limit_in_bytes", &bytes)?;
        if has_risen { Ok(()) } else { unless(ErrorKind::NotFound, with_swap()) }
    }

    /// Makes room for CRIU.
    pub(crate) fn widen(&self, limits: Limits) -> io::Result<()> {
        self.limit_memory(limits.memory_mib + CRIU_MEMORY_MIB)
    }

    /// Takes that room back, as far as the memory that is in use allows.
    pub(crate) fn narrow(&self, limits: Limits) -> io::Result<()> {
        let (all, cache) = self.memory();
        self.limit_memory(limits.memory_mib.max((all.saturating_sub(cache) >> 20) + 1))
    }

    /// How many of its threads want a CPU, if it has more than `few` at all.
    pub(crate) fn runnable_threads(&self, few: usize) -> usize {
        let all = fs::read_to_string(self.v2.join("cgroup.threads")).unwrap_or_default();
        let is_runnable = |thread: &&str| {
            let stat = fs::read(format!("/proc/{thread}/task/{thread}/stat")).unwrap_or_default();
            stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
        };
        if all.lines().count() > few { all.lines().filter(is_runnable).count() } else { 0 }
    }

    /// No process in it runs after this, though some may still be on their way to the freezer.
    pub(crate) fn begin_freeze(&self) -> io::Result<()> {
        write(&self.v2, "cgroup.freeze", "1")
    }

    /// Moves a process to a v2 cgroup that is never frozen. This waits for an RCU grace period.
    pub(crate) fn evict(&self, pid: u32) -> io::Result<()> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let tree = Path::new(MOUNT).join(if self.v1.is_empty() { "" } else { UNIFIED });
        let servers = tree.join(member_path(&own, "").unwrap_or_default());
        write(if servers.exists() { &servers } else { &tree }, "cgroup.procs", &pid.to_string())
    }

    pub(crate) fn members(&self) -> Vec<u32> {
        let list = fs::read_to_string(self.v2.join("cgroup.procs")).unwrap_or_default();
        list.lines().filter_map(|line| line.parse().ok()).collect()
    }

    /// The lines of each thread's status that list the signals waiting for it, or for its process.
    pub(crate) fn pending_signals(&self) -> Vec<Vec<u8>> {
        let is_pending =
            |line: &&[u8]| line.starts_with(b"SigPnd:") || line.starts_with(b"ShdPnd:");
        let of = |thread: &str| {
            let status =
                fs::read(format!("/proc/{thread}/task/{thread}/status")).unwrap_or_default();
            status.split(|byte| *byte == b'\n').filter(is_pending).flatten().copied().collect()
        };
        let threads = fs::read_to_string(self.v2.join("cgroup.threads")).unwrap_or_default();
        threads.lines().map(of).collect()
    }

    /// All that it is charged for, and the part of that which is file cache.
    pub(crate) fn memory(&self) -> (u64, u64) {
        let (dir, used) = match self.v1.first() {
            Some(dir) => (dir, "memory.usage_in_bytes"),
            None => (&self.v2, "memory.current"),
        };
        let read = |name| fs::read_to_string(dir.join(name)).unwrap_or_default();
        let stat = read("memory.stat");
        let cache = field(&stat, "active_file") + field(&stat, "inactive_file");
        (read(used).trim().parse().unwrap_or(0), cache)
    }

    pub(crate) fn drop_file_cache(&self) {
        // These fail if they got less than they asked for, which is still worth having.
        let _ = match self.v1.first() {
            Some(dir) => write(dir, "memory.force_empty", "1"),
            None => write(&self.v2, "memory.reclaim", &self.memory().1.to_string()),
        };
    }

    /// How often it has run out of memory.
    pub(crate) fn times_out_of_memory(&self) -> u64 {
        let (file, key) = match self.v1.first() {
            Some(dir) => (dir.join("memory.oom_control"), "oom_kill"),
            None => (self.v2.join("memory.events"), "oom"),
        };
        field(&fs::read_to_string(file).unwrap_or_default(), key)
    }

    pub(crate) fn kill(&self) {
        // It may be gone already.
        let _ = write(&self.v2, "cgroup.kill", "1");
    }

    /// Waits until no process is left.
    pub(crate) fn await_empty(&self) -> io::Result<()> {
        let Ok(mut events) = File::open(self.v2.join("cgroup.events")) else { return Ok(()) };
        let (deadline, mut text) = (Instant::now() + END_TIME, String::new());
        while {
            text.clear();
            events.rewind().and_then(|()| events.read_to_string(&mut text))?;
            field(&text, "populated") != 0
        } {
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            // The kernel delays an event that closely follows another, so this also polls.
            let left = Timespec::try_from(left.min(Duration::from_millis(2))).ok();
            let _ = poll(&mut [PollFd::new(&events, PollFlags::PRI)], left.as_ref());
        }
        Ok(())
    }

    /// The v2 cgroup is removed last, because a restarted node finds leftovers by their v2 cgroups.
    pub(crate) fn remove(&self) -> io::Result<()> {
        self.v1.iter().chain([&self.v2]).try_for_each(|dir| {
            // The last thread may leave a v1 cgroup a moment later, and there is no event for that.
            let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(1));
            let removed = (|| fs::remove_dir(dir))
                .retry(delays.with_max_times(12))
                .when(|error| error.kind() == ErrorKind::ResourceBusy)
                .call();
            unless(ErrorKind::NotFound, removed)
        })
    }
}

fn unless(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

fn write(dir: &Path, file: &str, value: &str) -> io::Result<()> {
    File::options().write(true).open(dir.join(file))?.write_all(value.as_bytes())
}

fn field(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

fn host_pids() -> u64 {
    let read = |name| fs::read_to_string(Path::new("/proc/sys/kernel").join(name)).ok();
    let limits = ["pid_max", "threads-max"].into_iter().filter_map(read);
    limits.filter_map(|text| text.trim().parse().ok()).min().unwrap_or(1 << 15)
}

/// A process's cgroup for `controller`, relative to that hierarchy's root. v2's name is empty.
fn member_path<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    membership.lines().find_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(":/")?;
        names.split(',').any(|name| name == controller).then_some(path)
    })
}

/// Containers go beneath the server's own, so that limits on the node as a whole still hold.
fn own_v1(membership: &str, controller: &str) -> PathBuf {
    let mount = Path::new(MOUNT).join(controller);
    let own = member_path(membership, controller).map(|path| mount.join(path));
    // A server in a container has its own cgroup mounted as the root.
    own.filter(|dir| dir.exists()).unwrap_or(mount)
}
