//! Requests that create a sandbox or change one. All timeouts are in seconds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{NetworkConfig, RegistryImage, Runtime, Secret};

/// The body of `POST /sandboxes` and `POST /v2/sandboxes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    /// A template or snapshot, by id or `name[:tag]`, or an image in a registry.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Everything else, as keys of the same object.
    #[serde(flatten)]
    pub options: SandboxOptions,
}

/// The body of `POST /sandboxes-cold`, which starts a sandbox straight from an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewColdSandbox {
    /// An image in a registry, or a template whose disk is to be used.
    pub image: String,
    /// The user name for the image's registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// The password or token for the image's registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<Secret>,
    /// The size of the root disk, in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u64>,
    /// Further disks, which follow the sandbox through pause and fork.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attached_drives: Option<Vec<AttachedDrive>>,
    /// Everything else, as keys of the same object.
    #[serde(flatten)]
    pub options: SandboxOptions,
}

/// What every way of creating a sandbox takes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxOptions {
    /// Seconds until the deadline: by default 15 on `POST /sandboxes`, else 300.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// vCPUs; by default the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB; by default the template's.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// What it runs on; by default the template's choice, or else the node's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// Labels that lists can be filtered by. The key `ortet.runtime` stands for the field `runtime`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Variables for every command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Whether to pause at the deadline instead of being killed; by default the node's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// If false, pausing at the deadline keeps only the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause_memory: Option<bool>,
    /// Whether proxied traffic wakes the paused sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<AutoResume>,
    /// Seconds to keep the sandbox while it is paused; `null` keeps it for ever.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub paused_retention_seconds: Option<Option<u64>>,
    /// On `POST /sandboxes` only: false declines the `envdAccessToken`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure: Option<bool>,
    /// False denies all that `network.allowOut` does not name. Also spelled `allowInternetAccess`.
    #[serde(
        rename = "allow_internet_access",
        alias = "allowInternetAccess",
        skip_serializing_if = "Option::is_none"
    )]
    pub allow_internet_access: Option<bool>,
    /// Egress policy and proxy settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    /// Downloads, services and bandwidth.
    #[serde(flatten)]
    pub egress: crate::EgressOptions,
    /// Datasets to mount, beside those that its snapshot has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub datasets: Option<Vec<crate::DatasetMount>>,
    /// A cap on disk I/O.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_rate_limit: Option<DiskRateLimit>,
    /// Accepted: the SDK starts the MCP gateway itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp: Option<Value>,
    /// Not supported; refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iam: Option<Value>,
    /// The volumes to mount; by default those of a snapshot's source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// Refused: it is an option of a template's build.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// Refused: it is an option of a template's build.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
}

/// Tells a `null` (`Some(None)`) from an absent key, which never gets here.
pub(crate) fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(input).map(Some)
}

/// Whether proxied traffic wakes a paused sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AutoResume {
    /// True to wake it.
    pub enabled: bool,
}

/// A cap on a sandbox's disk I/O.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DiskRateLimit {
    /// Bytes read and written each second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<u64>,
    /// Reads and writes each second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ops_per_second: Option<u64>,
}

/// A volume in a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    /// The volume's name.
    pub name: String,
    /// The absolute path at which it appears.
    pub path: String,
}

/// An image mounted beside the root disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AttachedDrive {
    /// A name, unique within the sandbox.
    #[serde(rename = "driveID")]
    pub drive_id: String,
    /// What the drive holds at first.
    pub source: RegistryImage,
    /// Whether writes are refused; true by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// An absolute path in the guest; by default `/mnt/<driveID>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
}

/// The body of both `connect` routes and of `POST /sandboxes/{id}/resume`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ConnectRequest {
    /// Seconds from now that the sandbox should live at least.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// If false, a paused sandbox boots afresh from its disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// With `memory: false`: do so even if a guest that cannot flush its disk loses unsynced files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accept_loss: Option<bool>,
    /// vCPUs to resume with, if it boots from its disk. A sandbox that runs ignores this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB to resume with, likewise.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// On `resume` only: whether to pause at the next deadline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
}

/// The body of `POST /sandboxes/{id}/timeout`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TimeoutRequest {
    /// The deadline becomes this many seconds from now, even if that is sooner.
    pub timeout: u32,
}

