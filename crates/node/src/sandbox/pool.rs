//! Machines that are started ahead for the templates in demand, so that a create only has to claim one.
//!
//! They belong to nobody and are in no record, so the next server takes them for orphans.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ortet_store::{Stack, StackRecord};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::machine::{Launch, Machine};
use crate::meters::Operation;
use crate::snapshot::Snapshot;
use crate::{Node, RuntimeName, SandboxInfo, Size, random};

/// A template is in demand from this many creates on, with no long gap between them.
const DEMAND: u32 = 3;
/// How many templates have machines at once.
const MOST_SHELVES: usize = 8;
/// How long a refill waits for the host to be idle. It would slow the first command of the sandbox
/// that it replaces.
const IDLE_WAIT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// A template's id, and the snapshot that its sandboxes start from: its images, runtime and size.
type Key = (String, (Vec<StackRecord>, RuntimeName, Size));

#[derive(Default)]
pub(crate) struct Pool {
    shelves: Mutex<HashMap<Key, Shelf>>,
    asked: Notify,
}

struct Shelf {
    creates: u32,
    last_create: Instant,
    /// Held only while it is in demand, since this keeps its layers.
    snapshot: Option<Arc<Snapshot>>,
    /// Each with the id that it will have as a sandbox.
    ready: Vec<(String, Machine)>,
}

impl Pool {
    pub(crate) fn len(&self) -> usize {
        self.shelves.lock().values().map(|shelf| shelf.ready.len()).sum()
    }

    /// Stops every machine and forgets all demand. Gives whether there was one.
    pub(crate) async fn empty(&self) -> bool {
        self.remove(|_, _| true).await
    }

    async fn remove(&self, unwanted: impl Fn(&Key, &Shelf) -> bool) -> bool {
        let gone: Vec<_> =
            self.shelves.lock().extract_if(|key, shelf| unwanted(key, shelf)).collect();
        let machines = gone.into_iter().flat_map(|(_, shelf)| shelf.ready);
        !join_all(machines.map(|(_, machine)| machine.stop())).await.is_empty()
    }

    /// Counts a create, and takes a machine for it if there is one.
    fn take(&self, template_id: &str, from: &Arc<Snapshot>) -> Option<(String, Machine)> {
        let mut shelves = self.shelves.lock();
        let room = shelves.values().filter(|shelf| shelf.snapshot.is_some()).count() < MOST_SHELVES;
        let last_create = Instant::now();
        let new = Shelf { creates: 0, last_create, snapshot: None, ready: Vec::new() };
        let shelf = shelves.entry(key(template_id, from)).or_insert(new);
        (shelf.creates, shelf.last_create) = (shelf.creates.saturating_add(1), last_create);
        if shelf.creates >= DEMAND && room {
            shelf.snapshot.get_or_insert_with(|| from.clone());
        }
        self.asked.notify_one();
        shelf.ready.pop()
    }
}

fn key(template_id: &str, from: &Snapshot) -> Key {
    let images = from.stacks().map(Stack::record).collect();
    (template_id.to_owned(), (images, from.layout.runtime, from.layout.size))
}

impl Node {
    /// A waiting machine for a new sandbox, which then takes that machine's id.
    pub(super) fn take_pooled(
        &self,
        info: &mut SandboxInfo,
        from: &Arc<Snapshot>,
    ) -> Option<Machine> {
        let launch = Launch::sandbox(info, Operation::Create);
        let is_usual = info.parent.is_none() && launch.disk_limit.is_none();
        let can_wait = from.memory.as_ref().map_or(from.boots_quickly(), |memory| memory.frozen);
        if self.0.host.config.pool_size == 0 || !is_usual || !can_wait {
            return None;
        }
        let machine;
        (info.id, machine) = self.0.pool.take(&info.template_id, from)?;
        Some(machine)
    }

    /// Puts back a machine whose sandbox was refused.
    pub(super) async fn return_pooled(
        &self,
        info: &SandboxInfo,
        from: &Snapshot,
        machine: Machine,
    ) {
        if let Some(shelf) = self.0.pool.shelves.lock().get_mut(&key(&info.template_id, from)) {
            return shelf.ready.push((info.id.clone(), machine));
        }
        machine.stop().await;
    }

    /// Sets a pooled machine running, or else starts one.
    pub(super) async fn start_pooled_or_new(
        &self,
        pooled: Option<Machine>,
        from: &Snapshot,
        launch: &Launch,
    ) -> crate::Result<Machine> {
        if let Some(mut machine) = pooled {
            let Err(error) = machine.claim(from, launch).await else { return Ok(machine) };
            tracing::warn!(sandbox = launch.id, %error, "a machine from the pool is of no use");
            machine.stop().await;
        }
        Machine::start(&self.0.host, from, launch).await
    }

    /// Stops the machines of templates that are gone, or no longer in demand.
    pub(crate) async fn prune_pool(&self) {
        let idle = Duration::from_secs(self.0.host.config.pool_idle_seconds);
        let unwanted = |(template_id, _): &Key, shelf: &Shelf| {
            let gone =
                shelf.snapshot.as_ref().is_some_and(|it| !self.still_offers(template_id, it));
            gone || shelf.last_create.elapsed() > idle
        };
        self.0.pool.remove(unwanted).await;
    }

    /// Keeps the pool filled until the node stops, and then empties it.
    pub(crate) async fn keep_pool(self) {
        let pool = &self.0.pool;
        let keep = async {
            let mut short_since = Instant::now();
            loop {
                if pool.shelves.lock().is_empty() {
                    pool.asked.notified().await;
                }
                self.prune_pool().await;
                match self.shortest_shelf() {
                    Some(shelf) if self.0.host.has_slack(short_since.elapsed() < IDLE_WAIT) => {
                        self.refill(shelf).await;
                        continue;
                    }
                    Some(_) => {}
                    None => short_since = Instant::now(),
                }
                // The kernel has no event for CPUs becoming idle.
                tokio::time::sleep(TICK).await;
            }
        };
        self.0.stopping.run_until_cancelled(keep).await;
        pool.empty().await;
    }

    fn shortest_shelf(&self) -> Option<(Key, Arc<Snapshot>)> {
        let shelves = self.0.pool.shelves.lock();
        let size = self.0.host.config.pool_size;
        let short = shelves.iter().filter(|(_, it)| it.snapshot.is_some() && it.ready.len() < size);
        let (key, shelf) = short.min_by_key(|(_, shelf)| shelf.ready.len())?;
        Some((key.clone(), shelf.snapshot.clone()?))
    }

    async fn refill(&self, (key, snapshot): (Key, Arc<Snapshot>)) {
        let id = format!("i{}", random::id());
        match Machine::ahead(&self.0.host, &snapshot, &id).await {
            // If the shelf has gone meanwhile, dropping the machine stops it.
            Ok(machine) => {
                if let Some(shelf) = self.0.pool.shelves.lock().get_mut(&key) {
                    shelf.ready.push((id, machine));
                }
            }
            Err(error) => {
                tracing::warn!(template = key.0, %error, "cannot start a machine ahead");
                self.0.pool.remove(|other, _| *other == key).await;
            }
        }
    }
}
