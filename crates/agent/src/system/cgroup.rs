//! The cgroups that hold user processes.
//!
//! ```text
//!  (root)            the agent
//!   └─ sandbox       limited; users see it as /sys/fs/cgroup
//!       ├─ commands  ordinary commands
//!       ├─ step-N    a build step, killed as a whole when it ends
//!       ├─ system-N  systemd, which sees it as the top
//!       └─ ...       whatever users make, as Docker does
//! ```
//!
//! Users live in a cgroup namespace rooted at `sandbox`, so no cgroup they make escapes the limits.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::Interest;

use super::mounts;
use crate::error::{Context, Result, on_file};

/// Memory that users cannot have, so that the agent can still answer when they have used up theirs.
const RESERVED_BYTES: u64 = 16 << 20;

/// How far the memory that the agent holds may drift before the users' limit follows it.
const HELD_STEP: u64 = 2 << 20;

pub struct Cgroup(OwnedFd);

impl Cgroup {
    fn child(&self, name: &str) -> io::Result<Self> {
        rustix::fs::mkdirat(&self.0, name, Mode::from_raw_mode(0o755))?;
        Ok(Self(self.open(name, OFlags::DIRECTORY)?.into()))
    }

    pub fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.0, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        self.open(name, OFlags::WRONLY)
            .and_then(|mut file| file.write_all(value.as_bytes()))
            .doing(on_file("write", name))
    }

    fn enable_controllers(&self) -> Result<()> {
        self.write("cgroup.subtree_control", "+cpu +memory +pids")?;
        // Only programs such as Kubernetes need this, so the operator's own kernel may lack it.
        let _ = self.write("cgroup.subtree_control", "+cpuset");
        Ok(())
    }

    /// Waits until `cgroup.events` holds `line`.
    async fn wait_for(&self, line: &str) -> Result<()> {
        let wait = async {
            let events = self.open("cgroup.events", OFlags::RDONLY)?;
            if !has_line(&events, line)? {
                let changes = super::register(events.try_clone()?.into(), Interest::PRIORITY)?;
                while !has_line(&events, line)? {
                    changes.ready(Interest::PRIORITY).await?.clear_ready();
                }
            }
            io::Result::Ok(())
        };
        wait.await.doing(on_file("watch", "cgroup.events"))
    }
}

