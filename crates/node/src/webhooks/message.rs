//! A delivery, in E2B's form.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ortet_store::Digest;
use serde_json::json;
use uuid::Uuid;

use crate::lifecycle::{LIFECYCLE_VERSION, LifecycleEvent, LifecycleType, team_id};

pub(super) fn body(event: &LifecycleEvent) -> String {
    let label = match event.lifecycle_type {
        LifecycleType::Created => "create",
        LifecycleType::Updated => "update",
        LifecycleType::Paused => "pause",
        LifecycleType::Resumed => "resume",
        LifecycleType::Checkpointed => "checkpoint",
        LifecycleType::Killed => "kill",
        LifecycleType::PlatformFailure => "platform_failure",
    };
    let body = json!({
        "id": event.id,
        "version": LIFECYCLE_VERSION,
        "type": event.lifecycle_type.name(),
        "timestamp": event.time,
        "event_category": "lifecycle",
        "event_label": label,
        "event_data": event.data,
        "sandbox_id": event.sandbox_id,
        "sandbox_execution_id": event.execution_id(),
        "sandbox_template_id": event.template_id,
        "sandbox_build_id": event.build_id,
        "sandbox_team_id": team_id(&event.team),
        "kind": event.kind.map(<&str>::from),
        "blame": <&str>::from(event.blame),
        "detail": event.detail,
    });
    body.to_string()
}

pub(super) fn headers(webhook: Uuid, secret: &str, body: &str) -> Vec<(&'static str, String)> {
    vec![
        ("content-type", "application/json".into()),
        ("user-agent", concat!("ortet/", env!("CARGO_PKG_VERSION")).into()),
        ("e2b-webhook-id", webhook.to_string()),
        ("e2b-delivery-id", Uuid::new_v4().to_string()),
        ("e2b-signature-version", "v1".into()),
        // E2B's receivers expect this plain hash, and not an HMAC.
        ("e2b-signature", STANDARD_NO_PAD.encode(Digest::of([secret, body].concat()).0)),
    ]
}
