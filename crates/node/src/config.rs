//! The node's settings. `docs/config.md` describes each key.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use ortet_egress::SecretValue;
use serde::Deserialize;

use crate::MIN_MEMORY_MIB;
use crate::error::{Error, Result};

/// Everything a node can be told, one field per TOML table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The defaults and limits for sandboxes.
    pub sandbox: SandboxConfig,
    /// Whether sandboxes are VMs or containers. See `docs/process.md#choosing-a-runtime`.
    pub runtime: crate::RuntimeConfig,
    /// How templates are built. See `docs/templates.md`.
    pub templates: TemplatesConfig,
    /// How much each team may use. See `docs/operations.md#quotas`.
    pub quotas: QuotasConfig,
    /// How the node serves disks, and how much disk space it keeps free.
    pub storage: StorageConfig,
    /// Which virtual machine monitor (VMM) runs the VMs, and how. See `docs/vmm.md`.
    pub vmm: ortet_vmm::Config,
    /// The kernel that VMs boot. See `docs/vmm.md#the-guest-kernel`.
    pub guest: ortet_boot::Config,
    /// What guests may connect to. See `docs/network.md`.
    pub network: ortet_net::Config,
    /// The key that encrypts secrets. See `docs/secrets.md#the-key`.
    pub secrets: SecretsConfig,
    /// The cache of what guests download. See `docs/downloads.md`.
    pub downloads: DownloadsConfig,
    /// What is kept of what was done in sandboxes. See `docs/history.md`.
    pub history: HistoryConfig,
    /// Where volumes are kept. See `docs/volumes.md`.
    pub volumes: VolumesConfig,
    /// How images are pulled and converted. See `docs/registries.md`.
    pub image: ortet_image::Config,
    /// How the node uses a shared repository. See `docs/storage.md#the-repository`.
    pub snapshot: ortet_store::SnapshotConfig,
    /// Where the repository is. `snapshot.repository_backend` chooses one of the tables below.
    pub backend: ortet_store::BackendConfig,
    /// Reading layers from the other nodes of a cluster. See `docs/peers.md`.
    pub peers: PeersConfig,
}

impl Config {
    /// The settings of the repository and of the cache.
    pub fn store(&self) -> ortet_store::Config {
        ortet_store::Config {
            snapshot: self.snapshot.clone(),
            backend: self.backend.clone(),
            cache: self.image.cache.clone(),
            environment: ortet_store::Environment::default(),
        }
    }

