//! One running guest with its images and network: started from a snapshot, captured into the next.
//!
//! Sandboxes, template builds and the making of RAM snapshots all use this one start path and this
//! one capture path. Nothing here knows which [runtime](crate::runtime) runs the guest.

mod ahead;
mod aside;
mod capture;
mod flush;
mod init;
mod kernels;
mod launch;
mod output;
mod roster;
mod start;
#[cfg(test)]
mod tests;
mod trial;
mod trust;
mod volumes;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use ortet_agent_client::{Agent, Metrics};
use ortet_blockd::Urgency;
use ortet_net::{Network, SandboxNet};
use ortet_store::{Layers, MappedStack, Stack};
use tokio_util::sync::CancellationToken;

pub(crate) use self::capture::{Afterwards, Capture, Captured, Freezing};
use self::kernels::Kernels;
pub(crate) use self::launch::{Launch, Purpose};
pub(crate) use self::output::{Output, READY_LIMIT, STEP};
use self::roster::Entry;
pub(crate) use self::roster::Roster;
use crate::SandboxConfig;
use crate::capacity::{Capacity, Charge, KeepsLayers};
use crate::error::{Error, Result};
use crate::events::Event;
use crate::lifetime::Lifetime;
use crate::meters::Meters;
use crate::model::layer_sizes;
use crate::model::snapshot::{Layout, Origin};
use crate::records::{MachineRecord, Record};
use crate::runtime::{Depth, Instance, OwnImages, Runtimes};
use crate::secrets::ProxyAuthority;

/// A module disk sits between the root disk and the attached ones.
const MODULES_SLOT: u32 = 1;

/// The slot of each of a snapshot's disks, in order.
fn disk_slots() -> impl Iterator<Item = u32> {
    (0..).filter(|slot| *slot != MODULES_SLOT)
}

/// Well within the second for which the storage daemon heeds one request to hurry.
const HURRY_INTERVAL: Duration = Duration::from_millis(250);

/// What machines are handed.
pub(crate) struct MachineServices {
    pub authority: Arc<ProxyAuthority>,
    pub volumes: Arc<ortet_volumes::Store>,
    pub layers: Layers,
    pub capacity: Arc<Capacity>,
    pub config: SandboxConfig,
    pub meters: Meters,
    pub lifetime: Lifetime,
}

/// What all of a node's machines run on, and the list of those that run.
pub(crate) struct Machines {
    pub runtimes: Runtimes,
    pub blockd: ortet_blockd::Client,
    pub network: Network,
    pub roster: Arc<Roster>,
    pub kernels: Kernels,
    services: MachineServices,
}

impl Machines {
    pub(crate) fn new(
        runtimes: Runtimes,
        blockd: ortet_blockd::Client,
        network: Network,
        roster: Arc<Roster>,
        services: MachineServices,
    ) -> Arc<Self> {
        Arc::new(Self { runtimes, blockd, network, roster, kernels: Kernels::default(), services })
    }

    /// The layers that the node holds for all sandboxes.
    pub(crate) fn own_stacks(&self) -> Vec<Stack> {
        [self.runtimes.own_stacks(), self.kernels.stacks()].concat()
    }

    /// Does `work`, during which the writes of the VM `holder` do not wait for room.
    pub(crate) async fn without_waiting_for_room<T>(
        &self,
        holder: &str,
        urgency: Urgency,
        work: impl Future<Output = T>,
    ) -> T {
        let hurry = async {
            loop {
                tokio::time::sleep(HURRY_INTERVAL).await;
                // The last release's daemon refuses this, and has no write that waits.
                let _ = self.blockd.hurry(holder, urgency).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = hurry => never,
        }
    }
}

impl KeepsLayers for Machines {
    fn charge(&self, _: &str) -> Charge {
        Charge { free: layer_sizes(&self.own_stacks()), ..Charge::default() }
    }
}

/// The way into a running guest.
pub(crate) struct Link {
    pub net: Arc<SandboxNet>,
    pub agent: Agent,
    /// Cancelled when the machine stops.
    pub closed: CancellationToken,
    pub entry: Arc<Entry>,
    pub made_at: Instant,
}

impl Link {
    /// See [`Probe::reclaim`](crate::runtime::Probe::reclaim).
    pub(crate) async fn reclaim(
        &self,
        guest: &Metrics,
        depth: Depth,
    ) -> ortet_agent_client::Result<()> {
        let Some(probe) = self.entry.probe.get() else { return Ok(()) };
        probe.reclaim(&self.agent, guest, depth).await
    }

    /// See [`Probe::container`](crate::runtime::Probe::container).
    pub(crate) fn container(&self) -> Option<(u32, u32)> {
        self.entry.probe.get()?.container()
    }

    fn close(&self) {
        self.closed.cancel();
        self.agent.disconnect();
    }
}

/// The images that the storage daemon has open for one machine, released when dropped.
struct Images {
    machines: Arc<Machines>,
    /// New for each machine, so that a late release can never close a successor's images.
    holder: String,
    held: bool,
}

impl Images {
    fn new(machines: &Arc<Machines>, holder: String) -> Self {
        Self { machines: machines.clone(), holder, held: true }
    }

