//! What the node does to sandboxes for the sake of the host: draining it, keeping it from running
//! out of memory, and passing on the storage daemon's news.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::sleep;

use super::actor::{Actor, PAUSE_RETRY};
use super::handle::Handle;
use crate::error::{Error, Result, blocking};
use crate::events::{Blame, Event, EventKind};
use crate::snapshot::MIB;
use crate::{HostMemory, Node, Pause};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const STORAGE_RETRY: Duration = Duration::from_secs(1);
const START_WAIT: Duration = Duration::from_millis(50);

pub(super) const DRAINED: &str = "the node was drained";

type Sizes = Vec<(u64, Arc<Handle>)>;

/// What a drain did.
#[derive(Clone, Debug, Default)]
pub struct Drained {
    /// The sandboxes that it paused.
    pub paused: Vec<String>,
    /// Those that are now on other nodes, as they were here.
    pub moved: Vec<String>,
    /// Those that it could not pause, which run on, or could not publish.
    pub failed: Vec<(String, Error)>,
}

impl Node {
    fn running(&self) -> Vec<Arc<Handle>> {
        let all = self.0.sandboxes.read();
        all.values().filter(|sandbox| sandbox.info().paused.is_none()).cloned().collect()
    }

    /// Stops starting sandboxes, and pauses all that run, of every team. In a cluster, they and
    /// the paused ones move to other nodes.
    pub async fn drain(&self) -> Drained {
        let draining = &self.0.host.admission.draining;
        draining.store(true, SeqCst);
        self.0.pool.empty().await;
        let mut drained = Drained::default();
        while draining.load(SeqCst) {
            match self.cluster() {
                Some(_) => self.move_all_away(&mut drained).await,
                None => self.pause_all(&mut drained).await,
            }
            // A start that was under way holds a lease before it is a sandbox.
            let leases = || self.0.ledger.total().sandboxes;
            if !drained.failed.is_empty() || leases() == 0 {
                break;
            }
            sleep(START_WAIT).await;
            while draining.load(SeqCst) && leases() > 0 && self.running().is_empty() {
                sleep(START_WAIT).await;
            }
        }
        drained
    }

    async fn pause_all(&self, drained: &mut Drained) {
        let pause = async |sandbox: Arc<Handle>| {
            let paused = pause(&sandbox, |actor| Box::pin(actor.pause_for_node(DRAINED))).await;
            (sandbox.info().id.clone(), paused)
        };
        for (id, outcome) in join_all(self.running().into_iter().map(pause)).await {
            match outcome {
                Ok(paused) => drained.paused.extend(paused.then_some(id)),
                Err(error) => drained.failed.push((id, error)),
            }
        }
    }

    /// Starts sandboxes again. Those that were paused stay so until someone resumes them.
    pub fn end_drain(&self) {
        self.0.host.admission.draining.store(false, SeqCst);
    }

    /// Guests grow after they are admitted. When they eat into the host's reserve, this takes the
    /// largest off the host before the kernel has to kill something.
    pub(crate) async fn guard_memory(self) {
        // It keeps looking while a pause is under way, since that may have to wait its turn.
        let mut pausing = tokio::spawn(async {});
        loop {
            sleep(MEMORY_CHECK_INTERVAL).await;
            let (node, may_pause) = (self.clone(), pausing.is_finished());
            let (available_mib, mut by_size) = match blocking(move || node.if_short()).await {
                Ok(Some(shortage)) => shortage,
                _ => continue,
            };
            if self.0.pool.empty().await {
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
                    let paused = pause(&sandbox, |actor| {
                        Box::pin(actor.pause(
                            Pause::default(),
                            actor.info.settings.retention,
                            event,
                        ))
                    });
                    if paused.await.is_err() {
                        sleep(PAUSE_RETRY).await;
                    }
                });
            } else if self.is_nearly_out()
                && let Some(link) = largest.link_now()
            {
                link.entry.doom(event(EventKind::OomKill, largest_mib));
                // Its memory takes a moment to come back.
                link.closed.cancelled().await;
                sleep(MEMORY_CHECK_INTERVAL).await;
            }
        }
    }

    fn is_nearly_out(&self) -> bool {
        HostMemory::read().is_ok_and(|it| it.available_mib < self.0.host.reserve_mib(it) / 4)
    }

    /// If memory is short: the MiB that are available, and that each running sandbox takes.
    fn if_short(&self) -> Result<Option<(u64, Sizes)>> {
        let (host, memory) = (&self.0.host, HostMemory::read()?);
        let short = memory.available_mib < host.reserve_mib(memory) / 2
            || host.budget_mib().is_some_and(|(used, budget)| used > budget);
        let sized = |it: Arc<Handle>| Some((it.link_now()?.entry.private_bytes() / MIB, it));
        Ok(short.then(|| {
            (memory.available_mib, self.running().into_iter().filter_map(sized).collect())
        }))
    }

    /// Follows the storage daemon, and starts another when it dies.
    pub(crate) async fn watch_storage(self) {
        let host = &self.0.host;
        loop {
            let mut news = match host.blockd.watch().await {
                Ok(news) => news,
                Err(error) => {
                    tracing::error!(%error, "cannot restart the storage daemon");
                    if matches!(error, ortet_blockd::Error::NotStarted(_)) {
                        host.end_all_machines();
                    }
                    sleep(STORAGE_RETRY).await;
                    continue;
                }
            };
            if let Err(error) = host.end_machines_without_images().await {
                tracing::error!(%error);
                sleep(STORAGE_RETRY).await;
                continue;
            }
            while let Some(trouble) = news.next().await {
                let id = trouble.holder.split('-').next().unwrap_or_default();
                let event = match trouble.waits {
                    // This guest may be the one that filled the disk, and it may not.
                    true => Event::now(EventKind::DiskWait, Blame::Unknown, trouble.detail),
                    false => Event::now(EventKind::StorageError, Blame::Platform, trouble.detail),
                };
                if let Some(info) = self.peek(id) {
                    self.note(&info, event).await;
                } else if !trouble.waits
                    && let Some(entry) = host.entry(&trouble.holder)
                {
                    // It is starting, building or in the pool, and nobody must get it as it is.
                    entry.doom(event);
                }
            }
            tracing::error!("the storage daemon died; sandboxes run on if its images are kept");
        }
    }
}

/// Gives whether it was still running.
async fn pause(
    sandbox: &Handle,
    how: impl for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, Result<()>> + Send + 'static,
) -> Result<bool> {
    let paused = sandbox.ask(move |actor| {
        Box::pin(async move {
            if actor.info.paused.is_some() {
                return Ok(false);
            }
            how(actor).await.map(|()| true)
        })
    });
    paused.await.unwrap_or(Ok(false))
}
