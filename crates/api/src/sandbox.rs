//! What a node says about sandboxes and snapshots.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ErrorBody, NetworkConfig, NetworkDenials, Runtime};

/// A running sandbox and how to reach it: the reply to create, connect, resume and fork.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    /// The template it was made from.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Its id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The node it runs on.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The version of E2B's envd whose protocol the guest agent speaks.
    pub envd_version: String,
    /// The template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// The `X-Access-Token` for commands and files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// The token for its other ports, if `allowPublicTraffic` is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    /// The domain of its `PORT-ID.domain` host names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// What it runs on.
    #[serde(default)]
    pub runtime: Runtime,
}

/// A sandbox in a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ListedSandbox {
    /// The template it was made from.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Its id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The node that holds it.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// When it started.
    pub started_at: Timestamp,
    /// Its deadline, or when it was paused or ended.
    pub end_at: Timestamp,
    /// vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The root disk's size in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// What it runs on.
    #[serde(default)]
    pub runtime: Runtime,
    /// Whether it runs.
    pub state: SandboxState,
    /// The version of E2B's envd whose protocol the guest agent speaks.
    pub envd_version: String,
    /// Seconds that it is kept while paused; `null` is for ever.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub paused_retention_seconds: Option<u64>,
    /// When it will be deleted, if it is paused and not kept for ever, or if it has ended.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub expires_at: Option<Timestamp>,
    /// The template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// Its labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// True if the guest did not answer when it was paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_unresponsive_at_pause: Option<bool>,
    /// Present while one of its layers is missing, which this names. It is kept until it is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable: Option<String>,
    /// The volumes that it mounts.
    #[serde(default)]
    pub volume_mounts: Vec<crate::VolumeMount>,
}

/// The reply to `GET /sandboxes/{id}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    /// What a list shows, as keys of the same object.
    #[serde(flatten)]
    pub listed: ListedSandbox,
    /// Its template's limit on the size that it resumes at.
    #[serde(flatten)]
    pub ceiling: crate::SizeCeiling,
    /// The `X-Access-Token` for commands and files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// False if it may reach only what `network.allowOut` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// The domain of its `PORT-ID.domain` host names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// Its egress policy and proxy settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkConfig>,
    /// Its downloads, services and bandwidth.
    #[serde(flatten)]
    pub egress: crate::EgressOptions,
    /// What happens at its deadline and after.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Lifecycle>,
    /// What was kept, if it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// What its egress policy has stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_denials: Option<NetworkDenials>,
    /// While it is paused on a node with a repository: whether it is durable there, so that any node can
    /// resume it. Until then it is durable on its own node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub published: Option<bool>,
    /// True while it is idle and its node has taken its memory back. It still counts as running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<bool>,
}

/// Whether a sandbox runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    /// It has a VM or a container.
    Running,
    /// It is a snapshot, until it is resumed.
    Paused,
    /// Only its history and its labels are left. A list has these only if it asks for them.
    Ended,
}

/// What happens at a sandbox's deadline and after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// Whether proxied traffic wakes it.
    pub auto_resume: bool,
    /// What the deadline does.
    pub on_timeout: OnTimeout,
}

/// What a sandbox's deadline does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    /// Deletes it.
    Kill,
    /// Pauses it.
    Pause,
}

/// What a pause kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// Disk and RAM.
    Full,
    /// The disk alone.
    Filesystem,
}

/// One child of a fork: either key is set, never both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ForkResult {
    /// The child, if it started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    /// Why it did not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
}

/// A snapshot. It is a template: its id works as `templateID`, and with `DELETE /templates/{id}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotInfo {
    /// `<templateID>:default`, or `<team>/<name>:<buildID>`. It never means another snapshot.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// Its names.
    pub names: Vec<String>,
    /// What taking it cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureStats>,
    /// Its labels, which at first are those that its sandbox had.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

/// What taking a snapshot cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct CaptureStats {
    /// Bytes read from the guest's RAM.
    pub read_bytes: u64,
    /// Bytes added to storage.
    pub stored_bytes: u64,
    /// Microseconds for which the guest stood still.
    pub frozen_micros: u64,
}

/// One sample of a sandbox's use. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxMetric {
    /// When it was taken.
    pub timestamp: Timestamp,
    /// The same, in Unix seconds.
    pub timestamp_unix: i64,
    /// vCPUs.
    pub cpu_count: u32,
    /// Percent of all vCPUs in use.
    pub cpu_used_pct: f64,
    /// RAM in use.
    pub mem_used: u64,
    /// All RAM.
    pub mem_total: u64,
    /// RAM that caches files.
    pub mem_cache: u64,
    /// Space used on the root disk.
    pub disk_used: u64,
    /// The root disk's size.
    pub disk_total: u64,
}

/// The query of `GET /sandboxes/{id}/metrics`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct MetricsQuery {
    /// The earliest sample, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<i64>,
    /// The latest sample, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<i64>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn required_keys_are_sent_as_null_and_optional_ones_left_out() {
        let wire = json!({
            "templateID": "t", "sandboxID": "s", "clientID": "c", "state": "paused",
            "startedAt": "2026-01-01T00:00:00Z", "endAt": "2026-01-01T00:05:00Z",
            "cpuCount": 2, "memoryMB": 512, "diskSizeMB": 10240, "envdVersion": "0.6.13",
            "pausedRetentionSeconds": null, "expiresAt": null, "pauseMode": "filesystem",
            "runtime": "vm", "volumeMounts": [],
        });
        let detail: SandboxDetail = serde_json::from_value(wire.clone()).unwrap();
        assert_eq!(serde_json::to_value(detail).unwrap(), wire);
    }
}
