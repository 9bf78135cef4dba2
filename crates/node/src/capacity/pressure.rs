//! Says how much memory idle sandboxes should give up, and when one of them may have it back.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::sleep;

use super::admission::{START_MIB, Ticket};
use super::{Capacity, HostMemory, host_cpus};
use crate::SetAside;
use crate::error::{Context, Error, Result};

const RECHECK: Duration = Duration::from_millis(20);

/// Room is made ahead of need, so that few starts wait for it: this share of the memory, up to a limit.
const MARGIN_SHARE: u64 = 16;
const MAX_MARGIN_MIB: u64 = 1024;

/// Wakes have turns of their own, since a start keeps its turn while it waits for room.
pub(super) struct Wakes {
    turns: Semaphore,
    /// What those that wait for room need. Starts leave that alone.
    pub waiting_mib: AtomicU64,
}

impl Wakes {
    pub(super) fn new() -> Self {
        Self { turns: Semaphore::new(2 * host_cpus()), waiting_mib: AtomicU64::new(0) }
    }
}

struct Waiting<'a>(&'a AtomicU64, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// Why a sandbox is brought back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WakeCause {
    /// A request that was made then.
    Request(Instant),
    Timer,
}

impl Capacity {
    /// How long a sandbox must have been left alone to be set aside. `None` if none ever is.
    pub(crate) fn set_aside_after(&self) -> Option<Duration> {
        let seconds = self.config.set_aside_after_seconds;
        (self.config.set_aside != SetAside::Never).then(|| Duration::from_secs(seconds))
    }

    /// How much memory the node would like idle sandboxes to give up. This blocks.
    pub(crate) fn wanted_mib(&self) -> Result<u64> {
        if self.config.set_aside == SetAside::Always {
            return Ok(u64::MAX);
        }
        let (memory, needed) = (HostMemory::read()?, self.needed_mib());
        let with_margin = |all: u64| needed + (all / MARGIN_SHARE).min(MAX_MARGIN_MIB);
        let of_host = self.reserve_mib(memory) + with_margin(memory.total_mib);
        let of_budget = |(used, all): (u64, u64)| (used + with_margin(all)).saturating_sub(all);
        let of_budget = self.budget_mib().map_or(0, of_budget);
        Ok(of_host.saturating_sub(memory.available_mib).max(of_budget))
    }

    /// Waits until a sandbox that was set aside can have `mib` again, and for its turn. It counts as
    /// running, so only memory keeps it out, and it may use half of the reserve. For a timer it may
    /// pass the budget too, as a guest that grows does.
    pub(crate) async fn admit_wake(
        &self,
        mib: u64,
        cause: WakeCause,
    ) -> Result<(Ticket, SemaphorePermit<'_>)> {
        let (wakes, mib) = (&self.wakes, mib.max(START_MIB));
        let (mut waiting, patience) = (None, self.config.admission_wait_seconds);
        loop {
            let turn = wakes.turns.acquire().await.doing("queue for a wake")?;
            let Some(why) = self.shortage_for_wake(mib, cause)? else {
                return Ok((self.admission.ticket(), turn));
            };
            drop(turn);
            waiting.get_or_insert_with(|| {
                wakes.waiting_mib.fetch_add(mib, Relaxed);
                Waiting(&wakes.waiting_mib, mib)
            });
            self.lifetime.check_running()?;
            if !matches!(cause, WakeCause::Request(at) if at.elapsed().as_secs() < patience) {
                self.meters.refusals.inc();
                let what = "the node has reached its maximum number of concurrent sandboxes";
                return Err(Error::NoRoom(format!("{what} at work: {why}")));
            }
            // The kernel has no event for memory becoming free.
            sleep(RECHECK).await;
        }
    }

    fn shortage_for_wake(&self, mib: u64, cause: WakeCause) -> Result<Option<String>> {
        let others = Arc::strong_count(&self.admission.starting) as u64 - 1;
        let (needed, memory) = (mib + others * START_MIB, HostMemory::read()?);
        if memory.available_mib < self.reserve_mib(memory) / 2 + needed {
            return Ok(Some(format!("{} MiB of host memory is available", memory.available_mib)));
        }
        let budget = self.budget_mib().filter(|_| cause != WakeCause::Timer);
        // One that is larger than the budget must still be reachable.
        let passed = budget.filter(|(used, all)| used + others > 0 && used + needed > *all);
        Ok(passed.map(|(used, all)| format!("its VMs use {used} MiB of a budget of {all} MiB")))
    }
}
