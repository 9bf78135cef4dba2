//! Describes the node to its operator and to the scheduler. It changes nothing.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::RuntimeConfig;
use crate::capacity::{Capacity, HostMemory, MachineUse, Usage, host_cpus, runnable_threads};
use crate::error::{Context, Result};
use crate::machine::Machines;
use crate::meters::Meters;
use crate::model::snapshot::MIB;
use crate::peers::Peers;
use crate::pool::Pool;
use crate::repository::RepositoryClient;
use crate::sandbox::SandboxTable;
use crate::secrets::Secrets;
use crate::services::NamedServices;
use crate::webhooks::Webhooks;

/// A scrape goes without the storage daemon's figures rather than wait longer for them.
const DAEMON_PATIENCE: Duration = Duration::from_secs(2);

/// A node's capacity and use.
#[derive(Clone, Debug)]
pub struct NodeStatus {
    /// Made with the data directory, and the same after a restart.
    pub id: String,
    /// The VMM that its guests boot on, unless it has no VMs.
    pub vmm: Option<ortet_vmm::Fingerprint>,
    /// How its disks reach the VMM.
    pub frontend: ortet_blockd::Frontend,
    /// The host's CPUs.
    pub cpus: usize,
    /// The host's memory.
    pub memory: HostMemory,
    /// Running sandboxes, of all teams.
    pub running: Usage,
    /// How many of those are set aside.
    pub set_aside: usize,
    /// Paused sandboxes, of all teams.
    pub paused: usize,
    /// Whether it refuses to start sandboxes.
    pub draining: bool,
}

/// How much more a node can take.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// The host's CPUs.
    pub cpus: usize,
    /// Threads that want one.
    pub runnable: u32,
    /// The memory that sandboxes may use, and how much of that is free.
    pub memory: HostMemory,
    /// Whether it refuses to start sandboxes.
    pub draining: bool,
}

/// Reads the state of the other components.
pub struct Monitor {
    pub(crate) node_id: String,
    pub(crate) frontend: ortet_blockd::Frontend,
    pub(crate) sandboxes: Arc<SandboxTable>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) meters: Meters,
    pub(crate) pool: Arc<Pool>,
    pub(crate) services: Arc<NamedServices>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) downloads: ortet_downloads::Downloads,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) history: Arc<crate::history::HistoryLogs>,
    pub(crate) webhooks: Arc<Webhooks>,
    pub(crate) repository: Option<RepositoryClient>,
}

impl Monitor {
    /// The node's capacity and use now.
    pub fn status(&self) -> Result<NodeStatus> {
        Ok(NodeStatus {
            id: self.node_id.clone(),
            vmm: self.machines.runtimes.vmm().cloned(),
            frontend: self.frontend,
            cpus: host_cpus(),
            memory: HostMemory::read()?,
            running: self.capacity.leased(),
            set_aside: self.sandboxes.count_aside(),
            paused: self.sandboxes.all().iter().filter(|info| info.paused.is_some()).count(),
            draining: self.capacity.is_draining(),
        })
    }

    /// How much more it can take now. Blocks.
    pub fn headroom(&self) -> Result<Headroom> {
        let mut memory = HostMemory::read()?;
        let reserve = self.capacity.reserve_mib(memory);
        memory.total_mib = memory.total_mib.saturating_sub(reserve);
        memory.available_mib = memory.available_mib.saturating_sub(reserve);
        if let Some((used, budget)) = self.capacity.budget_mib() {
            memory.total_mib = memory.total_mib.min(budget);
            memory.available_mib = memory.available_mib.min(budget.saturating_sub(used));
        }
        // This thread is one of them.
        let runnable = runnable_threads().unwrap_or(1).saturating_sub(1);
        Ok(Headroom { cpus: host_cpus(), runnable, memory, draining: self.capacity.is_draining() })
    }

    /// The class of the VMM that it boots guests on, or `process` if it has no VMs.
    pub fn class(&self) -> String {
        self.machines.runtimes.class()
    }

    /// The classes beside [`Self::class`] whose RAM it can restore, and the names of its runtimes.
    pub fn other_classes(&self) -> Vec<String> {
        let default = self.class();
        self.machines.runtimes.classes().filter(|class| *class != default).collect()
    }

    /// Which runtimes it allows to whom.
    pub fn runtime_rules(&self) -> &RuntimeConfig {
        &self.capacity.runtimes
    }

    /// The identity of its repository.
    pub async fn repository_id(&self) -> Result<Option<String>> {
        let Some(repository) = &self.repository else { return Ok(None) };
        repository.call(|repository| repository.id()).await.map(|id| Some(id.to_string()))
    }

