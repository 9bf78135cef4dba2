//! E2B's lists of lifecycle events.

use axum::Json;
use axum::extract::State;
use http::{StatusCode, Uri};
use ortet_api::LifecycleEvent;
use ortet_node::records::LifecycleQuery;
use ortet_node::{LIFECYCLE_VERSION, LifecycleType, team_id};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{AppState, Result};
use crate::error::ApiError;
use crate::extract::{Own, parse_query};
use crate::keys::Caller;
use crate::{App, limits};

const DEFAULT_LIMIT: u32 = 10;
/// A gateway reads all the events that it skips.
const MAX_OFFSET: u32 = 100_000;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_team_events)).routes(routes!(list_sandbox_events))
}

/// `types` may be repeated, which serde's queries cannot express.
pub(crate) fn query_in(uri: &Uri) -> Result<LifecycleQuery> {
    let ortet_api::LifecycleQuery { offset, limit, order_asc } = parse_query(uri)?;
    let mut types = Vec::new();
    for (key, list) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        for name in super::paging::commas((key == "types").then_some(&*list)) {
            let named = LifecycleType::named(name)?;
            types.extend((!types.contains(&named)).then_some(named));
        }
    }
    Ok(LifecycleQuery {
        sandbox: None,
        types,
        oldest_first: order_asc == Some(true),
        offset: limits::within("offset", offset.unwrap_or(0), 0..=MAX_OFFSET)?,
        limit: limits::within("limit", limit.unwrap_or(DEFAULT_LIMIT), 1..=limits::PAGE)?,
    })
}

/// List the lifecycle events of the team's sandboxes, from the last 7 days.
#[utoipa::path(get, path = "/events/sandboxes", tag = "webhooks", params(ortet_api::LifecycleQuery,
        ("types" = Option<Vec<String>>, Query, description = "Only events of these types")),
    responses((status = 200, description = "A page", body = [LifecycleEvent])))]
async fn list_team_events(
    caller: Caller,
    State(app): AppState,
    uri: Uri,
) -> Result<Json<Vec<LifecycleEvent>>> {
    let events = app.node.webhooks.events(&caller.team, query_in(&uri)?).await?;
    Ok(Json(events.into_iter().map(view).collect()))
}

/// List the lifecycle events of one sandbox, which may have ended.
#[utoipa::path(get, path = "/events/sandboxes/{sandboxID}", tag = "webhooks",
    params(("sandboxID" = String, Path), ortet_api::LifecycleQuery,
        ("types" = Option<Vec<String>>, Query, description = "Only events of these types")),
    responses((status = 200, description = "A page", body = [LifecycleEvent])))]
async fn list_sandbox_events(own: Own, uri: Uri) -> Result<Json<Vec<LifecycleEvent>>> {
    let query = LifecycleQuery { sandbox: Some(own.id.clone()), ..query_in(&uri)? };
    let events = own.app.node.webhooks.events(&own.team, query).await?;
    if events.is_empty() && own.app.node.sandboxes.get(&own.team, &own.id).is_err() {
        latest(&own).await?.ok_or_else(|| no_sandbox(&own.id))?;
    }
    Ok(Json(events.into_iter().map(view).collect()))
}

/// A sandbox's last event on this node.
pub(super) async fn latest(own: &Own) -> Result<Option<ortet_node::LifecycleEvent>> {
    let query = LifecycleQuery { sandbox: Some(own.id.clone()), limit: 1, ..Default::default() };
    Ok(own.app.node.webhooks.events(&own.team, query).await?.pop())
}

pub(super) fn no_sandbox(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("sandbox {id:?} was not found"))
}

fn view(event: ortet_node::LifecycleEvent) -> LifecycleEvent {
    LifecycleEvent {
        id: event.id,
        version: LIFECYCLE_VERSION.into(),
        event_type: event.lifecycle_type.name().into(),
        timestamp: event.time,
        sandbox_execution_id: event.execution_id(),
        event_data: event.data,
        sandbox_id: event.sandbox_id,
        sandbox_template_id: event.template_id,
        sandbox_build_id: event.build_id,
        sandbox_team_id: team_id(&event.team),
        kind: event.kind.map(|kind| <&str>::from(kind).into()),
        blame: <&str>::from(event.blame).into(),
        detail: event.detail,
    }
}
