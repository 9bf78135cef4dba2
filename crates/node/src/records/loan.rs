//! A sandbox's disks, as its node publishes them for a diff on another node.

use serde::{Deserialize, Serialize};

use super::SnapshotRecord;

#[derive(Serialize, Deserialize)]
pub(crate) struct LoanRecord {
    pub team: String,
    pub sandbox: String,
    /// Without memory.
    pub snapshot: SnapshotRecord,
    /// Whether the disks have the files that the guest had not synced.
    pub is_whole: bool,
}
