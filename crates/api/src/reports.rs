//! E2B's further views of logs, metrics and runs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{BuildLogEntry, LogLevel, SandboxLogEntry, SandboxMetric};

/// Which way a log is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum LogsDirection {
    /// From the cursor on, oldest first.
    Forward,
    /// From the cursor back, newest first.
    Backward,
}

/// The query of a build's log, and of `GET /v2/sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct LogWindow {
    /// The time to start at, in Unix milliseconds. Entries of that millisecond are included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<i64>,
    /// The most entries to give: at most 1,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
    /// By default, `forward`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<LogsDirection>,
    /// Only entries of at least this level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<LogLevel>,
    /// Only entries whose message contains this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<String>,
}

/// The reply to `GET /v2/sandboxes/{id}/logs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxLogPage {
    /// The sandbox's events.
    pub logs: Vec<SandboxLogEntry>,
}

/// The reply to `GET /templates/{id}/builds/{buildID}/logs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildLogPage {
    /// The entries.
    pub logs: Vec<BuildLogEntry>,
}

/// The query of `GET /sandboxes/metrics`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct LatestMetricsQuery {
    /// At most 100 ids, joined by commas.
    #[serde(rename = "sandbox_ids")]
    pub sandbox_ids: String,
}

/// The reply to `GET /sandboxes/metrics`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct LatestMetrics {
    /// The latest sample of each of those sandboxes that runs, by its id.
    pub sandboxes: BTreeMap<String, SandboxMetric>,
}

/// A sandbox's latest run: the reply to `GET /unstable/sandboxes/{id}/record`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxRun {
    /// The sandbox.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The template that it started from.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// That template's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// When it was created or last resumed.
    pub started_at: Timestamp,
    /// When it was paused or ended, unless it runs.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub stopped_at: Option<Timestamp>,
    /// The domain of its `PORT-ID.domain` host names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The disk's size in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// Whether it has ended so long ago that its logs are gone.
    pub retention_expired: bool,
    /// Whether its lifecycle events are gone. Once it has ended, the record goes with them.
    pub events_retention_expired: bool,
}