    /// All of the node's metrics, as OpenMetrics text.
    pub async fn prometheus(&self) -> Result<String> {
        let (machines, disk, status) = (&self.machines, &self.capacity.disk, self.status()?);
        let mut all = Registry::with_prefix("ortet");
        self.meters.register_in(&mut all);
        self.secrets.register_in(&mut all);
        self.history.register_in(&mut all);
        self.webhooks.register_in(&mut all);
        self.services.register_in(&mut all);
        machines.volumes().meters.register_in(&mut all);
        let by_runtime = Family::<[(&str, &str); 1], Gauge>::default();
        for info in self.sandboxes.all() {
            let gauge = by_runtime.get_or_create(&[("runtime", info.runtime.into())]);
            gauge.inc_by(info.paused.is_none().into());
        }
        all.register("runtime_sandboxes", "Sandboxes that run, by runtime", by_runtime);
        let by_outcome = Family::<[(&str, &str); 1], Counter>::default();
        for (outcome, count) in self.downloads.totals().by_outcome() {
            by_outcome.get_or_create(&[("outcome", outcome)]).inc_by(count);
        }
        all.register("downloads", "Requests that were not direct, by outcome", by_outcome);
        let mut gauges = vec![
            ("download_cache_bytes", "The cache of downloads", self.downloads.stored_bytes()),
            ("running_sandboxes", "Sandboxes that run", status.running.sandboxes),
            ("set_aside_sandboxes", "Those of them that are set aside", status.set_aside as u64),
            ("paused_sandboxes", "Sandboxes that are paused", status.paused as u64),
            ("draining", "Whether the node refuses to start sandboxes", status.draining.into()),
            ("host_memory_bytes", "The host's memory", status.memory.total_mib * MIB),
            (
                "host_available_bytes",
                "Free or reclaimable memory",
                status.memory.available_mib * MIB,
            ),
            ("promised_memory_bytes", "RAM of running guests", status.running.memory_mib * MIB),
            (
                "private_memory_bytes",
                "Memory that guests share with none",
                machines.roster.private_bytes(),
            ),
            ("disk_bytes", "The data directory's filesystem", disk.total_bytes),
            ("disk_free_bytes", "What is free on it", disk.free_bytes()?),
            ("disk_reserve_bytes", "What is kept for pauses and records", disk.reserve_bytes),
            ("pooled_sandboxes", "Machines started ahead", self.pool.len() as u64),
            ("pooled_networks", "Network namespaces made ahead", machines.network.pooled() as u64),
        ];
        if let Ok(Ok(stats)) = tokio::time::timeout(DAEMON_PATIENCE, machines.blockd.stats()).await
        {
            let reads = stats.reads;
            gauges.push(("cache_bytes", "The cache of fetched blocks", reads.cached_bytes));
            gauges.push(("pooled_ublk_devices", "ublk devices started ahead", stats.ublk_spares));
            for (name, help, count) in [
                ("storage_restarts", "Storage workers that died and were replaced", stats.restarts),
                ("ublk_failures", "Disks on FUSE because ublk failed", stats.ublk_failures),
                ("ublk_pool_hits", "Disks that found a device ready", stats.ublk_pool_hits),
                ("cache_hits", "Reads that the cache answered", reads.hits),
                ("cache_misses", "Reads that waited for a fetch", reads.misses),
                (
                    "repository_reads",
                    "Ranges asked of the repository or a registry",
                    reads.requests,
                ),
                ("repository_read_failures", "Those that failed", reads.failures),
                ("repository_read_bytes", "What the others brought", reads.fetched_bytes),
                ("peer_read_bytes", "What came from peers instead", reads.peer_bytes),
            ] {
                all.register(name, help, ConstCounter::new(count));
            }
        }
        let peers = self.peers.swarm.get().map(ortet_peers::Swarm::counters).unwrap_or_default();
        for (name, help, count) in [
            ("peer_reads", "Ranges asked of peers", peers.requests),
            ("peer_read_failures", "Those that failed", peers.failures),
            ("peer_wrong_answers", "Those that failed verification", peers.wrong_answers),
            ("peer_served_bytes", "What was sent to peers", peers.served_bytes),
            ("peer_refusals", "Callers that were turned away", peers.refusals),
        ] {
            all.register(name, help, ConstCounter::new(count));
        }
        for (name, help, value) in gauges {
            all.register(name, help, ConstGauge::new(value.cast_signed()));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all).doing("write the metrics")?;
        Ok(text)
    }
}
