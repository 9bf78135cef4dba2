//! E2B's lifecycle events.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// One step in the life of a sandbox. A webhook gets the same with keys in snake case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct LifecycleEvent {
    /// The same in every list and delivery.
    pub id: Uuid,
    /// `v2`.
    pub version: String,
    /// Such as `sandbox.lifecycle.created`. The set may grow.
    #[serde(rename = "type")]
    pub event_type: String,
    /// When it happened.
    pub timestamp: Timestamp,
    /// `sandbox_metadata`, and what else its type has.
    #[cfg_attr(feature = "openapi", schema(value_type = Object))]
    pub event_data: serde_json::Value,
    /// The sandbox.
    pub sandbox_id: String,
    /// The same from a create or a resume until the next pause.
    pub sandbox_execution_id: Uuid,
    /// The template that the sandbox, or its first ancestor, started from.
    pub sandbox_template_id: String,
    /// That template's build. It is all zeros after a cold start.
    pub sandbox_build_id: Uuid,
    /// Made from the team's name.
    pub sandbox_team_id: Uuid,
    /// The `kind` that it has in `GET /sandboxes/{id}/events`. An update is not listed there.
    #[cfg_attr(feature = "openapi", schema(required))]
    pub kind: Option<String>,
    /// Whose doing it was: `client`, `guest`, `platform` or `unknown`.
    pub blame: String,
    /// The particulars, for a person to read.
    pub detail: String,
}

/// The query of `GET /events/sandboxes`, apart from `types`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct LifecycleQuery {
    /// How many events to skip; at most 100,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    /// The most events to give: 1 to 100, and 10 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
    /// Whether the oldest comes first. By default the newest does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_asc: Option<bool>,
}
