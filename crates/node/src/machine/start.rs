//! Starting a machine: by restoring its RAM, by booting its disk, or by adopting a running one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ortet_agent_client::{Identity, Mount};
use ortet_agent_proto::link;
use ortet_blockd::Holding;
use ortet_net::Policy;
use ortet_store::Stack;
use ortet_vmm::{Disk, Exit, Nic, RateLimit, Vm, VmSpec, Vmm};

use super::ended::Ended;
use super::{Host, Images, Link, MODULES_SLOT, Machine, disk_slots};
use crate::admission::unless_slow;
use crate::error::{Doing, Error, Result};
use crate::events::Blame;
use crate::meters::{Operation, Stopwatch};
use crate::records::{MachineRecord, Record};
use crate::snapshot::{MIB, Memory, Origin, Snapshot};
use crate::{SandboxInfo, random};

/// The same in every guest, so that a fork changes nothing under a running program.
const HOSTNAME: &str = "sandbox";

/// How long the storage daemon's word of a failed read may take to come.
const STORAGE_NEWS_TIME: Duration = Duration::from_millis(250);

/// Who a machine is, and what it may do.
#[derive(Clone, Default)]
pub(crate) struct Launch {
    pub id: String,
    pub template_id: String,
    pub env: BTreeMap<String, String>,
    pub egress: Policy,
    pub disk_limit: Option<RateLimit>,
    pub operation: Operation,
    /// Whether the processes in a restored RAM are killed before they can run.
    pub without_processes: bool,
}

impl Launch {
    pub(crate) fn sandbox(info: &SandboxInfo, operation: Operation) -> Self {
        let settings = &info.settings;
        let limit = RateLimit {
            bytes_per_second: settings.disk_bytes_per_second,
            ops_per_second: settings.disk_ops_per_second,
        };
        let limited = limit.bytes_per_second.or(limit.ops_per_second).is_some();
        Self {
            id: info.id.clone(),
            template_id: info.template_id.clone(),
            env: settings.env.clone(),
            egress: settings.egress.clone(),
            disk_limit: limited.then_some(limit),
            operation,
            without_processes: false,
        }
    }

    /// The same without a network, and without the processes that are in `snapshot`.
    pub(crate) fn inert(self, snapshot: &Snapshot) -> Self {
        let egress = Policy { allow_internet: false, ..Policy::default() };
        Self { egress, without_processes: snapshot.memory.is_some(), ..self }
    }

    /// A machine that works on a template and belongs to no user.
    pub(crate) fn builder(template_id: &str) -> Self {
        let id = format!("b{}", random::id());
        Self { id, template_id: template_id.to_owned(), ..Self::default() }
    }
}

impl Host {
    fn origin(&self) -> Origin {
        Origin { vmm: self.vmm.fingerprint().clone(), agent_protocol: ortet_agent_proto::VERSION }
    }

    pub(crate) fn check_can_restore(&self, memory: &Memory) -> Result<()> {
        self.vmm_for(memory).map(drop)
    }

    /// The VMM that can restore `memory`.
    fn vmm_for(&self, memory: &Memory) -> Result<&Arc<dyn Vmm>> {
        let Origin { vmm, agent_protocol } = &memory.origin;
        let refuse = |why| Error::Unfit {
            message: format!("this node cannot restore the snapshot: {why}"),
            class: vmm.class(),
        };
        if *agent_protocol > ortet_agent_proto::VERSION {
            return Err(refuse(format!(
                "its agent speaks protocol {agent_protocol}, and this ortet only up to {}",
                ortet_agent_proto::VERSION
            )));
        }
        self.vmms.restoring(vmm).map_err(|mismatch| refuse(mismatch.to_string()))
    }
}

impl Machine {
    /// Returns once the guest has its identity, clock and entropy, and its processes run.
    pub(crate) async fn start(host: &Arc<Host>, from: &Snapshot, launch: &Launch) -> Result<Self> {
        let mut stopwatch = host.meters.stopwatch(launch.operation);
        from.memory.as_ref().map_or(Ok(()), |memory| host.check_can_restore(memory))?;
        from.check_present(&host.layers)?;
        let (_ticket, mut turn) = host.admit(from.memory.is_some()).await?;
        stopwatch.lap("admission");
        let machine = Self::spawn(host, from, launch, &mut stopwatch).await?;
        stopwatch.lap("vmm");
        if from.memory.is_none() {
            let limit = Duration::from_secs(host.config.boot_timeout_seconds);
            machine.within(limit, "boot", machine.agent().wait_ready()).await?;
            stopwatch.lap("boot");
        }
        let wake = async {
            if launch.without_processes {
                machine.ask("kill its processes", machine.agent().kill_processes()).await?;
            }
            machine.introduce(launch).await
        };
        unless_slow(&mut turn, wake).await?;
        stopwatch.lap("agent");
        Ok(machine)
    }

