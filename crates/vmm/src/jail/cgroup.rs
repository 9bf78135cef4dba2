//! Limits on a VMM's memory, CPU and threads, with cgroup v2 or v1.
//!
//! Moving a process between cgroups waits for an RCU grace period, which takes longer than a whole
//! restore. So a VMM is born in its v2 cgroup, and moves its one thread into its v1 cgroups itself.
//! Neither waits.
//!
//! A cgroup's name starts with a hash of the data directory, which is how a node finds its own
//! VMMs after a crash.

use std::collections::hash_map::RandomState;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sha2::{Digest, Sha256};

use crate::error::Context;
use crate::process::{Parent, await_end};
use crate::{Error, Result};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const CPU_PERIOD_MICROS: u32 = 100_000;
/// Room for a thread for each vCPU, and for QEMU's pool of 64 for I/O.
const MAX_THREADS: &str = "256";

pub(super) struct Limits {
    pub(super) memory_bytes: u64,
    pub(super) cpus: u32,
}

/// Where one node's VMMs get their cgroups.
pub(crate) struct Cgroups {
    /// One folder with v2; with v1, one for each of [`CONTROLLERS`].
    parents: Vec<PathBuf>,
    prefix: String,
}

/// One VMM's cgroup. Dropping it removes it, unless a process is still inside.
pub(crate) struct Cgroup {
    dirs: Vec<PathBuf>,
}

/// How a new process gets into a cgroup.
pub(super) enum Entry {
    /// The folder to pass to `clone3`.
    V2(OwnedFd),
    /// The `tasks` files to write `0` to.
    V1(Vec<OwnedFd>),
}

impl Cgroups {
    /// Which version of cgroups the host has. An error if it lacks a controller.
    pub(crate) fn version() -> Result<u8> {
        let unified = fs::read_to_string(Path::new(MOUNT).join("cgroup.controllers")).ok();
        let present = |name: &&str| match &unified {
            Some(list) => list.split_whitespace().any(|listed| listed == *name),
            None => Path::new(MOUNT).join(name).join("tasks").exists(),
        };
        match CONTROLLERS.into_iter().find(|name| !present(name)) {
            None => Ok(if unified.is_some() { 2 } else { 1 }),
            Some(name) => Err(Error::Unavailable(format!(
                "{MOUNT} has no {name} controller, so VMMs cannot be limited; enable it"
            ))),
        }
    }

    pub(crate) fn open(data_dir: &Path) -> Result<Self> {
        let parents = if Self::version()? == 2 {
            // Outside the server's own cgroup, which a service manager empties on a restart.
            let parent = Path::new(MOUNT).join("ortet");
            let enable = |dir: &Path| write(dir, "cgroup.subtree_control", "+memory +cpu +pids");
            enable(Path::new(MOUNT))
                .and_then(|()| fs::create_dir_all(&parent))
                .and_then(|()| enable(&parent))
                .doing(format_args!(
                    "enable controllers in {MOUNT} (this takes root, and in a container the \
                     host's cgroup namespace)"
                ))?;
            vec![parent]
        } else {
            // Beneath the server's own, so that limits on the node as a whole still hold.
            v1_dirs(&fs::read_to_string("/proc/self/cgroup").doing("read /proc/self/cgroup")?)
        };
        let node = Sha256::digest(data_dir.as_os_str().as_bytes());
        Ok(Self { parents, prefix: format!("ortet-{}-", hex::encode(&node[..6])) })
    }

    pub(super) fn create(&self, id: &str, limits: &Limits) -> Result<Cgroup> {
        let label: String = id.chars().filter(char::is_ascii_alphanumeric).take(64).collect();
        // A sandbox's next VMM may start before its last one is gone.
        let nonce = RandomState::new().hash_one(()) >> 16;
        let name = format!("{}{label}-{nonce:012x}", self.prefix);
        let cgroup = Cgroup { dirs: self.parents.iter().map(|dir| dir.join(&name)).collect() };
        cgroup.create(limits).doing(format_args!("set up the cgroup {name}"))?;
        Ok(cgroup)
    }

    /// The cgroup of a running VMM or of its parent, given its `/proc/<pid>/cgroup`.
    pub(crate) fn of_process(&self, membership: &str) -> Cgroup {
        let mut dirs = match self.parents.len() {
            1 => Vec::from_iter(member_path(membership, "").map(|dir| Path::new(MOUNT).join(dir))),
            _ => v1_dirs(membership),
        };
        dirs.retain(|dir| self.owns(dir));
        Cgroup { dirs }
    }

