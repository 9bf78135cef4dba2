//! Decides what the node may take on: turns to start and to capture, room on the host, each team's
//! quotas, and whether the node is draining.

mod admission;
mod disk_space;
mod host_cpus;
mod host_memory;
mod ledger;
mod pressure;
mod storage_quota;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use self::admission::Admission;
pub(crate) use self::admission::{releasing_turn_if_slow, releasing_turn_when};
use self::disk_space::DiskSpace;
pub(crate) use self::host_cpus::{host_cpus, runnable_threads};
pub use self::host_memory::HostMemory;
pub(crate) use self::ledger::Lease;
use self::ledger::Ledger;
pub use self::ledger::Usage;
pub(crate) use self::pressure::WakeCause;
use self::pressure::Wakes;
pub(crate) use self::storage_quota::{Charge, KeepsLayers, StorageQuota};
use crate::error::{Error, Result};
use crate::lifetime::Lifetime;
use crate::meters::Meters;
use crate::model::{MIN_MEMORY_MIB, Size, SizeRequest};
use crate::{Config, Quota, QuotasConfig, RuntimeConfig, SandboxConfig};

/// What the machines that run take from the host.
pub(crate) trait MachineUse: Send + Sync {
    /// The memory of all machines, apart from what they share.
    fn private_bytes(&self) -> u64;

    /// Threads that count in the host's load, but wait only for their own machine's CPUs.
    fn surplus_threads(&self) -> u32;
}

pub(crate) struct Capacity {
    config: SandboxConfig,
    pub quotas: QuotasConfig,
    /// Which teams may use which runtimes.
    pub runtimes: RuntimeConfig,
    pub disk: DiskSpace,
    admission: Admission,
    wakes: Wakes,
    ledger: Ledger,
    draining: AtomicBool,
    machines: Arc<dyn MachineUse>,
    meters: Meters,
    lifetime: Lifetime,
}

impl Capacity {
    pub(crate) fn open(
        config: &Config,
        data_dir: &Path,
        machines: Arc<dyn MachineUse>,
        meters: &Meters,
        lifetime: &Lifetime,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            config: config.sandbox.clone(),
            quotas: config.quotas.clone(),
            runtimes: config.runtime.clone(),
            disk: DiskSpace::open(data_dir, config.storage.reserve_mb)?,
            admission: Admission::new(),
            wakes: Wakes::new(),
            ledger: Ledger::default(),
            draining: AtomicBool::new(false),
            machines,
            meters: meters.clone(),
            lifetime: lifetime.clone(),
        }))
    }

    pub(crate) fn default_size(&self) -> Size {
        let config = &self.config;
        Size { vcpus: config.cpu_count, memory_mib: config.memory_mb }
    }

    /// `asked`, filled in from `otherwise`.
    pub(crate) fn size(&self, asked: SizeRequest, otherwise: Size) -> Result<Size> {
        let config = &self.config;
        for (what, asked, least, most) in [
            ("cpuCount", asked.vcpus, 1, config.max_cpu_count),
            ("memoryMB", asked.memory_mib, MIN_MEMORY_MIB, config.max_memory_mb),
        ] {
            if let Some(asked) = asked.filter(|asked| !(least..=most).contains(asked)) {
                return Err(Error::Invalid(format!(
                    "{what} is {asked}; this node allows {least} to {most}"
                )));
            }
        }
        Ok(Size {
            vcpus: asked.vcpus.unwrap_or(otherwise.vcpus),
            memory_mib: asked.memory_mib.unwrap_or(otherwise.memory_mib),
        })
    }

    /// Counts a sandbox that is about to run against its team's quota.
    pub(crate) fn lease(&self, team: &str, size: Size) -> Result<Arc<Lease>> {
        self.lifetime.check_running()?;
        let lease = self.lease_for_build(team, size)?;
        // After the lease, so that a drain either refuses this start or waits for it.
        if self.is_draining() { Err(Error::Draining) } else { Ok(Arc::new(lease)) }
    }

    /// The same for a machine that works on a template, which a drain does not refuse.
    pub(crate) fn lease_for_build(&self, team: &str, size: Size) -> Result<Lease> {
        self.ledger.lease(team, size, self.quotas.of(team))
    }

    /// The same for a sandbox that runs already, whatever the quota has become.
    pub(crate) fn lease_adopted(&self, team: &str, size: Size) -> Result<Arc<Lease>> {
        self.ledger.lease(team, size, Quota::default()).map(Arc::new)
    }

    /// What all leases add up to.
    pub(crate) fn leased(&self) -> Usage {
        self.ledger.total()
    }

    /// Whether the node refuses to start sandboxes.
    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
    }

    pub(crate) fn set_draining(&self, draining: bool) {
        self.draining.store(draining, SeqCst);
    }
}
