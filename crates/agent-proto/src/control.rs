//! Calls on the control port. Each is a `POST` to a [`route`] with a JSON body and a JSON reply
//! (`null` where there is nothing to say). A failure is a status of 400 or more with a [`Failure`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The paths of the calls.
pub mod route {
    /// Answers with the agent's [`VERSION`](crate::VERSION).
    pub const VERSION: &str = "/version";
    /// Syncs the writable disks, and has their writers wait so that the disks stay consistent.
    pub const FREEZE_DISKS: &str = "/freeze-disks";
    /// Undoes [`FREEZE_DISKS`].
    pub const THAW_DISKS: &str = "/thaw-disks";
    /// Takes an optional [`Reclaim`](super::Reclaim), and has the kernel drop most of its file cache.
    pub const RECLAIM: &str = "/reclaim";
    /// Takes [`Port`](super::Port) as [`ARGUMENTS`](super::ARGUMENTS), and upgrades the connection.
    pub const TUNNEL: &str = "/tunnel";
    /// Answers [`Metrics`](super::Metrics).
    pub const METRICS: &str = "/metrics";
    /// Answers [`Programs`](super::Programs), and forgets them. Earlier agents lack it.
    pub const PROGRAMS: &str = "/programs";
    /// Answers [`Idle`](super::Idle), or `null` if the guest is at work. Earlier agents lack it.
    pub const IDLENESS: &str = "/idleness";
    /// Takes [`Grow`](super::Grow) and answers with the new size in bytes.
    pub const GROW: &str = "/grow";
    /// Takes an uncompressed OCI layer.
    pub const LAYER: &str = "/layer";
    /// Takes a tar, and [`CopyIn`](super::CopyIn) as [`ARGUMENTS`](super::ARGUMENTS).
    pub const COPY: &str = "/copy";
    /// As [`LAYER`], for paths on attached drives. Version 1 lacks it.
    pub const DRIVE_LAYER: &str = "/drives/layer";
    /// Takes a tar whose entries are paths on attached drives. Version 1 lacks it.
    pub const DRIVE_COPY: &str = "/drives/copy";
    /// Takes a list of [`Mount`](super::Mount), and mounts them ahead of the identity that names
    /// them. A guest with user processes does nothing. Agents without spare drives lack it.
    pub const DRIVE_MOUNT_AHEAD: &str = "/drives/mount-ahead";
    /// Takes a tar for a dataset, and [`DatasetTar`](super::DatasetTar) as
    /// [`ARGUMENTS`](super::ARGUMENTS).
    pub const DATASET_TAR: &str = "/dataset/tar";
    /// Leaves nothing on the root disk but what [`DATASET_TAR`] has brought. The disk must then be
    /// sealed, and never booted again.
    pub const DATASET_FINISH: &str = "/dataset/finish";
    /// Takes a path and answers with a tar.
    pub const EXPORT: &str = "/export";
    /// Takes [`Account`](super::Account).
    pub const USER: &str = "/user";
    /// Takes [`Workdir`](super::Workdir).
    pub const WORKDIR: &str = "/workdir";
    /// Takes a list of [`StepMount`](super::StepMount), which replaces the last one.
    pub const STEP_MOUNTS: &str = "/step-mounts";
    /// Takes a path, and removes it so that its content cannot be read from the device either.
    pub const ERASE: &str = "/erase";
    /// Takes [`TrustedAuthority`](super::TrustedAuthority), and answers with what went wrong, or
    /// `null`. Earlier agents lack it, and answer [`STATUS_NOT_FOUND`](super::STATUS_NOT_FOUND).
    pub const TRUST: &str = "/trust";
    /// Takes a temporary authority off the disk, until the next command.
    pub const WITHDRAW_TRUST: &str = "/trust/withdraw";
    /// Takes all of a VM's [`VolumeMount`](super::VolumeMount)s, and mounts the new ones. Answers
    /// with what went wrong, or `null`. Earlier agents lack it.
    pub const VOLUMES: &str = "/volumes";
}

/// The header that holds a call's arguments, as JSON in base64, when its body is a stream.
pub const ARGUMENTS: &str = "ortet-arguments";

