//! What gateways and other nodes ask of a node. These are not part of the public API.

use std::time::Duration;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use http::StatusCode;
use ortet_node::records::{AdoptionRecord, Record, SandboxInfoRecord, Versioned};
use serde::Deserialize;

use super::{AppState, Result};
use crate::cluster::path;
use crate::error::ApiError;
use crate::extract::{Admin, ClusterBody};
use crate::{App, proxy};

/// How long one request waits for a build: well within its caller's patience.
const BUILD_POLL: Duration = Duration::from_secs(30);

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route(path::ADOPT, post(adopt))
        .route(path::AWAIT_BUILD, post(await_build))
        .route(path::GROW, post(start_spread_child))
        .route(path::LEND, post(lend))
        .route(path::SIGNER, post(signer))
}

/// The id of the node that has the sandbox now.
async fn adopt(
    _: Admin,
    State(app): AppState,
    ClusterBody(Versioned(adoption)): ClusterBody<Versioned<AdoptionRecord>>,
) -> Result<Json<String>> {
    // A move that has begun must end, even if the node that it comes from does not wait.
    let adopted = tokio::spawn(async move { app.node.sandboxes.adopt(adoption.value()).await });
    Ok(Json(adopted.await.map_err(ApiError::internal)??))
}

#[derive(Deserialize)]
struct Awaited {
    team: String,
    reference: String,
}

/// A 202 says to ask again.
async fn await_build(
    _: Admin,
    State(app): AppState,
    body: ClusterBody<Awaited>,
) -> Result<StatusCode> {
    let ready = app.node.builds.await_published(&body.0.team, &body.0.reference);
    let Ok(ready) = tokio::time::timeout(BUILD_POLL, ready).await else {
        return Ok(StatusCode::ACCEPTED);
    };
    Ok(ready.map(|()| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize)]
struct SpreadChild {
    capture: String,
}

async fn start_spread_child(
    _: Admin,
    State(app): AppState,
    body: ClusterBody<SpreadChild>,
) -> Result<Json<Versioned<SandboxInfoRecord>>> {
    Ok(Json(Versioned(Record::of(&*app.node.launcher.start_spread_child(body.0.capture).await?))))
}

#[derive(Deserialize)]
struct Lent {
    team: String,
    sandbox: String,
}

/// The name of the loan.
async fn lend(_: Admin, State(app): AppState, body: ClusterBody<Lent>) -> Result<Json<String>> {
    Ok(Json(Box::pin(app.node.diffs.lend(&body.0.team, &body.0.sandbox)).await?))
}

#[derive(Deserialize)]
struct FileRequest {
    method: String,
    uri: String,
}

/// The id of the sandbox whose token has signed a file URL.
async fn signer(
    _: Admin,
    State(app): AppState,
    body: ClusterBody<FileRequest>,
) -> Result<Json<String>> {
    let (Ok(method), Ok(uri)) = (body.0.method.parse(), body.0.uri.parse()) else {
        return Err(ApiError::invalid("Not a request for a file"));
    };
    Ok(Json(proxy::signer(&app.node, &method, &uri)?.id.clone()))
}