    pub(super) async fn spawn(
        host: &Arc<Host>,
        from: &Snapshot,
        launch: &Launch,
        stopwatch: &mut Stopwatch,
    ) -> Result<Self> {
        let Snapshot { layout, disks, memory } = from;
        layout.check_mountable()?;
        let vmm = memory.as_ref().map_or(Ok(&host.vmm), |memory| host.vmm_for(memory))?;
        let (ram, modules, origin) = match memory {
            Some(memory) => {
                // Its patch level may differ from the snapshot's.
                let origin = Origin { vmm: vmm.fingerprint().clone(), ..memory.origin.clone() };
                (memory.ram.clone(), memory.modules.clone(), origin)
            }
            None => {
                let size = u64::from(layout.size.memory_mib) * MIB;
                (Stack { layers: Vec::new(), size }, host.modules.clone(), host.origin())
            }
        };
        let holder = format!("{}-{}", launch.id, &random::id()[..6]);
        let images = Images::new(host, holder.clone());

        let mut slots = vec![(&disks[0], false), (&modules, true)];
        slots.extend(disks[1..].iter().zip(layout.mounts.iter().map(|mount| mount.read_only)));
        let holder = holder.as_str();
        let open_disks = (0..).zip(slots).map(|(slot, (stack, read_only))| async move {
            let path = host.blockd.open_disk(holder, slot, &stack.record(), read_only).await;
            path.map(|path| Disk { path, read_only, limit: launch.disk_limit })
        });
        let ram_record = ram.record();
        // All run to their end even if one fails, or an image could open after the release.
        let (net, ram_path, opened) = tokio::join!(
            host.network.create(holder, &launch.egress),
            host.blockd.open_ram(holder, &ram_record),
            join_all(open_disks.collect::<Vec<_>>()),
        );
        let net = net.map_err(Error::of_network("set up the sandbox's network"))?;
        let nic = |link: &link::Link| Nic { tap: link.tap.to_owned(), mac: link.guest_mac };
        let spec = VmSpec {
            id: holder.to_owned(),
            vcpus: layout.size.vcpus,
            memory_mib: layout.size.memory_mib,
            ram: ram_path.doing("open the RAM image")?,
            disks: opened.into_iter().collect::<Result<_, _>>().doing("open a disk")?,
            nics: vec![nic(&link::USER), nic(&link::AGENT)],
            netns: net.netns().map_err(Error::of_network("open the network namespace"))?,
        };
        let entry = images.enrol();
        stopwatch.lap("images");
        let start_vmm = async {
            let started = match memory {
                Some(memory) => {
                    vmm.restore(spec, &memory.devices.unpack()?).await.map_err(Error::of_restore)
                }
                None => (vmm.boot(spec, &host.guest.kernel, &host.guest.initramfs).await)
                    .map_err(Error::of_vmm("boot the VM")),
            };
            // A VMM that cannot read its images exits as it does for a state that it refuses.
            if let Err(Error::Machine { blame: Blame::Unknown, .. }) = started {
                host.end_machines_without_images().await?;
                tokio::time::sleep(STORAGE_NEWS_TIME).await;
            }
            started
        };
        // A VMM that loses its images while it starts may never answer. Giving up kills it.
        let vm = tokio::select! {
            vm = start_vmm => vm?,
            cause = entry.doomed() => return Err(cause.detail).doing("start the VM"),
        };
        Ok(Self {
            host: host.clone(),
            link: Link::new(net, entry, &*vm, origin.agent_protocol),
            vm,
            images,
            layout: layout.clone(),
            origin,
            disks: disks.clone(),
            _mapped: ram.clone(),
            ram,
            modules,
        })
    }

    /// Takes over a VM that an earlier server left, even if it has ended since. The guest is not
    /// spoken to, so one that hangs cannot hold up the node's start: [`Self::introduce`] is to
    /// follow.
    pub(crate) async fn adopt(
        host: &Arc<Host>,
        record: MachineRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<Self> {
        let load = |stack: Option<&_>| {
            let held = stack.map(|stack| host.layers.hold(stack));
            held.ok_or("the storage daemon has lost it").doing("find an image")
        };
        let disk = |slot| load(holding.disks.iter().find(|(s, _)| *s == slot).map(|(_, d)| d));
        let disks = disk_slots().take(1 + record.layout.mounts.len()).map(disk);
        let disks = disks.collect::<Result<_>>()?;
        let (ram, modules) = (load(holding.ram.as_ref())?, disk(MODULES_SLOT)?);

        let adopted = match host.vmms.adopt(&record.vm).await {
            Err(ortet_vmm::Error::Exited(exit)) => Err(exit),
            Err(ortet_vmm::Error::Gone(_)) => Err(Exit::default()),
            other => Ok(other.doing("adopt the VMM")?),
        };
        let (vm, net) = match adopted {
            Ok(vm) => {
                let netns = vm.netns().doing("open the network namespace")?;
                (vm, host.network.adopt(&record.holder, netns, egress).await)
            }
            // Its network went with it, and every machine has one.
            Err(exit) => {
                let ended: Box<dyn Vm> = Box::new(Ended { record: record.vm, exit });
                (ended, host.network.create(&record.holder, egress).await)
            }
        };
        let (net, images) =
            (net.doing("adopt the sandbox's network")?, Images::new(host, record.holder));
        Ok(Self {
            host: host.clone(),
            link: Link::new(net, images.enrol(), &*vm, record.origin.agent_protocol),
            vm,
            images,
            layout: record.layout.value(),
            origin: record.origin.value(),
            disks,
            _mapped: ram.clone(),
            ram,
            modules,
        })
    }

    /// Tells the guest who it is and what time it is, and thaws it.
    pub(crate) async fn introduce(&self, launch: &Launch) -> Result<()> {
        let config = &self.layout.config;
        let mut env = config.env.clone();
        env.extend(launch.env.clone());
        let mounts = disk_slots().skip(1).zip(&self.layout.mounts);
        let identity = Identity {
            sandbox_id: launch.id.clone(),
            template_id: launch.template_id.clone(),
            hostname: HOSTNAME.into(),
            env,
            default_user: config.user.clone().unwrap_or_else(|| "root".into()),
            default_workdir: config.workdir.clone(),
            mounts: mounts
                .map(|(slot, m)| Mount { slot, path: m.path.clone(), read_only: m.read_only })
                .collect(),
            output_limit_bytes: u64::from(self.host.config.output_limit_mb) * MIB,
        };
        self.ask("take its identity", self.agent().init(&identity)).await
    }
}
