//! The disks of a VM's snapshot, with the files that are only in its memory so far.
//!
//! That takes a restore. Whoever looks at a diff asks for more of it soon, so the result is kept
//! for a short time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ortet_store::{Stack, StackRecord};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use crate::capacity::host_cpus;
use crate::error::{Context, Result, to_completion};
use crate::lifetime::Lifetime;
use crate::machine::{Launch, Machines};
use crate::meters::{Meters, Operation};
use crate::model::snapshot::{Mount, Snapshot};

/// The layers of a deleted snapshot stay for at most this long.
const KEPT_FOR: Duration = Duration::from_secs(120);

/// Disks, and whether they have all of the guest's files.
type Flushed = (Snapshot, bool);

/// One template can start with the same dataset at different paths.
type Key = (Vec<StackRecord>, Vec<Mount>);

pub(crate) struct Flusher {
    machines: Arc<Machines>,
    meters: Meters,
    lifetime: Lifetime,
    /// No quota counts these VMs.
    turns: Semaphore,
    kept: Mutex<HashMap<Key, Arc<OnceCell<Flushed>>>>,
}

impl Flusher {
    pub(crate) fn new(machines: &Arc<Machines>, meters: &Meters, lifetime: &Lifetime) -> Arc<Self> {
        Arc::new(Self {
            machines: machines.clone(),
            meters: meters.clone(),
            lifetime: lifetime.clone(),
            turns: Semaphore::new(host_cpus()),
            kept: Mutex::default(),
        })
    }

    pub(super) async fn flush(
        self: &Arc<Self>,
        snapshot: Snapshot,
        why: Operation,
    ) -> Result<Flushed> {
        let snapshot = snapshot.files_only();
        if snapshot.memory.is_none() {
            return Ok((snapshot, true));
        }
        let (flusher, cell) = (self.clone(), self.cell(&snapshot));
        to_completion(self.lifetime.tasks.track_future(async move {
            cell.get_or_try_init(|| flusher.restore_and_flush(snapshot, why)).await.cloned()
        }))
        .await
    }

    fn cell(self: &Arc<Self>, snapshot: &Snapshot) -> Arc<OnceCell<Flushed>> {
        let key: Key =
            (snapshot.stacks().map(Stack::record).collect(), snapshot.layout.mounts.clone());
        let new = || {
            let (flusher, key) = (self.clone(), key.clone());
            self.lifetime.spawn_until_stopped(async move {
                tokio::time::sleep(KEPT_FOR).await;
                flusher.kept.lock().remove(&key);
            });
            Arc::default()
        };
        self.kept.lock().entry(key.clone()).or_insert_with(new).clone()
    }

    async fn restore_and_flush(&self, snapshot: Snapshot, operation: Operation) -> Result<Flushed> {
        let _turn = self.turns.acquire().await.doing("wait for a turn to flush a snapshot")?;
        let mut stopwatch = self.meters.stopwatch(operation);
        let is_restorable = |memory| self.machines.check_can_restore(memory).is_ok();
        if !snapshot.memory.as_ref().is_some_and(is_restorable) {
            return Ok((Snapshot { memory: None, ..snapshot }, false));
        }
        let launch = Launch { operation, ..Launch::builder("") };
        let flushed = Box::pin(self.machines.flush_disks(snapshot, launch)).await;
        stopwatch.lap("flush");
        flushed
    }
}
