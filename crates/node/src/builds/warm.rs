//! Makes the RAM snapshot that a template's sandboxes start from: boot its disk, run its start
//! command until it is ready, and capture. One is made for each size, runtime, VMM, kernel and agent,
//! and on KVM for each host kernel and set of CPU features.
//!
//! One that fails to restore all the same is made again. It stays until its replacement exists, so
//! a failure that had another cause loses nothing.
//!
//! Where a boot is as quick as a restore, a template without a start command needs none.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_client::Command;
use ortet_image::{Init, Level, Log};
use ortet_net::Policy;
use ortet_store::{Layers, StackRecord};
use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::BuildServices;
use super::log::BuildLog;
use super::resolve::Ready;
use crate::capacity::Capacity;
use crate::catalog::{Catalog, Target};
use crate::error::{Error, Result, to_completion};
use crate::flights::Flights;
use crate::lifetime::Lifetime;
use crate::machine::{
    Afterwards, Capture, Captured, Launch, Machine, Machines, Output, Purpose, READY_LIMIT, STEP,
};
use crate::model::snapshot::Snapshot;
use crate::model::{Startup, Template, Warm};
use crate::{Blame, RuntimeName, Size};

/// As on E2B, this is how long a start command without a ready command gets.
const DEFAULT_READY_CMD: &str = "sleep 20";

/// With a repository, a RAM snapshot that is stale here may be what another node starts from, as
/// during a rolling upgrade. Dropping such snapshots this seldom costs that node one boot a day.
const SHARED_PURGE_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// A replacement that fails too is not replaced for this long. The cause is then likely the host,
/// and a boot for every create would only add to its trouble.
const REPLACEMENT_INTERVAL: Duration = Duration::from_secs(300);

pub(super) struct RamSnapshots {
    catalog: Arc<Catalog>,
    machines: Arc<Machines>,
    layers: Layers,
    capacity: Arc<Capacity>,
    lifetime: Lifetime,
    /// Whether other nodes start from the same templates.
    is_shared: bool,
    under_way: Flights<(Uuid, Size, RuntimeName), Result<Arc<Snapshot>>>,
    /// When the node last dropped the RAM snapshots of other nodes' guests.
    last_purge: Mutex<Instant>,
    /// The RAM that this node has lately made as a replacement, or has failed to replace, and when.
    replacements: Mutex<HashMap<StackRecord, Instant>>,
}

impl RamSnapshots {
    pub(super) fn new(services: &BuildServices) -> Arc<Self> {
        Arc::new(Self {
            catalog: services.catalog.clone(),
            machines: services.machines.clone(),
            layers: services.layers.clone(),
            capacity: services.capacity.clone(),
            lifetime: services.lifetime.clone(),
            is_shared: services.templates.are_shared(),
            under_way: Flights::default(),
            last_purge: Mutex::new(Instant::now()),
            replacements: Mutex::default(),
        })
    }

    /// What the build's sandboxes start from on this node. If that is a RAM snapshot and there is
    /// none, it is made now.
    pub(super) async fn get_or_make(
        self: &Arc<Self>,
        team: &str,
        ready: &Ready,
        size: Size,
        runtime: RuntimeName,
    ) -> Result<Arc<Snapshot>> {
        self.get_or_make_other_than(None, team, ready, size, runtime).await
    }

    /// Another RAM snapshot of the build, in place of one that has `failed` to start.
    pub(super) async fn replace(
        self: &Arc<Self>,
        team: &str,
        ready: &Ready,
        failed: &Arc<Snapshot>,
    ) -> Result<Arc<Snapshot>> {
        let (size, runtime) = (failed.layout.size, failed.layout.runtime);
        let made =
            self.get_or_make_other_than(Some(failed.clone()), team, ready, size, runtime).await;
        let has_booted_in_vain =
            matches!(made, Err(Error::Machine { .. } | Error::Invalid(_) | Error::Platform(_)));
        if let Some(memory) = failed.memory.as_ref().filter(|_| has_booted_in_vain) {
            self.replacements.lock().insert(memory.ram.record(), Instant::now());
        }
        made
    }

