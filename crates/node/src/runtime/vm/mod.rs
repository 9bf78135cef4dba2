//! The `vm` runtime: a microVM with a kernel of its own, on Firecracker or QEMU.
//!
//! Its memory is a RAM image that the VMM maps, the VMM's device state, and the module disk that
//! the guest's kernel has mounted.

mod blame;
mod instance;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ortet_agent_proto::link;
use ortet_blockd::{Holding, RamLayout, Sharing};
use ortet_net::{Network, Policy, SandboxNet};
use ortet_store::{Layers, Stack};
use ortet_vmm::{
    Clocks, Disk, Exit, Fingerprint, Folders, Needs, Nic, RamMap, RamRun, VmSpec, Vmm, Vmms,
};

use self::instance::VmInstance;
use super::ended::Ended;
use super::{Dependencies, OwnImages, Runtime, Spec, Started};
use crate::Size;
use crate::error::{Context, Error, Result, blocking};
use crate::model::snapshot::{Capturer, MIB, Snapshot};
use crate::records::{Change, InstanceRecord, Kind, ModuleDiskRecord, Records};

pub(super) struct VmRuntime {
    vmms: Vmms,
    guest: ortet_boot::Guest,
    /// The module disk of `guest`.
    modules: Stack,
    network: Network,
    clocks: Clocks,
}

impl VmRuntime {
    /// Gets the guest's kernel ready, the default VMM, and the VMMs in `needs`.
    pub(super) async fn open(dependencies: &Dependencies<'_>, needs: Needs) -> Result<Self> {
        let &Dependencies { config, data_dir, records, layers, network, agent, .. } = dependencies;
        let (guest_config, guest_dir) = (config.guest.clone(), data_dir.join("guest"));
        let prepare = move || ortet_boot::prepare(&guest_config, &guest_dir, agent);
        let guest = blocking(move || prepare().doing("prepare the guest")).await?;
        let modules = module_disk(records, layers, &guest).await?;
        modules.mark_resident();
        let (config, folders) = (config.vmm.clone(), Folders::new(data_dir, &config.guest));
        let vmms = blocking(move || Vmms::open(&config, &folders, &needs).doing("find a VMM"));
        let vmms = vmms.await?;
        let (default, why) = (vmms.default_vmm().fingerprint(), vmms.why());
        tracing::info!(faster = vmms.faster(), "running guests on {default} ({why})");
        Ok(Self { vmms, guest, modules, network: network.clone(), clocks: Clocks::default() })
    }

    fn restoring(&self, made_by: &Capturer) -> Result<&Arc<dyn Vmm>, String> {
        let Capturer::Vmm(taken_on) = made_by else { return Err("it is not a VM's".into()) };
        self.vmms.restoring(taken_on).map_err(|mismatch| mismatch.to_string())
    }
}

#[async_trait]
impl Runtime for VmRuntime {
    fn guest_id(&self) -> &str {
        &self.guest.id
    }

    fn capturer(&self) -> Capturer {
        Capturer::Vmm(self.vmms.default_vmm().fingerprint().clone())
    }

    fn classes(&self) -> Vec<String> {
        self.vmms.classes().map(Into::into).collect()
    }

    /// Its patch level may differ from the snapshot's.
    fn restorer(&self, made_by: &Capturer) -> Result<Capturer, String> {
        self.restoring(made_by).map(|vmm| Capturer::Vmm(vmm.fingerprint().clone()))
    }

    fn vmm(&self) -> Option<&Fingerprint> {
        Some(self.vmms.default_vmm().fingerprint())
    }

    fn modules(&self) -> Option<&Stack> {
        Some(&self.modules)
    }

    fn can_advance_clocks(&self, made_by: &Capturer) -> bool {
        matches!(made_by, Capturer::Vmm(vmm) if Clocks::can_advance(vmm))
    }

    fn advance_clocks(
        &self,
        (made_by, size): (&Capturer, Size),
        state: Vec<u8>,
        time: Duration,
    ) -> Option<Vec<u8>> {
        let Capturer::Vmm(vmm) = made_by else { return None };
        self.clocks.advance(vmm, size.vcpus, state, time)
    }

    fn own_images(&self, from: &Snapshot) -> OwnImages<Stack> {
        let Some(memory) = &from.memory else {
            let size = u64::from(from.layout.size.memory_mib) * MIB;
            let zeros = Stack { layers: Vec::new(), size };
            return OwnImages { ram: Some(zeros), modules: Some(self.modules.clone()) };
        };
        OwnImages { ram: Some(memory.ram.clone()), modules: memory.modules.clone() }
    }

    fn ram_sharing(&self, from: &Snapshot) -> Option<Sharing> {
        let max_runs = RamMap::max_runs(u64::from(from.layout.size.memory_mib) * MIB);
        Some(Sharing { base_layers: from.foreign_ram_layers(), max_runs })
    }

