//! New sandboxes: from a template, or from an image.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use http::StatusCode;
use ortet_api::{EgressOptions, NewColdSandbox, NewSandbox, Sandbox, SandboxOptions};
use ortet_node::{AttachedDrive, ColdStart, Create, IdempotencyKey, SandboxInfo};
use ortet_util::Digest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::options::{self, Generation};
use super::{AppState, Result, recipe, views};
use crate::error::ApiError;
use crate::extract::{Origin, RawBody, check_fields, error_in, parse_json};
use crate::keys::Caller;
use crate::{App, idempotency, limits};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox))
        .routes(routes!(create_sandbox_v1))
        .routes(routes!(create_cold_sandbox))
}

type Created = Result<(StatusCode, Json<Sandbox>)>;
type Start<T, F> = fn(App, Arc<str>, T, Option<IdempotencyKey>) -> F;

/// The hashes of a request's idempotency key and of the request itself.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Repeatable {
    /// A repeat of a request with this key gets the first one's sandboxes.
    #[param(rename = "Idempotency-Key", value_type = Option<String>, nullable = false)]
    key: Option<(Digest, Digest)>,
}

/// A request to create a sandbox.
struct Creation<T> {
    body: T,
    repeatable: Repeatable,
    origin: Origin,
}

impl<T: DeserializeOwned + Serialize + ToSchema> FromRequest<App> for Creation<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let Ok(origin) = Origin::from_request_parts(&mut head, app).await;
        let (key, uri) = (idempotency::key(&head.headers)?, head.uri.clone());
        let RawBody(bytes) = RawBody::from_request(Request::from_parts(head, body), app).await?;
        check_fields::<T>(&bytes)?;
        let body: T = parse_json(&bytes).map_err(|error| {
            let named = error_in::<EgressOptions>(&bytes);
            named.or_else(|| error_in::<SandboxOptions>(&bytes)).unwrap_or(error)
        })?;
        let fingerprint = || serde_json::to_vec(&(uri.path(), &body)).expect("it was just JSON");
        let key = key.map(|key| (key, Digest::of(fingerprint())));
        Ok(Self { body, repeatable: Repeatable { key }, origin })
    }
}

impl<T: Send + 'static> Creation<T> {
    async fn run<F>(self, app: App, team: Arc<str>, start: Start<T, F>) -> Created
    where
        F: Future<Output = Result<Arc<SandboxInfo>>> + Send + 'static,
    {
        let Self { body, repeatable, origin } = self;
        let idempotency_key = repeatable.key.map(idempotency::for_node);
        let earlier = idempotency::made_earlier(&app.node, &team, idempotency_key.as_ref())?;
        if let Some(child) = earlier.iter().flatten().next() {
            return Ok((StatusCode::CREATED, Json(views::sandbox(&app, &origin, &child.info))));
        }
        let (started, shared) =
            (Box::pin(start(app.clone(), team.clone(), body, idempotency_key)), app.clone());
        let work = async move { Ok(views::sandbox(&shared, &origin, &*started.await?)) };
        let sandbox = match repeatable.key {
            None => work.await,
            // A client that hangs up is about to ask again, so the work goes on without it.
            Some((key, request)) => {
                tokio::spawn(async move { app.creates.once(&team, key, request, work).await })
                    .await
                    .map_err(ApiError::internal)?
            }
        }?;
        Ok((StatusCode::CREATED, Json(sandbox)))
    }
}

async fn from_template(
    app: App,
    team: Arc<str>,
    body: NewSandbox,
    idempotency_key: Option<IdempotencyKey>,
    generation: Generation,
) -> Result<Arc<SandboxInfo>> {
    limits::reference("templateID", &body.template_id)?;
    let request = Create { idempotency_key, ..options::create(body.options, generation)? };
    let created = app.node.launcher.create(&team, &body.template_id, request).await;
    let created = created.map_err(|error| match error {
        // The SDKs ask for this template when they are given `mcp` and no other.
        ortet_node::Error::NotFound(_) if body.template_id == "mcp-gateway" => {
            let instead = "name a template of your own that has the program mcp-gateway";
            let refusal = ApiError::unsupported("E2B's MCP gateway", instead);
            // Another node may be building a template of this name, and a gateway looks for it.
            ApiError::new(StatusCode::NOT_FOUND, refusal.message).with_code("not_supported")
        }
        error => error.into(),
    })?;
    app.member.as_ref().inspect(|member| member.has_cached(&team, &body.template_id, None));
    Ok(created)
}

async fn from_images(
    app: App,
    team: Arc<str>,
    body: NewColdSandbox,
    idempotency_key: Option<IdempotencyKey>,
) -> Result<Arc<SandboxInfo>> {
    limits::reference("image", &body.image)?;
    let drive = |drive: ortet_api::AttachedDrive| {
        limits::reference("an attached drive's image", &drive.source.image)?;
        Ok(AttachedDrive {
            id: drive.drive_id,
            image: drive.source.image,
            credentials: recipe::credentials(drive.source.username, drive.source.password)?,
            read_only: drive.read_only.unwrap_or(true),
            mount_path: drive.mount_path,
        })
    };
    let images = ColdStart {
        image: body.image.clone(),
        credentials: recipe::credentials(body.username, body.password)?,
        disk_mib: body.disk_size_mb,
        drives: body.attached_drives.into_iter().flatten().map(drive).collect::<Result<_>>()?,
    };
    let request = Create { idempotency_key, ..options::create(body.options, Generation::V2)? };
    let created = app.node.launcher.create_cold(&team, images, request).await?;
    app.member.as_ref().inspect(|member| member.has_cached(&team, &body.image, None));
    Ok(created)
}

/// Create a sandbox. The reply waits for a template that is still building.
#[utoipa::path(post, path = "/v2/sandboxes", tag = "sandboxes", params(Repeatable),
    request_body = NewSandbox, responses((status = 201, description = "Running", body = Sandbox)))]
async fn create_sandbox(
    caller: Caller,
    State(app): AppState,
    new: Creation<NewSandbox>,
) -> Created {
    new.run(app, caller.team, |app, team, body, idempotency_key| {
        from_template(app, team, body, idempotency_key, Generation::V2)
    })
    .await
}

/// Create a sandbox, with the defaults of older clients.
#[utoipa::path(post, path = "/sandboxes", tag = "sandboxes", params(Repeatable),
    request_body = NewSandbox, responses((status = 201, description = "Running", body = Sandbox)))]
async fn create_sandbox_v1(
    caller: Caller,
    State(app): AppState,
    new: Creation<NewSandbox>,
) -> Created {
    new.run(app, caller.team, |app, team, body, idempotency_key| {
        from_template(app, team, body, idempotency_key, Generation::V1)
    })
    .await
}

/// Boot a sandbox straight from an image, leaving no template behind.
#[utoipa::path(post, path = "/sandboxes-cold", tag = "sandboxes", params(Repeatable),
    request_body = NewColdSandbox,
    responses((status = 201, description = "Running", body = Sandbox)))]
async fn create_cold_sandbox(
    caller: Caller,
    State(app): AppState,
    new: Creation<NewColdSandbox>,
) -> Created {
    new.run(app, caller.team, from_images).await
}
