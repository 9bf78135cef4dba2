//! Starting a machine: by restoring its memory, by booting its disk, or by adopting a running one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join_all};
use ortet_agent_client::{Agent, Identity, Mount};
use ortet_blockd::Holding;
use ortet_image::Init;
use ortet_net::{Owner, Policy, SandboxNet};
use ortet_store::{Layer, Stack};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Entry, Images, Launch, Link, MODULES_SLOT, Machine, Machines, Purpose, disk_slots};
use crate::capacity::releasing_turn_when;
use crate::error::{Context, Error, Result};
use crate::events::Blame;
use crate::meters::{Operation, Stopwatch};
use crate::model::snapshot::{Layout, MIB, Memory, Origin, Snapshot};
use crate::records::{MachineRecord, Record};
use crate::runtime::{OwnImages, Runtime, Spec, Started};
use crate::{MAX_DATASETS, MAX_DRIVES, RuntimeName, random};

/// The same in every guest, so that a fork changes nothing under a running program.
const HOSTNAME: &str = "sandbox";

/// How long the storage daemon's word of a failed read may take to come.
const STORAGE_NEWS_TIME: Duration = Duration::from_millis(250);

/// A start that takes longer gives up its turn, so that a guest which does not answer cannot hold
/// up the queue behind it.
const LONGEST_TURN: Duration = Duration::from_secs(5);

/// How often a start is asked whether it waits for the repository.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How many checks in a row must find it waiting. On a busy host, one may catch a read from the cache.
const STALL_CHECKS: u32 = 4;

/// The name under which the storage daemon is to know a new machine.
pub(super) fn new_holder(launch: &Launch) -> String {
    format!("{}-{}", launch.id, &random::id()[..6])
}

/// Only a template's VM gets spare drives. Until its capture, they are files that it could fill.
fn spare_drives(from: &Snapshot, launch: &Launch) -> Vec<u32> {
    let (first, is_vm) = (from.layout.mounts.len(), from.layout.runtime == RuntimeName::Vm);
    let count = if is_vm && launch.purpose == Purpose::Template { MAX_DATASETS } else { 0 };
    (0..).take(MAX_DRIVES).skip(first).take(count).collect()
}

impl Machines {
    /// Completes once the start of `holder` waits for the repository, or has taken very long.
    /// Turns share out the CPUs, so such a start must not keep one.
    pub(super) async fn stalled(&self, holder: &str, from: &Snapshot) {
        let waits_for_repository = async {
            tokio::time::sleep(STALL_CHECK_INTERVAL).await;
            let is_local = |layer: &Layer| self.services.layers.images().has_file(layer.id());
            if from.stacks().all(|stack| stack.layers.iter().all(is_local)) {
                return std::future::pending().await;
            }
            let mut in_a_row = 0;
            loop {
                // A machine is on the roster once its images are open.
                let is_waiting = self.roster.entry(holder).is_none()
                    || self.blockd.is_waiting(holder).await.unwrap_or(false);
                in_a_row = if is_waiting { in_a_row + 1 } else { 0 };
                if in_a_row == STALL_CHECKS {
                    return;
                }
                tokio::time::sleep(STALL_CHECK_INTERVAL).await;
            }
        };
        let _ = timeout(LONGEST_TURN, waits_for_repository).await;
    }

    pub(crate) fn check_can_restore(&self, memory: &Memory) -> Result<()> {
        self.runtimes.restored_origin(&memory.origin).map(drop)
    }

    /// The runtime that can start `from` here, and what the guest's memory will then depend on.
    fn runtime_for(&self, from: &Snapshot, launch: &Launch) -> Result<(&dyn Runtime, Origin)> {
        from.layout.check_init(from.layout.runtime)?;
        from.layout.check_mountable()?;
        let restored = from.memory.as_ref().map(|it| self.runtimes.restored_origin(&it.origin));
        let (restored, runtime) = (restored.transpose()?, self.runtimes.get(from.layout.runtime)?);
        let origin = restored.unwrap_or_else(|| Origin {
            capturer: runtime.capturer(),
            agent_protocol: ortet_agent_proto::VERSION,
            spare_drives: spare_drives(from, launch),
            foreign_ram_layers: Some(0),
        });
        Ok((&**runtime, origin))
    }

