//! What changed between two states, and the files of one. A state is a sandbox, snapshot or template.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The files in which two states differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Diff {
    /// The earlier state.
    pub from: DiskState,
    /// The later state.
    pub to: DiskState,
    /// How many changes there are, listed or not.
    pub total: usize,
    /// How many of those are additions.
    pub added: usize,
    /// How many are of paths that both states have.
    pub changed: usize,
    /// How many are removals.
    pub removed: usize,
    /// The first of them by path, up to the request's `limit`.
    pub changes: Vec<FileChange>,
}

/// A state whose disks were read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DiskState {
    /// `sandbox`, `snapshot` or `template`. Where the later state began is a `fork` or a `create`,
    /// and an older state in place of that one is `nearest`.
    pub kind: String,
    /// Its id or name. For a fork, that of the parent.
    pub id: String,
    /// For people. It completes "Changes since".
    pub description: String,
    /// False if it lacks the files that its guest had not synced.
    pub flushed: bool,
}

/// A path at which two states differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct FileChange {
    /// An absolute path. Bytes that are not UTF-8 are replaced by U+FFFD.
    pub path: String,
    /// The exact path, percent-encoded, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw_path: Option<String>,
    /// `added`, `changed` or `removed`.
    pub change: String,
    /// What has changed: `type`, `content`, `target`, `mode`, `owner` or `xattrs`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differs: Vec<String>,
    /// What was there, unless it was added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<FileInfo>,
    /// What is there, unless it was removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<FileInfo>,
}

/// A file, folder or link, without its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct FileInfo {
    /// `file`, `folder`, `symlink`, `character`, `block`, `fifo` or `socket`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The length of a file, or of a link's target. For all else it is 0.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// When the guest says that it last changed, if that is a valid time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modified: Option<Timestamp>,
    /// Where a link leads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The exact target, percent-encoded, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw_target: Option<String>,
}

/// A file, folder or link at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DiskEntry {
    /// An absolute path. Bytes that are not UTF-8 are replaced by U+FFFD.
    pub path: String,
    /// The exact path, percent-encoded, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw_path: Option<String>,
    /// The last part of the path.
    pub name: String,
    /// What is there.
    #[serde(flatten)]
    pub info: FileInfo,
}

/// What is at one path of a state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DiskListing {
    /// The state.
    pub of: DiskState,
    /// The thing itself.
    pub entry: DiskEntry,
    /// How many entries it has, if it is a folder.
    pub total: usize,
    /// The first of them by name, up to the request's `limit`.
    pub entries: Vec<DiskEntry>,
}
