//! Volumes. Their files have [routes of their own](super::volume_content).

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use ortet_api::{NewVolume, Volume, VolumeAndToken, VolumeMount};
use ortet_node::VolumeRequest;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::extract::{JsonBody, Origin, Own};
use crate::keys::Caller;
use crate::{App, Config};

/// No name under `.invalid` resolves, and this one says what to do in the client's error.
const NO_DOMAIN: &str = "set-e2b-volume-api-url.invalid";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_volume, list_volumes))
        .routes(routes!(get_volume, delete_volume))
}

pub(super) fn requests(mounts: Vec<VolumeMount>) -> Vec<VolumeRequest> {
    mounts.into_iter().map(|VolumeMount { name, path }| VolumeRequest { name, path }).collect()
}

pub(super) fn shown(mounts: &[ortet_node::VolumeMount]) -> Vec<VolumeMount> {
    mounts.iter().map(|it| VolumeMount { name: it.name.clone(), path: it.path.clone() }).collect()
}

/// A client that got no domain could send its token and its files to E2B's service.
fn domain(origin: &Origin, config: &Config) -> String {
    let from_url = || {
        let url = origin.url(config);
        Some(url.split_once("://")?.1.strip_prefix("api.")?.to_owned())
    };
    origin.domain(config).or_else(from_url).unwrap_or_else(|| NO_DOMAIN.into())
}

fn view(app: &App, origin: &Origin, volume: &ortet_volumes::Volume) -> Json<VolumeAndToken> {
    Json(VolumeAndToken {
        volume: Volume { volume_id: volume.id().into(), name: volume.name().into() },
        token: volume.token(),
        domain: domain(origin, &app.config),
    })
}

/// Create an empty volume, which sandboxes mount by its name.
#[utoipa::path(post, path = "/volumes", tag = "volumes", request_body = NewVolume,
    responses((status = 201, description = "Created", body = VolumeAndToken)))]
async fn create_volume(
    caller: Caller,
    State(app): AppState,
    origin: Origin,
    JsonBody(NewVolume { name }): JsonBody<NewVolume>,
) -> Result<(StatusCode, Json<VolumeAndToken>)> {
    let volume = app.node.volumes.create(&caller.team, name).await?;
    Ok((StatusCode::CREATED, view(&app, &origin, &volume)))
}

/// List the team's volumes, by name.
#[utoipa::path(get, path = "/volumes", tag = "volumes",
    responses((status = 200, description = "All of them", body = [Volume])))]
async fn list_volumes(caller: Caller, State(app): AppState) -> Result<Json<Vec<Volume>>> {
    let all = app.node.volumes.list(&caller.team).await?;
    Ok(Json(all.into_iter().map(|(name, volume_id)| Volume { volume_id, name }).collect()))
}

/// Describe a volume, with a new token for its files.
#[utoipa::path(get, path = "/volumes/{volumeID}", tag = "volumes",
    params(("volumeID" = String, Path)),
    responses((status = 200, description = "The volume", body = VolumeAndToken)))]
async fn get_volume(Own { app, team, id }: Own, origin: Origin) -> Result<Json<VolumeAndToken>> {
    Ok(view(&app, &origin, &app.node.volumes.get(&team, id).await?))
}

/// Delete a volume and its files. Sandboxes that mount it then find an empty, read-only folder.
#[utoipa::path(delete, path = "/volumes/{volumeID}", tag = "volumes",
    params(("volumeID" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_volume(Own { app, team, id }: Own) -> Result<StatusCode> {
    app.node.volumes.delete(&team, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use http::uri::Authority;

    use super::*;

    #[test]
    fn every_client_gets_a_domain_that_is_ours_or_nobodys() {
        let domain =
            |host| domain(&Origin::Host(Some(Authority::from_static(host))), &Config::default());
        assert_eq!(domain("127.0.0.1:8000"), "localhost:8000");
        assert_eq!(domain("api.example.test"), "example.test");
        assert_eq!(domain("10.0.0.1:8000"), NO_DOMAIN);
    }
}