    /// Refuses values with which no sandbox could run.
    pub fn validate(&self) -> Result<()> {
        const YEAR: u64 = 366 * 24 * 3600;
        self.store().validate().map_err(|error| Error::Invalid(error.to_string()))?;
        self.runtime.validate()?;
        let (sandbox, templates) = (&self.sandbox, &self.templates);
        let (least_memory, most_memory) = (MIN_MEMORY_MIB.into(), sandbox.max_memory_mb.into());
        for (key, value, range) in [
            (
                "sandbox.max_cpu_count",
                sandbox.max_cpu_count.into(),
                1..=ortet_vmm::MAX_VCPUS.into(),
            ),
            ("sandbox.cpu_count", sandbox.cpu_count.into(), 1..=sandbox.max_cpu_count.into()),
            ("sandbox.max_memory_mb", most_memory, least_memory..=1 << 24),
            ("sandbox.memory_mb", sandbox.memory_mb.into(), least_memory..=most_memory),
            ("sandbox.output_limit_mb", sandbox.output_limit_mb.into(), 1..=1024),
            ("sandbox.metrics_interval_seconds", sandbox.metrics_interval_seconds, 1..=YEAR),
            ("sandbox.boot_timeout_seconds", sandbox.boot_timeout_seconds, 1..=YEAR),
            ("sandbox.agent_timeout_seconds", sandbox.agent_timeout_seconds, 1..=YEAR),
            ("sandbox.frozen_after_seconds", sandbox.frozen_after_seconds, 1..=YEAR),
            ("sandbox.admission_wait_seconds", sandbox.admission_wait_seconds, 0..=3600),
            ("sandbox.pool_size", sandbox.pool_size as u64, 0..=1000),
            ("sandbox.pool_idle_seconds", sandbox.pool_idle_seconds, 1..=YEAR),
            ("sandbox.reclaim_after_seconds", sandbox.reclaim_after_seconds, 0..=YEAR),
            ("sandbox.set_aside_after_seconds", sandbox.set_aside_after_seconds, 0..=YEAR),
            ("sandbox.host_reserve_mb", sandbox.host_reserve_mb.unwrap_or(0), 0..=1 << 32),
            ("storage.reserve_mb", self.storage.reserve_mb.unwrap_or(0), 0..=1 << 32),
            ("peers.timeout_ms", self.peers.timeout_ms, 100..=8000),
            ("history.retention_seconds", self.history.retention_seconds, 1..=100 * YEAR),
            ("history.sandbox_mb", self.history.sandbox_mb, 1..=64),
            ("history.node_mb", self.history.node_mb, 1..=1 << 32),
            ("templates.max_concurrent_builds", templates.max_concurrent_builds as u64, 1..=1024),
            ("templates.build_timeout_seconds", templates.build_timeout_seconds, 1..=YEAR),
            ("templates.image_tag_ttl_seconds", templates.image_tag_ttl_seconds, 0..=YEAR),
        ] {
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                return Err(Error::Invalid(format!("{key} is {value}; use {least} to {most}")));
            }
        }
        if sandbox.max_load_per_cpu.is_nan() || sandbox.max_load_per_cpu <= 0.0 {
            return Err(Error::Invalid("sandbox.max_load_per_cpu must be above 0".into()));
        }
        Ok(())
    }
}

/// Defaults and limits for sandboxes.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxConfig {
    /// The number of vCPUs for a template that does not ask for a number.
    pub cpu_count: u32,
    /// The RAM for a template that does not ask for a size, in MiB.
    pub memory_mb: u32,
    /// The most vCPUs that one sandbox may ask for. The minimum is 1.
    pub max_cpu_count: u32,
    /// The most RAM that one sandbox may ask for, in MiB. The minimum is 128.
    pub max_memory_mb: u32,
    /// The default for `autoPause`: at its deadline a sandbox is paused (`true`) or deleted
    /// (`false`).
    pub auto_pause: bool,
    /// How long to keep a sandbox that was paused only because of the `auto_pause` default.
    ///
    /// Default: until it is deleted.
    pub auto_pause_retention_seconds: Option<u64>,
    /// How much unread output the guest keeps for each process, in MiB.
    pub output_limit_mb: u32,
    /// The time between samples of a running sandbox's metrics.
    ///
    /// A sample can be up to 30 s late during a burst of starts. The node keeps the last 720
    /// samples, in memory.
    pub metrics_interval_seconds: u64,
    /// How long a guest may take to boot, or to flush its disks.
    pub boot_timeout_seconds: u64,
    /// How long a guest may take to answer the node.
    pub agent_timeout_seconds: u64,
    /// How long a runnable guest may stay silent before the node pauses it as hung. See
    /// `docs/sandboxes.md#events`.
    pub frozen_after_seconds: u64,
    /// How much of the host's memory new sandboxes must leave available, in MiB. See
    /// `docs/operations.md#admission`.
    ///
    /// Default: 5% of it, and at least 256.
    pub host_reserve_mb: Option<u64>,
    /// The most private (unshared) memory that the node's sandboxes may use together, in MiB.
    ///
    /// Default: no limit.
    pub memory_budget_mb: Option<u64>,
    /// Starts wait while the host has more than this many runnable threads for each core.
    pub max_load_per_cpu: f64,
    /// How long a start waits for memory, disk space or CPU before it gets a 429.
    pub admission_wait_seconds: u64,
    /// How many sandboxes are started in advance for each template in frequent use. 0 turns the
    /// pool off.
    pub pool_size: usize,
    /// How long a template keeps its pool after the last create from it.
    pub pool_idle_seconds: u64,
    /// How long a VM may idle before it gives its caches back to the host. 0 means never.
    pub reclaim_after_seconds: u64,
    /// When idle sandboxes are set aside, to free their memory until they are needed again. See
    /// `docs/idle.md`.
    pub set_aside: SetAside,
    /// How long a sandbox must have had no connection before it is set aside.
    pub set_aside_after_seconds: u64,
}

