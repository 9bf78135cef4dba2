//! The upkeep of stored layers.

use serde::{Deserialize, Serialize};

/// One line of the reply to `GET /storage`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct StorageLine {
    /// `node` or `repository`, or `reclaimable` for what deleting a kind of thing would free.
    pub place: String,
    /// What takes the space.
    pub what: String,
    /// How many files or objects.
    pub files: u64,
    /// Their size together.
    pub bytes: u64,
}

/// The body of `POST /storage/gc`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct GcRequest {
    /// Only count what would be deleted.
    pub dry_run: bool,
}

/// What a collection deleted, or would delete.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct GcReport {
    /// Layers.
    pub layers: u64,
    /// Their size.
    pub bytes: u64,
    /// Cached build steps, and records that had expired.
    pub records: u64,
    /// Layers that no record names, and that stay because a node is using them.
    pub layers_in_use: u64,
}

/// The reply to `POST /storage/fsck`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct FsckReport {
    /// How many of the repository's records were read.
    pub records: u64,
    /// How many layers were read, on the node and in the repository.
    pub layers: u64,
    /// What is wrong. It is empty if all is well.
    pub problems: Vec<String>,
}