    /// Whether `snapshot` has RAM, and no recent replacement has made it or failed on it.
    pub(super) fn is_replaceable(&self, snapshot: &Snapshot) -> bool {
        let mut replacements = self.replacements.lock();
        replacements.retain(|_, made| made.elapsed() < REPLACEMENT_INTERVAL);
        snapshot.memory.as_ref().is_some_and(|it| !replacements.contains_key(&it.ram.record()))
    }

    async fn get_or_make_other_than(
        self: &Arc<Self>,
        failed: Option<Arc<Snapshot>>,
        team: &str,
        ready: &Ready,
        size: Size,
        runtime: RuntimeName,
    ) -> Result<Arc<Snapshot>> {
        let build = ready.build();
        let is_replacement = failed.is_some();
        let has_failed =
            move |warm: &Warm| failed.as_ref().is_some_and(|it| it.has_memory_of(&warm.snapshot));
        let fits = |warm: &&Warm| {
            let layout = &warm.snapshot.layout;
            (layout.size, layout.runtime) == (size, runtime)
                && self.is_current(warm)
                && !has_failed(warm)
        };
        if let Some(warm) = build.warm.iter().find(fits) {
            return Ok(Arc::new(warm.snapshot.clone()));
        }
        let mut image = ready.image().clone();
        (image.layout.size, image.layout.runtime) = (size, runtime);
        if !needs_memory(&image, &build.startup) {
            return Ok(Arc::new(image));
        }
        // This boots a machine of a size that the team chose, so it counts as one of the team's.
        let lease = self.capacity.lease_for_build(team, size)?;
        let (snapshots, template_id) = (self.clone(), ready.template.head.id.clone());
        let (id, startup) = (build.info.id, build.startup.clone());
        let is_snapshot = build.info.sandbox_id.is_some();
        let replaced = build.warm.iter().find(|warm| has_failed(warm));
        let for_others = replaced.map_or(team != ready.template.head.team, |it| it.for_others);
        let make = async move {
            let log = BuildLog::default();
            let warm_up = snapshots.make(&template_id, &image, &startup, is_snapshot, &log);
            let warm = snapshots.lifetime.stopping.run_until_cancelled(warm_up).await;
            let Some(warm) = warm.ok_or(Error::ShuttingDown)?? else { return Ok(Arc::new(image)) };
            let warm = Warm { for_others, ..warm };
            let snapshot = Arc::new(warm.snapshot.clone());
            if let Some(memory) = snapshot.memory.as_ref().filter(|_| is_replacement) {
                snapshots.replacements.lock().insert(memory.ram.record(), Instant::now());
            }
            let keep = |template: &mut Template| {
                let build = template.build_mut(id)?;
                build.warm.retain(|old| !has_failed(old));
                build.add_warm(warm);
                Ok(())
            };
            match snapshots.catalog.change(Target::Id(&template_id), keep).await {
                Ok(()) | Err(Error::NotFound(_)) => Ok(snapshot),
                Err(error) => Err(error),
            }
        };
        // A client that gives up on a slow start finds the work done when it tries again.
        let (run, ()) = self.under_way.join((id, size, runtime), |()| make);
        let run = async move {
            let _lease = lease;
            run.await
        };
        to_completion(self.lifetime.tasks.track_future(run)).await
    }

    /// Whether new sandboxes on this node would have this RAM snapshot's kernel, agent, VMM and host.
    fn is_current(&self, warm: &Warm) -> bool {
        let Snapshot { layout, memory, .. } = &warm.snapshot;
        let Ok(runtime) = self.machines.runtimes.get(layout.runtime) else { return false };
        warm.guest == runtime.guest_id()
            && memory.as_ref().is_some_and(|it| it.origin.capturer.is_like(&runtime.capturer()))
    }

