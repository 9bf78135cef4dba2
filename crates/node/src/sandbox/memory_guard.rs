//! Keeps the host from running out of memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::SandboxTable;
use super::actor::PAUSE_RETRY;
use super::handle::Handle;
use crate::capacity::{Capacity, HostMemory};
use crate::error::{Result, blocking};
use crate::events::{Blame, Event, EventKind};
use crate::model::Pause;
use crate::model::snapshot::MIB;
use crate::pool::Pool;

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// How long a shortage may last while idle sandboxes can still be set aside, which nobody notices.
const SET_ASIDE_PATIENCE: Duration = Duration::from_secs(10);

type Sizes = Vec<(u64, Arc<Handle>)>;

#[derive(Clone)]
pub(crate) struct MemoryGuard {
    pub table: Arc<SandboxTable>,
    pub capacity: Arc<Capacity>,
    pub pool: Arc<Pool>,
}

impl MemoryGuard {
    /// Guests grow after they are admitted. When they eat into the host's reserve, this takes the
    /// largest off the host before the kernel has to kill something.
    pub(crate) async fn run(self) {
        // It keeps looking while a pause is under way, since that may have to wait its turn.
        let mut pausing = tokio::spawn(async {});
        let mut short_since = None;
        loop {
            sleep(MEMORY_CHECK_INTERVAL).await;
            let (guard, may_pause) = (self.clone(), pausing.is_finished());
            let (available_mib, mut by_size) = match blocking(move || guard.if_short()).await {
                Ok(Some(shortage)) => shortage,
                _ => {
                    short_since = None;
                    continue;
                }
            };
            if self.pool.empty().await {
                continue;
            }
            let lasted = short_since.get_or_insert_with(Instant::now).elapsed();
            if lasted < SET_ASIDE_PATIENCE && self.may_get_room() && !self.is_nearly_out() {
                continue;
            }
            by_size.sort_by_key(|(mib, _)| *mib);
            let Some((largest_mib, largest)) = by_size.last() else { continue };
            let event = |kind, mib| {
                let detail = format!("the node was short of memory, and it used {mib} MiB");
                Event::now(kind, Blame::Platform, detail)
            };
            // A pause copies what the guest has written, which has to fit. Pausing small ones in
            // place of a large one would not help.
            let helps = |mib: u64| mib < available_mib * 3 / 4 && mib >= largest_mib / 2;
            if may_pause && let Some((mib, sandbox)) = by_size.iter().rfind(|it| helps(it.0)) {
                let (sandbox, event) = (sandbox.clone(), event(EventKind::Paused, mib));
                pausing = tokio::spawn(async move {
                    let paused = sandbox.pause_if_running(|actor| {
                        Box::pin(async move {
                            // It may have been set aside while this waited.
                            if actor.machine().is_err() {
                                return Ok(());
                            }
                            actor
                                .pause(Pause::default(), actor.info.settings.retention, event)
                                .await
                        })
                    });
                    if paused.await.is_err() {
                        sleep(PAUSE_RETRY).await;
                    }
                });
            } else if self.is_nearly_out()
                && let Some(link) = largest.link_now()
            {
                link.entry.end_with(event(EventKind::OomKill, largest_mib));
                // Its memory takes a moment to come back.
                link.closed.cancelled().await;
                sleep(MEMORY_CHECK_INTERVAL).await;
            }
        }
    }

    fn may_get_room(&self) -> bool {
        self.capacity.set_aside_after().is_some()
            && self.table.running().iter().any(|sandbox| sandbox.may_make_room())
    }

    fn is_nearly_out(&self) -> bool {
        HostMemory::read().is_ok_and(|it| it.available_mib < self.capacity.reserve_mib(it) / 4)
    }

    /// If memory is short: the MiB that are available, and that each running sandbox takes.
    fn if_short(&self) -> Result<Option<(u64, Sizes)>> {
        let (capacity, memory) = (&self.capacity, HostMemory::read()?);
        let short = memory.available_mib < capacity.reserve_mib(memory) / 2
            || capacity.budget_mib().is_some_and(|(used, budget)| used > budget);
        let sized = |it: Arc<Handle>| Some((it.link_now()?.entry.private_bytes() / MIB, it));
        Ok(short.then(|| {
            (memory.available_mib, self.table.running().into_iter().filter_map(sized).collect())
        }))
    }
}