/// The body of `POST /sandboxes/{id}/refreshes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct RefreshRequest {
    /// Seconds from now that the sandbox should live at least.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<u32>,
}

/// The body of `POST /sandboxes/{id}/pause`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct PauseRequest {
    /// If false, only the disk is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// If true, a guest that does not answer is left running, and the request fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_healthy_guest: Option<bool>,
}

/// The body of `POST /sandboxes/{id}/fork`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ForkRequest {
    /// Seconds until each child's deadline. By default it is what the parent has left, or had left
    /// when it paused: at least 15, and at least 300 if the parent is paused or `fresh` is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// How many children to make; 1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
    /// With `false`, each child boots from the parent's flushed disk, and has none of its processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// What the children run on; by default the parent's runtime. Another one needs `fresh`, or
    /// `memory: false`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// Variables for the children's new commands, over the parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Labels, over the parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Replaces the parent's setting.
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Each key that is given replaces the parent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    /// Each that is given replaces the parent's.
    #[serde(flatten)]
    pub egress: crate::EgressOptions,
    /// Starts each child from the parent's starting state, with only some of the parent's files. It
    /// is offline, unless `allow_internet_access`, `network.allowOut` or `services` is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fresh: Option<FreshFork>,
}

/// What a fresh fork is made of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct FreshFork {
    /// Absolute paths of files and folders. Each is replaced with what the parent has there.
    pub paths: Vec<String>,
    /// The template or snapshot to start from. By default it is the exact build that the parent, or
    /// the first of its fork ancestors, was created from. If that was a snapshot, this is required.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
}

/// The body of `POST /sandboxes/{id}/rollback`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct RollbackRequest {
    /// The snapshot, by its id or name. It may be of another sandbox of the same size.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
}

/// The body of `POST /sandboxes/{id}/snapshots`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotRequest {
    /// A name to create sandboxes by. Reusing one points it at the new snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// If false, only the disk is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

/// The body of `PUT /sandboxes/{id}/paused-retention`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct RetentionRequest {
    /// Seconds to keep the sandbox while it is paused; `null` keeps it for ever.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub paused_retention_seconds: Option<u64>,
}

/// The query of `GET /sandboxes` and `GET /v2/sandboxes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct SandboxQuery {
    /// `key=value` pairs joined by `&`, each half percent-encoded twice. All must match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
    /// Some of `running`, `paused` and `ended`, joined by commas. By default, the first two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// Only sandboxes made from this template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// Only sandboxes started after this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_after: Option<Timestamp>,
    /// By start time; `desc` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// The last page's `X-Next-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_token: Option<String>,
    /// The page's size: 100 by default and at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// The query of `GET /snapshots`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotQuery {
    /// Only snapshots of this sandbox.
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Only the snapshot with this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Only those with these labels, given as on `GET /v2/sandboxes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
    /// The last page's `X-Next-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_token: Option<String>,
    /// The page's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// The direction of a sorted list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// Oldest first.
    Asc,
    /// Newest first.
    Desc,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn options(mut body: Value) -> SandboxOptions {
        body["templateID"] = json!("base");
        serde_json::from_value::<NewSandbox>(body).unwrap().options
    }

    #[test]
    fn both_spellings_of_the_internet_switch_are_read() {
        for key in ["allow_internet_access", "allowInternetAccess"] {
            assert_eq!(options(json!({key: false})).allow_internet_access, Some(false));
            let update: crate::NetworkUpdate = serde_json::from_value(json!({key: false})).unwrap();
            assert_eq!(update.allow_internet_access, Some(false));
        }
    }

    #[test]
    fn a_null_retention_differs_from_an_absent_one() {
        let retention = |body| options(body).paused_retention_seconds;
        assert_eq!(retention(json!({})), None);
        assert_eq!(retention(json!({"pausedRetentionSeconds": null})), Some(None));
        assert_eq!(retention(json!({"pausedRetentionSeconds": 3600})), Some(Some(3600)));
    }

    #[test]
    fn unknown_keys_and_nulls_are_ignored() {
        let body = json!({"fromTheFuture": 1, "mcp": null, "metadata": null});
        assert_eq!(options(body), SandboxOptions::default());
    }
}
