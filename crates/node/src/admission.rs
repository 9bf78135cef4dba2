//! Decides when the host can take one more VM, or one more capture.

use std::num::NonZero;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Doing, Error, Result};

/// How long a start waits its turn. The E2B SDKs give up on a request after 60 s.
const QUEUE_TIME: Duration = Duration::from_secs(50);

/// The host's memory, in MiB.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// All of it.
    pub total_mib: u64,
    /// What is free, or is page cache that the kernel can drop.
    pub available_mib: u64,
}

impl HostMemory {
    pub(crate) fn read() -> Result<Self> {
        let text = std::fs::read_to_string("/proc/meminfo").doing("read /proc/meminfo")?;
        let mib = |name: &str| {
            let line = text.lines().find_map(|line| line.strip_prefix(name));
            let kib = line.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
            kib.map(|kib| kib / 1024).ok_or(name.to_owned()).doing("find in /proc/meminfo")
        };
        Ok(Self { total_mib: mib("MemTotal:")?, available_mib: mib("MemAvailable:")? })
    }
}

pub(crate) fn host_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Waits for a call to a guest, and gives up `turn` if that takes long, so that a guest which does
/// not answer cannot hold up the queue behind it.
pub(crate) async fn unless_slow<T>(
    turn: &mut Option<SemaphorePermit<'_>>,
    call: impl Future<Output = T>,
) -> T {
    const PATIENCE: Duration = Duration::from_secs(5);
    let mut call = std::pin::pin!(call);
    if let Ok(result) = tokio::time::timeout(PATIENCE, &mut call).await {
        return result;
    }
    *turn = None;
    call.await
}

pub(crate) struct Admission {
    restores: Semaphore,
    captures: Semaphore,
    reserve_mib: u64,
}

impl Admission {
    pub(crate) fn new(reserve_mib: u64) -> Self {
        // Restores are bound by CPU, so more at once only makes each slower, and a slow round trip
        // sets a guest's clock badly. Two per core keep the cores busy while one waits on a fault.
        let restores = Semaphore::new(2 * host_cpus());
        Self { restores, captures: Semaphore::new(host_cpus().clamp(4, 16)), reserve_mib }
    }

    /// Refuses when the host is short of memory.
    pub(crate) fn check_memory(&self) -> Result<()> {
        let available = HostMemory::read()?.available_mib;
        if available < self.reserve_mib {
            return Err(Error::Exhausted(format!(
                "the node has reached its maximum number of concurrent sandboxes: {available} MiB \
                 of host memory is available, under the reserve of {} MiB",
                self.reserve_mib
            )));
        }
        Ok(())
    }

    /// Waits for a turn to capture RAM. Each capture holds a copy of all that its guest has
    /// written, so pausing every sandbox at once would double the memory that they take.
    pub(crate) async fn capture_turn(&self) -> Result<SemaphorePermit<'_>> {
        self.captures.acquire().await.doing("queue for a capture")
    }

    /// Waits for a turn to restore.
    pub(crate) async fn restore_turn(&self) -> Result<SemaphorePermit<'_>> {
        match tokio::time::timeout(QUEUE_TIME, self.restores.acquire()).await {
            Ok(turn) => turn.doing("queue for a start"),
            Err(_) => Err(Error::Exhausted(format!(
                "the node has reached its maximum number of concurrent starts, and this one waited \
                 {} s for its turn",
                QUEUE_TIME.as_secs()
            ))),
        }
    }
}