/// When a node sets idle sandboxes aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SetAside {
    /// While it is short of memory.
    WhenShort,
    /// However much memory is free.
    Always,
    /// Not at all.
    Never,
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self {
            cpu_count: 2,
            memory_mb: 1024,
            max_cpu_count: 32,
            max_memory_mb: 256 * 1024,
            auto_pause: true,
            auto_pause_retention_seconds: None,
            output_limit_mb: 8,
            metrics_interval_seconds: 5,
            boot_timeout_seconds: 300,
            agent_timeout_seconds: 30,
            frozen_after_seconds: 15,
            host_reserve_mb: None,
            memory_budget_mb: None,
            max_load_per_cpu: 32.0,
            admission_wait_seconds: 10,
            pool_size: 2,
            pool_idle_seconds: 60,
            reclaim_after_seconds: 30,
            set_aside: SetAside::WhenShort,
            set_aside_after_seconds: 2,
        }
    }
}

/// How templates are made and what they leave behind.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TemplatesConfig {
    /// Whether the node builds the `base` template if it is missing.
    pub build_base: bool,
    /// The free space on a template's disk, in MiB, unless its build asks for another amount.
    pub min_free_disk_mb: u64,
    /// How many builds run at once. Further builds wait for their turn.
    pub max_concurrent_builds: usize,
    /// How long one build may take, including the wait for its turn.
    pub build_timeout_seconds: u64,
    /// The largest upload (a `COPY` source, a build context or an image archive), in MiB.
    pub max_upload_mb: u64,
    /// How long an unused upload, converted image layer or cached build step is kept.
    pub cache_retention_days: u64,
    /// How long creates reuse the last lookup of an image's tag. 0 looks it up every time.
    pub image_tag_ttl_seconds: u64,
    /// A create that names no template, and has this key in its metadata, gets the image that the
    /// key's value names.
    ///
    /// Default: no key.
    pub image_metadata_key: Option<String>,
}

impl Default for TemplatesConfig {
    fn default() -> Self {
        Self {
            build_base: true,
            min_free_disk_mb: 10 * 1024,
            max_concurrent_builds: 8,
            build_timeout_seconds: 6 * 3600,
            max_upload_mb: 64 * 1024,
            cache_retention_days: 14,
            image_tag_ttl_seconds: 600,
            image_metadata_key: None,
        }
    }
}

/// What each team may use.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotasConfig {
    /// The limits for every team. A limit that is unset is unlimited.
    pub default: Quota,
    /// The limits for the team `NAME`. A limit that is unset comes from `[quotas.default]`.
    pub teams: BTreeMap<String, Quota>,
}

/// One team's limits. An absent one is unlimited.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// How many sandboxes the team may run at once.
    pub sandboxes: Option<u64>,
    /// How many vCPUs the team's running sandboxes may have in total.
    pub vcpus: Option<u64>,
    /// How much RAM the team's running sandboxes may have in total, in MiB.
    pub memory_mb: Option<u64>,
    /// How much the team's templates, snapshots, sandboxes and volumes may store, in MiB.
    pub storage_mb: Option<u64>,
}

impl Quota {
    /// Whether it limits running sandboxes in any way.
    pub fn limits_running(&self) -> bool {
        self.sandboxes.or(self.vcpus).or(self.memory_mb).is_some()
    }
}

impl QuotasConfig {
    /// Whether any team has a storage quota.
    pub(crate) fn limit_storage(&self) -> bool {
        self.teams.values().chain([&self.default]).any(|quota| quota.storage_mb.is_some())
    }

