//! A stopped machine: layer stacks for its disks and RAM, and a little device state.

use std::any::Any;
use std::io;
use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ortet_image::{Built, ImageConfig, Init};
use ortet_store::{Layers, NextUse, PageLayer, Stack};
use ortet_vmm::Fingerprint;

use super::DatasetVersion;
use super::volume::VolumeMount;
use crate::error::{Context, Error, Result, blocking};
use crate::{RuntimeName, Size};

pub(crate) const MIB: u64 = 1 << 20;

/// A VMM's state has well under 1 MiB, unless an imported snapshot is hostile.
const MOST_DEVICE_STATE_BYTES: usize = 16 << 20;

/// What stays the same from one capture of a machine to the next.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub size: Size,
    pub config: ImageConfig,
    /// One for each disk after the root.
    pub mounts: Vec<Mount>,
    /// What it ran on, or is to be started on.
    pub runtime: RuntimeName,
    /// Whether no untrusted code could ever write these disks block by block. A filesystem that
    /// such code has crafted can attack the kernel that mounts it.
    pub trusted: bool,
    /// The volumes that its machine has mounted, in that order. They mean nothing without memory.
    pub volumes: Vec<VolumeMount>,
}

impl Layout {
    /// The layout of a capture of a machine that started with this one. Root in a VM can write any
    /// bytes to its disks.
    pub(crate) fn captured(&self) -> Self {
        Self { trusted: self.trusted && self.runtime == RuntimeName::Process, ..self.clone() }
    }

    /// Whether each disk is read-only, the root first.
    pub(crate) fn read_only_flags(&self) -> impl Iterator<Item = bool> {
        once(false).chain(self.mounts.iter().map(|mount| mount.read_only))
    }

    /// Refuses a runtime that cannot run what these disks start when they boot.
    pub(crate) fn check_init(&self, runtime: RuntimeName) -> Result<()> {
        let needed = match self.config.init {
            Init::Systemd if runtime == RuntimeName::Process => "systemd",
            Init::Docker if runtime == RuntimeName::Process => "Docker",
            Init::Compose if runtime == RuntimeName::Process => "a Compose project",
            _ => return Ok(()),
        };
        Err(needs_vm(needed))
    }

    /// Refuses a start in which the host's kernel would mount an untrusted disk.
    pub(crate) fn check_mountable(&self) -> Result<()> {
        if self.runtime == RuntimeName::Process && !self.trusted {
            return Err(Error::Invalid(
                "the process runtime cannot mount an untrusted disk".into(),
            ));
        }
        Ok(())
    }
}

pub(crate) fn needs_vm(what: &str) -> Error {
    Error::Invalid(format!(
        "the template runs {what}, which the process runtime cannot; use the vm runtime"
    ))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mount {
    pub path: String,
    pub read_only: bool,
    pub dataset: Option<DatasetVersion>,
}

/// With a [`StackRecord`](ortet_store::StackRecord) for `S`, it only names its layers.
#[derive(Clone)]
pub(crate) struct Snapshot<S = Stack> {
    pub layout: Layout,
    /// The root disk, then the attached ones.
    pub disks: Vec<S>,
    /// Without it, the machine can only be booted.
    pub memory: Option<Memory<S>>,
}

#[derive(Clone)]
pub(crate) struct Memory<S = Stack> {
    pub ram: S,
    /// A whole copy that is in no layer yet, so that `ram` is empty. Only a fork makes one, for its
    /// children on this node. See [`Snapshot::stored`].
    pub unstored: Option<Arc<dyn Pages>>,
    /// The module disk that a VM's kernel has mounted. It outlives an upgrade of the node's.
    pub modules: Option<S>,
    pub devices: DeviceState,
    pub origin: Origin,
    /// Whether user processes were frozen. Only then can clones be made distinct before they run.
    pub frozen: bool,
}

/// What a running guest depends on.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub capturer: Capturer,
    pub agent_protocol: u32,
    /// The positions, among a layout's mounts, of the drives that a VM booted with and left empty.
    /// A restore can put a disk in each.
    pub spare_drives: Vec<u32>,
    /// How many of its RAM's lowest layers came from another team's snapshot. A VMM sees those only
    /// as one image, since that team has not shared what they overwrote in each other. If the record
    /// does not say, any of them may have.
    pub foreign_ram_layers: Option<u32>,
}

impl Origin {
    pub(crate) fn is_spare_drive(&self, position: usize) -> bool {
        self.spare_drives.iter().any(|spare| *spare as usize == position)
    }

    pub(crate) fn unused_spare_drives(&self, layout: &Layout) -> usize {
        self.spare_drives.iter().filter(|spare| **spare as usize >= layout.mounts.len()).count()
    }

