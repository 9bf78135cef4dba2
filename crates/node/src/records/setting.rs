//! What a node remembers about itself. Its id is stored as a plain string.

use ortet_store::StackRecord;
use serde::{Deserialize, Serialize};

/// The guest's module disk, imported as a layer.
#[derive(Serialize, Deserialize)]
pub(crate) struct ModuleDiskRecord {
    /// The kernel and agent that it belongs to.
    pub guest: String,
    pub disk: StackRecord,
}
