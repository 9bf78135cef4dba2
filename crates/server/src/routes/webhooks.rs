//! Webhooks. No route returns a secret.

use axum::Json;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use ortet_api::{NewWebhook, Webhook, WebhookStatus, WebhookUpdate};
use ortet_node::{WebhookInfo, WebhookSettings, team_id};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::secrets::failed_write;
use super::{AppState, Result};
use crate::App;
use crate::error::ApiError;
use crate::extract::{JsonBody, Own};
use crate::keys::Caller;

pub(super) fn routes() -> OpenApiRouter<App> {
    let no_log = get(|_: Caller| async {
        ApiError::unsupported(
            "a log of deliveries",
            "GET /events/webhooks/{id}/status sums them up",
        )
    });
    OpenApiRouter::new()
        .routes(routes!(create_webhook, list_webhooks))
        .routes(routes!(get_webhook, update_webhook, delete_webhook))
        .routes(routes!(get_webhook_status))
        .route("/events/webhooks/{webhookID}/deliveries", no_log.clone())
        .route("/events/webhooks/{webhookID}/stats", no_log)
}

/// Register a URL, to which the lifecycle events of the team's sandboxes are posted from now on.
#[utoipa::path(post, path = "/events/webhooks", tag = "webhooks", request_body = NewWebhook,
    responses((status = 201, description = "Registered", body = Webhook)))]
async fn create_webhook(
    Caller { team, .. }: Caller,
    State(app): AppState,
    JsonBody(body): JsonBody<NewWebhook>,
) -> Result<(StatusCode, Json<Webhook>)> {
    let NewWebhook { name, url, events, signature_secret, enabled } = body;
    let (name, url, secret) = (Some(name), Some(url), Some(signature_secret));
    let made =
        app.node.webhooks.create(&team, WebhookSettings { name, url, events, secret, enabled });
    Ok((StatusCode::CREATED, Json(view(&team, made.await.map_err(failed_write)?))))
}

/// List webhooks, oldest first.
#[utoipa::path(get, path = "/events/webhooks", tag = "webhooks",
    responses((status = 200, description = "The webhooks", body = [Webhook])))]
async fn list_webhooks(caller: Caller, State(app): AppState) -> Result<Json<Vec<Webhook>>> {
    let all = app.node.webhooks.list(&caller.team).await?;
    Ok(Json(all.into_iter().map(|webhook| view(&caller.team, webhook)).collect()))
}

/// Describe a webhook.
#[utoipa::path(get, path = "/events/webhooks/{webhookID}", tag = "webhooks",
    params(("webhookID" = String, Path, description = "Its id or its name")),
    responses((status = 200, description = "The webhook", body = Webhook)))]
async fn get_webhook(Own { app, team, id }: Own) -> Result<Json<Webhook>> {
    Ok(Json(view(&team, app.node.webhooks.get(&team, &id).await?)))
}

/// Change a webhook.
#[utoipa::path(patch, path = "/events/webhooks/{webhookID}", tag = "webhooks",
    params(("webhookID" = String, Path, description = "Its id or its name")),
    request_body = WebhookUpdate,
    responses((status = 200, description = "Changed", body = Webhook)))]
async fn update_webhook(
    Own { app, team, id }: Own,
    JsonBody(body): JsonBody<WebhookUpdate>,
) -> Result<Json<Webhook>> {
    let WebhookUpdate { name, url, events, signature_secret: secret, enabled } = body;
    let change = WebhookSettings { name, url, events, secret, enabled };
    Ok(Json(view(&team, app.node.webhooks.update(&team, &id, change).await?)))
}

/// Delete a webhook. Its pending events are not delivered.
#[utoipa::path(delete, path = "/events/webhooks/{webhookID}", tag = "webhooks",
    params(("webhookID" = String, Path, description = "Its id or its name")),
    responses((status = 200, description = "Deleted")))]
async fn delete_webhook(Own { app, team, id }: Own) -> Result<StatusCode> {
    app.node.webhooks.delete(&team, &id).await?;
    Ok(StatusCode::OK)
}

/// Get how many events a webhook has got, how many wait, and why an attempt last failed.
#[utoipa::path(get, path = "/events/webhooks/{webhookID}/status", tag = "webhooks",
    params(("webhookID" = String, Path, description = "Its id or its name")),
    responses((status = 200, description = "The status", body = WebhookStatus)))]
async fn get_webhook_status(Own { app, team, id }: Own) -> Result<Json<WebhookStatus>> {
    let ortet_node::WebhookStatus { delivered, pending, dropped, last_delivery_at, last_failure } =
        app.node.webhooks.status(&team, &id).await?;
    let (last_failure_at, last_failure) = last_failure.unzip();
    Ok(Json(WebhookStatus {
        delivered,
        pending,
        dropped,
        last_delivery_at,
        last_failure_at,
        last_failure,
    }))
}

fn view(team: &str, webhook: WebhookInfo) -> Webhook {
    let WebhookInfo { id, name, url, types, enabled, created_at } = webhook;
    let events = types.iter().map(|it| it.name().into()).collect();
    Webhook { id, team_id: team_id(team), name, created_at, enabled, url, events }
}