    /// Puts the machine on the roster, once all its images are open.
    fn register(&self, disks: &[Stack], own: &OwnImages<Stack>) -> Arc<Entry> {
        let count = disks.iter().chain(&own.ram).chain(&own.modules).count();
        let entry = Arc::new(Entry::new(&self.holder, count));
        self.machines.roster.0.lock().insert(self.holder.clone(), entry.clone());
        entry
    }

    fn release(&mut self) -> impl Future<Output = ()> + use<> {
        self.held = false;
        self.machines.roster.0.lock().remove(&self.holder);
        let (blockd, holder) = (self.machines.blockd.clone(), self.holder.clone());
        async move {
            if let Err(error) = blockd.release(&holder).await {
                tracing::warn!(holder, %error, "cannot release a machine's images");
            }
        }
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        if self.held {
            let release = self.release();
            self.machines.services.lifetime.tasks.spawn(release);
        }
    }
}

/// Dropping a machine kills it.
pub(crate) struct Machine {
    machines: Arc<Machines>,
    // Declared before `images`, so that the instance is gone before its files are.
    instance: Box<dyn Instance>,
    /// Whether nothing in it is to run until [`Self::resume`]. A capture leaves it so.
    suspended: bool,
    images: Images,
    link: Arc<Link>,
    layout: Layout,
    origin: Origin,
    /// The disks as of the last capture.
    disks: Vec<Stack>,
    /// Its RAM image has the pages of every capture that is laid over the one before.
    own: OwnImages<Stack>,
    /// The RAM image that it started on, which compaction may have taken out of `own`.
    _mapped: Option<MappedStack>,
    /// Why the services that its disk starts at boot have failed, until that has been recorded.
    pub(crate) init_failure: Option<String>,
    /// The same for the trust in the proxy's authority.
    pub(crate) trust_failure: Option<Event>,
    /// Serves its volumes, unless its runtime mounts them by itself.
    nfs: Option<ortet_volumes::nfs::Server>,
}

impl Machine {
    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub(crate) fn image_config(&self) -> &ortet_image::ImageConfig {
        &self.layout.config
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.link.agent
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.disks.iter().chain(&self.own.ram)
    }

    /// Resolves when the machine can no longer run, with the reason.
    pub(crate) fn exited(&self) -> BoxFuture<'static, Event> {
        let (exited, entry) = (self.instance.exited(), self.link.entry.clone());
        Box::pin(async move {
            tokio::select! {
                biased;
                cause = entry.ended_by_node() => cause,
                end = exited => end,
            }
        })
    }

    pub(crate) fn record(&self) -> MachineRecord {
        MachineRecord {
            holder: self.images.holder.clone(),
            instance: self.instance.record(),
            layout: Record::of(&self.layout),
            origin: Record::of(&self.origin),
        }
    }

    /// Stops everything in it where it is.
    pub(crate) async fn suspend(&mut self) -> Result<()> {
        self.link.entry.held.store(true, Relaxed);
        self.suspended = true;
        let suspended = self.instance.suspend().await;
        if suspended.is_err() {
            self.resume().await?;
        }
        suspended
    }

    /// Lets it run, if it is suspended. One that cannot is killed, so that its owner learns of it.
    pub(crate) async fn resume(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.suspended) {
            return Ok(());
        }
        let resumed = self.instance.resume().await;
        self.link.entry.held.store(false, Relaxed);
        if resumed.is_err() {
            self.kill().await;
        }
        resumed
    }

    /// Returns once the instance is gone and its images are closed.
    pub(crate) async fn stop(mut self) {
        self.link.close();
        self.kill().await;
        self.images.release().await;
    }

    async fn kill(&mut self) {
        self.machines
            .without_waiting_for_room(&self.images.holder, Urgency::End, self.instance.kill())
            .await;
    }

    /// Leaves it running, for the next server to adopt.
    pub(crate) fn detach(mut self) {
        // First, since it notes the connections that closing ends.
        self.link.net.detach();
        self.link.close();
        self.images.held = false;
        self.instance.detach();
    }

    /// Waits for a call to the guest, but not beyond `limit` of its own time, or its machine's end.
    /// `what` completes the sentence "the guest did not ...".
    pub(crate) async fn within<T>(
        &self,
        limit: Duration,
        what: &str,
        call: impl Future<Output = ortet_agent_client::Result<T>>,
    ) -> Result<T> {
        let failed = |why: &dyn std::fmt::Display| format!("the guest did not {what}: {why}");
        tokio::select! {
            result = call => result.map_err(|error| match error.is_the_hosts() {
                true => Error::of_network(&format!("have the guest {what}"))(error),
                false => Error::GuestUnresponsive(failed(&error)),
            }),
            end = self.exited() => Err(Error::of_end(&end, &failed(&end.detail))),
            () = self.machines.guest_time(&self.link.entry, limit) => {
                let why = format!("no answer in {} s", limit.as_secs());
                Err(Error::GuestUnresponsive(failed(&why)))
            }
        }
    }

    /// [`Self::within`] the time that an agent normally has.
    pub(crate) async fn ask<T>(
        &self,
        what: &str,
        call: impl Future<Output = ortet_agent_client::Result<T>>,
    ) -> Result<T> {
        self.within(
            Duration::from_secs(self.machines.services.config.agent_timeout_seconds),
            what,
            call,
        )
        .await
    }
}
