//! The node's health, and what only the admin key may do.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use ortet_api::{DrainReport, Key, NewKey, NodeInfo, NodeQuery};
use ortet_cluster::OPENMETRICS;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result, views};
use crate::App;
use crate::error::ApiError;
use crate::extract::{Admin, JsonBody, Operator, Path};
use crate::keys::{Keys, view};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(list_nodes))
        .routes(routes!(node_metrics))
        .routes(routes!(drain, end_drain))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
}

/// Ask whether the node is serving.
#[utoipa::path(get, path = "/health", tag = "node", security(()),
    responses((status = 204, description = "It is")))]
async fn health() -> StatusCode {
    StatusCode::NO_CONTENT
}

/// List nodes with their capacity and use. Admin key only.
#[utoipa::path(get, path = "/nodes", tag = "node",
    responses((status = 200, description = "The nodes", body = [NodeInfo])))]
async fn list_nodes(_: Admin, State(app): AppState) -> Result<Json<[NodeInfo; 1]>> {
    Ok(Json([views::node(app.node.monitor.status()?)]))
}

/// Get the node's metrics, for Prometheus. Admin key only.
#[utoipa::path(get, path = "/metrics", tag = "node", params(NodeQuery), responses((status = 200,
    description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text")))]
async fn node_metrics(_: Operator, State(app): AppState) -> Result<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, OPENMETRICS)], app.node.monitor.prometheus().await?))
}

/// Stop starting sandboxes, and pause all that run, or in a cluster move all away. Admin key only.
#[utoipa::path(post, path = "/drain", tag = "node", params(NodeQuery),
    responses((status = 200, description = "What became of the sandboxes", body = DrainReport)))]
async fn drain(_: Operator, State(app): AppState) -> Result<Json<DrainReport>> {
    // It goes on if the client goes away.
    let drained = tokio::spawn(async move {
        let drained = app.node.drain.run().await;
        if app.member.is_some() {
            app.node.webhooks.flush().await;
        }
        drained
    });
    let drained = drained.await.map_err(ApiError::internal)?;
    let failed = drained.failed.into_iter().map(|(id, error)| (id, error.to_string())).collect();
    Ok(Json(DrainReport { paused: drained.paused, moved: drained.moved, failed }))
}

/// Start sandboxes again after a drain. Admin key only.
#[utoipa::path(delete, path = "/drain", tag = "node", params(NodeQuery),
    responses((status = 204, description = "The node takes work")))]
async fn end_drain(_: Operator, State(app): AppState) -> StatusCode {
    app.node.drain.undo();
    // Otherwise the caller's next request, such as another node's drain, could not use this node.
    if let Some(member) = &app.member {
        member.report_now().await;
    }
    StatusCode::NO_CONTENT
}

/// Make a key for a team. Admin key only.
#[utoipa::path(post, path = "/keys", tag = "keys", request_body = NewKey,
    responses((status = 201, description = "The key, shown only this once", body = Key)))]
async fn create_key(
    _: Admin,
    State(app): AppState,
    JsonBody(NewKey { team, name }): JsonBody<NewKey>,
) -> Result<(StatusCode, Json<Key>)> {
    if app.member.is_some() {
        return Err(ApiError::invalid("This node is in a cluster; make keys at a gateway"));
    }
    let (key, record) = with_keys(app, move |keys| keys.create(&team, name)).await??;
    tracing::info!("made {} for team {}", record.id, record.team);
    Ok((StatusCode::CREATED, Json(view(record, Some(key)))))
}

/// List team keys, without their secrets. Admin key only.
#[utoipa::path(get, path = "/keys", tag = "keys",
    responses((status = 200, description = "The keys, oldest first", body = [Key])))]
async fn list_keys(_: Admin, State(app): AppState) -> Result<Json<Vec<Key>>> {
    Ok(Json(with_keys(app, Keys::list).await?.into_iter().map(|key| view(key, None)).collect()))
}

/// Revoke a key. Its team's sandboxes and their tokens are not affected. Admin key only.
#[utoipa::path(delete, path = "/keys/{keyID}", tag = "keys",
    params(("keyID" = String, Path)), responses((status = 204, description = "Revoked")))]
async fn revoke_key(_: Admin, State(app): AppState, Path(id): Path<String>) -> Result<StatusCode> {
    let wanted = id.clone();
    if !with_keys(app, move |keys| keys.revoke(&wanted)).await?? {
        return Err(ApiError::no_key());
    }
    tracing::info!("revoked {id}");
    Ok(StatusCode::NO_CONTENT)
}

async fn with_keys<T: Send + 'static>(
    app: App,
    work: impl FnOnce(&Keys) -> T + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(move || work(&app.keys)).await.map_err(ApiError::internal)
}
