//! Snapshots that leave the node or arrive at it: pushes to a registry, exports and imports.

mod export;
mod import;
mod turns;

use std::path::PathBuf;
use std::sync::Arc;

use ortet_store::Layers;

pub use self::export::Export;
pub use self::import::ReceivedFile;
pub(crate) use self::turns::TransferTurns;
use crate::builds::Builds;
use crate::capacity::{Capacity, StorageQuota};
use crate::cluster::Membership;
use crate::disk_reader::DiskReaders;
use crate::lifetime::Lifetime;
use crate::machine::Machines;
use crate::meters::Meters;
use crate::templates::Templates;
use crate::uploads::Uploads;

/// Pushes, exports and imports snapshots.
pub struct SnapshotTransfers {
    pub(crate) turns: TransferTurns,
    pub(crate) templates: Arc<Templates>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) uploads: Arc<Uploads>,
    pub(crate) disk_readers: Arc<DiskReaders>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) layers: Layers,
    pub(crate) meters: Meters,
    pub(crate) lifetime: Lifetime,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) storage_quota: Arc<StorageQuota>,
    pub(crate) cluster: Membership,
    pub(crate) data_dir: PathBuf,
}
