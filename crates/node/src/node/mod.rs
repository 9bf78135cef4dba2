//! Starts and stops a node, which is only its components wired together.

mod foundation;
#[cfg(test)]
mod tests;
mod wiring;

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, LocalBoxFuture};
use jiff::Timestamp;
use ortet_store::Layers;

pub(crate) use self::foundation::Foundation;
use crate::Config;
use crate::builds::Builds;
use crate::builds::ReadyMade;
use crate::capacity::Capacity;
use crate::cluster::Membership;
use crate::diffs::Diffs;
use crate::downloads::Recordings;
use crate::error::{Context, Result};
use crate::histories::Histories;
use crate::journal::Journal;
use crate::launcher::Launcher;
use crate::lifetime::{Lifetime, Shutdown};
use crate::lineage::Lineage;
use crate::machine::Machines;
use crate::meters::Meters;
use crate::monitor::Monitor;
use crate::peers::Peers;
use crate::policy_check::PolicyCheck;
use crate::pool::Pool;
use crate::receipts::Receipts;
use crate::records::{LIFECYCLE_KEPT_FOR, Records};
use crate::replication::Replication;
use crate::runtime::{Dependencies, Runtimes};
use crate::sandbox::{
    Drain, IdleGuard, MemoryGuard, SandboxTable, Sandboxes, Summaries, VolumeGuard, watch_storage,
};
use crate::secrets::Secrets;
use crate::services::NamedServices;
use crate::snapshots::Snapshots;
use crate::storage::Storage;
use crate::templates::Templates;
use crate::transfers::SnapshotTransfers;
use crate::uploads::Uploads;
use crate::volumes::Volumes;
use crate::webhooks::Webhooks;

const TIDY_INTERVAL: Duration = Duration::from_secs(600);
const EVENTS_OUTLIVE_SANDBOX: Duration = Duration::from_secs(24 * 3600);
const RECEIPTS_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// The programs that the binary carries for the node.
pub struct Programs {
    /// The guest agent, a static executable.
    pub agent: &'static [u8],
    /// The command that runs the storage daemon with these options.
    pub storage_daemon: fn(&ortet_blockd::Options) -> Command,
    /// The command that runs [`ortet_diskreader::serve`].
    pub disk_reader: fn() -> Command,
}

/// The components of a running node that take requests. Clones are handles to the same ones.
#[derive(Clone)]
pub struct Node {
    /// Made with the data directory, and the same after a restart.
    pub id: String,
    /// Creates and forks.
    pub launcher: Arc<Launcher>,
    /// Checks egress policies.
    pub policies: Arc<PolicyCheck>,
    /// Requests about one sandbox.
    pub sandboxes: Arc<Sandboxes>,
    /// All sandboxes, for lists and lookups.
    pub table: Arc<SandboxTable>,
    /// The servers that guests reach by name.
    pub services: Arc<NamedServices>,
    /// Snapshots and rollbacks.
    pub snapshots: Arc<Snapshots>,
    /// Families of sandboxes and snapshots.
    pub lineage: Arc<Lineage>,
    /// What was done in sandboxes, their labels, and those that have ended.
    pub histories: Arc<Histories>,
    /// What changed between two states, and the files of one.
    pub diffs: Arc<Diffs>,
    /// Requests about templates, their names and their tags.
    pub templates: Arc<Templates>,
    /// Builds of templates.
    pub builds: Arc<Builds>,
    /// The files that builds need.
    pub uploads: Arc<Uploads>,
    /// Requests about volumes.
    pub volumes: Arc<Volumes>,
    /// Requests about secrets.
    pub secrets: Arc<Secrets>,
    /// Webhooks, and the lifecycle events that they get.
    pub webhooks: Arc<Webhooks>,
    /// Teams' recordings of downloads.
    pub recordings: Recordings,
    /// Pushes, exports and imports.
    pub transfers: Arc<SnapshotTransfers>,
    /// What requests with an `Idempotency-Key` did.
    pub receipts: Arc<Receipts>,
    /// The use of space, checks and garbage collection.
    pub storage: Arc<Storage>,
    /// Emptying the node.
    pub drain: Arc<Drain>,
    /// Status and metrics.
    pub monitor: Arc<Monitor>,
    /// The cluster that it is in.
    pub cluster: Membership,
    /// What that cluster is told about its sandboxes.
    pub summaries: Summaries,
    /// Layers to and from other nodes.
    pub peers: Arc<Peers>,
    records: Records,
    pool: Arc<Pool>,
    machines: Arc<Machines>,
    layers: Layers,
    capacity: Arc<Capacity>,
    meters: Meters,
    lifetime: Lifetime,
    replication: Option<Replication>,
    /// Keeps a second server out of the data directory.
    _lock: Arc<File>,
}

