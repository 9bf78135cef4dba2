//! Chooses the sandboxes to [set aside](super::aside) when memory is wanted: those that have been
//! left alone the longest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::SandboxTable;
use super::aside::Attempt;
use super::handle::Handle;
use crate::RuntimeName;
use crate::capacity::{Capacity, HostMemory, host_cpus};
use crate::error::{Result, blocking};
use crate::model::snapshot::MIB;

/// The kernel has no event for memory becoming short.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A sandbox that was found at work is asked again after a time that doubles between these.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(16);

/// How long a sandbox is left alone after it was captured in vain.
const AFTER_WASTE: Duration = Duration::from_secs(60);

/// A container's capture holds its memory again as a dump, and twice more during the trial restore.
const CONTAINER_COPIES: u64 = 3;

pub(crate) struct IdleGuard {
    pub table: Arc<SandboxTable>,
    pub capacity: Arc<Capacity>,
}

struct Candidate {
    sandbox: Arc<Handle>,
    unused_since: Instant,
    mib: u64,
}

impl IdleGuard {
    pub(crate) async fn run(self) {
        let Some(least_idle) = self.capacity.set_aside_after() else { return };
        let (guard, at_once) = (Arc::new(self), host_cpus().clamp(2, 16));
        let (mut attempts, mut leaving_mib) = (JoinSet::<u64>::new(), 0);
        loop {
            tokio::select! {
                Some(mib) = attempts.join_next() => leaving_mib -= mib.unwrap_or(0),
                () = sleep(CHECK_INTERVAL) => {}
            }
            let (guard, most) = (guard.clone(), at_once - attempts.len());
            let chosen = blocking(move || guard.choose(least_idle, leaving_mib, most)).await;
            for candidate in chosen.unwrap_or_default() {
                leaving_mib += candidate.mib;
                candidate.sandbox.attempts.lock().is_under_way = true;
                attempts.spawn(candidate.attempt());
            }
        }
    }

    /// This blocks.
    fn choose(
        &self,
        least_idle: Duration,
        leaving_mib: u64,
        most: usize,
    ) -> Result<Vec<Candidate>> {
        let mut wanted = self.capacity.wanted_mib()?.saturating_sub(leaving_mib);
        if wanted == 0 || self.capacity.is_draining() {
            return Ok(Vec::new());
        }
        let unused = |sandbox: Arc<Handle>| Some((sandbox.worth_asking()?, sandbox));
        let mut idle: Vec<_> = self.table.handles().into_iter().filter_map(unused).collect();
        idle.retain(|(since, _)| since.elapsed() >= least_idle);
        idle.sort_by_key(|(since, _)| *since);
        // A capture copies what the guest has written, first in memory and then to the disk, whose
        // last space is for the sandboxes' own files.
        let disk = &self.capacity.disk;
        let disk_mib = disk.room_bytes()?.saturating_sub(disk.reserve_bytes) / MIB;
        let mut room = (HostMemory::read()?.available_mib * 3 / 4).min(disk_mib);
        let mut chosen = Vec::new();
        for (unused_since, sandbox) in idle {
            if wanted == 0 || chosen.len() == most {
                break;
            }
            let mib = sandbox.link_now().map_or(0, |link| link.entry.private_bytes() / MIB).max(1);
            let copies =
                if sandbox.info().runtime == RuntimeName::Vm { 1 } else { CONTAINER_COPIES };
            if (leaving_mib + mib) * copies <= room {
                (room, wanted) = (room - mib * copies, wanted.saturating_sub(mib));
                chosen.push(Candidate { sandbox, unused_since, mib });
            }
        }
        Ok(chosen)
    }
}

impl Candidate {
    /// Gives the MiB that it was expected to free.
    async fn attempt(self) -> u64 {
        let Self { sandbox, unused_since, mib } = self;
        let own = sandbox.clone();
        let asked = sandbox.ask(move |actor| {
            Box::pin(async move { Ok(actor.set_aside(&own, unused_since).await) })
        });
        let outcome = asked.await.and_then(Result::ok);
        let (mut attempts, now) = (sandbox.attempts.lock(), Instant::now());
        let is_repeat = attempts.last_at > unused_since;
        attempts.retry_after = match outcome {
            Some(Attempt::Done) => Duration::ZERO,
            _ if is_repeat => (2 * attempts.retry_after).clamp(FIRST_RETRY, LAST_RETRY),
            _ => FIRST_RETRY,
        };
        if outcome == Some(Attempt::Wasted) {
            attempts.none_before = now + AFTER_WASTE;
        }
        (attempts.last_at, attempts.is_under_way) = (now, false);
        mib
    }
}

impl Handle {
    /// Since when nobody has used it, if it has a machine and was not found at work just now.
    fn worth_asking(&self) -> Option<Instant> {
        let link = self.link_now().filter(|it| it.net.open_connections() == 0)?;
        let (attempts, now) = (*self.attempts.lock(), Instant::now());
        let since = link.net.last_used().map_or(link.made_at, |at| at.max(link.made_at));
        let is_due = since > attempts.last_at || now >= attempts.last_at + attempts.retry_after;
        let is_free = !attempts.is_under_way && now >= attempts.none_before && !self.info().frozen;
        (is_due && is_free).then_some(since)
    }

    /// Whether it is being set aside, or may be soon.
    pub(super) fn may_make_room(&self) -> bool {
        let is_under_way = self.attempts.lock().is_under_way;
        is_under_way || self.worth_asking().is_some()
    }
}
