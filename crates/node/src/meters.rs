//! The node's Prometheus metrics. `docs/operations.md` lists them.

use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::error::{Doing, Result};
use crate::snapshot::MIB;
use crate::{Event, Node};

/// A scrape goes without the storage daemon's figures rather than wait longer for them.
const DAEMON_PATIENCE: Duration = Duration::from_secs(2);

type Labels = [(&'static str, &'static str); 2];

/// What a start or a capture is for.
#[derive(Clone, Copy, Debug, Default, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Operation {
    Create,
    Resume,
    Fork,
    /// The making of what the children of a fresh fork start from.
    Fresh,
    Rollback,
    Pause,
    Snapshot,
    /// A push or an export of a snapshot.
    Export,
    Import,
    /// A read from a paused sandbox.
    Download,
    /// A restore that only proves a capture.
    Trial,
    /// A restore ahead of its create.
    Pool,
    /// The node's own: builds, and the snapshots that templates start from.
    #[default]
    Build,
}

#[derive(Clone)]
pub(crate) struct Meters {
    stages: Family<Labels, Histogram, fn() -> Histogram>,
    events: Family<Labels, Counter>,
    pub refusals: Counter,
}

/// Times the stages of one operation, each from the end of the last.
pub(crate) struct Stopwatch {
    meters: Meters,
    operation: Operation,
    last: Instant,
}

impl Meters {
    pub(crate) fn new() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.000_5, 2.0, 18));
        let (events, refusals) = Default::default();
        Self { stages: Family::new_with_constructor(histogram), events, refusals }
    }

    pub(crate) fn stopwatch(&self, operation: Operation) -> Stopwatch {
        Stopwatch { meters: self.clone(), operation, last: Instant::now() }
    }

    pub(crate) fn count(&self, event: &Event) {
        self.events
            .get_or_create(&[("kind", event.kind.into()), ("blame", event.blame.into())])
            .inc();
    }
}

impl Stopwatch {
    pub(crate) fn lap(&mut self, stage: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        let labels = [("operation", self.operation.into()), ("stage", stage)];
        tracing::trace!(operation = labels[0].1, stage, "a stage ended");
        self.meters.stages.get_or_create(&labels).observe((self.last - began).as_secs_f64());
    }
}

impl Node {
    /// All of the node's metrics, as OpenMetrics text.
    pub async fn prometheus(&self) -> Result<String> {
        let (host, status) = (&self.0.host, self.status()?);
        let Meters { stages, events, refusals } = host.meters.clone();
        let mut all = Registry::with_prefix("ortet");
        all.register("stage_seconds", "Time in each stage of an operation", stages);
        all.register("events", "Events of sandboxes", events);
        all.register(
            "refusals",
            "Requests refused for lack of memory, disk, CPU or a turn",
            refusals,
        );
        let by_runtime = Family::<[(&str, &str); 1], Gauge>::default();
        for info in self.0.sandboxes.read().values().map(|sandbox| sandbox.info()) {
            let gauge = by_runtime.get_or_create(&[("runtime", info.runtime.into())]);
            gauge.inc_by(info.paused.is_none().into());
        }
        all.register("runtime_sandboxes", "Sandboxes that run, by runtime", by_runtime);
        let mut gauges = vec![
            ("running_sandboxes", "Sandboxes that run", status.running.sandboxes),
            ("paused_sandboxes", "Sandboxes that are paused", status.paused as u64),
            ("draining", "Whether the node refuses to start sandboxes", status.draining.into()),
            ("host_memory_bytes", "The host's memory", status.memory.total_mib * MIB),
            (
                "host_available_bytes",
                "Free or reclaimable memory",
                status.memory.available_mib * MIB,
            ),
            ("promised_memory_bytes", "RAM of running guests", status.running.memory_mib * MIB),
            ("private_memory_bytes", "Memory that guests share with none", host.private_bytes()),
            ("disk_bytes", "The data directory's filesystem", host.disk.total_bytes),
            ("disk_free_bytes", "What is free on it", host.disk.free_bytes()?),
            ("disk_reserve_bytes", "What is kept for pauses and records", host.disk.reserve_bytes),
            ("pooled_sandboxes", "Machines started ahead", self.0.pool.len() as u64),
            ("pooled_networks", "Network namespaces made ahead", host.network.pooled() as u64),
        ];
        if let Ok(Ok(stats)) = tokio::time::timeout(DAEMON_PATIENCE, host.blockd.stats()).await {
            let reads = stats.reads;
            gauges.push(("cache_bytes", "The cache of fetched blocks", reads.cached_bytes));
            for (name, help, count) in [
                ("storage_restarts", "Storage workers that died and were replaced", stats.restarts),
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
        let peers = self.0.peers.swarm.get().map(ortet_peers::Swarm::counters).unwrap_or_default();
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
