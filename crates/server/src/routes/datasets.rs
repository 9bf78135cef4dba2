//! Datasets. A version is made by a build, so the routes of builds upload its files and start it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use ortet_api::{CreatedBuild, Dataset, DatasetMount, NewDataset};
use ortet_image::{DatasetSource, Recipe};
use ortet_node::{DatasetInfo, MAX_DATASETS, NewBuild};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result, options};
use crate::error::ApiError;
use crate::extract::{JsonBody, Own};
use crate::keys::Caller;
use crate::{App, limits, metadata};

/// E2B's `user`, which the default template's commands run as.
const DEFAULT_OWNER: &str = "1000";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_datasets, create_dataset))
        .routes(routes!(delete_dataset))
}

/// Ask for a version of a dataset. Start the build that this gives with `files`, `pull` or `archive`.
#[utoipa::path(post, path = "/datasets", tag = "datasets", request_body = NewDataset,
    responses((status = 202, description = "Waiting; the build's id is the version", body = CreatedBuild)))]
async fn create_dataset(
    caller: Caller,
    State(app): AppState,
    JsonBody(NewDataset { name, min_free_disk_mb, runtime }): JsonBody<NewDataset>,
) -> Result<(StatusCode, Json<CreatedBuild>)> {
    limits::reference("name", &name)?;
    let runtime = runtime.map(options::runtime);
    let new =
        NewBuild { name, min_free_disk_mib: min_free_disk_mb, runtime, ..NewBuild::default() };
    let (template, build) = app.node.builds.new_dataset(&caller.team, new).await?;
    let (template_id, build_id, tags) = (template.id, build.id, build.tags);
    let created = CreatedBuild { template_id, build_id, tags, ..CreatedBuild::default() };
    Ok((StatusCode::ACCEPTED, Json(created)))
}

/// List every version of the team's datasets, by name, and each one's newest first.
#[utoipa::path(get, path = "/datasets", tag = "datasets",
    responses((status = 200, description = "All of them", body = [Dataset])))]
async fn list_datasets(caller: Caller, State(app): AppState) -> Result<Json<Vec<Dataset>>> {
    let view = |DatasetInfo { name, version, tags, created_at, stored_bytes: bytes }| Dataset {
        name,
        version,
        tags,
        created_at,
        bytes,
    };
    Ok(Json(app.node.templates.datasets(&caller.team).await?.into_iter().map(view).collect()))
}

/// Delete a dataset, or as `name:tag` or `name:version` one version. Sandboxes keep their mounts.
#[utoipa::path(delete, path = "/datasets/{name}", tag = "datasets",
    params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_dataset(Own { app, team, id: name }: Own) -> Result<StatusCode> {
    app.node.templates.delete_dataset(&team, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The recipe for the files of the upload at `path`.
pub(super) fn recipe(path: PathBuf, owner: Option<&str>) -> Result<Recipe> {
    let owner = owner.unwrap_or(DEFAULT_OWNER);
    let (uid, gid) = owner.split_once(':').unwrap_or((owner, owner));
    // The highest number is no id, and means "unchanged".
    let id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
    let owner = id(uid).zip(id(gid));
    let owner = owner.ok_or_else(|| ApiError::invalid("files.owner must be UID or UID:GID"))?;
    Ok(Recipe::Dataset(DatasetSource::Files { path, owner }))
}

/// As text, these are separated by commas.
#[derive(PartialEq)]
struct Mounts(Vec<DatasetMount>);

impl FromStr for Mounts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Mounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.200}", Vec::from_iter(self.0.iter().map(ToString::to_string)).join(","))
    }
}

/// The datasets that a create names, in its field or in its metadata.
pub(super) fn given(
    field: Option<Vec<DatasetMount>>,
    labels: &BTreeMap<String, String>,
) -> Result<Vec<ortet_node::DatasetMount>> {
    let field = field.filter(|mounts| !mounts.is_empty()).map(Mounts);
    let mounts = metadata::option(Some(labels), metadata::DATASETS, field)?;
    let mounts = mounts.map_or_else(Vec::new, |Mounts(mounts)| mounts);
    limits::at_most("datasets", "entries", mounts.len(), MAX_DATASETS)?;
    let convert = |DatasetMount { name: reference, path, writable }| {
        limits::at_most("a dataset's path", "bytes", path.len(), limits::PATH_BYTES)?;
        Ok(ortet_node::DatasetMount { reference, path, writable })
    };
    mounts.into_iter().map(convert).collect()
}

/// Refuses the key among a fork's labels, where it would do nothing.
pub(super) fn check_not_given(labels: Option<&BTreeMap<String, String>>) -> Result<()> {
    match labels.is_some_and(|labels| labels.contains_key(metadata::DATASETS)) {
        true => Err(ApiError::invalid(format!(
            "a fork has its parent's datasets and no others, so leave out {}",
            metadata::DATASETS
        ))),
        false => Ok(()),
    }
}