    /// Kills the processes in this node's cgroups, other than `keep`, and removes the empty ones.
    pub(crate) fn reap(&self, keep: &[u32]) -> io::Result<()> {
        for parent in &self.parents {
            for entry in fs::read_dir(parent)? {
                let dir = entry?.path();
                if self.owns(&dir) && !members(&dir).iter().any(|pid| keep.contains(pid)) {
                    kill_members(&dir)?;
                    Cgroup { dirs: vec![dir] }.remove();
                }
            }
        }
        Ok(())
    }

    fn owns(&self, dir: &Path) -> bool {
        dir.file_name().is_some_and(|name| name.as_bytes().starts_with(self.prefix.as_bytes()))
    }
}

impl Cgroup {
    fn create(&self, limits: &Limits) -> io::Result<()> {
        self.dirs.iter().try_for_each(fs::create_dir)?;
        let (memory, quota) = (limits.memory_bytes.to_string(), limits.cpus * CPU_PERIOD_MICROS);
        if let [memory_dir, cpu_dir, pids_dir] = &self.dirs[..] {
            write(memory_dir, "memory.limit_in_bytes", &memory)?;
            match write(cpu_dir, "cpu.cfs_quota_us", &quota.to_string()) {
                // v1 refuses a quota above the parent's, which then is the limit.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                other => other?,
            }
            return write(pids_dir, "pids.max", MAX_THREADS);
        }
        write(&self.dirs[0], "memory.max", &memory)?;
        write(&self.dirs[0], "cpu.max", &format!("{quota} {CPU_PERIOD_MICROS}"))?;
        write(&self.dirs[0], "pids.max", MAX_THREADS)
    }

    pub(super) fn entry(&self) -> io::Result<Entry> {
        if let [dir] = &self.dirs[..] {
            return Ok(Entry::V2(File::open(dir)?.into()));
        }
        let tasks = |dir: &PathBuf| Ok(File::options().write(true).open(dir.join("tasks"))?.into());
        Ok(Entry::V1(self.dirs.iter().map(tasks).collect::<io::Result<_>>()?))
    }

    /// Ends the processes inside, and removes the cgroup. This blocks.
    pub(crate) fn kill(self) {
        let _ = self.dirs.iter().try_for_each(|dir| kill_members(dir));
        self.remove();
    }

    /// Removes the cgroup of a process that has ended. This blocks.
    pub(crate) fn remove(mut self) {
        for dir in self.dirs.drain(..) {
            // The last thread may leave its cgroup a moment after it is reported dead, and v1 has
            // no event for that.
            let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(1));
            let _ = (|| fs::remove_dir(&dir))
                .retry(delays.with_max_times(13))
                .when(|error| error.kind() == ErrorKind::ResourceBusy)
                .call();
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for dir in &self.dirs {
            let _ = fs::remove_dir(dir);
        }
    }
}

fn write(dir: &Path, file: &str, value: &str) -> io::Result<()> {
    io::Write::write_all(&mut File::options().write(true).open(dir.join(file))?, value.as_bytes())
}

/// A process's cgroup for `controller`, relative to that hierarchy's root. v2's name is empty.
fn member_path<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    membership.lines().find_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(":/")?;
        names.split(',').any(|name| name == controller).then_some(path)
    })
}

fn v1_dirs(membership: &str) -> Vec<PathBuf> {
    let dir = |controller| {
        let mount = Path::new(MOUNT).join(controller);
        let own = member_path(membership, controller).map(|path| mount.join(path));
        // A container has its own cgroup mounted as the root.
        own.filter(|dir| dir.exists()).unwrap_or(mount)
    };
    CONTROLLERS.map(dir).into()
}

fn members(dir: &Path) -> Vec<u32> {
    let list = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|line| line.parse().ok()).collect()
}

fn kill_members(dir: &Path) -> io::Result<()> {
    let mut parents = Vec::new();
    for member in members(dir) {
        let pid = Pid::from_raw(member.cast_signed());
        let Some(Ok(pidfd)) = pid.map(|pid| pidfd_open(pid, PidfdFlags::empty())) else { continue };
        // The pid may have gone to another process before it was opened.
        if !members(dir).contains(&member) {
            continue;
        }
        if Parent::runs_as(member) {
            parents.push(Parent::new(pidfd));
        } else if pidfd_send_signal(&pidfd, Signal::KILL).is_ok() {
            await_end(&pidfd)?;
        }
    }
    parents.iter().for_each(Parent::release);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_is_found_among_those_mounted_with_it() {
        let membership = "5:cpuset:/a\n4:cpu,cpuacct:/b/c\n0::/d\n";
        assert_eq!(member_path(membership, "cpu"), Some("b/c"));
        assert_eq!(member_path(membership, ""), Some("d"));
        assert_eq!(member_path(membership, "pids"), None);
    }
}
