//! How the host starts a container, or CRIU for one.
//!
//! A server with many threads and descriptors cannot fork cheaply or enter most namespaces. So it
//! keeps the agent's program running under the name [`LAUNCHER`], with a packet socket as its input.
//! Each packet is a [`Plan`] in JSON, with three descriptors for standard input, output and error.
//!
//! The launcher prints there the pid of what it has started. Standard error stays open until that
//! process is ready, and holds nothing unless it failed.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The name under which the agent's program launches.
pub const LAUNCHER: &str = "ortet-launch";

/// The most that a plan may take as JSON.
pub const MAX_PLAN_BYTES: usize = 192 << 10;

/// Where a container has the agent's program.
pub const AGENT: &str = "/dev/.ortet/init";

/// How many user ids, and group ids, a container has.
pub const IDS: u32 = 1 << 19;

/// CRIU finds the plan's mounts in this folder, each under its position in the plan.
pub const CRIU_MOUNTS: &str = "/run";

/// Where CRIU keeps what it has found out about the kernel.
pub const CRIU_KERNEL_FACTS: &str = "/run/criu.kdat";

/// What to start, and where.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Where it runs.
    pub site: Site,
    /// What runs.
    pub task: Task,
}

/// A container's place on the host. The default is no container at all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    /// The folder of the cgroup v2 to start in.
    pub cgroup: Option<PathBuf>,
    /// The folders of the cgroups v1 to start in.
    pub v1_cgroups: Vec<PathBuf>,
    /// The host's CPUs that it runs on. Empty means all.
    pub cpus: Vec<usize>,
    /// The host's id for the container's root. The rest of its [`IDS`] follow.
    pub first_id: u32,
    /// All that the container has of the host's. The root disk is first.
    pub mounts: Vec<Mount>,
}

/// Something of the host's that a container sees.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    /// What kind of thing it is.
    pub kind: Kind,
    /// Its path on the host.
    pub source: PathBuf,
    /// Its path in the container.
    pub path: String,
}

/// What a [`Mount`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A block device with ext4 on it, whose owners are shifted to the container's ids.
    Disk {
        /// Whether writes are refused.
        read_only: bool,
    },
    /// The agent's program, at [`AGENT`].
    Agent,
    /// One character device.
    Device,
    /// The container's own cgroup, which it can only read.
    Cgroup,
    /// A volume's folder, whose owners are shifted to the container's ids.
    Volume,
}

/// What a launcher starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// The agent, as PID 1 of a new container.
    Boot {
        /// What the container is told that it has.
        size: Size,
        /// Its seccomp filter, as an array of `sock_filter`.
        filter: Vec<u8>,
    },
    /// CRIU, in a mount namespace of its own, with the socket that is the launcher's standard input.
    Criu {
        /// Its command line, to which the number of the socket's descriptor is added.
        argv: Vec<OsString>,
        /// What an earlier run left in [`CRIU_KERNEL_FACTS`].
        kernel_facts: Vec<u8>,
    },
    /// Nothing lasting: the site's mounts, which are disks, are added to a container that exists.
    Attach {
        /// The host's pid of its agent.
        pid: u32,
    },
}

/// A container's resources.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Size {
    /// Its share of the CPUs.
    pub cpus: u32,
    /// Its limit on memory.
    pub memory_bytes: u64,
    /// The size of its root filesystem.
    pub disk_bytes: u64,
}
