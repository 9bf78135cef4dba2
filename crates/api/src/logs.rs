//! A sandbox's event log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How much a log entry matters, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    /// Detail for finding faults.
    Debug,
    /// The ordinary course of things.
    Info,
    /// Something went wrong, and work goes on.
    Warn,
    /// Something failed.
    Error,
}

/// The query of `GET /sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct LogsQuery {
    /// The earliest entry, in Unix milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<i64>,
    /// The most entries to return.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// The reply to `GET /sandboxes/{id}/logs`: the same entries in two forms, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxLogs {
    /// As text, for E2B's CLI.
    pub logs: Vec<SandboxLog>,
    /// As objects.
    pub log_entries: Vec<SandboxLogEntry>,
}

/// A log entry as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxLog {
    /// When it happened.
    pub timestamp: Timestamp,
    /// A JSON object with a string `level`.
    pub line: String,
}

/// A log entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxLogEntry {
    /// When it happened.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// What happened.
    pub message: String,
    /// Further facts.
    pub fields: BTreeMap<String, String>,
}

/// One item of the reply to `GET /sandboxes/{id}/events`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SandboxEvent {
    /// When it happened.
    pub time: Timestamp,
    /// What happened, such as `created`, `paused`, `expired` or `guest_panic`. The set may grow.
    pub kind: String,
    /// Whose doing it was: `client`, `guest` or `platform`.
    pub blame: String,
    /// The particulars, for a person to read.
    pub detail: String,
}
