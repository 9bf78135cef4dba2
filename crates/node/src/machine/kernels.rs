//! Booted kernels, which a VM that has only disks restores in place of a boot.
//!
//! The agent does not touch the root disk until it gets its first identity. So a VM is booted on empty
//! disks and captured at that point, and nothing of any team's is in it. A restore puts the real disks
//! behind its drives. From then on, its memory is a snapshot's like any other.
//!
//! They are in no record, so the next server makes its own, with its own kernel, agent and VMM.

use std::iter::once;
use std::sync::Arc;

use ortet_agent_proto::STAND_IN_DISK_BYTES;
use ortet_store::Stack;
use parking_lot::Mutex;

use super::start::new_holder;
use super::{Afterwards, Capture, Launch, Machine, Machines, Purpose};
use crate::error::{Context, Result};
use crate::flights::Flights;
use crate::model::snapshot::{Layout, Memory, Mount, Snapshot};
use crate::{RuntimeName, Size};

/// Each takes about as much of the disk as a template's RAM snapshot.
const MOST_KEPT: usize = 8;

/// What a kernel finds out about its machine while it boots, apart from the root disk's size.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Hardware {
    size: Size,
    /// The size of each attached drive, and whether it is read-only.
    drives: Vec<(u64, bool)>,
    has_spare_drives: bool,
}

pub(super) struct Kernel {
    hardware: Hardware,
    memory: Memory,
}

#[derive(Default)]
pub(crate) struct Kernels {
    /// The one that was used last comes last.
    kept: Mutex<Vec<Arc<Kernel>>>,
    under_way: Flights<Hardware, Result<Arc<Kernel>>>,
}

impl Hardware {
    fn of(from: &Snapshot, launch: &Launch) -> Self {
        let drives = from.disks[1..].iter().zip(&from.layout.mounts);
        Self {
            size: from.layout.size,
            drives: drives.map(|(disk, mount)| (disk.size, mount.read_only)).collect(),
            has_spare_drives: launch.purpose == Purpose::Template,
        }
    }

    fn with_empty_disks(&self) -> Snapshot {
        let mount =
            |&(_, read_only): &(_, _)| Mount { path: String::new(), read_only, dataset: None };
        let layout = Layout {
            size: self.size,
            config: Default::default(),
            mounts: self.drives.iter().map(mount).collect(),
            runtime: RuntimeName::Vm,
            trusted: true,
            volumes: Vec::new(),
        };
        let sizes = once(STAND_IN_DISK_BYTES).chain(self.drives.iter().map(|(size, _)| *size));
        let disks = sizes.map(|size| Stack { layers: Vec::new(), size }).collect();
        Snapshot { layout, disks, memory: None }
    }
}

impl Kernel {
    /// This kernel with the disks of `from`.
    pub(super) fn with_disks(&self, from: &Snapshot) -> Snapshot {
        let layout = Layout { volumes: Vec::new(), ..from.layout.clone() };
        Snapshot { layout, disks: from.disks.clone(), memory: Some(self.memory.clone()) }
    }
}

impl Kernels {
    pub(super) fn stacks(&self) -> Vec<Stack> {
        self.kept.lock().iter().map(|kernel| kernel.memory.ram.clone()).collect()
    }

    /// The layers stay for as long as a sandbox or a snapshot has them.
    pub(crate) fn forget_all(&self) {
        self.kept.lock().clear();
    }

    pub(super) fn forget(&self, kernel: &Arc<Kernel>) {
        self.kept.lock().retain(|other| !Arc::ptr_eq(other, kernel));
    }

    fn find(&self, hardware: &Hardware) -> Option<Arc<Kernel>> {
        let mut kept = self.kept.lock();
        let position = kept.iter().position(|kernel| kernel.hardware == *hardware)?;
        kept[position..].rotate_left(1);
        kept.last().cloned()
    }

    fn keep(&self, kernel: &Arc<Kernel>) {
        let mut kept = self.kept.lock();
        kept.retain(|other| other.hardware != kernel.hardware);
        if kept.len() == MOST_KEPT {
            kept.remove(0);
        }
        kept.push(kernel.clone());
    }
}

impl Machines {
    /// The kernel that `from` can start on, which is booted now if none is kept. Without one, the
    /// caller boots for itself.
    pub(super) async fn kernel_for(
        self: &Arc<Self>,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Option<Arc<Kernel>>> {
        if !launch.skips_boot || !from.boots_a_kernel() {
            return Ok(None);
        }
        let hardware = Hardware::of(from, launch);
        if let Some(kernel) = self.kernels.find(&hardware) {
            return Ok(Some(kernel));
        }
        let boot = |()| self.clone().boot_kernel(hardware.clone());
        match self.kernels.under_way.join(hardware.clone(), boot).0.await {
            Err(error) if error.cause().is_some() => {
                tracing::warn!(%error, "cannot keep a booted kernel");
                Ok(None)
            }
            booted => booted.map(Some),
        }
    }

    async fn boot_kernel(self: Arc<Self>, hardware: Hardware) -> Result<Arc<Kernel>> {
        let purpose = if hardware.has_spare_drives { Purpose::Template } else { Purpose::Disks };
        let mut launch = Launch { purpose, ..Launch::builder("") };
        launch.egress.allow_internet = false;
        let _admitted = self.services.capacity.admit(false).await?;
        let mut stopwatch = self.services.meters.stopwatch(launch.operation);
        let (from, holder) = (hardware.with_empty_disks(), new_holder(&launch));
        let mut machine = Machine::spawn(&self, &from, &launch, &holder, &mut stopwatch).await?;
        let captured = async {
            machine.await_boot().await?;
            stopwatch.lap("kernel");
            machine.capture(Capture::of_builder(false, Afterwards::Hold)).await
        };
        let captured = captured.await;
        machine.stop().await;
        let memory = captured?.snapshot.memory.ok_or("it has no memory").doing("keep a kernel")?;
        // The repository may drop it with the last pause that has it.
        memory.ram.mark_resident();
        let kernel = Arc::new(Kernel { hardware, memory });
        self.kernels.keep(&kernel);
        Ok(kernel)
    }
}
