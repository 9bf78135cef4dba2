//! Secrets. No route returns a value.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use ortet_api::{NewSecret, Order, SecretInfo, SecretQuery, SecretUpdate, SecretsQuery};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::{AppState, Result};
use crate::App;
use crate::error::ApiError;
use crate::extract::{JsonBody, Own, Query};
use crate::keys::Caller;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(create_secret, list_secrets)).routes(routes!(
        get_secret,
        update_secret,
        delete_secret
    ))
}

/// Store a secret, which `network.rules` can add to a sandbox's requests.
#[utoipa::path(post, path = "/secrets", tag = "secrets", request_body = NewSecret,
    responses((status = 201, description = "Stored", body = SecretInfo)))]
async fn create_secret(
    caller: Caller,
    State(app): AppState,
    JsonBody(body): JsonBody<NewSecret>,
) -> Result<(StatusCode, Json<SecretInfo>)> {
    let NewSecret { name, value, metadata, randomized_placeholder } = body;
    let (metadata, is_randomized) =
        (metadata.unwrap_or_default(), randomized_placeholder.unwrap_or(false));
    let made = app.node.secrets.create(&caller.team, &name, &value, metadata, is_randomized).await;
    Ok((StatusCode::CREATED, Json(view(made.map_err(failed_write)?, true))))
}

/// List secrets, newest first, a page at a time.
#[utoipa::path(get, path = "/secrets", tag = "secrets", params(SecretsQuery),
    responses((status = 200, description = "A page", body = [SecretInfo],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn list_secrets(
    caller: Caller,
    State(app): AppState,
    Query(SecretsQuery { next_token, limit }): Query<SecretsQuery>,
) -> Result<Page<SecretInfo>> {
    let all = app.node.secrets.list(&caller.team).await?;
    let page = Paging { limit, next_token }.cut(all, Order::Desc, |it| (it.created_at, &it.id))?;
    Ok(page.map(|secret| view(secret, true)))
}

/// Describe a secret.
#[utoipa::path(get, path = "/secrets/{secretID}", tag = "secrets",
    params(("secretID" = String, Path, description = "Its id or its name"), SecretQuery),
    responses((status = 200, description = "The secret", body = SecretInfo)))]
async fn get_secret(
    Own { app, team, id }: Own,
    Query(query): Query<SecretQuery>,
) -> Result<Json<SecretInfo>> {
    let secret = app.node.secrets.get(&team, &id).await?;
    Ok(Json(view(secret, query.include_placeholder != Some(false))))
}

/// Give a secret a new value, which running sandboxes then use.
#[utoipa::path(post, path = "/secrets/{secretID}", tag = "secrets",
    params(("secretID" = String, Path, description = "Its id or its name")),
    request_body = SecretUpdate,
    responses((status = 200, description = "Stored", body = SecretInfo)))]
async fn update_secret(
    Own { app, team, id }: Own,
    JsonBody(SecretUpdate { value, metadata }): JsonBody<SecretUpdate>,
) -> Result<Json<SecretInfo>> {
    let updated = app.node.secrets.update(&team, &id, &value, metadata).await;
    Ok(Json(view(updated.map_err(failed_write)?, false)))
}

/// Delete a secret. Requests that need it fail from then on.
#[utoipa::path(delete, path = "/secrets/{secretID}", tag = "secrets",
    params(("secretID" = String, Path, description = "Its id or its name")),
    responses((status = 204, description = "Deleted")))]
async fn delete_secret(Own { app, team, id }: Own) -> Result<StatusCode> {
    app.node.secrets.delete(&team, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A write that got no answer from the repository may still have reached it.
pub(super) fn failed_write(error: ortet_node::Error) -> ApiError {
    match error {
        ortet_node::Error::RepositoryAway(_) => ApiError::from(error).may_have_run(),
        error => error.into(),
    }
}

fn view(secret: ortet_node::SecretInfo, with_placeholder: bool) -> SecretInfo {
    SecretInfo {
        secret_id: secret.id,
        name: secret.name,
        current_version: secret.version,
        metadata: secret.metadata,
        created_at: secret.created_at,
        updated_at: secret.updated_at,
        randomized_placeholder: secret.is_randomized,
        placeholder: with_placeholder.then_some(secret.placeholder),
    }
}
