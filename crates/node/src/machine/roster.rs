//! The machines that run, as those who do not own them see them: the watchers of storage, of
//! memory and of guests that have gone silent.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ortet_blockd::Holding;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Machines;
use crate::capacity::MachineUse;
use crate::error::{Context, Result};
use crate::events::{Blame, Event, EventKind};
use crate::runtime::Probe;

const TICK: Duration = Duration::from_secs(1);

/// An instance that stays stopped for this many ticks is given up.
const STOPPED_TICKS: u32 = 5;

/// By the name under which the storage daemon knows each.
#[derive(Default)]
pub(crate) struct Roster(pub(super) Mutex<HashMap<String, Arc<Entry>>>);

#[derive(Default)]
pub(crate) struct Entry {
    pub holder: String,
    /// How many images the storage daemon has open for it.
    images: usize,
    /// Set once its instance runs.
    pub(super) probe: OnceLock<Box<dyn Probe>>,
    /// Whether the node itself has stopped the guest.
    pub held: AtomicBool,
    /// What it has written since its last capture. This is followed only if a quota needs it.
    pub unsealed_bytes: AtomicU64,
    cause: OnceLock<Event>,
    ended_by_node: CancellationToken,
}

impl Entry {
    pub(super) fn new(holder: &str, images: usize) -> Self {
        Self { holder: holder.into(), images, ..Self::default() }
    }

    /// Ends the machine, with `cause` as the reason that its owner is given.
    pub(crate) fn end_with(&self, cause: Event) {
        self.cause.get_or_init(|| cause);
        self.ended_by_node.cancel();
        self.probe.get().inspect(|probe| probe.kill());
    }

    pub(super) async fn ended_by_node(&self) -> Event {
        self.ended_by_node.cancelled().await;
        self.cause.wait().clone()
    }

    pub(crate) fn private_bytes(&self) -> u64 {
        self.probe.get().map_or(0, |probe| probe.private_bytes())
    }
}

impl Roster {
    fn entries(&self) -> Vec<Arc<Entry>> {
        self.0.lock().values().cloned().collect()
    }

    pub(crate) fn entry(&self, holder: &str) -> Option<Arc<Entry>> {
        self.0.lock().get(holder).cloned()
    }
}

impl MachineUse for Roster {
    fn private_bytes(&self) -> u64 {
        self.entries().iter().map(|entry| entry.private_bytes()).sum()
    }

    fn surplus_threads(&self) -> u32 {
        let probes = self.entries().into_iter();
        let all = probes.filter_map(|entry| Some(entry.probe.get()?.surplus_threads()));
        all.sum::<usize>().try_into().unwrap_or(u32::MAX)
    }
}

impl Machines {
    /// Ends the machines whose images the storage daemon no longer has. A guest whose pages are all
    /// cached would not notice, and would seem to run on with dead disks.
    pub(crate) async fn end_machines_without_images(&self) -> Result<()> {
        let entries = self.roster.entries();
        let holdings =
            self.blockd.holders().await.doing("ask the storage daemon for its images")?;
        let count = |holding: &Holding| holding.disks.len() + usize::from(holding.ram.is_some());
        let served: HashMap<_, _> = holdings.iter().map(|it| (&it.holder, count(it))).collect();
        let is_whole = |entry: &Entry| served.get(&entry.holder) == Some(&entry.images);
        entries.iter().filter(|entry| !is_whole(entry)).for_each(|entry| lose(entry));
        Ok(())
    }

    /// Ends every machine, since no storage daemon runs and none can be started.
    pub(crate) fn end_all_machines(&self) {
        self.roster.entries().iter().for_each(|entry| lose(entry));
    }

    /// Returns once a guest has had `limit` of time in which it could have run. Time does not
    /// count while it waits for a host CPU or for storage, or while the node holds it. An instance
    /// that has been stopped from outside is ended.
    pub(crate) async fn guest_time(&self, entry: &Entry, limit: Duration) {
        let Some(probe) = entry.probe.get() else { return std::future::pending().await };
        // Nearly every caller has its answer, and has gone, before this ends.
        tokio::time::sleep(TICK).await;
        let (mut had, mut stopped_ticks) = (Duration::ZERO, 0);
        while had < limit {
            let (began, starved) = (Instant::now(), probe.time_starved());
            tokio::time::sleep(TICK).await;
            let waiting = tokio::time::timeout(TICK, self.blockd.is_waiting(&entry.holder)).await;
            let stopped = probe.is_stopped_from_outside(entry.held.load(Relaxed));
            stopped_ticks = if stopped { stopped_ticks + 1 } else { 0 };
            if stopped_ticks == STOPPED_TICKS {
                let detail = "its machine was stopped from outside, and did not go on";
                entry.end_with(Event::now(EventKind::VmmExit, Blame::Platform, detail));
            }
            if !stopped && matches!(waiting, Ok(Ok(false))) && !entry.held.load(Relaxed) {
                let since = |(thread, now): (_, Duration)| now.checked_sub(*starved.get(&thread)?);
                let starved =
                    probe.time_starved().into_iter().filter_map(since).max().unwrap_or_default();
                had += began.elapsed().saturating_sub(starved).min(TICK);
            }
        }
    }
}

fn lose(entry: &Entry) {
    entry.end_with(Event::now(EventKind::StorageError, Blame::Platform, "the storage daemon died"));
}
