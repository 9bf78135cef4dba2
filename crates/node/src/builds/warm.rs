//! Makes the RAM snapshot that a template's sandboxes start from: boot its disk, run its start
//! command until it is ready, and capture. One is made for each size, runtime, VMM, kernel and agent.
//!
//! Where a boot is as quick as a restore, a template without a start command needs none.

use std::sync::Arc;
use std::time::Duration;

use ortet_agent_client::{Command, Exit, Running};
use ortet_image::{Level, Log};
use ortet_net::Policy;
use ortet_store::Layers;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::BuildServices;
use super::log::BuildLog;
use super::resolve::Ready;
use crate::capacity::Capacity;
use crate::catalog::{Catalog, Target};
use crate::error::{Error, Result, to_completion};
use crate::flights::Flights;
use crate::lifetime::Lifetime;
use crate::machine::{Afterwards, Capture, Captured, Launch, Machine, Machines};
use crate::model::snapshot::Snapshot;
use crate::model::{Startup, Template, Warm};
use crate::{Blame, RuntimeName, Size};

/// As on E2B: how long a ready command is retried, and how long a start command without one gets.
const READY_LIMIT: Duration = Duration::from_secs(600);
const DEFAULT_READY_CMD: &str = "sleep 20";
const READY_RETRY: Duration = Duration::from_millis(500);

/// How much of a command's last output an error repeats.
const TAIL_BYTES: usize = 2048;

/// With a repository, a RAM snapshot that is stale here may be what another node starts from, as
/// during a rolling upgrade. Dropping such snapshots this seldom costs that node one boot a day.
const SHARED_PURGE_INTERVAL: Duration = Duration::from_secs(24 * 3600);

const STEP: Option<&str> = Some("finalize");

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
        let build = ready.build();
        let fits = |warm: &&Warm| {
            let layout = &warm.snapshot.layout;
            (layout.size, layout.runtime) == (size, runtime) && self.is_current(warm)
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
        let for_others = team != ready.template.head.team;
        let make = async move {
            let log = BuildLog::default();
            let warm_up = snapshots.make(&template_id, &image, &startup, &log);
            let warm = snapshots.lifetime.stopping.run_until_cancelled(warm_up).await;
            let Some(warm) = warm.ok_or(Error::ShuttingDown)?? else { return Ok(Arc::new(image)) };
            let warm = Warm { for_others, ..warm };
            let snapshot = Arc::new(warm.snapshot.clone());
            let keep = |template: &mut Template| template.build_mut(id).map(|b| b.add_warm(warm));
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

    /// Whether new sandboxes on this node would have this RAM snapshot's kernel, agent and VMM.
    fn is_current(&self, warm: &Warm) -> bool {
        let Snapshot { layout, memory, .. } = &warm.snapshot;
        let Ok(runtime) = self.machines.runtimes.get(layout.runtime) else { return false };
        warm.guest == runtime.guest_id()
            && memory
                .as_ref()
                .is_some_and(|it| it.origin.capturer.class() == runtime.capturer().class())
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
        log: &dyn Log,
    ) -> Result<Option<Warm>> {
        let (machines, needs_memory) = (&self.machines, needs_memory(image, startup));
        let why = if needs_memory { "to capture its memory" } else { "to see that it starts" };
        log.line(Level::Info, STEP, &format!("booting the template {why}"));
        // The shell below runs the disk's own profiles, perhaps on behalf of a blocked sandbox.
        let egress = Policy { allow_internet: !startup.is_empty(), ..Policy::default() };
        let launch = Launch { egress, ..Launch::builder(template_id) };
        let mut machine = Machine::start(machines, image, &launch).await?;
        let captured = async {
            tokio::select! {
                started = start_up(&machine, startup, log) => started?,
                end = machine.exited() => return Err(match end.blame {
                    Blame::Guest => Error::Invalid(end.detail),
                    _ => Error::Platform(end.detail),
                }),
            }
            if !needs_memory {
                return Ok(None);
            }
            // Brings the login shell into the guest's page cache, which all clones then share.
            // An image may have none, so the result does not matter.
            let _ = machine.ask("run a shell", machine.agent().run(shell("true"), |_, _| {})).await;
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
    let start_fails = async {
        if let Some(start_cmd) = &startup.start_cmd {
            log.line(Level::Info, STEP, &format!("running the start command: {start_cmd}"));
            let mut output = Output::logged(log);
            let exit = output.follow(spawn(machine, startup, start_cmd).await?).await?;
            // One that ends well has put its work in the background, or had none.
            if !exit.success() {
                return Err(output.error(format!("the start command failed: {exit}")));
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        failed = start_fails => failed,
        ready = until_ready(machine, startup, ready_cmd, log) => ready,
    }
}

async fn until_ready(
    machine: &Machine,
    startup: &Startup,
    ready_cmd: &str,
    log: &dyn Log,
) -> Result<()> {
    log.line(Level::Info, STEP, &format!("waiting for the ready command: {ready_cmd}"));
    let deadline = Instant::now() + READY_LIMIT;
    let mut output = Output::default();
    let retry = async {
        while !output.follow(spawn(machine, startup, ready_cmd).await?).await?.success() {
            sleep(READY_RETRY).await;
        }
        Ok(())
    };
    tokio::select! {
        ready = retry => return ready,
        () = sleep_until(deadline) => {}
    }
    Err(output.error(format!("the ready command did not succeed in {} s", READY_LIMIT.as_secs())))
}

async fn spawn(machine: &Machine, startup: &Startup, text: &str) -> Result<Running> {
    let command =
        Command { user: startup.user.clone(), cwd: startup.workdir.clone(), ..shell(text) };
    machine.ask("start a command", machine.agent().spawn(command)).await
}

/// Keeps the end of what commands print, and may pass it all to a log.
#[derive(Default)]
struct Output<'a> {
    log: Option<&'a dyn Log>,
    tail: Vec<u8>,
}

impl<'a> Output<'a> {
    fn logged(log: &'a dyn Log) -> Self {
        Self { log: Some(log), tail: Vec::new() }
    }

    async fn follow(&mut self, mut process: Running) -> Result<Exit> {
        let exit = process.wait(|_, bytes| {
            if let Some(log) = self.log {
                String::from_utf8_lossy(bytes).lines().for_each(|l| log.line(Level::Info, STEP, l));
            }
            self.tail.extend(bytes);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        });
        exit.await.map_err(|error| Error::GuestUnresponsive(error.to_string()))
    }

    fn error(&self, what: String) -> Error {
        Error::Invalid(format!("{what}\n{}", String::from_utf8_lossy(&self.tail)).trim_end().into())
    }
}
