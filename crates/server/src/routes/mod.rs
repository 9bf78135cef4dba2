//! The control plane. Each handler is declared once, for both the router and the OpenAPI document,
//! whose summaries are the handlers' doc comments.

mod admin;
mod branching;
mod builds;
mod cluster;
mod create;
mod datasets;
mod diffs;
mod document;
mod egress;
pub(crate) mod events;
mod history;
mod inspect;
mod lifecycle;
mod options;
mod overview;
pub(crate) mod paging;
mod recipe;
mod recordings;
mod reports;
mod secrets;
mod services;
mod snapshots;
mod storage;
mod tags;
mod templates;
mod transfer;
mod uploads;
mod views;
mod volume_content;
mod volumes;
mod webhooks;

use axum::Router;
use axum::extract::State;
use http::{Method, StatusCode};
use utoipa_axum::router::OpenApiRouter;

pub use self::document::openapi_json;
pub(crate) use self::document::{get_openapi, openapi};
use crate::App;
use crate::error::ApiError;

type Result<T, E = ApiError> = std::result::Result<T, E>;
type AppState = State<App>;

fn documented() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .merge(admin::routes())
        .merge(branching::routes())
        .merge(builds::routes())
        .merge(create::routes())
        .merge(datasets::routes())
        .merge(diffs::routes())
        .merge(document::routes())
        .merge(history::routes())
        .merge(events::routes())
        .merge(inspect::routes())
        .merge(lifecycle::routes())
        .merge(overview::routes())
        .merge(recordings::routes())
        .merge(reports::routes())
        .merge(secrets::routes())
        .merge(services::routes())
        .merge(snapshots::routes())
        .merge(storage::routes())
        .merge(tags::routes())
        .merge(templates::routes())
        .merge(transfer::routes())
        .merge(uploads::routes())
        .merge(webhooks::routes())
        .merge(volume_content::routes())
        .merge(volumes::routes())
}

pub(crate) fn no_route() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "No such route; GET /openapi.json lists them")
}

pub(crate) fn router(app: App) -> Router {
    let once = axum::middleware::from_fn_with_state(app.clone(), crate::idempotency::answer_once);
    let mut router = Router::from(documented()).route_layer(once);
    if app.member.is_some() {
        router = router.merge(cluster::routes()).merge(history::cluster_routes());
    }
    router
        .fallback(|| async { no_route() })
        .method_not_allowed_fallback(|method: Method| async move {
            let message = format!("This route does not take {method}; see the Allow header");
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .with_state(app)
}
