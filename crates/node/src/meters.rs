//! The node's Prometheus metrics. `docs/operations.md` lists them.

use std::time::Instant;

use ortet_egress::ProxyMeters;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::activity::Activity;
use crate::events::Event;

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
    /// The capture of an idle sandbox whose memory is wanted.
    SetAside,
    /// Its restore.
    Wake,
    Pause,
    Snapshot,
    /// A push or an export of a snapshot.
    Export,
    Import,
    /// A read from a paused sandbox.
    Download,
    /// A diff or a patch.
    Diff,
    /// A listing of a sealed disk's folder, or a read of its file.
    Browse,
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
    pub dataset_mounts: Counter,
    pub proxy: ProxyMeters,
    /// The figures for each team, which Prometheus does not get.
    pub activity: Activity,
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
        let (events, refusals, dataset_mounts, proxy, activity) = Default::default();
        let stages = Family::new_with_constructor(histogram as fn() -> Histogram);
        Self { stages, events, refusals, dataset_mounts, proxy, activity }
    }

    pub(crate) fn stopwatch(&self, operation: Operation) -> Stopwatch {
        Stopwatch { meters: self.clone(), operation, last: Instant::now() }
    }

    pub(crate) fn register_in(&self, all: &mut Registry) {
        let Self { stages, events, refusals, dataset_mounts, proxy, .. } = self.clone();
        proxy.register_in(all);
        all.register("stage_seconds", "Time in each stage of an operation", stages);
        all.register("dataset_mounts", "Datasets in new sandboxes and forks", dataset_mounts);
        all.register("events", "Events of sandboxes", events);
        all.register(
            "refusals",
            "Requests refused for lack of memory, disk, CPU or a turn",
            refusals,
        );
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