    /// Whether the host refuses writes to each disk, the root first. A VM's device cannot change
    /// after its boot, so only the guest keeps a drive that was a spare one read-only.
    pub(crate) fn read_only_devices(&self, layout: &Layout) -> impl Iterator<Item = bool> {
        let drives = layout.mounts.iter().enumerate();
        once(false).chain(drives.map(|(at, mount)| mount.read_only && !self.is_spare_drive(at)))
    }
}

/// What captures a guest's memory. Only its like can restore that.
#[derive(Clone, Debug)]
pub(crate) enum Capturer {
    Vmm(Fingerprint),
    Process(ortet_process::Origin),
}

impl Capturer {
    pub(crate) fn runtime(&self) -> RuntimeName {
        match self {
            Self::Vmm(_) => RuntimeName::Vm,
            Self::Process(_) => RuntimeName::Process,
        }
    }

    /// The same for nodes that can restore each other's memory.
    pub(crate) fn class(&self) -> String {
        match self {
            Self::Vmm(vmm) => vmm.class(),
            Self::Process(origin) => origin.class(),
        }
    }

    /// Whether a guest boots under both alike.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Vmm(own), Self::Vmm(other)) => own.is_like(other),
            _ => self.class() == other.class(),
        }
    }
}

/// The runtime's own state, kept compressed because every paused sandbox holds one in memory.
#[derive(Clone)]
pub(crate) struct DeviceState(pub String);

impl DeviceState {
    pub(crate) fn pack(state: &[u8]) -> Result<Self> {
        let packed = zstd::bulk::compress(state, 1).doing("compress device state")?;
        Ok(Self(BASE64_STANDARD.encode(packed)))
    }

    pub(crate) fn unpack(&self) -> Result<Vec<u8>> {
        let packed = BASE64_STANDARD.decode(&self.0).doing("decode device state")?;
        zstd::bulk::decompress(&packed, MOST_DEVICE_STATE_BYTES).doing("decompress device state")
    }
}

pub(crate) trait Pages: Any + Send + Sync {
    /// The size of the image, if these are all of it. Otherwise they are laid over the last one.
    fn whole_size(&self) -> Option<u64>;

    /// Where they are in the image: disjoint ranges of whole pages. This blocks.
    fn ranges(&self) -> io::Result<Vec<Range<u64>>> {
        Ok(self.whole_size().map(|size| 0..size).into_iter().collect())
    }

    /// Reads whole pages from one of those ranges. This blocks.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// How much of the guest's memory has been read for them.
    fn bytes_read(&self) -> u64;
}

impl<S> Snapshot<S> {
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &S> {
        let memory = self.memory.iter().flat_map(|it| once(&it.ram).chain(&it.modules));
        self.disks.iter().chain(memory)
    }

    /// The same with each stack converted, and without memory that is in no layer.
    pub(crate) fn map<T>(&self, convert: impl Fn(&S) -> T) -> Snapshot<T> {
        let memory = self.memory.as_ref().map(|memory| Memory {
            ram: convert(&memory.ram),
            unstored: None,
            modules: memory.modules.as_ref().map(&convert),
            devices: memory.devices.clone(),
            origin: memory.origin.clone(),
            frozen: memory.frozen,
        });
        let disks = self.disks.iter().map(&convert).collect();
        Snapshot { layout: self.layout.clone(), disks, memory }
    }
}

impl Snapshot {
    /// See [`Origin::foreign_ram_layers`].
    pub(crate) fn foreign_ram_layers(&self) -> usize {
        let Some(Memory { origin, ram, .. }) = &self.memory else { return 0 };
        origin.foreign_ram_layers.map_or(ram.layers.len(), |count| count as usize)
    }

    /// This snapshot as a team other than its own gets it.
    pub(crate) fn for_other_team(&self) -> Self {
        let mut snapshot = self.clone();
        if let Some(memory) = &mut snapshot.memory {
            memory.origin.foreign_ram_layers = u32::try_from(memory.ram.layers.len()).ok();
        }
        snapshot
    }

    /// The class of node that can start it, unless any can.
    pub(crate) fn class(&self) -> Option<String> {
        let of_memory = self.memory.as_ref().map(|memory| memory.origin.capturer.class());
        of_memory.or_else(|| boot_class(self.layout.runtime))
    }

    /// Call it before publishing, since memory is compressed in another way than disks are.
    pub(crate) fn mark_memory(&self) {
        self.memory.iter().for_each(|memory| memory.ram.mark_memory());
    }

