//! Says how much memory idle sandboxes should give up, and when one of them may have it back.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::sleep;

use super::admission::{START_MIB, Ticket};
use super::{Capacity, HostMemory, host_cpus};
use crate::SetAside;
use crate::error::{Context, Result};

const RECHECK: Duration = Duration::from_millis(20);

/// How long one attempt to come back for a timer waits for room. The sandbox's requests wait meanwhile.
const TIMER_PATIENCE: Duration = Duration::from_secs(1);

/// Room is made ahead of need, so that few starts wait for it: this share of the memory, up to a limit.
const MARGIN_SHARE: u64 = 16;
const MAX_MARGIN_MIB: u64 = 1024;

/// Wakes have turns of their own, since a start keeps its turn while it waits for room.
pub(super) struct Wakes {
    turns: Semaphore,
    /// Held from a wake's look at the memory until it has its tickets.
    deciding: Mutex<()>,
    /// What those that wait for room need. Starts leave that alone.
    pub waiting_mib: AtomicU64,
}

impl Wakes {
    pub(super) fn new() -> Self {
        let (deciding, waiting_mib) = Default::default();
        Self { turns: Semaphore::new(2 * host_cpus()), deciding, waiting_mib }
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
    /// running, so only memory keeps it out. It may use a quarter of the reserve, which stays clear
    /// of the level at which others are paused. For a timer it may pass the budget too, as a guest
    /// that grows does. It gets as many tickets as that memory would give to starts.
    pub(crate) async fn admit_wake(
        &self,
        mib: u64,
        cause: WakeCause,
    ) -> Result<(Vec<Ticket>, SemaphorePermit<'_>)> {
        let (wakes, mib, mut waiting) = (&self.wakes, mib.max(START_MIB), None);
        let (since, patience) = match cause {
            WakeCause::Request(at) => (at, Duration::from_secs(self.config.admission_wait_seconds)),
            WakeCause::Timer => (Instant::now(), TIMER_PATIENCE),
        };
        loop {
            let turn = wakes.turns.acquire().await.doing("queue for a wake")?;
            let why = {
                let _deciding = wakes.deciding.lock();
                let Some(why) = self.shortage_for_wake(mib, cause)? else {
                    let tickets = (0..mib.div_ceil(START_MIB)).map(|_| self.admission.ticket());
                    return Ok((tickets.collect(), turn));
                };
                why
            };
            drop(turn);
            waiting.get_or_insert_with(|| {
                wakes.waiting_mib.fetch_add(mib, Relaxed);
                Waiting(&wakes.waiting_mib, mib)
            });
            self.lifetime.check_running()?;
            if since.elapsed() >= patience {
                return Err(self.refuse(&why));
            }
            // The kernel has no event for memory becoming free.
            sleep(RECHECK).await;
        }
    }

    fn shortage_for_wake(&self, mib: u64, cause: WakeCause) -> Result<Option<String>> {
        let others = Arc::strong_count(&self.admission.starting) as u64 - 1;
        let (needed, memory) = (mib + others * START_MIB, HostMemory::read()?);
        if memory.available_mib < self.reserve_mib(memory) * 3 / 4 + needed {
            return Ok(Some(format!("{} MiB of host memory is available", memory.available_mib)));
        }
        let budget = self.budget_mib().filter(|_| cause != WakeCause::Timer);
        // One that is larger than the budget must still be reachable.
        let passed = budget.filter(|(used, all)| used + others > 0 && used + needed > *all);
        Ok(passed.map(|(used, all)| format!("its VMs use {used} MiB of a budget of {all} MiB")))
    }
}
