//! A machine, stopped or running.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::once;

use ortet_image::ImageConfig;
use ortet_store::{LayerId, Layers, Stack, StackRecord};
use ortet_vmm::{Fingerprint, KvmHost, VmRecord};
use serde::{Deserialize, Serialize};

use super::Record;
use super::convert::record;
use crate::error::Result;
use crate::model::snapshot::{Capturer, DeviceState, Layout, Memory, Mount, Origin, Snapshot};
use crate::{RuntimeName, Size};

/// A [`Snapshot`] that only names its layers, and so does not keep them alive.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    pub layout: LayoutRecord,
    pub disks: Vec<StackRecord>,
    pub memory: Option<MemoryRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemoryRecord {
    pub ram: StackRecord,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modules: Option<StackRecord>,
    /// The runtime's state, compressed with zstd and then in Base64.
    pub devices: String,
    pub origin: OriginRecord,
    pub frozen: bool,
}

/// What a later server needs in order to adopt a running machine. Its stacks are not here: the
/// storage daemon knows them, so a capture need not rewrite this.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MachineRecord {
    pub holder: String,
    #[serde(flatten)]
    pub instance: InstanceRecord,
    pub layout: LayoutRecord,
    pub origin: OriginRecord,
}

/// Names a running instance across restarts of the server.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InstanceRecord {
    Vm(VmRecord),
    Container(ortet_process::Record),
}

impl InstanceRecord {
    pub(crate) fn vm(&self) -> Option<&VmRecord> {
        if let Self::Vm(vm) = self { Some(vm) } else { None }
    }

    pub(crate) fn container(&self) -> Option<&ortet_process::Record> {
        if let Self::Container(container) = self { Some(container) } else { None }
    }
}

impl Record for SnapshotRecord {
    type Value = Snapshot<StackRecord>;

    fn of(snapshot: &Self::Value) -> Self {
        let Snapshot { layout, disks, memory } = snapshot;
        let memory = memory.as_ref().map(|memory| MemoryRecord {
            ram: memory.ram.clone(),
            modules: memory.modules.clone(),
            devices: memory.devices.0.clone(),
            origin: Record::of(&memory.origin),
            frozen: memory.frozen,
        });
        Self { layout: Record::of(layout), disks: disks.clone(), memory }
    }

    fn value(&self) -> Self::Value {
        let memory = self.memory.as_ref().map(|memory| Memory {
            ram: memory.ram.clone(),
            unstored: None,
            modules: memory.modules.clone(),
            devices: DeviceState(memory.devices.clone()),
            origin: memory.origin.value(),
            frozen: memory.frozen,
        });
        Snapshot { layout: self.layout.value(), disks: self.disks.clone(), memory }
    }
}

impl Snapshot {
    pub(crate) fn record(&self) -> SnapshotRecord {
        Record::of(&self.map(Stack::record))
    }
}