    /// Makes an instance's network, and opens its images.
    async fn prepare<'a>(
        &self,
        runtime: &dyn Runtime,
        holder: &'a str,
        (from, origin, own): (&'a Snapshot, &'a Origin, &OwnImages<Stack>),
        launch: &Launch,
    ) -> Result<Spec<'a>> {
        let volumes = self.folders_in_memory(from, launch).await?;
        let open_disk = |slot, stack: &Stack, read_only| {
            let stack = stack.record();
            let mut drives = disk_slots().skip(1).zip(&from.layout.mounts);
            let is_dataset = drives.any(|(own, mount)| own == slot && mount.dataset.is_some());
            async move {
                match is_dataset {
                    true => self.blockd.open_disk_on_demand(holder, slot, &stack, read_only).await,
                    false => self.blockd.open_disk(holder, slot, &stack, read_only).await,
                }
            }
        };
        let disks = disk_slots().zip(&from.disks).zip(origin.read_only_devices(&from.layout));
        let disks = disks.map(|((slot, stack), read_only)| open_disk(slot, stack, read_only));
        let ram = own.ram.as_ref().map(Stack::record);
        let open_ram = |ram| self.blockd.open_shared_ram(holder, ram, runtime.ram_sharing(from));
        // All run to their end even if one fails, or an image could open after the release.
        let (net, ram, disks, modules) = tokio::join!(
            runtime.network(holder, &launch.egress),
            OptionFuture::from(ram.as_ref().map(open_ram)),
            join_all(disks.collect::<Vec<_>>()),
            OptionFuture::from(own.modules.as_ref().map(|it| open_disk(MODULES_SLOT, it, true))),
        );
        let net = Arc::new(net.map_err(Error::of_network("set up the sandbox's network"))?);
        let (ram, ram_layout) = ram.transpose().doing("open the RAM image")?.unzip();
        let disks = disks.into_iter().collect::<Result<_, _>>().doing("open a disk")?;
        let own = OwnImages { ram, modules: modules.transpose().doing("open a disk")? };
        let (ram_layout, disk_limit) = (ram_layout.unwrap_or_default(), launch.disk_limit);
        Ok(Spec { holder, from, origin, disks, own, ram_layout, volumes, net, disk_limit })
    }
}

impl Link {
    fn new(
        runtime: &dyn Runtime,
        started: &Started,
        net: Arc<SandboxNet>,
        entry: Arc<Entry>,
        agent_protocol: u32,
    ) -> Arc<Self> {
        entry.held.store(started.suspended, Relaxed);
        entry.probe.get_or_init(|| started.instance.probe());
        let agent = Agent::new(runtime.dial(&net), agent_protocol);
        Arc::new(Self {
            net,
            agent,
            closed: CancellationToken::new(),
            entry,
            made_at: Instant::now(),
        })
    }
}

