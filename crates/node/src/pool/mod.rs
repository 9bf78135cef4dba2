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
use tokio::task::JoinSet;

use crate::capacity::Capacity;
use crate::error::Result;
use crate::lifetime::Lifetime;
use crate::machine::{Launch, Machine, Machines};
use crate::meters::Operation;
use crate::model::snapshot::{Mount, Snapshot};
use crate::{RuntimeName, SandboxConfig, Size, random};

/// A template is in demand from this many creates on, with no long gap between them.
const DEMAND: u32 = 3;
/// How many templates have machines at once.
const MOST_TEMPLATES: usize = 8;
/// How long a refill waits for the host to be idle. It would slow the first command of the sandbox
/// that it replaces.
const IDLE_WAIT: Duration = Duration::from_secs(1);
/// How long the pool waits for one refill before it goes on with other templates. That one may be
/// waiting for the repository.
const REFILL_WAIT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(100);

/// A template's id, and the snapshot that its sandboxes start from: its images, mounts, runtime,
/// size, and how many layers of its RAM are another team's.
type Key = (String, (Vec<StackRecord>, Vec<Mount>, RuntimeName, Size, usize));

/// Says whether the template of an id still has a snapshot.
pub(crate) type IsOffered = Box<dyn Fn(&str, &Snapshot) -> bool + Send + Sync>;

pub(crate) struct Pool {
    stocks: Mutex<HashMap<Key, Stock>>,
    handed_over: Mutex<Vec<HandedOver>>,
    asked: Notify,
    machines: Arc<Machines>,
    config: SandboxConfig,
    capacity: Arc<Capacity>,
    lifetime: Lifetime,
    is_offered: IsOffered,
}

/// The demand for one snapshot, and the machines that wait for it.
struct Stock {
    creates: u32,
    last_create: Instant,
    /// Held only while it is in demand, since this keeps its layers.
    snapshot: Option<Arc<Snapshot>>,
    /// Each with the id that it will have as a sandbox.
    ready: Vec<(String, Machine)>,
    refilling: bool,
}

/// A machine that waits in the state of its own capture, for the first sandbox that starts from that.
struct HandedOver {
    from: Arc<Snapshot>,
    launch: Launch,
    machine: Machine,
}

fn key(template_id: &str, from: &Snapshot) -> Key {
    let images = from.stacks().map(Stack::record).collect();
    let foreign = from.foreign_ram_layers();
    (
        template_id.to_owned(),
        (images, from.layout.mounts.clone(), from.layout.runtime, from.layout.size, foreign),
    )
}

