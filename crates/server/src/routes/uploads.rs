//! Files for builds. The SDKs upload without their API key, so the URL itself is the permission.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use futures_util::StreamExt;
use http::StatusCode;
use jiff::Timestamp;
use ortet_api::FileUpload;
use ring::hmac;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::error::ApiError;
use crate::extract::{Origin, Own, Path, Query, chunks_of};
use crate::{App, secret};

/// The time in which an upload must begin. A client packs its files after it gets the URL.
const VALID_SECONDS: i64 = 3600;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_upload_url)).routes(routes!(upload_files))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Permit {
    team: String,
    template: String,
    expires: i64,
    signature: String,
}

fn sign(app: &App, team: &str, template: &str, hash: &str, expires: i64) -> String {
    let text = format!("{team:?}{template:?}{hash:?}{expires}");
    hex::encode(hmac::sign(&app.upload_key, text.as_bytes()))
}

/// Ask whether the team has uploaded some files, and where to upload them.
#[utoipa::path(get, path = "/templates/{templateID}/files/{hash}", tag = "builds",
    params(("templateID" = String, Path), ("hash" = String, Path, description = "64 hex digits")),
    responses((status = 201, description = "Where to upload", body = FileUpload)))]
async fn get_upload_url(
    Own { app, team, id: (template_id, hash) }: Own<(String, String)>,
    origin: Origin,
) -> Result<(StatusCode, Json<FileUpload>)> {
    let template = app.node.templates.get(&team, &template_id).await?.id;
    app.node.builds.keep_waiting(&template);
    // This also checks the hash's form. Like a team's name, it then needs no escaping.
    let present = app.node.uploads.find(&team, &hash)?.is_some();
    let expires = Timestamp::now().as_second() + VALID_SECONDS;
    let (server, signature) =
        (origin.url(&app.config), sign(&app, &team, &template, &hash, expires));
    let permit = format!("team={team}&template={template}&expires={expires}&signature={signature}");
    let url = format!("{server}/uploads/{hash}?{permit}");
    Ok((StatusCode::CREATED, Json(FileUpload { present, url: Some(url), headers: None })))
}

/// Upload a tar archive, gzipped or not, to a URL that the server gave.
#[utoipa::path(put, path = "/uploads/{hash}", tag = "builds", security(()),
    params(("hash" = String, Path), Permit),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "Stored")))]
async fn upload_files(
    State(app): AppState,
    Path(hash): Path<String>,
    permit: Result<Query<Permit>>,
    body: Body,
) -> Result<StatusCode> {
    let permit = permit.ok().filter(|Query(Permit { team, template, expires, signature })| {
        secret::same(signature, sign(&app, team, template, &hash, *expires))
            && *expires >= Timestamp::now().as_second()
    });
    let Some(Query(Permit { team, template, .. })) = permit else {
        return Err(ApiError::bad_upload_url());
    };
    let announced = app.node.uploads.check_size(&team, body.size_hint().lower());
    let client_failed = AtomicBool::new(false);
    let chunks = chunks_of(&app.config, body).inspect(|chunk| {
        client_failed.fetch_or(chunk.is_err(), Ordering::Relaxed);
        app.node.builds.keep_waiting(&template);
    });
    let stored = async {
        announced?;
        app.node.uploads.store(&team, &hash, chunks).await
    };
    match stored.await {
        Ok(()) => Ok(StatusCode::OK),
        Err(_) if client_failed.load(Ordering::Relaxed) => Err(ApiError::stalled(&app.config)),
        Err(error) => {
            // The other refusals may pass if the client tries again.
            if matches!(error, ortet_node::Error::TooLarge(_)) {
                app.node.builds.refuse_upload(&team, &template, &error.to_string()).await;
            }
            Err(error.into())
        }
    }
}
