//! The upkeep of stored layers.

use axum::Json;
use axum::extract::State;
use ortet_api::{FsckReport, GcReport, GcRequest, NodeQuery, StorageLine};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::App;
use crate::extract::{JsonBody, Operator};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_storage))
        .routes(routes!(collect_garbage))
        .routes(routes!(check_storage))
}

/// Say where the node's and the repository's space goes. Admin key only.
#[utoipa::path(get, path = "/storage", tag = "storage", params(NodeQuery),
    responses((status = 200, description = "One line for each use", body = [StorageLine])))]
async fn get_storage(_: Operator, State(app): AppState) -> Result<Json<Vec<StorageLine>>> {
    let used = app.node.storage.usage().await?;
    let places =
        [("node", used.node), ("repository", used.repository), ("reclaimable", used.reclaimable)];
    let lines = places.into_iter().flat_map(|(place, all)| {
        all.into_iter().map(move |space| StorageLine {
            place: place.into(),
            what: space.what.into(),
            files: space.files,
            bytes: space.bytes,
        })
    });
    Ok(Json(lines.collect()))
}

/// Delete the layers that no template, snapshot or sandbox needs. Admin key only.
#[utoipa::path(post, path = "/storage/gc", tag = "storage", params(NodeQuery), request_body = GcRequest,
    responses((status = 200, description = "What was deleted, or would be", body = GcReport)))]
async fn collect_garbage(
    _: Operator,
    State(app): AppState,
    JsonBody(body): JsonBody<GcRequest>,
) -> Result<Json<GcReport>> {
    let done = app.node.storage.collect_garbage(body.dry_run).await?;
    Ok(Json(GcReport {
        layers: done.layers,
        bytes: done.bytes,
        records: done.records,
        layers_in_use: done.layers_in_use,
    }))
}

/// Read and verify every stored layer. Admin key only.
#[utoipa::path(post, path = "/storage/fsck", tag = "storage", params(NodeQuery),
    responses((status = 200, description = "What was found", body = FsckReport)))]
async fn check_storage(_: Operator, State(app): AppState) -> Result<Json<FsckReport>> {
    let found = app.node.storage.check_layers().await?;
    Ok(Json(FsckReport { records: found.records, layers: found.layers, problems: found.problems }))
}
