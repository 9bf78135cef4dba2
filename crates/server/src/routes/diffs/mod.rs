//! Diffs, patches, and the files on sealed disks.

mod query;
mod views;

use std::path::PathBuf;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderMap, HeaderValue, Uri};
use ortet_api::{Diff, DiskListing, header};
use ortet_node::{DiffRequest, Download, PatchOptions};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::query::Parameters;
use super::{AppState, Result};
use crate::App;
use crate::cluster::LOAN;
use crate::error::ApiError;
use crate::extract::Own;
use crate::keys::Caller;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_diff))
        .routes(routes!(get_sandbox_diff))
        .routes(routes!(get_patch))
        .routes(routes!(list_disk_entries))
        .routes(routes!(get_disk_content))
}

/// List the files that differ between two states.
///
/// A state is a sandbox's id, or the name of a snapshot or template.
#[utoipa::path(get, path = "/diff", tag = "diffs",
    params(
        ("to" = String, Query, description = "The later state"),
        ("from" = Option<String>, Query, description = "The earlier state. By default, where the later one was forked or created"),
        ("path" = Option<Vec<String>>, Query, description = "Only these files and folders"),
        ("limit" = Option<u64>, Query, description = "List only this many changes")),
    responses((status = 200, description = "The changes", body = Diff)))]
async fn get_diff(
    Caller { team, .. }: Caller,
    State(app): AppState,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let query = Parameters::parse(&uri, &["to", "from", "path", "limit"])?;
    let limit = query.limit()?;
    diff(&app, &team, request(query.required_state("to")?, &query, &headers)?, limit).await
}

/// List the files that a sandbox has changed.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/diff", tag = "diffs",
    params(
        ("sandboxID" = String, Path),
        ("from" = Option<String>, Query, description = "The earlier state. By default, where the sandbox was forked or created"),
        ("path" = Option<Vec<String>>, Query, description = "Only these files and folders"),
        ("limit" = Option<u64>, Query, description = "List only this many changes")),
    responses((status = 200, description = "The changes", body = Diff)))]
async fn get_sandbox_diff(own: Own, uri: Uri, headers: HeaderMap) -> Result<Response> {
    let query = Parameters::parse(&uri, &["from", "path", "limit"])?;
    let limit = query.limit()?;
    if !ortet_node::is_sandbox_id(&own.id) {
        return Err(
            ortet_node::Error::NotFound(format!("sandbox {:?} was not found", own.id)).into()
        );
    }
    diff(&own.app, &own.team, request(own.id, &query, &headers)?, limit).await
}

/// Get the changes between two states as a patch that `git apply` takes.
#[utoipa::path(get, path = "/diff/patch", tag = "diffs",
    params(
        ("to" = String, Query, description = "The later state"),
        ("from" = Option<String>, Query, description = "The earlier state. By default, where the later one was forked or created"),
        ("path" = Option<Vec<String>>, Query, description = "Only these files and folders"),
        ("relative" = Option<String>, Query, description = "Only this folder, from which paths are then counted"),
        ("binary" = Option<bool>, Query, description = "False for a patch that is only to be read, without binary data")),
    responses((status = 200, description = "The patch", content_type = "application/octet-stream")))]
async fn get_patch(
    Caller { team, .. }: Caller,
    State(app): AppState,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let query = Parameters::parse(&uri, &["to", "from", "path", "relative", "binary"])?;
    let binary = query.parsed("binary", "true or false")?.unwrap_or(true);
    let options = PatchOptions { folder: query.path("relative")?.unwrap_or("/".into()), binary };
    let request = request(query.required_state("to")?, &query, &headers)?;
    Ok(attachment(Box::pin(app.node.diffs.patch(&team, request, options)).await?))
}

/// List a folder of a sandbox, snapshot or template, without starting it. No link is followed.
#[utoipa::path(get, path = "/disk/entries", tag = "diffs",
    params(
        ("of" = String, Query, description = "A sandbox's id, or the name of a snapshot or template"),
        ("path" = Option<String>, Query, description = "An absolute path. By default, the root"),
        ("limit" = Option<u64>, Query, description = "List only this many entries")),
    responses((status = 200, description = "What is at the path", body = DiskListing)))]
async fn list_disk_entries(
    Caller { team, .. }: Caller,
    State(app): AppState,
    uri: Uri,
) -> Result<Response> {
    let (state, path, limit) = file_query(&uri)?;
    let listed = Box::pin(app.node.diffs.list(&team, &state, &path, limit)).await?;
    long_json(move || Json(views::listing(listed)).into_response()).await
}

/// Read a regular file of a sandbox, snapshot or template, without starting it. No link is followed.
#[utoipa::path(get, path = "/disk/content", tag = "diffs",
    params(
        ("of" = String, Query, description = "A sandbox's id, or the name of a snapshot or template"),
        ("path" = String, Query, description = "An absolute path"),
        ("limit" = Option<u64>, Query, description = "Read only this many bytes")),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
async fn get_disk_content(
    Caller { team, .. }: Caller,
    State(app): AppState,
    uri: Uri,
) -> Result<Response> {
    let (state, path, limit) = file_query(&uri)?;
    Ok(attachment(Box::pin(app.node.diffs.content(&team, &state, &path, limit as u64)).await?))
}

fn file_query(uri: &Uri) -> Result<(String, PathBuf, usize)> {
    let query = Parameters::parse(uri, &["of", "path", "limit"])?;
    let limit = query.limit()?;
    Ok((query.required_state("of")?, query.path("path")?.unwrap_or("/".into()), limit))
}

fn request(to: String, query: &Parameters, headers: &HeaderMap) -> Result<DiffRequest> {
    let loan = headers.get(LOAN).and_then(|name| name.to_str().ok()).map(Into::into);
    Ok(DiffRequest { from: query.state("from")?, loan, to, paths: query.paths("path") })
}

async fn diff(app: &App, team: &str, request: DiffRequest, limit: usize) -> Result<Response> {
    let diff = Box::pin(app.node.diffs.diff(team, request)).await?;
    long_json(move || Json(views::diff(diff, limit)).into_response()).await
}

/// A million entries take seconds to write, which other requests must not wait for.
async fn long_json(write: impl FnOnce() -> Response + Send + 'static) -> Result<Response> {
    ortet_util::blocking(write).await.map_err(ApiError::internal)
}

/// A guest wrote these bytes, and the console has this origin. So no browser may show or run them.
fn attachment((Download { bytes, body }, is_whole): (Download, bool)) -> Response {
    let inert = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (CACHE_CONTROL, "no-store"),
    ];
    let mut response = (inert, Body::from_stream(body)).into_response();
    response.headers_mut().extend(bytes.map(|bytes| (CONTENT_LENGTH, HeaderValue::from(bytes))));
    if !is_whole {
        response.headers_mut().insert(header::FLUSHED, HeaderValue::from_static("false"));
    }
    response
}