impl Node {
    /// Opens `data_dir`, which may be empty, adopts the sandboxes that run from it, and begins to build
    /// `base` if that is missing.
    ///
    /// The future is boxed so that the tasks that it starts are not compiled again in the caller's crate.
    pub fn start(
        config: Config,
        data_dir: &Path,
        programs: Programs,
    ) -> LocalBoxFuture<'_, Result<Self>> {
        Box::pin(Self::start_on(config, data_dir, programs, |it| Box::pin(Runtimes::open(it))))
    }

    pub(crate) async fn start_on(
        config: Config,
        data_dir: &Path,
        programs: Programs,
        open_runtimes: impl FnOnce(Dependencies<'_>) -> BoxFuture<'_, Result<Runtimes>>,
    ) -> Result<Self> {
        config.validate()?;
        let what = format!("use the data directory {}", data_dir.display());
        let data_dir = data_dir.canonicalize().doing(what)?;
        let foundation = Foundation::open(&config, &data_dir, &programs, open_runtimes).await?;
        let (node, handovers) = Self::wire(foundation, &config, &data_dir, &programs)?;
        tokio::spawn(node.sandboxes.clone().follow_handovers(handovers));
        node.start_background_work(&config).await?;
        Ok(node)
    }

    /// Adopts the sandboxes of the last server, and starts the work that goes on in the background.
    async fn start_background_work(&self, config: &Config) -> Result<()> {
        let Self { layers, capacity, meters, lifetime, .. } = self;
        let start_tasks = self.sandboxes.recover_all().await?;
        // Sandboxes are running now, so nothing below may stop the node.
        if let Err(error) = layers.sweep() {
            tracing::warn!(%error, "cannot remove unused layers");
        }
        start_tasks();
        warn_if_untidy(self.builds.tidy(true).await);
        if let Some(replication) = &self.replication {
            replication.start(config, self.table.changes.follow(), lifetime).await;
        }
        if let Err(error) = self.builds.provide(ReadyMade::Base).await {
            tracing::warn!(%error, "cannot begin to build the base template");
        }

        let (table, pool) = (self.table.clone(), self.pool.clone());
        let journal = Journal { records: self.records.clone(), meters: meters.clone() };
        // This goes on during a shutdown, which waits for starts that a dead daemon would hang.
        tokio::spawn(watch_storage(self.machines.clone(), table.clone(), journal));
        lifetime.tasks.spawn(pool.clone().keep_filled());
        lifetime.spawn_until_stopped(
            IdleGuard { table: table.clone(), capacity: capacity.clone() }.run(),
        );
        lifetime.spawn_until_stopped(MemoryGuard { table, capacity: capacity.clone(), pool }.run());
        lifetime.spawn_until_stopped(self.monitor.clone().keep_sampling());
        lifetime.spawn_until_stopped(self.storage.clone().guard_disk());
        lifetime.spawn_until_stopped(self.storage.clone().copy_registry_layers());
        lifetime.spawn_until_stopped(self.secrets.clone().bring_up_to_date());
        lifetime.spawn_until_stopped(self.histories.clone().keep_tidy());
        lifetime.spawn_until_stopped(self.histories.logs.clone().keep_sharing());
        lifetime.spawn_until_stopped(self.webhooks.clone().deliver());
        if config.quotas.limit_storage() {
            lifetime.spawn_until_stopped(self.recordings.clone().keep_measuring());
        }
        let (table, store) = (self.table.clone(), self.volumes.store.clone());
        lifetime.spawn_until_stopped(self.volumes.clone().finish_deleting());
        lifetime
            .spawn_until_stopped(VolumeGuard { table, capacity: capacity.clone(), store }.run());
        lifetime.spawn_until_stopped(keep_records_tidy(self.records.clone()));
        lifetime.spawn_until_stopped(keep_builds_tidy(self.builds.clone(), self.uploads.clone()));
        Ok(())
    }

    /// Cancels builds, lets operations under way end, and deals with running sandboxes. The
    /// process should exit afterwards.
    pub async fn shutdown(&self, how: Shutdown) {
        // First, since a machine that is left running drops its layers, and still needs them.
        self.layers.close();
        self.lifetime.stop(how).await;
        self.histories.logs.stop().await;
        if let Some(replication) = &self.replication {
            replication.stop().await;
        }
        if let Err(error) = self.records.sync().await {
            tracing::warn!(%error);
        }
    }
}

async fn keep_records_tidy(records: Records) {
    loop {
        warn_if_untidy(records.prune_events(Timestamp::now() - EVENTS_OUTLIVE_SANDBOX).await);
        warn_if_untidy(records.prune_receipts(Timestamp::now() - RECEIPTS_KEPT_FOR).await);
        warn_if_untidy(records.prune_lifecycle(Timestamp::now() - LIFECYCLE_KEPT_FOR).await);
        tracing::debug!("pruned old events and receipts");
        tokio::time::sleep(TIDY_INTERVAL).await;
    }
}

async fn keep_builds_tidy(builds: Arc<Builds>, uploads: Arc<Uploads>) {
    loop {
        warn_if_untidy(uploads.forget_unused(builds.upload_retention()).await);
        tokio::time::sleep(TIDY_INTERVAL).await;
        warn_if_untidy(builds.tidy(false).await);
    }
}

fn warn_if_untidy(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::warn!(%error, "cannot tidy up"));
}