impl Pool {
    pub(crate) fn new(
        config: &SandboxConfig,
        machines: &Arc<Machines>,
        capacity: &Arc<Capacity>,
        lifetime: &Lifetime,
        is_offered: IsOffered,
    ) -> Arc<Self> {
        Arc::new(Self {
            stocks: Mutex::default(),
            handed_over: Mutex::default(),
            asked: Notify::new(),
            machines: machines.clone(),
            config: config.clone(),
            capacity: capacity.clone(),
            lifetime: lifetime.clone(),
            is_offered,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.stocks.lock().values().map(|stock| stock.ready.len()).sum()
    }

    /// Has `machine`, which was started as `launch`, wait for the next start from this very `from`.
    /// Follow it with [`Self::take_back`].
    pub(crate) fn hand_over(&self, from: &Arc<Snapshot>, launch: Launch, machine: Machine) {
        self.handed_over.lock().push(HandedOver { from: from.clone(), launch, machine });
    }

    /// Stops the machine that was handed over for `from`, if no start has taken it.
    pub(crate) async fn take_back(&self, from: &Arc<Snapshot>) {
        if let Some(left) = self.take_handed_over(|it| Arc::ptr_eq(&it.from, from)) {
            left.machine.stop().await;
        }
    }

    fn take_handed_over(&self, fits: impl Fn(&HandedOver) -> bool) -> Option<HandedOver> {
        self.handed_over.lock().extract_if(.., |it| fits(it)).next()
    }

    /// Counts a create or a fresh fork, and gives it a waiting machine if there is one. `launch` then
    /// takes that machine's id.
    pub(crate) fn take(&self, launch: &mut Launch, from: &Arc<Snapshot>) -> Option<Machine> {
        let fits = |it: &HandedOver| {
            Arc::ptr_eq(&it.from, from) && it.launch.disk_limit == launch.disk_limit
        };
        if let Some(handed_over) = self.take_handed_over(fits) {
            launch.id = handed_over.launch.id;
            return Some(handed_over.machine);
        }
        let is_usual = matches!(launch.operation, Operation::Create | Operation::Fresh)
            && launch.disk_limit.is_none();
        let can_wait = from.memory.as_ref().map_or(from.boots_quickly(), |memory| memory.frozen);
        if self.config.pool_size == 0 || !is_usual || !can_wait {
            return None;
        }
        // A machine that belongs to nobody has no right to the volumes that its snapshot has mounted.
        if !from.layout.volumes.is_empty() {
            return None;
        }
        let mut stocks = self.stocks.lock();
        let room = stocks.values().filter(|it| it.snapshot.is_some()).count() < MOST_TEMPLATES;
        let last_create = Instant::now();
        let new =
            Stock { creates: 0, last_create, snapshot: None, ready: Vec::new(), refilling: false };
        let stock = stocks.entry(key(&launch.template_id, from)).or_insert(new);
        (stock.creates, stock.last_create) = (stock.creates.saturating_add(1), last_create);
        if stock.creates >= DEMAND && room {
            stock.snapshot.get_or_insert_with(|| from.clone());
        }
        self.asked.notify_one();
        let machine;
        (launch.id, machine) = stock.ready.pop()?;
        Some(machine)
    }

    /// Puts back a machine whose sandbox was refused.
    pub(crate) async fn put_back(&self, launch: &Launch, from: &Snapshot, machine: Machine) {
        if let Some(stock) = self.stocks.lock().get_mut(&key(&launch.template_id, from)) {
            return stock.ready.push((launch.id.clone(), machine));
        }
        machine.stop().await;
    }

    /// Sets a machine from [`Self::take`] running, or else starts one.
    pub(crate) async fn start(
        &self,
        pooled: Option<Machine>,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Machine> {
        if let Some(mut machine) = pooled {
            // It needs no turn, but its guest will grow like any other.
            let admitted = self.capacity.admit(false).await;
            if let Err(refusal) = admitted {
                self.put_back(launch, from, machine).await;
                return Err(refusal);
            }
            let Err(error) = machine.claim(from, launch).await else { return Ok(machine) };
            tracing::warn!(sandbox = launch.id, %error, "a machine from the pool is of no use");
            machine.stop().await;
        }
        Machine::start(&self.machines, from, launch).await
    }

    /// Stops every machine and forgets all demand. Gives whether there was one.
    pub(crate) async fn empty(&self) -> bool {
        self.remove(|_, _| true).await
    }

    /// Stops the machines of templates that are gone, or no longer in demand.
    pub(crate) async fn prune(&self) {
        let idle = Duration::from_secs(self.config.pool_idle_seconds);
        let unwanted = |(template_id, _): &Key, stock: &Stock| {
            let gone =
                stock.snapshot.as_ref().is_some_and(|it| !(self.is_offered)(template_id, it));
            gone || stock.last_create.elapsed() > idle
        };
        self.remove(unwanted).await;
    }

    async fn remove(&self, unwanted: impl Fn(&Key, &Stock) -> bool) -> bool {
        let gone: Vec<_> =
            self.stocks.lock().extract_if(|key, stock| unwanted(key, stock)).collect();
        let machines = gone.into_iter().flat_map(|(_, stock)| stock.ready);
        !join_all(machines.map(|(_, machine)| machine.stop())).await.is_empty()
    }

    /// Keeps the pool filled until the node stops, and then empties it.
    pub(crate) async fn keep_filled(self: Arc<Self>) {
        let mut refills = JoinSet::new();
        let keep = async {
            let mut short_since = Instant::now();
            loop {
                while refills.try_join_next().is_some() {}
                if self.stocks.lock().is_empty() {
                    self.asked.notified().await;
                }
                self.prune().await;
                match self.lowest_stock() {
                    Some((key, snapshot))
                        if self.capacity.has_slack(short_since.elapsed() < IDLE_WAIT) =>
                    {
                        self.stocks.lock().entry(key.clone()).and_modify(|it| it.refilling = true);
                        refills.spawn(self.clone().refill(key, snapshot));
                        let _ = tokio::time::timeout(REFILL_WAIT, refills.join_next()).await;
                        continue;
                    }
                    Some(_) => {}
                    None => short_since = Instant::now(),
                }
                // The kernel has no event for CPUs becoming idle.
                tokio::time::sleep(TICK).await;
            }
        };
        self.lifetime.stopping.run_until_cancelled(keep).await;
        refills.shutdown().await;
        self.empty().await;
    }

    fn lowest_stock(&self) -> Option<(Key, Arc<Snapshot>)> {
        let (stocks, size) = (self.stocks.lock(), self.config.pool_size);
        let is_low = |it: &Stock| it.snapshot.is_some() && it.ready.len() < size && !it.refilling;
        let low = stocks.iter().filter(|(_, stock)| is_low(stock));
        let (key, stock) = low.min_by_key(|(_, stock)| stock.ready.len())?;
        Some((key.clone(), stock.snapshot.clone()?))
    }

    async fn refill(self: Arc<Self>, key: Key, snapshot: Arc<Snapshot>) {
        let id = format!("i{}", random::id());
        match Machine::ahead(&self.machines, &snapshot, &id).await {
            // If the stock has gone meanwhile, dropping the machine stops it.
            Ok(machine) => {
                if let Some(stock) = self.stocks.lock().get_mut(&key) {
                    stock.ready.push((id, machine));
                    stock.refilling = false;
                }
            }
            Err(error) => {
                tracing::warn!(template = key.0, %error, "cannot start a machine ahead");
                self.remove(|other, _| *other == key).await;
            }
        }
    }
}

#[cfg(test)]
mod tests;