    /// Drops the RAM snapshots that an upgrade has left behind.
    pub(super) async fn drop_stale(&self) -> Result<()> {
        let is_shared = self.is_shared;
        if is_shared {
            let mut last_purge = self.last_purge.lock();
            if last_purge.elapsed() < SHARED_PURGE_INTERVAL {
                return Ok(());
            }
            *last_purge = Instant::now();
        }
        // Nodes of one repository may well differ in their processors, VMMs and runtimes.
        let suits_others = |warm: &Warm| {
            let runtime = self.machines.runtimes.get(warm.snapshot.layout.runtime);
            runtime.ok().is_none_or(|runtime| warm.guest == runtime.guest_id())
        };
        let is_useful = |warm: &Warm| self.is_current(warm) || is_shared && suits_others(warm);
        for template in self.catalog.all() {
            if template.builds.iter().flat_map(|build| &build.warm).all(is_useful) {
                continue;
            }
            let purge = |template: &mut Template| {
                template.builds.iter_mut().for_each(|build| build.warm.retain(is_useful));
                Ok(())
            };
            match self.catalog.change(Target::Id(&template.head.id), purge).await {
                Ok(()) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Boots `image` and gives a durable capture of it, ready for its first command. One that
    /// needs no memory is only seen to boot and to be ready.
    pub(super) async fn make(
        &self,
        template_id: &str,
        image: &Snapshot,
        startup: &Startup,
        is_snapshot: bool,
        log: &dyn Log,
    ) -> Result<Option<Warm>> {
        let (machines, needs_memory) = (&self.machines, needs_memory(image, startup));
        let why = if needs_memory { "to capture its memory" } else { "to see that it starts" };
        log.line(Level::Info, STEP, &format!("booting the template {why}"));
        // The shell below runs the disk's own profiles, perhaps on behalf of a blocked sandbox.
        let has_own_init = !is_snapshot && image.layout.config.init != Init::None;
        let egress =
            Policy { allow_internet: has_own_init || !startup.is_empty(), ..Policy::default() };
        let launch = Launch { egress, purpose: Purpose::Template, ..Launch::builder(template_id) };
        let launch = Launch { skips_boot: is_snapshot, ..launch };
        let mut machine = Machine::start(machines, image, &launch).await?;
        let captured = async {
            let start = async {
                if !is_snapshot {
                    machine.start_init(log).await?;
                } else if machine.restart_init().await?.is_some() && startup.is_empty() {
                    // Each sandbox then boots for itself, with its own network and variables.
                    return Ok(false);
                }
                start_up(&machine, startup, log).await.map(|()| true)
            };
            let is_ready = tokio::select! {
                started = start => started?,
                end = machine.exited() => return Err(match end.blame {
                    Blame::Guest => Error::Invalid(end.detail),
                    _ => Error::Platform(end.detail),
                }),
            };
            if !needs_memory || !is_ready {
                return Ok(None);
            }
            // Brings the login shell into the guest's page cache, which all clones then share.
            // An image may have none, so the result does not matter.
            let _ = machine.ask("run a shell", machine.agent().run(shell("true"), |_, _| {})).await;
            machine.write_back().await?;
            machine.capture(Capture::of_builder(false, Afterwards::Hold)).await.map(Some)
        };
        let captured = captured.await;
        machine.stop().await;
        let Some(Captured { snapshot, .. }) = captured? else { return Ok(None) };
        snapshot.sync(&self.layers).await?;
        let guest = machines.runtimes.get(image.layout.runtime)?.guest_id().into();
        Ok(Some(Warm { guest, snapshot, for_others: false }))
    }
}

fn needs_memory(image: &Snapshot, startup: &Startup) -> bool {
    !image.boots_quickly() || startup.start_cmd.is_some()
}

/// A command as the E2B SDKs send it.
fn shell(text: &str) -> Command {
    Command { argv: ["/bin/bash", "-l", "-c", text].map(Into::into).into(), ..Command::default() }
}

async fn start_up(machine: &Machine, startup: &Startup, log: &dyn Log) -> Result<()> {
    let fallback = startup.start_cmd.as_ref().map(|_| DEFAULT_READY_CMD);
    let Some(ready_cmd) = startup.ready_cmd.as_deref().or(fallback) else { return Ok(()) };
    let command =
        |text| Command { user: startup.user.clone(), cwd: startup.workdir.clone(), ..shell(text) };
    let ready = async {
        log.line(Level::Info, STEP, &format!("waiting for the ready command: {ready_cmd}"));
        machine
            .until_success("the ready command", command(ready_cmd), (READY_LIMIT, READY_LIMIT))
            .await
    };
    let Some(start_cmd) = &startup.start_cmd else { return ready.await };
    log.line(Level::Info, STEP, &format!("running the start command: {start_cmd}"));
    machine.start_until("the start command", command(start_cmd), Output::logged(log), ready).await
}