/// The header that sends a request for a command or a file to a service of a Compose project.
pub const SERVICE: &str = "ortet-service";

/// The value of [`SERVICE`] that means the guest itself. No service can have this name.
pub const HOST_SERVICE: &str = "@host";

/// How much of each process's output is kept, unless [`Identity`] says otherwise.
pub const DEFAULT_OUTPUT_LIMIT: u64 = 8 << 20;

/// Who a guest is, and the defaults of its commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// Becomes `E2B_SANDBOX_ID`. If it is empty, as in a build, no `E2B_` variable is set.
    pub sandbox_id: String,
    /// Becomes `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// The host name, at most 64 bytes. An empty one leaves the name as it is.
    pub hostname: String,
    /// The image's variables with the sandbox's on top. Replaces the whole earlier set.
    pub env: BTreeMap<String, String>,
    /// A name, `uid`, `name:group` or `uid:gid`. Empty means root.
    pub default_user: String,
    /// Where commands start. Without one they start in the user's home.
    pub default_workdir: Option<String>,
    /// Attached drives. Those that are mounted already are left alone.
    pub mounts: Vec<Mount>,
    /// How much of each process's output is kept for replay.
    pub output_limit_bytes: u64,
    /// Where commands and file operations go. The first that a guest gets holds until it boots
    /// again. A guest that only builds or reads a disk gets none, and adds nothing to that disk.
    pub system: Option<System>,
}

/// What users' commands run in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum System {
    /// The guest itself.
    Plain,
    /// The image's systemd, which boots at the first command.
    Systemd,
    /// The container of this service of a Compose project.
    Service(String),
}

impl Default for Identity {
    fn default() -> Self {
        Self {
            sandbox_id: String::new(),
            template_id: String::new(),
            hostname: String::new(),
            env: BTreeMap::new(),
            default_user: "root".into(),
            default_workdir: None,
            mounts: Vec::new(),
            output_limit_bytes: DEFAULT_OUTPUT_LIMIT,
            system: None,
        }
    }
}

/// An attached ext4 drive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The disk's position among the VM's disks, 2 or more.
    pub slot: u32,
    /// The absolute path to mount it at, which is created if it is missing.
    pub path: String,
    /// Whether writes are refused.
    pub read_only: bool,
}

/// A volume that the host serves on [`NFS_PORT`](crate::NFS_PORT).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeMount {
    /// The volume's id.
    pub id: String,
    /// The absolute path to mount it at, which is created if it is missing.
    pub path: String,
}

/// A TCP port in the users' network.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Port {
    /// Its number.
    pub number: u16,
    /// Whether a listener on a loopback address counts.
    pub loopback: bool,
}

/// How far a guest goes to give memory back. An older agent ignores this.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reclaim {
    /// Whether it also drops files that its next command may need.
    pub thorough: bool,
    /// Whether it reports even single free pages, for a while.
    pub single_pages: bool,
}

/// A guest's use of its resources. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    /// The number of CPUs.
    pub cpu_count: u32,
    /// Busy time since the previous call, from 0 to 100 over all CPUs.
    pub cpu_used_pct: f64,
    /// The memory that the kernel manages.
    pub mem_total: u64,
    /// The memory that cannot be reclaimed.
    pub mem_used: u64,
    /// The page cache.
    pub mem_cache: u64,
    /// Space in use on the root filesystem.
    pub disk_used: u64,
    /// The size of the root filesystem.
    pub disk_total: u64,
    /// What has gone wrong since the previous call.
    pub incidents: Incidents,
    /// Whether [`route::PROGRAMS`] has something to tell.
    #[serde(default)]
    pub has_programs: bool,
}

/// A guest in which nothing runs, and which has no command or tunnel open. A container's agent
/// does not look at what its processes do.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Idle {
    /// The time until a timer will set something running.
    pub next_timer: Option<Duration>,
    /// Whether it has no user process and watches no folder.
    pub is_vacant: bool,
    /// As in [`Metrics`].
    pub has_programs: bool,
}

/// About how much text one [`Programs`] holds, before it is escaped.
pub const PROGRAMS_BATCH_BYTES: usize = 128 << 10;

