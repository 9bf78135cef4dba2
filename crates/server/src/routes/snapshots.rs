//! Snapshots of sandboxes. Each is a template, and is deleted as one.

use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use ortet_api::{CaptureStats, Order, SnapshotInfo, SnapshotQuery, SnapshotRequest};
use ortet_node::IdempotencyKey;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::paging::{Page, Paging, metadata_pairs};
use super::{AppState, Result};
use crate::App;
use crate::error::ApiError;
use crate::extract::{JsonBody, Own, Query};
use crate::keys::Caller;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(create_snapshot)).routes(routes!(list_snapshots))
}

/// Store a sandbox's present state. The sandbox goes on.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/snapshots", tag = "snapshots",
    params(("sandboxID" = String, Path)), request_body = SnapshotRequest,
    responses((status = 201, description = "Stored", body = SnapshotInfo)))]
async fn create_snapshot(
    Own { app, team, id }: Own,
    idempotency_key: Option<Extension<IdempotencyKey>>,
    JsonBody(body): JsonBody<SnapshotRequest>,
) -> Result<(StatusCode, Json<SnapshotInfo>)> {
    let disk_only = body.memory == Some(false);
    let idempotency_key = idempotency_key.map(|Extension(idempotency_key)| idempotency_key);
    // A snapshot is stored before it is published. Only a repeat with a key would find that one.
    let has_key = idempotency_key.is_some();
    let failed = |error| match error {
        ortet_node::Error::RepositoryAway(_) if !has_key => ApiError::from(error).may_have_run(),
        error => ApiError::from(error),
    };
    let snapshot = app
        .node
        .snapshots
        .take(&team, &id, body.name.as_deref(), disk_only, idempotency_key)
        .await
        .map_err(failed)?;
    if let Some(member) = &app.member {
        for reference in snapshot.names.iter().chain([&snapshot.id]) {
            member.has_cached(&team, reference, Some(!disk_only));
        }
    }
    Ok((StatusCode::CREATED, Json(view(snapshot))))
}

/// List snapshots, newest first, a page at a time.
#[utoipa::path(get, path = "/snapshots", tag = "snapshots", params(SnapshotQuery),
    responses((status = 200, description = "A page", body = [SnapshotInfo],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn list_snapshots(
    caller: Caller,
    State(app): AppState,
    Query(query): Query<SnapshotQuery>,
) -> Result<Page<SnapshotInfo>> {
    let SnapshotQuery { sandbox_id, name, metadata, next_token, limit } = query;
    let labels = metadata_pairs(metadata.as_deref())?;
    let mut all =
        app.node.templates.snapshots(&caller.team, sandbox_id.as_deref(), name.as_deref()).await?;
    all.retain(|it| labels.iter().all(|(key, value)| it.metadata.get(key) == Some(value)));
    let paging = Paging { limit, next_token };
    Ok(paging.cut(all, Order::Desc, |snapshot| (snapshot.created_at, &snapshot.id))?.map(view))
}

pub(super) fn view(snapshot: ortet_node::SnapshotInfo) -> SnapshotInfo {
    let capture = snapshot.cost.map(|cost| CaptureStats {
        read_bytes: cost.read_bytes,
        stored_bytes: cost.stored_bytes,
        frozen_micros: cost.frozen.as_micros().try_into().unwrap_or(u64::MAX),
    });
    SnapshotInfo {
        snapshot_id: snapshot.id,
        names: snapshot.names,
        capture,
        metadata: snapshot.metadata,
    }
}
