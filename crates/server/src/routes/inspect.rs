//! Looking at sandboxes.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ortet_api::{
    ListedSandbox, LogsQuery, MetricsQuery, NetworkDenials, Order, SandboxConnections,
    SandboxDetail, SandboxEvent, SandboxLogs, SandboxMetric, SandboxQuery, SandboxState,
};
use ortet_node::SandboxInfo;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::paging::{Page, Paging, metadata_pairs, variants};
use super::{AppState, Result, views};
use crate::error::ApiError;
use crate::extract::{Origin, Own, Query};
use crate::keys::Caller;
use crate::{App, limits};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_sandboxes))
        .routes(routes!(list_running_sandboxes))
        .routes(routes!(get_sandbox))
        .routes(routes!(get_metrics))
        .routes(routes!(get_logs))
        .routes(routes!(get_events))
        .routes(routes!(get_connections))
}

/// A deleted template's sandboxes can still be found by its id.
async fn template_id(app: &App, team: &str, query: &SandboxQuery) -> Option<String> {
    let reference = query.template.as_ref()?;
    app.node.templates.id_of(team, reference).await.or(Some(reference.clone()))
}

fn wants_ended(query: &SandboxQuery) -> Result<bool> {
    Ok(variants("state", query.state.as_deref())?.contains(&SandboxState::Ended))
}

async fn matching(app: &App, team: &str, query: &SandboxQuery) -> Result<Vec<Arc<SandboxInfo>>> {
    let pairs = metadata_pairs(query.metadata.as_deref())?;
    let states: Vec<SandboxState> = variants("state", query.state.as_deref())?;
    let template = template_id(app, team, query).await;
    let mut sandboxes = app.node.table.of_team(team);
    sandboxes.retain(|sandbox| {
        (states.is_empty() || states.contains(&views::state(sandbox)))
            && template.as_ref().is_none_or(|id| *id == sandbox.template_id)
            && query.started_after.is_none_or(|time| sandbox.started_at >= time)
            && pairs.iter().all(|(key, value)| sandbox.settings.metadata.get(key) == Some(value))
    });
    Ok(sandboxes)
}

/// List sandboxes, a page at a time.
#[utoipa::path(get, path = "/v2/sandboxes", tag = "sandboxes", params(SandboxQuery),
    responses((status = 200, description = "A page", body = [ListedSandbox],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn list_sandboxes(
    caller: Caller,
    State(app): AppState,
    Query(query): Query<SandboxQuery>,
) -> Result<Page<ListedSandbox>> {
    let sandboxes = matching(&app, &caller.team, &query).await?;
    let paging = Paging { limit: query.limit, next_token: query.next_token.clone() };
    let order = query.order.unwrap_or(Order::Desc);
    let page = paging.cut(sandboxes, order, |sandbox| (sandbox.started_at, &sandbox.id))?;
    let page = page.map(|sandbox| views::listed(&app, &sandbox));
    if !wants_ended(&query)? {
        return Ok(page);
    }
    let template = template_id(&app, &caller.team, &query).await;
    let mut all = super::history::ended_for_page(&app, &caller.team, &query, template).await?;
    // One may have ended since it was listed above.
    all.retain(|ended| page.items.iter().all(|it| it.sandbox_id != ended.sandbox_id));
    all.extend(page.items);
    let token = page.next_token.as_deref().into_iter();
    paging.merge(all, order, |sandbox| (sandbox.started_at, &sandbox.sandbox_id), token)
}

/// List every running sandbox, newest first.
#[utoipa::path(get, path = "/sandboxes", tag = "sandboxes",
    params(("metadata" = Option<String>, Query, description = "As on GET /v2/sandboxes")),
    responses((status = 200, description = "The sandboxes", body = [ListedSandbox])))]
async fn list_running_sandboxes(
    caller: Caller,
    State(app): AppState,
    Query(mut query): Query<SandboxQuery>,
) -> Result<Json<Vec<ListedSandbox>>> {
    query.state.get_or_insert_with(|| "running".to_owned());
    if wants_ended(&query)? {
        return Err(ApiError::invalid("state: only GET /v2/sandboxes lists ended sandboxes"));
    }
    let mut sandboxes = matching(&app, &caller.team, &query).await?;
    sandboxes.sort_unstable_by_key(|sandbox| std::cmp::Reverse(sandbox.started_at));
    Ok(Json(sandboxes.iter().map(|sandbox| views::listed(&app, sandbox)).collect()))
}

/// Get a sandbox, running or paused.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}", tag = "sandboxes",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox", body = SandboxDetail)))]
async fn get_sandbox(Own { app, team, id }: Own, origin: Origin) -> Result<Json<SandboxDetail>> {
    // The counts are an extra, and their absence must not hide the sandbox.
    let denials = app.node.sandboxes.denials(&team, &id).await.ok().flatten();
    let network_denials = denials
        .map(|denials| NetworkDenials { packets: denials.packets, lookups: denials.lookups });
    let detail = views::detail(&app, &origin, &*app.node.sandboxes.get(&team, &id)?);
    Ok(Json(SandboxDetail { network_denials, ..detail }))
}

/// Get samples of a sandbox's use of CPU, RAM and disk.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/metrics", tag = "sandboxes",
    params(("sandboxID" = String, Path), MetricsQuery),
    responses((status = 200, description = "Oldest first", body = [SandboxMetric])))]
async fn get_metrics(
    own: Own,
    Query(query): Query<MetricsQuery>,
) -> Result<Json<Vec<SandboxMetric>>> {
    let range = query.start.unwrap_or(i64::MIN)..=query.end.unwrap_or(i64::MAX);
    let samples =
        own.app.node.sandboxes.metrics(&own.team, &own.id).await?.into_iter().map(views::metric);
    Ok(Json(samples.filter(|sample| range.contains(&sample.timestamp_unix)).collect()))
}

/// Get a sandbox's events in the form of E2B's logs.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/logs", tag = "sandboxes",
    params(("sandboxID" = String, Path), LogsQuery),
    responses((status = 200, description = "Oldest first", body = SandboxLogs)))]
async fn get_logs(own: Own, Query(query): Query<LogsQuery>) -> Result<Json<SandboxLogs>> {
    let limit = query.limit.unwrap_or(limits::LOG_ENTRIES).min(limits::LOG_ENTRIES);
    let events = own.app.node.sandboxes.events(&own.team, &own.id).await?.into_iter();
    let events = events.filter(|event| Some(event.time.as_millisecond()) >= query.start);
    let (logs, log_entries) = events.take(limit as usize).map(views::log).unzip();
    Ok(Json(SandboxLogs { logs, log_entries }))
}

/// Get what has happened to a sandbox, and whose doing it was. Works for a day after it has ended.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/events", tag = "sandboxes",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "Oldest first", body = [SandboxEvent])))]
async fn get_events(own: Own) -> Result<Json<Vec<SandboxEvent>>> {
    let events = own.app.node.sandboxes.events(&own.team, &own.id).await?;
    Ok(Json(events.into_iter().map(views::event).collect()))
}

/// Get where a sandbox has connected, and what it has been refused.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/connections", tag = "sandboxes",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The log", body = SandboxConnections)))]
async fn get_connections(own: Own) -> Result<Json<SandboxConnections>> {
    let log = own.app.node.sandboxes.connections(&own.team, &own.id)?;
    Ok(Json(super::egress::connections(&log)))
}
