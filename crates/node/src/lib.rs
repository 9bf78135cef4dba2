//! The lifecycle of sandboxes and templates on one machine.
//!
//! [`Node`] is the whole interface. It knows nothing of HTTP, and nothing of which VMM runs. Each
//! call that concerns a team's property takes that team, and finds nothing of any other's.

mod admission;
mod cluster;
mod config;
mod db;
mod disk_reader;
mod disk_space;
mod download;
mod error;
mod events;
mod flights;
mod host_memory;
mod limits;
mod lineage;
mod machine;
mod meters;
mod peers;
mod quota;
mod random;
pub mod records;
mod registry_copies;
mod runtime;
mod runtime_choice;
mod sandbox;
mod sharing;
mod snapshot;
mod startup;
mod templates;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

pub use ortet_peers::{Holder, PeerDirectory};

pub use self::cluster::{Admitted, Adoption, Cluster, Headroom, Needs, Tenant};
pub use self::config::{
    Config, Quota, QuotasConfig, SandboxConfig, StorageConfig, TemplatesConfig,
};
pub use self::download::Download;
pub use self::error::{Error, Result};
pub use self::events::{Blame, Event, EventKind};
pub use self::host_memory::HostMemory;
pub use self::limits::MIN_MEMORY_MIB;
pub use self::lineage::{Relative, Standing};
pub use self::peers::PeersConfig;
pub use self::quota::Usage;
pub use self::runtime_choice::{RuntimeConfig, RuntimeName, TeamRuntimes};
pub use self::sandbox::multiply_paused;
pub use self::sandbox::{
    AttachedDrive, CaptureCost, Child, ColdStart, Create, Drained, Fork, Fresh, Ingress,
    MAX_DRIVES, MAX_FORKS, Pause, Paused, Receipt, Repeat, Reply, Retention, Route, Sample,
    SandboxInfo, Settings, Size, SizeRequest, StartingState, Wake,
};
pub use self::sharing::StorageUse;
pub use self::startup::{Programs, Shutdown};
pub use self::templates::{
    Arrival, BuildInfo, BuildPlan, BuildState, BuildStatus, DEFAULT_TAG, Export, Failure, LogEntry,
    NewBuild, Progress, Share, SnapshotInfo, TagInfo, TemplateInfo,
};

/// The operator's team. Every team can name its public templates, such as `base`, without a prefix.
pub const ADMIN_TEAM: &str = "admin";

/// A running node. Clones are handles to the same one.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    id: String,
    host: Arc<machine::Host>,
    data_dir: std::path::PathBuf,
    db: db::Db,
    /// Present if a repository is configured.
    sharing: Option<Arc<sharing::Sharing>>,
    /// Set if the node is one of several.
    cluster: OnceLock<Arc<dyn Cluster>>,
    sandboxes: RwLock<HashMap<String, Arc<sandbox::Handle>>>,
    peers: peers::Peers,
    pool: sandbox::Pool,
    disk_readers: disk_reader::DiskReaders,
    failed_copies: registry_copies::FailedCopies,
    templates: templates::Templates,
    quotas: QuotasConfig,
    runtime_rules: RuntimeConfig,
    ledger: quota::Ledger,
    frontend: ortet_blockd::Frontend,
    /// Set before `stopping` is cancelled.
    shutdown: OnceLock<Shutdown>,
    stopping: CancellationToken,
    /// Keeps a second server out of the data directory.
    _lock: std::fs::File,
}

/// A node's capacity and use.
#[derive(Clone, Debug)]
pub struct NodeStatus {
    /// Made with the data directory, and the same after a restart.
    pub id: String,
    /// The VMM that its guests boot on, unless it has no VMs.
    pub vmm: Option<ortet_vmm::Fingerprint>,
    /// How its disks reach the VMM.
    pub frontend: ortet_blockd::Frontend,
    /// The host's CPUs.
    pub cpus: usize,
    /// The host's memory.
    pub memory: HostMemory,
    /// Running sandboxes, of all teams.
    pub running: Usage,
    /// Paused sandboxes, of all teams.
    pub paused: usize,
    /// Whether it refuses to start sandboxes.
    pub draining: bool,
}

impl Node {
    /// See [`NodeStatus::id`].
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Its capacity and use now.
    pub fn status(&self) -> Result<NodeStatus> {
        let sandboxes = self.0.sandboxes.read();
        Ok(NodeStatus {
            id: self.0.id.clone(),
            vmm: self.0.host.runtimes.vmm().cloned(),
            frontend: self.0.frontend,
            cpus: admission::host_cpus(),
            memory: HostMemory::read()?,
            running: self.0.ledger.total(),
            paused: sandboxes.values().filter(|sandbox| sandbox.info().paused.is_some()).count(),
            draining: self.is_draining(),
        })
    }

    fn is_draining(&self) -> bool {
        self.0.host.admission.draining.load(std::sync::atomic::Ordering::SeqCst)
    }

    fn check_running(&self) -> Result<()> {
        if self.0.stopping.is_cancelled() { Err(Error::ShuttingDown) } else { Ok(()) }
    }
}
