//! Measures volumes, and stops the containers that go on filling one which has no room left.
//!
//! A write of a VM or of the API is refused as it comes. A container's never passes through the node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_volumes::Store;

use super::SandboxTable;
use crate::RuntimeName;
use crate::capacity::Capacity;
use crate::events::{Blame, Event, EventKind};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Large volumes are measured less often: the guard rests this many times as long as it has worked.
const REST_FACTOR: u32 = 10;

/// How much a volume without room may grow. Deleting files can take a little space too.
const SLACK_BYTES: u64 = 1 << 20;

pub(crate) struct VolumeGuard {
    pub table: Arc<SandboxTable>,
    pub capacity: Arc<Capacity>,
    pub store: Arc<Store>,
}

/// A volume that has no room.
struct Full {
    id: String,
    bytes: u64,
    /// What is used up, and whose doing that is.
    cause: (&'static str, Blame),
}

impl VolumeGuard {
    pub(crate) async fn run(self) {
        // The least size of each volume since it was found without room.
        let mut least = HashMap::<String, u64>::new();
        loop {
            let (began, capacity) = (Instant::now(), self.capacity.clone());
            let found = self.store.run(move |store| find_full(store, &capacity)).await;
            let found = found.inspect_err(|error| tracing::warn!(%error)).unwrap_or_default();
            least.retain(|id, _| found.iter().any(|full| full.id == *id));
            for full in found {
                let least = least.entry(full.id.clone()).or_insert(full.bytes);
                if full.bytes > *least + SLACK_BYTES {
                    self.stop_containers(&full);
                    *least = full.bytes;
                }
                *least = full.bytes.min(*least);
            }
            tokio::time::sleep(CHECK_INTERVAL.max(began.elapsed() * REST_FACTOR)).await;
        }
    }

    fn stop_containers(&self, Full { id, cause: (what, blame), .. }: &Full) {
        for sandbox in self.table.running() {
            let info = sandbox.info();
            let mount = info.settings.volumes.iter().find(|mount| mount.id == *id);
            let Some(mount) = mount.filter(|_| info.runtime == RuntimeName::Process) else {
                continue;
            };
            let detail = format!(
                "it is frozen, since the volume {:?} went on growing while {what}",
                mount.name
            );
            let event = Event::now(EventKind::Paused, *blame, detail);
            // Unlike a pause, this needs no space, and no program can prevent it.
            tokio::spawn(async move {
                let frozen = sandbox.pause_if_running(|actor| Box::pin(actor.freeze_with(event)));
                if let Err(error) = frozen.await {
                    tracing::warn!(sandbox = info.id, %error, "cannot stop a volume's writer");
                }
            });
        }
    }
}

/// Measures the volumes of the teams that have a quota, or all if their disk is short. This blocks.
fn find_full(store: &Store, capacity: &Capacity) -> ortet_volumes::Result<Vec<Full>> {
    let (is_short, mut found) = (store.free_bytes().is_ok_and(|free| free == 0), Vec::new());
    for team in store.teams()? {
        if !is_short && capacity.quotas.of(&team).storage_mb.is_none() {
            continue;
        }
        let sizes = store.measure(&team).inspect_err(|error| tracing::warn!(%error));
        let cause = match is_short {
            true => ("its disk was short of space", Blame::Platform),
            false if store.quota_left(&team) == 0 => {
                ("its team's quota was used up", Blame::Unknown)
            }
            false => continue,
        };
        found.extend(sizes.into_iter().flatten().map(|(id, bytes)| Full { id, bytes, cause }));
    }
    Ok(found)
}