    /// Whether both have memory, and it is the same.
    pub(crate) fn has_memory_of(&self, other: &Self) -> bool {
        let both = self.memory.as_ref().zip(other.memory.as_ref());
        both.is_some_and(|(own, other)| own.ram.record() == other.ram.record())
    }

    /// Whether a boot is as quick as a restore, so that memory is worth having only for the
    /// processes in it.
    pub(crate) fn boots_quickly(&self) -> bool {
        self.layout.runtime == RuntimeName::Process && self.layout.config.init == Init::None
    }

    /// Whether it is a VM that has only its disks.
    pub(crate) fn boots_a_kernel(&self) -> bool {
        self.layout.runtime == RuntimeName::Vm && self.memory.is_none()
    }

    /// The least of it that has all of its files. A VM's RAM holds those that it had not synced,
    /// but the host flushes a container's disks for every capture.
    pub(crate) fn files_only(self) -> Self {
        match self.layout.runtime {
            RuntimeName::Vm => self,
            RuntimeName::Process => Self { memory: None, ..self },
        }
    }

    /// A machine that has never run.
    pub(crate) fn of_disk(built: Built, size: Size, runtime: RuntimeName) -> Self {
        let Built { disk, config, trusted, drives } = built;
        let mount = |path| Mount { path, read_only: true, dataset: None };
        let drives = drives.into_iter().map(|(path, disk)| (mount(path), disk));
        let (mounts, drives): (_, Vec<_>) = drives.unzip();
        let layout = Layout { size, config, mounts, runtime, trusted, volumes: Vec::new() };
        Self { layout, disks: once(disk).chain(drives).collect(), memory: None }
    }

    /// Its root disk, to build on.
    pub(crate) fn into_root(mut self) -> Built {
        let Layout { config, trusted, .. } = self.layout;
        Built { disk: self.disks.swap_remove(0), config, trusted, drives: Vec::new() }
    }

    pub(crate) fn disk_mib(&self) -> u64 {
        self.disks[0].size / MIB
    }

    pub(crate) fn check_present(&self, layers: &Layers) -> Result<()> {
        let present = self.stacks().try_for_each(|stack| layers.check_present(stack));
        present.doing("open a snapshot's layers")
    }

    /// The same with all of its memory in layers, as it must be to be recorded.
    pub(crate) async fn stored(mut self, layers: &Layers) -> Result<Self> {
        let layers = layers.clone();
        blocking(move || {
            if let Some(memory) = &mut self.memory
                && let Some(pages) = memory.unstored.take()
            {
                let layer = RamLayer::new(&layers, &memory.ram, NextUse::ReadAndSync)?;
                memory.ram = layer.with(&*pages)?.finish()?;
            }
            Ok(self)
        })
        .await
    }

    /// Makes every layer durable.
    pub(crate) async fn sync(&self, layers: &Layers) -> Result<()> {
        sync_stacks(layers, self.stacks().cloned().collect()).await
    }
}

/// The class of node that can boot a disk under `runtime`. VMs have none, because nodes of the
/// first release do not say that they have that runtime.
pub(crate) fn boot_class(runtime: RuntimeName) -> Option<String> {
    (runtime != RuntimeName::Vm).then(|| runtime.to_string())
}

/// A layer of memory that is being written. Dropping it removes it. The methods block.
pub(crate) struct RamLayer {
    layer: PageLayer,
    below: Stack,
    /// How much of the guest's memory has been read for it.
    pub bytes_read: u64,
}

impl RamLayer {
    const STORE: &str = "store the guest's RAM";

    pub(crate) fn new(layers: &Layers, below: &Stack, next_use: NextUse) -> Result<Self> {
        let layer = layers.create_for_pages(below.size, next_use).doing(Self::STORE)?;
        Ok(Self { layer, below: below.clone(), bytes_read: 0 })
    }

    /// Lays `pages` over what it holds.
    pub(crate) fn with(mut self, pages: &dyn Pages) -> Result<Self> {
        let ranges = pages.ranges().doing(Self::STORE)?;
        self.layer.add(&ranges, &|offset, into| pages.read_at(offset, into)).doing(Self::STORE)?;
        self.bytes_read += pages.bytes_read();
        Ok(self)
    }

    /// The stack that it was begun on, with it on top.
    pub(crate) fn finish(self) -> Result<Stack> {
        Ok(self.below.with(self.layer.finish().doing(Self::STORE)?))
    }
}

pub(crate) async fn sync_stacks(layers: &Layers, stacks: Vec<Stack>) -> Result<()> {
    let layers = layers.clone();
    blocking(move || stacks.iter().try_for_each(|s| layers.sync(s)).doing("flush layers to disk"))
        .await
}