    pub(crate) fn of(&self, team: &str) -> Quota {
        let own = self.teams.get(team).copied().unwrap_or_default();
        Quota {
            sandboxes: own.sandboxes.or(self.default.sandboxes),
            vcpus: own.vcpus.or(self.default.vcpus),
            memory_mb: own.memory_mb.or(self.default.memory_mb),
            storage_mb: own.storage_mb.or(self.default.storage_mb),
        }
    }
}

/// How disks reach a VMM, and how much of the data directory they may fill.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StorageConfig {
    /// How writable disks are served. Where ublk is missing or fails, FUSE is used. See
    /// `docs/storage.md#the-daemon`.
    pub frontend: ortet_blockd::Frontend,
    /// The free disk space that is kept for pauses and the node's records, in MiB. See
    /// `docs/operations.md#disk-space`.
    ///
    /// Default: 5% of the filesystem, from 64 to 2048.
    pub reserve_mb: Option<u64>,
}

/// Whether and where this node exchanges layers with others.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PeersConfig {
    /// Whether the node reads layers from other nodes, and serves them its own. It needs a cluster.
    pub enabled: bool,
    /// The UDP address to serve on, which every other node must be able to reach.
    ///
    /// Port 0 takes any free port. With an unspecified address such as `0.0.0.0`, the node listens
    /// only on its address in the cluster, if that is one of the host's own addresses.
    pub listen: SocketAddr,
    /// How long a peer may take to connect, and to send each chunk: 100 to 8000.
    ///
    /// A whole request, of up to 4 MiB, may take three times as long.
    pub timeout_ms: u64,
}

impl Default for PeersConfig {
    fn default() -> Self {
        Self { enabled: false, listen: (Ipv4Addr::UNSPECIFIED, 7070).into(), timeout_ms: 2000 }
    }
}

/// Which key encrypts secrets.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecretsConfig {
    /// A file with 32 to 4096 random bytes, whose key encrypts secrets. Give the same one to all
    /// nodes that share a repository. `ORTET_SECRETS_KEY` takes its place.
    ///
    /// Default: the cluster's secret, or else the file `secrets-key` that the node makes in its
    /// data directory.
    pub key_file: Option<PathBuf>,
    /// Files with further keys, which only decrypt. See `docs/secrets.md#changing-the-key`.
    pub other_key_files: Vec<PathBuf>,
    /// In hex.
    #[serde(skip)]
    pub(crate) cluster_key: Option<SecretValue>,
}

/// Whether sandboxes have histories, and how much of them is kept.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryConfig {
    /// Whether the node records histories. If not, it also keeps no list of ended sandboxes.
    pub enabled: bool,
    /// How long an ended sandbox's history and labels are kept. The time counts from its end, or
    /// from the end of the last sandbox or snapshot that came from it.
    pub retention_seconds: u64,
    /// The size of one sandbox's own history, in MiB: 1 to 64. Beyond it, the middle is dropped.
    pub sandbox_mb: u64,
    /// The size of all histories together, in MiB. Beyond it, the team that has most loses its
    /// oldest ones early.
    pub node_mb: u64,
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self { enabled: true, retention_seconds: 7 * 24 * 3600, sandbox_mb: 8, node_mb: 4096 }
    }
}

/// Where volumes are kept.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VolumesConfig {
    /// The folder for all volumes, which must exist. A cluster needs it: give every node the same
    /// folder on a shared filesystem.
    ///
    /// Default: `volumes` in the data directory, on a node that is in no cluster.
    pub dir: Option<PathBuf>,
}

/// The node's cache of downloads.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DownloadsConfig {
    /// The most disk space that cached downloads and the node's copies of recorded ones may take,
    /// in MiB. The cache is smaller while the disk is short of space.
    pub cache_mb: u64,
}

impl Default for DownloadsConfig {
    fn default() -> Self {
        Self { cache_mb: 20_480 }
    }
}
