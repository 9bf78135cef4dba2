//! The node's settings. `docs/config.md` describes each key.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::MIN_MEMORY_MIB;
use crate::error::{Error, Result};

/// Everything a node can be told, one field per TOML table.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// `[sandbox]`
    pub sandbox: SandboxConfig,
    /// `[runtime]`
    pub runtime: crate::RuntimeConfig,
    /// `[templates]`
    pub templates: TemplatesConfig,
    /// `[quotas]`
    pub quotas: QuotasConfig,
    /// `[storage]`
    pub storage: StorageConfig,
    /// `[vmm]`
    pub vmm: ortet_vmm::Config,
    /// `[guest]`
    pub guest: ortet_boot::Config,
    /// `[network]`
    pub network: ortet_net::Config,
    /// `[image]`
    pub image: ortet_image::Config,
    /// `[snapshot]`
    pub snapshot: ortet_store::SnapshotConfig,
    /// `[backend]`
    pub backend: ortet_store::BackendConfig,
    /// `[peers]`
    pub peers: crate::PeersConfig,
}

impl Config {
    pub(crate) fn store(&self) -> ortet_store::Config {
        ortet_store::Config {
            snapshot: self.snapshot.clone(),
            backend: self.backend.clone(),
            cache: self.image.cache.clone(),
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
            ("sandbox.host_reserve_mb", sandbox.host_reserve_mb.unwrap_or(0), 0..=1 << 32),
            ("storage.reserve_mb", self.storage.reserve_mb.unwrap_or(0), 0..=1 << 32),
            ("peers.timeout_ms", self.peers.timeout_ms, 100..=8000),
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
    /// vCPUs of a template that names no number.
    pub cpu_count: u32,
    /// RAM of a template that names no size, in MiB.
    pub memory_mb: u32,
    /// The most vCPUs that one sandbox may have.
    pub max_cpu_count: u32,
    /// The most RAM that one sandbox may have, in MiB.
    pub max_memory_mb: u32,
    /// Whether a sandbox pauses at its deadline when its create request does not say.
    pub auto_pause: bool,
    /// How long a sandbox that paused at its deadline without asking for that is kept. Without
    /// this, it is kept until it is deleted.
    pub auto_pause_retention_seconds: Option<u64>,
    /// How much unread output the guest keeps for each process, in MiB.
    pub output_limit_mb: u32,
    /// How often a running guest's metrics are sampled.
    pub metrics_interval_seconds: u64,
    /// How long a guest may take to boot, or to flush its disks.
    pub boot_timeout_seconds: u64,
    /// How long a guest may take to answer the node.
    pub agent_timeout_seconds: u64,
    /// How long a guest that could run may stay silent before it counts as frozen.
    pub frozen_after_seconds: u64,
    /// Host memory that new sandboxes must leave available, in MiB.
    pub host_reserve_mb: Option<u64>,
    /// The most private memory that all of the node's VMs may use, in MiB.
    pub memory_budget_mb: Option<u64>,
    /// No sandbox starts while more threads than this want each CPU.
    pub max_load_per_cpu: f64,
    /// How long a start waits for memory, disk or CPU before it is refused.
    pub admission_wait_seconds: u64,
    /// How many VMs are restored ahead for each template in demand.
    pub pool_size: usize,
    /// How long after its last create a template stays in demand.
    pub pool_idle_seconds: u64,
    /// How long a guest idles before it gives back its file cache. Zero is never.
    pub reclaim_after_seconds: u64,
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
        }
    }
}

/// How templates are made and what they leave behind.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TemplatesConfig {
    /// Whether the node makes the `base` template when it has none.
    pub build_base: bool,
    /// Free space on a template's disk when its build names none, in MiB.
    pub min_free_disk_mb: u64,
    /// How many builds run at once. Others wait their turn.
    pub max_concurrent_builds: usize,
    /// How long one build may run.
    pub build_timeout_seconds: u64,
    /// The largest upload (a COPY source, a build context or an image archive), in MiB.
    pub max_upload_mb: u64,
    /// How long an unused upload or cached build step is kept.
    pub cache_retention_days: u64,
    /// How long a create from an image's tag goes by the last lookup of that tag.
    pub image_tag_ttl_seconds: u64,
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
        }
    }
}

/// What each team may use.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotasConfig {
    /// Applies to every team, for each limit that its own entry leaves out.
    pub default: Quota,
    /// By team name.
    pub teams: BTreeMap<String, Quota>,
}

/// One team's limits. An absent one is unlimited.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Running sandboxes.
    pub sandboxes: Option<u64>,
    /// vCPUs of running sandboxes.
    pub vcpus: Option<u64>,
    /// RAM of running sandboxes, in MiB.
    pub memory_mb: Option<u64>,
    /// What its templates, snapshots and sandboxes store, in MiB. Uploads may take as much again.
    pub storage_mb: Option<u64>,
}

impl Quota {
    /// Whether it limits running sandboxes in any way.
    pub fn limits_running(&self) -> bool {
        self.sandboxes.or(self.vcpus).or(self.memory_mb).is_some()
    }
}

impl QuotasConfig {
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
    /// `auto`, `fuse` or `ublk`.
    pub frontend: ortet_blockd::Frontend,
    /// Free space that is kept for pauses and records, in MiB.
    pub reserve_mb: Option<u64>,
}
