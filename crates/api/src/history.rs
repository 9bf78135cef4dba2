//! What was done in a sandbox, and labels that are set afterwards.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Order, SandboxConnection};

/// The query of `GET /sandboxes/{id}/history` and `GET /snapshots/{id}/history`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct HistoryQuery {
    /// Only these kinds of entries, joined by commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// False leaves out what happened in other sandboxes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited: Option<bool>,
    /// Only entries that this other sandbox's history lacks: those from where the two parted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub apart_from: Option<String>,
    /// Only entries that this other sandbox's history has too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_with: Option<String>,
    /// By time; `asc` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// The last page's `X-Next-Token`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_token: Option<String>,
    /// The page's size: 200 by default, and at most 1,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
}

/// One thing that was done in a sandbox, or to it. It has the object that its `kind` names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct HistoryEntry {
    /// The same in every history that has this entry.
    pub id: String,
    /// Where it happened. An inherited entry has another sandbox than the one asked for.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// When it began.
    pub time: Timestamp,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    /// `command`, `terminal`, `file`, `program`, `connection`, `event` or `gap`. The set may grow.
    pub kind: String,
    /// `host`, or `guest` if it is only the guest's own word.
    pub source: String,
    /// The id of the `rolled_back` event that took it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undone_by: Option<String>,
    /// For a command, and for a terminal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<HistoryCommand>,
    /// For an operation on a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<HistoryFile>,
    /// For a program that was started inside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<HistoryProgram>,
    /// For attempts to connect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<SandboxConnection>,
    /// For one of the sandbox's events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<HistoryEvent>,
    /// For something that is not recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<HistoryGap>,
}

/// A command or a terminal that a client started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct HistoryCommand {
    /// The script that a shell was given, or else the arguments.
    pub text: String,
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// `running`, `exited`, `failed` (it did not start, or was killed at its timeout) or `detached`
    /// (no client was reading it when it ended, or none is now).
    pub state: String,
    /// Who ran it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Where. `~` is the user's home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// In which Compose service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// Its pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Its exit code, which is -1 after a signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i64>,
    /// Why it failed, or which signal ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Its standard output, if it has printed any. A terminal's is not kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout: Option<HistoryOutput>,
    /// Its standard error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<HistoryOutput>,
}

/// The two ends of what a command has printed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct HistoryOutput {
    /// How much it has printed.
    pub bytes: u64,
    /// The beginning, or all of it.
    pub head: String,
    /// How much lies between the head and the tail, if there is a tail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted_bytes: Option<u64>,
    /// The end, if some is omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail: Option<String>,
}

/// A client's operation on a file or folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct HistoryFile {
    /// `write`, `read`, `remove`, `move` or `mkdir`.
    pub operation: String,
    /// What it was done to.
    pub path: String,
    /// Where that was moved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// As whom.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// In which Compose service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// How much was transferred.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A program that was started inside a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct HistoryProgram {
    /// Its name and arguments.
    pub argv: Vec<String>,
    /// Its user.
    pub uid: u32,
    /// Its pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Its parent's pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_pid: Option<u32>,
    /// Its working directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

/// One of a sandbox's events.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct HistoryEvent {
    /// What happened, such as `created` or `oom_kill`.
    pub kind: String,
    /// Whose doing it was.
    pub blame: String,
    /// The particulars, for a person to read.
    pub detail: String,
}

/// Stands for what a history lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct HistoryGap {
    /// Why it is missing.
    pub reason: String,
    /// How many entries are missing, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entries: Option<u64>,
}

/// The body of `PATCH /sandboxes/{id}/metadata` and `PATCH /snapshots/{id}/metadata`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct LabelUpdate {
    /// The labels to set. `null` removes one, and those that are not named stay.
    pub metadata: BTreeMap<String, Option<String>>,
}

/// All labels of a sandbox or a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Labels {
    /// The labels.
    pub metadata: BTreeMap<String, String>,
}

/// The query of `GET /lineage` and `GET /sandboxes/{id}/lineage`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct LineageQuery {
    /// True also lists the sandboxes that have ended, for as long as their histories are kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<bool>,
}
