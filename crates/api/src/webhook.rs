//! Webhooks. The types that hold a secret have no `Debug`, so that no log can show one.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A webhook, without its secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// Its id.
    pub id: Uuid,
    /// Made from the team's name.
    pub team_id: Uuid,
    /// Your name for it.
    pub name: String,
    /// When it was made.
    pub created_at: Timestamp,
    /// Whether it gets events.
    pub enabled: bool,
    /// Where they are posted.
    pub url: String,
    /// The types of events that it gets.
    pub events: Vec<String>,
}

/// The body of `POST /events/webhooks`.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewWebhook {
    /// Your name for it, of 1 to 128 bytes.
    pub name: String,
    /// An `http` or `https` URL that the team's sandboxes could reach.
    pub url: String,
    /// The types of events that it gets; by default, all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<Vec<String>>,
    /// What deliveries are signed with, of 1 to 1,024 bytes. No route returns it.
    pub signature_secret: String,
    /// Whether it gets events; by default, true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
}

/// The body of `PATCH /events/webhooks/{id}`. What it leaves out stays as it is.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct WebhookUpdate {
    /// Your name for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Where events are posted, also those that are pending.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The types of events that it gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<Vec<String>>,
    /// What deliveries are signed with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature_secret: Option<String>,
    /// With false, it gets no more events, nor those that are pending.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
}

/// How the deliveries to a webhook have gone since it was last enabled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct WebhookStatus {
    /// Events that its receiver has accepted.
    pub delivered: u64,
    /// Events that it has yet to accept.
    pub pending: u64,
    /// Events that were given up.
    pub dropped: u64,
    /// When it last accepted one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_delivery_at: Option<Timestamp>,
    /// When an attempt last failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure_at: Option<Timestamp>,
    /// Why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<String>,
}