    async fn network(&self, holder: &str, egress: &Policy) -> ortet_net::Result<SandboxNet> {
        self.network.create(holder, egress).await
    }

    async fn start(&self, spec: Spec<'_>) -> Result<Started> {
        let memory = spec.from.memory.as_ref();
        let spec = vm_spec(spec)?;
        let vm = match memory {
            Some(memory) => {
                let vmm = self.restoring(&memory.origin.capturer).doing("restore the VM")?;
                vmm.restore(spec, &memory.devices.unpack()?).await.map_err(blame::of_restore)?
            }
            None => {
                let ortet_boot::Guest { kernel, initramfs, .. } = &self.guest;
                let booted = self.vmms.default_vmm().boot(spec, kernel, initramfs).await;
                booted.map_err(blame::of_vmm("boot the VM"))?
            }
        };
        Ok(VmInstance::started(vm))
    }

    async fn adopt(
        &self,
        record: &InstanceRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<(Started, Arc<SandboxNet>)> {
        let vm = record.vm().ok_or("its record is not a VM's").doing("adopt the VMM")?;
        holding.ram.as_ref().ok_or("the storage daemon has lost it").doing("find an image")?;
        let adopted = match self.vmms.adopt(vm).await {
            Err(ortet_vmm::Error::Exited(exit)) => Err(exit),
            Err(ortet_vmm::Error::Gone(_)) => Err(Exit::default()),
            other => Ok(other.doing("adopt the VMM")?),
        };
        let (started, net) = match adopted {
            Ok(vm) => {
                let netns = vm.netns().doing("open the network namespace")?;
                (VmInstance::started(vm), self.network.adopt(&holding.holder, netns, egress).await)
            }
            // Its network went with it, and every machine has one.
            Err(exit) => {
                let ended = Ended::started(record, blame::of_exit(&exit));
                (ended, self.network(&holding.holder, egress).await)
            }
        };
        Ok((started, Arc::new(net.doing("adopt the sandbox's network")?)))
    }

    fn reap(&self, keep: &[InstanceRecord]) -> Result<()> {
        let keep: Vec<_> = keep.iter().filter_map(InstanceRecord::vm).cloned().collect();
        self.vmms.reap(&keep).doing("remove orphaned VMMs")
    }
}

fn vm_spec(spec: Spec<'_>) -> Result<VmSpec> {
    let Spec { holder, from, origin, disks, own, ram_layout, net, disk_limit: limit, .. } = spec;
    let images = own.ram.zip(own.modules);
    let (ram, modules) = images.ok_or("its snapshot has no module disk").doing("start the VM")?;
    let disks = disks.into_iter().zip(origin.read_only_devices(&from.layout));
    let mut disks: Vec<_> =
        disks.map(|(path, read_only)| Disk { path, read_only, limit }).collect();
    disks.insert(1, Disk { path: modules, read_only: true, limit });
    let nic = |link: &link::Link| Nic { tap: link.tap.to_owned(), mac: link.guest_mac };
    Ok(VmSpec {
        id: holder.to_owned(),
        vcpus: from.layout.size.vcpus,
        memory_mib: from.layout.size.memory_mib,
        ram,
        ram_map: ram_map(ram_layout),
        disks,
        spare_disks: origin.unused_spare_drives(&from.layout),
        nics: vec![nic(&link::USER), nic(&link::AGENT)],
        netns: net.netns().map_err(Error::of_network("open the network namespace"))?,
    })
}

fn ram_map(RamLayout { files, runs }: RamLayout) -> RamMap {
    let run =
        |ortet_blockd::RamRun { start, len, file, offset }| RamRun { start, len, file, offset };
    RamMap { files, runs: runs.into_iter().map(run).collect() }
}

/// The guest's module disk as a layer, which snapshots can hold on to like any other.
async fn module_disk(
    records: &Records,
    layers: &Layers,
    guest: &ortet_boot::Guest,
) -> Result<Stack> {
    const KEY: &str = "module_disk";
    let known = records
        .get::<ModuleDiskRecord>(Kind::Setting, KEY)?
        .filter(|known| known.guest == guest.id);
    if let Some(disk) = known.and_then(|known| layers.load(&known.disk).ok()) {
        return Ok(disk);
    }
    let (layers, image) = (layers.clone(), guest.modules_image.clone());
    let import = move || layers.import(&image).and_then(|disk| layers.sync(&disk).map(|()| disk));
    let disk = blocking(move || import().doing("store the guest's modules")).await?;
    let imported = ModuleDiskRecord { guest: guest.id.clone(), disk: disk.record() };
    records.write(vec![Change::put(Kind::Setting, KEY, &imported)]).await?;
    Ok(disk)
}