/// Whether a cgroup's file of events holds `line`.
fn has_line(events: &File, line: &str) -> io::Result<bool> {
    let mut text = [0; 128];
    let length = events.read_at(&mut text, 0)?;
    Ok(text[..length].split(|byte| *byte == b'\n').any(|found| found == line.as_bytes()))
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The cgroup of one build step.
pub struct Step {
    pub cgroup: Cgroup,
    name: String,
}

pub struct Cgroups {
    pub sandbox: Cgroup,
    /// Where an ordinary command starts.
    pub commands: Cgroup,
    root: Cgroup,
    sandbox_events: File,
    steps: AtomicU64,
    /// The users' memory while the agent holds none for them.
    most_bytes: AtomicU64,
    /// What their limit has been lowered by.
    held_bytes: AtomicU64,
}

impl Cgroups {
    /// Makes the cgroups and enters the namespace. Call it while there is only one thread.
    pub fn create() -> Result<Self> {
        let root = mounts::detached("cgroup2").map(Cgroup).doing("mount cgroup v2")?;
        // With `cpu`, any number of busy user processes weigh as much as one thread of the agent.
        root.enable_controllers()?;
        let sandbox = root.child("sandbox").doing("make a cgroup")?;
        let commands = sandbox.child("commands").doing("make a cgroup")?;
        let sandbox_events = sandbox
            .open("cgroup.events", OFlags::RDONLY)
            .doing(on_file("open", "cgroup.events"))?;
        // A new cgroup namespace is rooted at the cgroup of the process that makes it.
        sandbox.write("cgroup.procs", "1")?;
        // SAFETY: the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
            .doing("make a cgroup namespace")?;
        root.write("cgroup.procs", "1")?;
        let [steps, most_bytes, held_bytes] = Default::default();
        Ok(Self { sandbox, commands, root, sandbox_events, steps, most_bytes, held_bytes })
    }

    /// Whether any user process exists. If that cannot be read, the answer is yes.
    pub fn has_user_processes(&self) -> bool {
        !has_line(&self.sandbox_events, "populated 0").unwrap_or(false)
    }

    /// The threads of all user processes. This blocks.
    pub fn user_threads(&self) -> io::Result<Vec<Pid>> {
        let top = PathBuf::from(format!("/proc/self/fd/{}", self.sandbox.0.as_raw_fd()));
        let (mut cgroups, mut threads) = (vec![top], Vec::new());
        while let Some(cgroup) = cgroups.pop() {
            let listed = fs::read_to_string(cgroup.join("cgroup.threads"))?;
            threads.extend(listed.lines().filter_map(|id| Pid::from_raw(id.parse().ok()?)));
            let entries = fs::read_dir(cgroup)?.flatten();
            let children = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            cgroups.extend(children.map(|it| it.path()));
        }
        Ok(threads)
    }

    /// Drops the least used of the file cache. This blocks.
    pub fn drop_file_cache(&self, kept_bytes: u64) -> Result<()> {
        let excess = super::metrics::Memory::read()?.file_cache.saturating_sub(kept_bytes);
        // This fails if it got less than it asked for, which is still worth having.
        let _ = self.root.write("memory.reclaim", &excess.to_string());
        Ok(())
    }

    /// Keeps some memory and some pids back for the agent.
    pub fn limit(&self, available_bytes: u64) -> Result<()> {
        let read =
            |name| fs::read_to_string(name).ok().and_then(|text| text.trim().parse::<usize>().ok());
        let most = ["/proc/sys/kernel/threads-max", "/proc/sys/kernel/pid_max"]
            .into_iter()
            .filter_map(read)
            .min();
        if let Some(most) = most {
            self.sandbox
                .write("pids.max", &(most - (most / 2).min(2 * super::MAX_THREADS)).to_string())?;
        }
        let most = available_bytes - RESERVED_BYTES.min(available_bytes / 4);
        self.most_bytes.store(most, Ordering::Relaxed);
        self.sandbox.write("memory.max", &most.to_string())
    }

    /// Takes the `bytes` that the agent holds for users out of their memory. Otherwise the guest
    /// as a whole could run out, with nothing left for its kernel to kill.
    pub fn charge(&self, bytes: u64) -> Result<()> {
        if self.held_bytes.load(Ordering::Relaxed).abs_diff(bytes) < HELD_STEP {
            return Ok(());
        }
        self.held_bytes.store(bytes, Ordering::Relaxed);
        let left = self.most_bytes.load(Ordering::Relaxed).saturating_sub(bytes);
        self.sandbox.write("memory.max", &left.to_string())
    }

    /// A cgroup for an init system to manage.
    pub fn begin_system(&self) -> Result<Cgroup> {
        self.sandbox.enable_controllers()?;
        let name = format!("system-{}", self.steps.fetch_add(1, Ordering::Relaxed));
        self.sandbox.child(&name).doing("make a cgroup")
    }

    pub fn begin_step(&self) -> Result<Step> {
        let name = format!("step-{}", self.steps.fetch_add(1, Ordering::Relaxed));
        Ok(Step { cgroup: self.sandbox.child(&name).doing("make a cgroup")?, name })
    }

    /// Kills all that is left of a step, and waits until it is gone.
    pub async fn end_step(&self, step: Step) -> Result<()> {
        step.cgroup.write("cgroup.kill", "1")?;
        step.cgroup.wait_for("populated 0").await?;
        rustix::fs::unlinkat(&self.sandbox, &step.name, AtFlags::REMOVEDIR)
            .doing(on_file("remove the cgroup", &step.name))
    }
}