impl Machine {
    /// Returns once the guest has its identity, clock and entropy, and its processes run.
    pub(crate) async fn start(
        machines: &Arc<Machines>,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Self> {
        // What can never start here does not wait for its turn.
        machines.runtime_for(from, launch)?;
        from.check_present(&machines.services.layers)?;
        let mut machine = Box::pin(Self::start_guest(machines, from, launch)).await?;
        if from.memory.is_none()
            && launch.purpose == Purpose::Sandbox
            && from.layout.config.init != Init::None
        {
            let mut stopwatch = machines.services.meters.stopwatch(launch.operation);
            machine.init_failure = Box::pin(machine.restart_init()).await?;
            stopwatch.lap("init");
        }
        Ok(machine)
    }

    /// If a start on a kept kernel fails, a boot shows whether that was the kernel's fault.
    async fn start_guest(
        machines: &Arc<Machines>,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Self> {
        let Some(kernel) = machines.kernel_for(from, launch).await? else {
            return Self::start_in_turn(machines, from, launch).await;
        };
        let on_kernel = Launch { is_on_kept_kernel: true, ..launch.clone() };
        let error = match Self::start_in_turn(machines, &kernel.with_disks(from), &on_kernel).await
        {
            Err(error) if error.may_be_the_snapshots() => error,
            started => return started,
        };
        let machine = Self::start_in_turn(machines, from, launch).await?;
        tracing::warn!(%error, "a kept kernel did not start, and is dropped");
        machines.kernels.forget(&kernel);
        Ok(machine)
    }

    async fn start_in_turn(
        machines: &Arc<Machines>,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Self> {
        let mut stopwatch = machines.services.meters.stopwatch(launch.operation);
        let (_ticket, mut turn) =
            machines.services.capacity.admit(from.memory.is_some() || from.boots_quickly()).await?;
        stopwatch.lap("admission");
        let holder = new_holder(launch);
        let start = Box::pin(Self::start_admitted(machines, from, launch, &holder, stopwatch));
        releasing_turn_when(&mut turn, machines.stalled(&holder, from), start).await
    }

    pub(super) async fn start_admitted(
        machines: &Arc<Machines>,
        from: &Snapshot,
        launch: &Launch,
        holder: &str,
        mut stopwatch: Stopwatch,
    ) -> Result<Self> {
        let mut machine = Self::spawn(machines, from, launch, holder, &mut stopwatch).await?;
        machine.serve_volumes(&launch.volumes, launch.purpose)?;
        machine.resume().await?;
        stopwatch.lap("vmm");
        if from.memory.is_none() {
            machine.await_boot().await?;
            stopwatch.lap("boot");
        } else if launch.is_on_kept_kernel {
            machine.instance.announce_root_size(from.disks[0].size).await?;
        }
        if launch.without_processes {
            machine.ask("kill its processes", machine.agent().kill_processes()).await?;
        }
        if from.boots_a_kernel() || launch.is_on_kept_kernel {
            // It mounts its root disk now, and may have a journal to replay.
            let identity = machine.take_on(launch);
            machine.within(machine.boot_limit(), "boot", machine.agent().init(&identity)).await?;
        } else {
            machine.initialize_guest(launch).await?;
        }
        machine.mount_volumes(launch).await?;
        machine.trust_proxy(&launch.egress, launch.purpose).await?;
        stopwatch.lap("agent");
        Ok(machine)
    }

    fn boot_limit(&self) -> Duration {
        Duration::from_secs(self.machines.services.config.boot_timeout_seconds)
    }

    pub(super) async fn await_boot(&self) -> Result<()> {
        self.within(self.boot_limit(), "boot", self.instance.booted(self.agent())).await
    }

    pub(super) async fn spawn(
        machines: &Arc<Machines>,
        from: &Snapshot,
        launch: &Launch,
        holder: &str,
        stopwatch: &mut Stopwatch,
    ) -> Result<Self> {
        let (runtime, origin) = machines.runtime_for(from, launch)?;
        let own = runtime.own_images(from);
        let images = Images::new(machines, holder.into());
        let spec = machines.prepare(runtime, holder, (from, &origin, &own), launch).await?;
        let (net, entry) = (spec.net.clone(), images.register(&from.disks, &own));
        stopwatch.lap("images");
        let start = async {
            let started = runtime.start(spec).await;
            // A VMM that cannot read its images exits as it does for a state that it refuses.
            if let Err(Error::Machine { blame: Blame::Unknown, .. }) = started {
                machines.end_machines_without_images().await?;
                tokio::time::sleep(STORAGE_NEWS_TIME).await;
            }
            started
        };
        // An instance that loses its images while it starts may never answer. Giving up kills it.
        let started = tokio::select! {
            started = start => started?,
            cause = entry.ended_by_node() => return Err(cause.detail).doing("start the machine"),
        };
        Ok(Self {
            machines: machines.clone(),
            link: Link::new(runtime, &started, net, entry, origin.agent_protocol),
            instance: started.instance,
            suspended: started.suspended,
            images,
            layout: Layout { volumes: from.volumes_in_memory().to_vec(), ..from.layout.clone() },
            origin,
            disks: from.disks.clone(),
            _mapped: own.ram.clone().map(Into::into),
            init_failure: None,
            trust_failure: None,
            nfs: None,
            own,
        })
    }

    /// Takes over a machine that an earlier server left, even if it has ended since. The guest is
    /// not spoken to, so one that hangs cannot hold up the node's start: [`Self::resume`] and
    /// [`Self::initialize_guest`] are to follow.
    pub(crate) async fn adopt(
        machines: &Arc<Machines>,
        record: MachineRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<Self> {
        let disk = |slot| {
            let (_, stack) = holding.disks.iter().find(|(held, _)| *held == slot)?;
            Some(machines.services.layers.hold(stack))
        };
        let disks: Option<Vec<_>> =
            disk_slots().take(1 + record.layout.mounts.len()).map(disk).collect();
        let disks = disks.ok_or("the storage daemon has lost it").doing("find an image")?;
        let ram = holding.ram.as_ref().map(|ram| machines.services.layers.hold(ram));
        let own = OwnImages { ram, modules: disk(MODULES_SLOT) };

        let runtime = &**machines.runtimes.get(record.layout.runtime())?;
        let (started, net) = runtime.adopt(&record.instance, holding, egress).await?;
        let (images, origin) = (Images::new(machines, record.holder), record.origin.value());
        let entry = images.register(&disks, &own);
        let mut machine = Self {
            machines: machines.clone(),
            link: Link::new(runtime, &started, net, entry, origin.agent_protocol),
            instance: started.instance,
            suspended: started.suspended,
            images,
            layout: record.layout.value(),
            origin,
            disks,
            _mapped: own.ram.clone().map(Into::into),
            init_failure: None,
            trust_failure: None,
            nfs: None,
            own,
        };
        machine.serve_adopted_volumes();
        Ok(machine)
    }

    /// Its drives, as the agent knows them.
    pub(super) fn drives(&self) -> Vec<Mount> {
        let mounts = disk_slots().skip(1).zip(&self.layout.mounts);
        mounts
            .map(|(slot, m)| Mount { slot, path: m.path.clone(), read_only: m.read_only })
            .collect()
    }

    /// Tells the guest who it is and what time it is, and thaws it.
    pub(crate) async fn initialize_guest(&self, launch: &Launch) -> Result<()> {
        self.ask("take its identity", self.agent().init(&self.take_on(launch))).await
    }

    /// Gives its network to the launch's sandbox, and says who the guest is to be.
    fn take_on(&self, launch: &Launch) -> Identity {
        self.link.net.set_owner(Owner { sandbox: launch.id.clone(), team: launch.team.clone() });
        let config = &self.layout.config;
        let mut env = config.env.clone();
        env.extend(launch.env.clone());
        Identity {
            // A guest forgets its incidents when its id changes, as it must when it becomes a grader.
            sandbox_id: match launch.operation {
                Operation::Fresh => format!("{}-fresh", launch.id),
                _ => launch.id.clone(),
            },
            template_id: launch.template_id.clone(),
            hostname: HOSTNAME.into(),
            env,
            default_user: config.user.clone().unwrap_or_else(|| "root".into()),
            default_workdir: config.workdir.clone(),
            mounts: self.drives(),
            output_limit_bytes: u64::from(self.machines.services.config.output_limit_mb) * MIB,
            system: (launch.purpose != Purpose::Disks).then(|| super::init::system_of(config)),
        }
    }
}
