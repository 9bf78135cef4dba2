//! Datasets, and how they become drives of a sandbox.
//!
//! A dataset is stored as a template whose name no template can have. Each version is a build whose
//! disk is mounted and never booted. So it is published, counted and collected as any template is.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use ortet_image::Init;
use ortet_store::Stack;
use uuid::Uuid;

use super::drives::check_path;
use super::snapshot::{Mount, Snapshot};
use super::{Head, MAX_DRIVES};
use crate::RuntimeName;
use crate::error::{Error, Result};

/// The most datasets that one create can name, and so how many spare drives a template's VM has.
pub const MAX_DATASETS: usize = 4;

/// Begins the name of the template that holds a dataset.
pub(crate) const DATASET_PREFIX: &str = "dataset@";

/// A dataset that a create asks for.
#[derive(Clone, Debug)]
pub struct DatasetMount {
    /// `name`, `name:tag` or `name:version`.
    pub reference: String,
    /// An absolute path in the guest.
    pub path: String,
    /// Whether the sandbox may change its own view of it.
    pub writable: bool,
}

/// One version of a dataset.
#[derive(Clone, Debug)]
pub struct DatasetInfo {
    /// The dataset's name.
    pub name: String,
    /// Names this version for as long as it exists.
    pub version: Uuid,
    /// The tags that name it now.
    pub tags: Vec<String>,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// The size of its layers.
    pub stored_bytes: u64,
}

/// The version of a dataset that a drive began as.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DatasetVersion {
    pub template_id: String,
    pub name: String,
    pub version: Uuid,
}

/// A dataset's disk, and where it goes.
pub(crate) type DatasetDrive = (Mount, Stack);

impl Head {
    /// The name of the dataset that this template is, if it is one.
    pub(crate) fn dataset_name(&self) -> Option<&str> {
        self.name.as_deref()?.strip_prefix(DATASET_PREFIX)
    }
}

impl Snapshot {
    /// Its drives that began as datasets.
    pub(crate) fn datasets(&self) -> impl Iterator<Item = DatasetDrive> {
        let drives = self.layout.mounts.iter().zip(self.disks.iter().skip(1));
        let datasets = drives.filter(|(mount, _)| mount.dataset.is_some());
        datasets.map(|(mount, disk)| (mount.clone(), disk.clone()))
    }

    /// The same with these as further drives, which are mounted when it starts.
    pub(crate) fn with_datasets(
        mut self: Arc<Self>,
        datasets: impl IntoIterator<Item = DatasetDrive>,
    ) -> Result<Arc<Self>> {
        for (mount, disk) in datasets {
            self.check_room_for(&mount).map_err(|why| {
                Error::Invalid(format!("cannot mount a dataset at {:.200?}: {why}", mount.path))
            })?;
            let snapshot = Arc::make_mut(&mut self);
            snapshot.layout.mounts.push(mount);
            snapshot.disks.push(disk);
        }
        Ok(self)
    }

    /// The same, without those at whose path it has a drive already.
    pub(crate) fn with_missing_datasets(
        self: Arc<Self>,
        datasets: impl IntoIterator<Item = DatasetDrive>,
    ) -> Result<Arc<Self>> {
        let missing = datasets.into_iter().filter(|(mount, _)| !self.has_drive_at(&mount.path));
        let missing = Vec::from_iter(missing);
        self.with_datasets(missing)
    }

    pub(crate) fn has_drive_at(&self, path: &str) -> bool {
        self.layout.mounts.iter().any(|mount| mount.path == path)
    }

    fn check_room_for(&self, mount: &Mount) -> Result<(), String> {
        let (layout, position) = (&self.layout, self.layout.mounts.len());
        if layout.config.init == Init::Compose {
            return Err("the services of a Compose project would not see it".into());
        }
        check_path(&mount.path, &layout.mounts)?;
        if Path::new(&mount.path) == Path::new("/etc") {
            return Err("it would hide the sandbox's users and name servers".into());
        }
        if position == MAX_DRIVES {
            return Err(format!("a sandbox can have {MAX_DRIVES} datasets and drives in all"));
        }
        let vm = self.memory.as_ref().filter(|_| layout.runtime == RuntimeName::Vm);
        if vm.is_some_and(|memory| !memory.origin.is_spare_drive(position)) {
            return Err("the snapshot holds the memory of a VM that has no spare drive for it; a \
                snapshot with memory set to false (--disk-only) takes datasets"
                .into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ortet_image::Built;

    use super::*;
    use crate::Size;
    use crate::model::snapshot::{Capturer, DeviceState, Memory, Origin};

    fn at(path: &str) -> DatasetDrive {
        (Mount { path: path.into(), read_only: true, dataset: None }, Stack::default())
    }

    fn vm_with_spares(spare_drives: Vec<u32>) -> Arc<Snapshot> {
        let size = Size { vcpus: 1, memory_mib: 256 };
        let origin =
            ortet_process::Origin { criu: None, cpu_model: "any".into(), cgroup_version: 2 };
        let memory = Memory {
            ram: Stack::default(),
            unstored: None,
            modules: None,
            devices: DeviceState(String::new()),
            origin: Origin {
                capturer: Capturer::Process(origin),
                agent_protocol: 2,
                spare_drives,
                foreign_ram_layers: None,
            },
            frozen: true,
        };
        let disk = Snapshot::of_disk(Built::default(), size, RuntimeName::Vm);
        Arc::new(Snapshot { memory: Some(memory), ..disk })
    }

    #[test]
    fn a_vms_memory_takes_as_many_datasets_as_it_has_spare_drives() {
        let refusal = |spares| {
            let added = vm_with_spares(spares).with_datasets([at("/a"), at("/b")]);
            added.err().map(|error| error.to_string())
        };
        assert_eq!(refusal(vec![0, 1]), None);
        assert!(refusal(vec![0]).unwrap().contains(r#""/b": the snapshot holds"#));
        assert!(refusal(vec![]).unwrap().contains("--disk-only"));
    }

    #[test]
    fn a_read_only_dataset_in_a_spare_drive_is_a_writable_device() {
        let snapshot = vm_with_spares(vec![1, 2]);
        let Snapshot { mut layout, memory, .. } = Snapshot::clone(&snapshot);
        layout.mounts = vec![at("/booted").0, at("/added").0];
        let origin = memory.unwrap().origin;
        assert_eq!(Vec::from_iter(origin.read_only_devices(&layout)), [false, true, false]);
        assert_eq!(origin.unused_spare_drives(&layout), 1);
    }
}
