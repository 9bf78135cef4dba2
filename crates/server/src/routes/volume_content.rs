//! The files in a volume. These routes take the volume's token, and no API key.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequestParts, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use jiff::Timestamp;
use ortet_api::{VolumeEntry, VolumeEntryType, VolumeEntryUpdate};
use ortet_volumes::{Entry, Kind, Permissions, Volume};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::App;
use crate::error::ApiError;
use crate::extract::{JsonBody, Path, Query, bearer, chunks_of};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_volume_entry, update_volume_entry, delete_volume_entry))
        .routes(routes!(list_volume_folder, make_volume_folder))
        .routes(routes!(read_volume_file, write_volume_file))
}

/// The volume that a request names, and has a token for.
struct Unlocked(Arc<Volume>);

impl FromRequestParts<App> for Unlocked {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let refusal = || {
            let message = "The volume's token is missing, wrong or over a day old; Volume.connect or \
                           GET /volumes/{volumeID} gives a new one";
            ApiError::new(StatusCode::UNAUTHORIZED, message)
        };
        let Path(id) = Path::from_request_parts(parts, app).await?;
        let token = parts.headers.get(AUTHORIZATION).and_then(bearer).ok_or_else(refusal)?;
        let token = String::from_utf8_lossy(token).into_owned();
        app.node.volumes.unlock(id, token).await?.map(Self).ok_or_else(refusal)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct At {
    /// From the volume's top.
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// From the volume's top.
    path: String,
    /// How many levels to list: 1, which is the default, to 10.
    depth: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct NewEntry {
    /// From the volume's top.
    path: String,
    /// Its owner; by default root.
    uid: Option<u32>,
    /// Its group; by default root's.
    gid: Option<u32>,
    /// Its permission bits, in decimal. By default, everyone may read and write it.
    mode: Option<u32>,
    /// Make the folders above it, and replace a file or accept a folder that exists.
    force: Option<bool>,
}

impl NewEntry {
    fn permissions(&self) -> Permissions {
        Permissions { uid: self.uid, gid: self.gid, mode: self.mode }
    }
}

fn view(Entry { path, kind, metadata }: Entry) -> VolumeEntry {
    // A guest can set any time, and clients cannot read one before the year 1.
    let time = |seconds: i64, nanoseconds: i64| {
        Timestamp::new(seconds.max(0), nanoseconds.try_into().unwrap_or(0))
            .unwrap_or(Timestamp::MAX)
    };
    let (kind, target) = match kind {
        Kind::File => (VolumeEntryType::File, None),
        Kind::Folder => (VolumeEntryType::Directory, None),
        Kind::Link(target) => (VolumeEntryType::Symlink, Some(target)),
        Kind::Other => (VolumeEntryType::Unknown, None),
    };
    VolumeEntry {
        name: path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/").into(),
        kind,
        path,
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        atime: time(metadata.atime(), metadata.atime_nsec()),
        mtime: time(metadata.mtime(), metadata.mtime_nsec()),
        ctime: time(metadata.ctime(), metadata.ctime_nsec()),
        target,
    }
}

/// Describe a file, a folder or a link in a volume.
#[utoipa::path(get, path = "/volumecontent/{volumeID}/path", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), At),
    responses((status = 200, description = "The entry", body = VolumeEntry)))]
async fn get_volume_entry(
    Unlocked(volume): Unlocked,
    Query(at): Query<At>,
) -> Result<Json<VolumeEntry>> {
    Ok(Json(view(volume.update(&at.path, Permissions::default()).await?)))
}

/// Change the owner or the mode of an entry in a volume.
#[utoipa::path(patch, path = "/volumecontent/{volumeID}/path", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), At),
    request_body = VolumeEntryUpdate,
    responses((status = 200, description = "The entry", body = VolumeEntry)))]
async fn update_volume_entry(
    Unlocked(volume): Unlocked,
    Query(at): Query<At>,
    JsonBody(VolumeEntryUpdate { uid, gid, mode }): JsonBody<VolumeEntryUpdate>,
) -> Result<Json<VolumeEntry>> {
    Ok(Json(view(volume.update(&at.path, Permissions { uid, gid, mode }).await?)))
}

/// Delete a file in a volume, or a folder with all that is in it.
#[utoipa::path(delete, path = "/volumecontent/{volumeID}/path", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), At),
    responses((status = 204, description = "Deleted")))]
async fn delete_volume_entry(
    Unlocked(volume): Unlocked,
    Query(at): Query<At>,
) -> Result<StatusCode> {
    volume.remove(&at.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a folder in a volume.
#[utoipa::path(get, path = "/volumecontent/{volumeID}/dir", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), Listing),
    responses((status = 200, description = "Its entries, by path", body = [VolumeEntry])))]
async fn list_volume_folder(
    Unlocked(volume): Unlocked,
    Query(Listing { path, depth }): Query<Listing>,
) -> Result<Json<Vec<VolumeEntry>>> {
    Ok(Json(volume.list(&path, depth.unwrap_or(1)).await?.into_iter().map(view).collect()))
}

/// Make a folder in a volume.
#[utoipa::path(post, path = "/volumecontent/{volumeID}/dir", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), NewEntry),
    responses((status = 201, description = "The folder", body = VolumeEntry)))]
async fn make_volume_folder(
    Unlocked(volume): Unlocked,
    Query(new): Query<NewEntry>,
) -> Result<(StatusCode, Json<VolumeEntry>)> {
    let made = volume.make_folder(&new.path, new.permissions(), new.force == Some(true)).await?;
    Ok((StatusCode::CREATED, Json(view(made))))
}

/// Download a file from a volume.
#[utoipa::path(get, path = "/volumecontent/{volumeID}/file", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), At),
    responses((status = 200, description = "Its bytes", content_type = "application/octet-stream")))]
async fn read_volume_file(Unlocked(volume): Unlocked, Query(at): Query<At>) -> Result<Response> {
    let (size, chunks) = volume.read(&at.path).await?;
    let kind = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((kind, [(CONTENT_LENGTH, size)], Body::from_stream(chunks)).into_response())
}

/// Upload a file to a volume. It appears whole, or not at all.
#[utoipa::path(put, path = "/volumecontent/{volumeID}/file", tag = "volumes",
    security(("volumeToken" = [])), params(("volumeID" = String, Path), NewEntry),
    request_body(content_type = "application/octet-stream"),
    responses((status = 201, description = "The file", body = VolumeEntry)))]
async fn write_volume_file(
    Unlocked(volume): Unlocked,
    State(app): AppState,
    Query(new): Query<NewEntry>,
    body: Body,
) -> Result<(StatusCode, Json<VolumeEntry>)> {
    let chunks = chunks_of(&app.config, body);
    let made = volume.write(&new.path, new.permissions(), new.force == Some(true), chunks).await?;
    Ok((StatusCode::CREATED, Json(view(made))))
}
