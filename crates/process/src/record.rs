//! What a server must remember to find a running container again.

use std::path::PathBuf;

use ortet_agent_proto::container::{AGENT, Kind, Mount, Site};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, Limits, MOUNT, UNIFIED, V1_CONTROLLERS};
use crate::{Volume, loop_device};

/// The only devices of the host's that a container has. None leads to any hardware.
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// With this few threads, the state of each one is not worth reading.
const FEW_THREADS: usize = 8;

/// A running container, as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub(crate) cgroup: Cgroup,
    pub(crate) limits: Limits,
    pub(crate) pid: u32,
    /// The file that its agent runs from.
    pub(crate) agent: PathBuf,
    /// The root disk first.
    pub(crate) disks: Vec<DiskRecord>,
    /// In the order in which they were mounted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) volumes: Vec<Volume>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskRecord {
    pub(crate) loop_number: u32,
    pub(crate) mount: String,
    pub(crate) read_only: bool,
}

impl Record {
    /// The agent's pid on the host.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Kills all its processes, and does not wait.
    pub fn kill(&self) {
        self.cgroup.kill();
    }

    /// The host's memory that it takes, with its kernel memory and without its file cache.
    pub fn memory_bytes(&self) -> u64 {
        let (all, cache) = self.cgroup.memory();
        all.saturating_sub(cache)
    }

    /// The host's memory that holds its files.
    pub fn file_cache_bytes(&self) -> u64 {
        self.cgroup.memory().1
    }

    /// Gives that memory back. This blocks.
    pub fn drop_file_cache(&self) {
        self.cgroup.drop_file_cache();
    }

    /// About how many more of its threads want a CPU than it has CPUs. Those wait for each other,
    /// and for nobody else. This blocks.
    pub fn surplus_threads(&self) -> usize {
        let cpus = self.limits.cpus as usize;
        self.cgroup.runnable_threads(cpus + FEW_THREADS).saturating_sub(cpus)
    }

    /// Whether its processes are frozen.
    pub fn is_frozen(&self) -> bool {
        ortet_freezer::is_frozen(&self.cgroup.v2).unwrap_or(false)
    }

    /// Keeps its disks' device numbers for it, after it has ended.
    pub fn reserve_devices(&self) -> crate::Reservation {
        crate::Reservation::of(self.disks.iter().map(|disk| disk.loop_number))
    }

    /// The host's id for its root.
    pub fn first_id(&self) -> u32 {
        loop_device::first_id(self.disks[0].loop_number)
    }

    pub(crate) fn site(&self, cpus: Vec<usize>) -> Site {
        Site {
            cgroup: Some(self.cgroup.v2.clone()),
            v1_cgroups: self.cgroup.v1.clone(),
            cpus,
            first_id: self.first_id(),
            mounts: self.mounts(),
        }
    }

    /// A dump knows these by their positions, so the order must stay as it is.
    pub(crate) fn mounts(&self) -> Vec<Mount> {
        let disks = self.disks.iter().map(|disk| Mount {
            kind: Kind::Disk { read_only: disk.read_only },
            source: loop_device::path(disk.loop_number),
            path: disk.mount.clone(),
        });
        let devices = DEVICES.map(|name| format!("/dev/{name}")).map(|path| Mount {
            kind: Kind::Device,
            source: path.clone().into(),
            path,
        });
        let cgroup =
            |source: &PathBuf, path| Mount { kind: Kind::Cgroup, source: source.clone(), path };
        let Cgroup { v2, v1 } = &self.cgroup;
        let v2 =
            cgroup(v2, if v1.is_empty() { MOUNT.into() } else { format!("{MOUNT}/{UNIFIED}") });
        let v1 =
            v1.iter().zip(V1_CONTROLLERS).map(|(dir, name)| cgroup(dir, format!("{MOUNT}/{name}")));
        let agent = Mount { kind: Kind::Agent, source: self.agent.clone(), path: AGENT.into() };
        let volumes = self.volumes.iter().map(Volume::mount);
        disks.chain([agent]).chain(devices).chain([v2]).chain(v1).chain(volumes).collect()
    }
}
