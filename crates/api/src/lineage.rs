//! Which sandboxes and snapshots came from which.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A member of a family.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Relative {
    /// Its `sandboxID` or `snapshotID`. A deleted snapshot has its build's id.
    pub id: String,
    /// The sandbox that it is a fork or a snapshot of, or the snapshot that it was created from.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub parent: Option<String>,
    /// What it is.
    pub kind: RelativeKind,
    /// Where it stands.
    pub state: RelativeState,
    /// The size of its layers that no template, earlier snapshot or earlier sandbox has. What a
    /// running sandbox has written since its last capture is not counted.
    pub stored_bytes: u64,
    /// A snapshot's build. In place of its tag, this names it even when a later one takes its name.
    #[serde(rename = "buildID", skip_serializing_if = "Option::is_none")]
    pub build_id: Option<String>,
    /// Its labels. A snapshot begins with those that its sandbox had.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// When it started or was taken. Absent if it is known only as an ancestor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// When a sandbox ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
}

/// What a member of a family is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum RelativeKind {
    /// A sandbox.
    Sandbox,
    /// A snapshot.
    Snapshot,
}

/// Where a member of a family stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum RelativeState {
    /// A sandbox that runs.
    Running,
    /// A sandbox that is paused.
    Paused,
    /// A snapshot that exists.
    Stored,
    /// It is gone. It is listed because something came from it, or because `ended` was asked for.
    Deleted,
}
