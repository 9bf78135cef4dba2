//! Decides when the host can take one more machine, or one more capture.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::{Capacity, host_cpus, runnable_threads};
use crate::HostMemory;
use crate::error::{Context, Error, Result};
use crate::model::snapshot::MIB;

/// How long a start waits its turn. The E2B SDKs give up on a request after 60 s.
const QUEUE_TIME: Duration = Duration::from_secs(50);

const RECHECK: Duration = Duration::from_millis(100);

/// Every sandbox may be waiting for the end of a burst, so each looks seldom.
const BURST_RECHECK: Duration = Duration::from_secs(1);

/// What a VM is taken to need until it has started.
pub(super) const START_MIB: u64 = 48;

/// Waits for a call to a guest, and gives up `turn` if that takes long, so that a guest which does
/// not answer cannot hold up the queue behind it.
pub(crate) async fn releasing_turn_if_slow<T, Turn>(
    turn: &mut Option<Turn>,
    call: impl Future<Output = T>,
) -> T {
    const PATIENCE: Duration = Duration::from_secs(5);
    releasing_turn_when(turn, sleep(PATIENCE), call).await
}

/// Waits for `work`, and gives up `turn` as soon as `stalled` completes.
pub(crate) async fn releasing_turn_when<T, Turn>(
    turn: &mut Option<Turn>,
    stalled: impl Future<Output = ()>,
    work: impl Future<Output = T>,
) -> T {
    let mut work = std::pin::pin!(work);
    tokio::select! {
        biased;
        outcome = &mut work => return outcome,
        () = stalled => *turn = None,
    }
    work.await
}

pub(super) struct Admission {
    /// Starts take their turns in the order in which they came.
    line: tokio::sync::Mutex<()>,
    /// Starts that have been let in, and whose memory does not show yet.
    pub starting: Arc<()>,
    restores: Semaphore,
    /// When a start last found all turns taken.
    last_queued: Mutex<Option<Instant>>,
    captures: Semaphore,
}

/// Counts a start as under way.
pub(crate) struct Ticket {
    _count: Arc<()>,
}

impl Admission {
    pub(crate) fn new() -> Self {
        Self {
            line: tokio::sync::Mutex::default(),
            starting: Arc::default(),
            // Restores are bound by CPU, so more at once only makes each slower, and a slow round
            // trip sets a guest's clock badly. Two per core keep the cores busy during faults.
            restores: Semaphore::new(2 * host_cpus()),
            last_queued: Mutex::default(),
            captures: Semaphore::new(host_cpus().clamp(4, 16)),
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        Ticket { _count: self.starting.clone() }
    }
}

impl Capacity {
    /// Waits, for at most `limit`, until a burst of starts is over: all have had their turns, and
    /// their first commands no longer keep the CPUs busy.
    pub(crate) async fn after_burst(&self, limit: Duration) {
        let is_recent = || self.admission.last_queued.lock().is_some_and(|at| at.elapsed() < limit);
        // Each CPU may run one thread, and this thread is counted too.
        let is_busy = || runnable_threads().is_some_and(|count| count as usize > host_cpus() + 1);
        let over = async {
            drop(self.admission.restores.acquire().await);
            while is_recent() && is_busy() {
                sleep(BURST_RECHECK).await;
            }
        };
        let _ = timeout(limit, over).await;
    }

    /// Waits for a turn to capture RAM. Each capture holds a copy of all that its guest has
    /// written, so pausing every sandbox at once would double the memory that they take.
    pub(crate) async fn capture_turn(&self) -> Result<SemaphorePermit<'_>> {
        self.admission.captures.acquire().await.doing("queue for a capture")
    }

    /// Waits until the host has room for one more machine, and for a turn if its start is a short
    /// one: a restore, or a container's boot.
    pub(crate) async fn admit(
        &self,
        is_short: bool,
    ) -> Result<(Ticket, Option<SemaphorePermit<'_>>)> {
        let (admission, came) = (&self.admission, Instant::now());
        let mut turn = None;
        if is_short {
            if admission.restores.available_permits() == 0 {
                *admission.last_queued.lock() = Some(came);
            }
            let late =
                |_| self.refuse(&format!("this one waited {QUEUE_TIME:?} for its turn to start"));
            let got = timeout(QUEUE_TIME, admission.restores.acquire()).await.map_err(late)?;
            turn = Some(got.doing("queue for a start")?);
        }
        let _first_in_line = admission.line.lock().await;
        let patience = Duration::from_secs(self.config.admission_wait_seconds);
        while let Some(why) = self.shortage()? {
            if came.elapsed() >= patience {
                return Err(self.refuse(&why));
            }
            // The kernel has no event for memory, disk or CPUs becoming free.
            sleep(RECHECK).await;
        }
        Ok((admission.ticket(), turn))
    }

    pub(super) fn refuse(&self, why: &str) -> Error {
        self.meters.refusals.inc();
        let what = "the node has reached its maximum number of concurrent sandboxes";
        Error::NoRoom(format!("{what}: {why}"))
    }

    /// Whether the host has room for a machine that nobody waits for, and most of its CPUs are
    /// idle. Without `idle`, it is also enough that no other start is under way.
    pub(crate) fn has_slack(&self, idle: bool) -> bool {
        // This thread is one of them.
        let quiet = runnable_threads().is_none_or(|n| n as usize <= (host_cpus() / 2).max(1));
        let alone = Arc::strong_count(&self.admission.starting) == 1;
        (quiet || !idle && alone) && matches!(self.shortage(), Ok(None))
    }

    /// The memory for one more start, for those under way, and for the wakes that wait.
    pub(super) fn needed_mib(&self) -> u64 {
        // The count includes the node's own handle, which stands for this start.
        let starts = Arc::strong_count(&self.admission.starting) as u64;
        starts * START_MIB + self.wakes.waiting_mib.load(Relaxed)
    }

    /// What keeps one more machine from starting now.
    fn shortage(&self) -> Result<Option<String>> {
        let needed = self.needed_mib();
        let memory = HostMemory::read()?;
        let (available, reserve) = (memory.available_mib, self.reserve_mib(memory));
        if available < reserve + needed {
            let why =
                format!("{available} MiB of host memory is available, and {reserve} reserved");
            return Ok(Some(why));
        }
        if let Some((used, budget)) = self.budget_mib().filter(|(used, all)| used + needed > *all) {
            return Ok(Some(format!("its VMs use {used} MiB of a budget of {budget} MiB")));
        }
        if let Some(why) = self.disk.shortage()? {
            return Ok(Some(why));
        }
        let most = self.config.max_load_per_cpu * host_cpus() as f64;
        let is_high = |threads: &u32| f64::from(*threads) > most;
        // No container can keep others from starting by running many threads.
        let own = |all: u32| all.saturating_sub(self.machines.surplus_threads());
        let load = runnable_threads().filter(is_high).map(own).filter(is_high);
        Ok(load.map(|load| format!("{load} threads are waiting for {} CPUs", host_cpus())))
    }

    /// Host memory that starts leave alone, so that running guests can grow.
    pub(crate) fn reserve_mib(&self, memory: HostMemory) -> u64 {
        self.config.host_reserve_mb.unwrap_or((memory.total_mib / 20).max(256))
    }

    /// What the VMs use and what they may use, if the operator has set that.
    pub(crate) fn budget_mib(&self) -> Option<(u64, u64)> {
        self.config.memory_budget_mb.map(|budget| (self.machines.private_bytes() / MIB, budget))
    }
}