/// The programs that have started in a guest since it was last asked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Programs {
    /// The earliest of them.
    pub started: Vec<Program>,
    /// Those that there was no room to note.
    pub missed: Option<Missed>,
    /// Whether another call would give more.
    pub has_more: bool,
}

/// A program that has started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// Its name and the start of its arguments.
    pub argv: Vec<String>,
    /// Its pid, as it sees it.
    pub pid: Option<u32>,
    /// The same of its parent.
    pub parent_pid: Option<u32>,
    /// Its effective user.
    pub uid: u32,
    /// Its working directory.
    pub cwd: Option<String>,
    /// How long ago it started.
    pub age_micros: u64,
}

/// Programs that were only counted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Missed {
    /// How many.
    pub count: u64,
    /// How long ago the last of them started.
    pub age_micros: u64,
}

/// The limits of a guest that its processes have run into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incidents {
    /// Processes killed for lack of memory.
    pub oom_kills: u64,
    /// New processes and threads refused for lack of pids.
    pub forks_refused: u64,
    /// Whether the root filesystem became full.
    pub disk_filled: bool,
}

/// How far to grow the root filesystem. It never shrinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grow {
    /// To this many bytes in all. `To(0)` only reports the size.
    To(u64),
    /// Until at least this many bytes are free.
    Free(u64),
}

/// A COPY step: a tar whose entries are already selected and named is merged into a folder.
///
/// A link to a folder that is already there (such as `/lib`) is followed and kept. Missing folders
/// are made for the owner. Names that start with `.wh.` are ordinary names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyIn {
    /// The absolute path of the folder.
    pub destination: String,
    /// `user` or `user:group`, as names in the image or as numbers. A lone name has its primary
    /// group, and a lone number is the gid too. `None` keeps the owners in the tar.
    pub owner: Option<String>,
    /// Permission bits for every file and folder copied. `None` keeps those in the tar.
    pub mode: Option<u32>,
    /// Whether folders that exist already keep their owner and mode, as in E2B's builds. In
    /// Docker's they take those of the source, except for the destination itself.
    pub keep_folders: bool,
}

/// What kind of tar goes into a dataset.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum DatasetTar {
    /// An OCI layer.
    Layer,
    /// Plain files, which all get this uid and gid.
    Files(u32, u32),
}

/// An account that must exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    /// Its name.
    pub name: String,
    /// Whether it may use `sudo` without a password.
    pub sudo: bool,
}

/// A folder that must exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workdir {
    /// Its absolute path.
    pub path: String,
    /// The owner of the folders that have to be made.
    pub user: String,
}

/// What a Dockerfile's `RUN --mount` shows to one command.
#[derive(Clone, Serialize, Deserialize)]
pub struct StepMount {
    /// What is mounted.
    pub source: MountSource,
    /// An absolute path. If it is missing, it is made for as long as the mount lasts.
    pub target: String,
    /// Whether writes are refused.
    pub read_only: bool,
    /// The uid and gid of a source that has to be made.
    pub owner: (u32, u32),
    /// Its permission bits.
    pub mode: u32,
}

/// The source of a [`StepMount`].
#[derive(Clone, Serialize, Deserialize)]
pub enum MountSource {
    /// What is at this path. If nothing is, a folder is made.
    Path(String),
    /// An empty folder in memory.
    Memory,
    /// A file in memory.
    Secret(Vec<u8>),
}

/// A certificate authority that the guest's programs are to trust, beside the roots that they have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrustedAuthority {
    /// In PEM, with a line break at its end.
    pub certificate: String,
    /// Whether it is on the disk only from a command's start until [`route::WITHDRAW_TRUST`].
    pub is_temporary: bool,
}

/// Why a call failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The cause, for people.
    pub message: String,
}

/// The status of a call that names a path which does not exist.
pub const STATUS_NOT_FOUND: u16 = 404;

/// The status of a call that names a user or group which does not exist.
pub const STATUS_UNKNOWN_USER: u16 = 401;

/// The status of a tunnel to a port where nothing listens.
pub const STATUS_PORT_CLOSED: u16 = 503;