impl SnapshotRecord {
    /// In the order of [`Snapshot::stacks`].
    pub(crate) fn stacks_mut(&mut self) -> impl Iterator<Item = &mut StackRecord> {
        let memory = self.memory.iter_mut().flat_map(|it| once(&mut it.ram).chain(&mut it.modules));
        self.disks.iter_mut().chain(memory)
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = LayerId> {
        let memory = self.memory.iter().flat_map(|it| once(&it.ram).chain(&it.modules));
        self.disks.iter().chain(memory).flat_map(|stack| &stack.layers).copied()
    }

    /// What its memory depends on, if it has any.
    pub(crate) fn origin(&self) -> Option<Origin> {
        self.memory.as_ref().map(|memory| memory.origin.value())
    }

    pub(crate) fn load(&self, layers: &Layers) -> Result<Snapshot> {
        let snapshot = self.hold(layers);
        snapshot.check_present(layers).map(|()| snapshot)
    }

    /// The same even if layers are missing, so that the others are kept until those are back.
    pub(crate) fn hold(&self, layers: &Layers) -> Snapshot {
        self.value().map(|stack| layers.hold(stack))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LayoutRecord {
    #[serde(flatten)]
    machine: SizeOnRuntime,
    pub config: ImageConfigRecord,
    pub mounts: Vec<MountRecord>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub trusted: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMountRecord>,
}

/// The key of a layout's size names its runtime. A release that knows only VMs would ignore a new
/// field, but it refuses a layout without `size`, and so never takes a container for a VM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum SizeOnRuntime {
    #[serde(rename = "size")]
    Vm(SizeRecord),
    #[serde(rename = "process_size")]
    Process(SizeRecord),
}

impl LayoutRecord {
    pub(crate) fn runtime(&self) -> RuntimeName {
        match self.machine {
            SizeOnRuntime::Vm(_) => RuntimeName::Vm,
            SizeOnRuntime::Process(_) => RuntimeName::Process,
        }
    }

    pub(crate) fn size(&self) -> &SizeRecord {
        let (SizeOnRuntime::Vm(size) | SizeOnRuntime::Process(size)) = &self.machine;
        size
    }
}

impl Record for LayoutRecord {
    type Value = Layout;

    fn of(Layout { size, config, mounts, runtime, trusted, volumes }: &Layout) -> Self {
        let machine = match runtime {
            RuntimeName::Vm => SizeOnRuntime::Vm(Record::of(size)),
            RuntimeName::Process => SizeOnRuntime::Process(Record::of(size)),
        };
        let (mounts, volumes) = (Record::of(mounts), Record::of(volumes));
        Self { machine, config: Record::of(config), mounts, trusted: *trusted, volumes }
    }

    fn value(&self) -> Layout {
        Layout {
            size: self.size().value(),
            config: self.config.value(),
            mounts: self.mounts.value(),
            runtime: self.runtime(),
            trusted: self.trusted,
            volumes: self.volumes.value(),
        }
    }
}

record! {
    pub(crate) struct VolumeMountRecord for crate::VolumeMount {
        id: String,
        name: String,
        path: String,
    }
}

record! {
    pub(crate) struct SizeRecord for Size {
        vcpus: u32,
        memory_mib: u32,
    }
}

record! {
    #[derive(Default)]
    pub(crate) struct CeilingRecord for crate::Ceiling {
        vcpus: Option<u32>,
        memory_mib: Option<u32>,
    }
}

record! {
    pub(crate) struct ImageConfigRecord for ImageConfig {
        env: BTreeMap<String, String>,
        user: Option<String>,
        workdir: Option<String>,
        entrypoint: Vec<String>,
        cmd: Vec<String>,
        ports: BTreeSet<String>,
        volumes: BTreeSet<String>,
        labels: BTreeMap<String, String>,
        shell: Vec<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        on_build: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        healthcheck: Option<HealthcheckRecord>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stop_signal: Option<String>,
        #[serde(default = "InitRecord::none", skip_serializing_if = "InitRecord::is_none")]
        init: InitRecord,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        init_env: BTreeMap<String, String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        main_service: Option<String>,
    }
}

record! {
    pub(crate) struct HealthcheckRecord for ortet_image::Healthcheck {
        test: Vec<String>,
        interval: u64,
        timeout: u64,
        start_period: u64,
        start_interval: u64,
        retries: u32,
    }
}

record! {
    pub(crate) enum InitRecord for ortet_image::Init { None, Entrypoint, Systemd, Docker, Compose, }
}

impl InitRecord {
    fn none() -> Self {
        Self::None
    }

    fn is_none(&self) -> bool {
        *self == Self::None
    }
}

record! {
    pub(crate) struct MountRecord for Mount {
        path: String,
        read_only: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        dataset: Option<DatasetVersionRecord>,
    }
}

record! {
    pub(crate) struct DatasetVersionRecord for crate::model::DatasetVersion {
        template_id: String,
        name: String,
        version: uuid::Uuid,
    }
}

record! {
    pub(crate) struct OriginRecord for Origin {
        #[serde(flatten)]
        capturer: CapturerRecord,
        agent_protocol: u32,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        spare_drives: Vec<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        foreign_ram_layers: Option<u32>,
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CapturerRecord {
    Vmm(FingerprintRecord),
    Process(ProcessOriginRecord),
}

impl Record for CapturerRecord {
    type Value = Capturer;

    fn of(value: &Capturer) -> Self {
        match value {
            Capturer::Vmm(vmm) => Self::Vmm(Record::of(vmm)),
            Capturer::Process(origin) => Self::Process(Record::of(origin)),
        }
    }

    fn value(&self) -> Capturer {
        match self {
            Self::Vmm(vmm) => Capturer::Vmm(vmm.value()),
            Self::Process(origin) => Capturer::Process(origin.value()),
        }
    }
}

record! {
    pub(crate) struct ProcessOriginRecord for ortet_process::Origin {
        criu: Option<String>,
        cpu_model: String,
        cgroup_version: u8,
    }
}

record! {
    pub(crate) struct FingerprintRecord for Fingerprint {
        vmm: String,
        version: String,
        accelerator: String,
        cpu_model: String,
        #[serde(default, skip_serializing_if = "is_zero")]
        revision: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kvm_host: Option<KvmHostRecord>,
    }
}

record! {
    pub(crate) struct KvmHostRecord for KvmHost {
        kernel: String,
        cpu_features: String,
    }
}

pub(super) fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
