//! E2B's further views of logs, metrics and runs.

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use jiff::Timestamp;
use ortet_api::{
    BuildLogPage, LatestMetrics, LatestMetricsQuery, LogLevel, LogWindow, LogsDirection,
    SandboxLogPage, SandboxRun,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use uuid::Uuid;

use super::paging::commas;
use super::{AppState, Result, builds, events, views};
use crate::extract::{Origin, Own, Query};
use crate::keys::Caller;
use crate::{App, limits};

/// How many entries of a build's log E2B gives by default.
const BUILD_LOG_PAGE: u32 = 100;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_log_page))
        .routes(routes!(get_build_log_page))
        .routes(routes!(get_latest_metrics))
        .routes(routes!(get_latest_run))
}

/// The part of `log`, which is oldest first, that a query asks for.
fn part_of<T>(
    mut log: Vec<T>,
    LogWindow { cursor, limit, direction, level, search }: LogWindow,
    facts: fn(&T) -> (Timestamp, LogLevel, &str),
) -> Vec<T> {
    let mut times = cursor.unwrap_or(i64::MIN)..=i64::MAX;
    if direction == Some(LogsDirection::Backward) {
        times = i64::MIN..=cursor.unwrap_or(i64::MAX);
        log.reverse();
    }
    let search = search.unwrap_or_default();
    log.retain(|entry| {
        let (time, own_level, message) = facts(entry);
        times.contains(&time.as_millisecond())
            && Some(own_level) >= level
            && message.contains(&search)
    });
    log.truncate(limit.unwrap_or(u32::MAX).min(limits::LOG_ENTRIES) as usize);
    log
}

/// Get some of a sandbox's events in the form of E2B's logs.
#[utoipa::path(get, path = "/v2/sandboxes/{sandboxID}/logs", tag = "sandboxes",
    params(("sandboxID" = String, Path), LogWindow),
    responses((status = 200, description = "The entries", body = SandboxLogPage)))]
async fn get_log_page(own: Own, Query(window): Query<LogWindow>) -> Result<Json<SandboxLogPage>> {
    let events = own.app.node.sandboxes.events(&own.team, &own.id).await?;
    let log = events.into_iter().map(|event| views::log(event).1).collect();
    Ok(Json(SandboxLogPage {
        logs: part_of(log, window, |it| (it.timestamp, it.level, &it.message)),
    }))
}

/// Get a part of a build's log, by time. The default `limit` is 100.
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/logs", tag = "builds",
    params(("templateID" = String, Path), ("buildID" = Uuid, Path), LogWindow),
    responses((status = 200, description = "The entries", body = BuildLogPage)))]
async fn get_build_log_page(
    Own { app, team, id: (template_id, build_id) }: Own<(String, Uuid)>,
    Query(mut window): Query<LogWindow>,
) -> Result<Json<BuildLogPage>> {
    window.limit.get_or_insert(BUILD_LOG_PAGE);
    let found = app.node.builds.build_status(&team, &template_id, build_id, 0, usize::MAX).await?;
    let log = found.log.into_iter().map(builds::log_entry).collect();
    Ok(Json(BuildLogPage {
        logs: part_of(log, window, |it| (it.timestamp, it.level, &it.message)),
    }))
}

/// Get the latest sample of several running sandboxes' use of CPU, RAM and disk.
#[utoipa::path(get, path = "/sandboxes/metrics", tag = "sandboxes", params(LatestMetricsQuery),
    responses((status = 200, description = "The samples", body = LatestMetrics)))]
async fn get_latest_metrics(
    Caller { team, .. }: Caller,
    State(app): AppState,
    Query(query): Query<LatestMetricsQuery>,
) -> Result<Json<LatestMetrics>> {
    let ids: Vec<_> = commas(Some(&query.sandbox_ids)).map(str::to_owned).collect();
    limits::at_most("sandbox_ids", "ids", ids.len(), limits::PAGE as usize)?;
    let (sandboxes, team) = (&app.node.sandboxes, &*team);
    let latest = |id: String| async move {
        sandboxes.get(team, &id).ok().filter(|info| !info.is_at_rest())?;
        let sample = sandboxes.metrics(team, &id).await.ok()?.pop()?;
        Some((id, views::metric(sample)))
    };
    let found = join_all(ids.into_iter().map(latest)).await;
    Ok(Json(LatestMetrics { sandboxes: found.into_iter().flatten().collect() }))
}

/// Get a sandbox's latest run. This works for as long as its lifecycle events are kept.
#[utoipa::path(get, path = "/unstable/sandboxes/{sandboxID}/record", tag = "sandboxes",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The run", body = SandboxRun)))]
async fn get_latest_run(own: Own, origin: Origin) -> Result<Json<SandboxRun>> {
    let (sandboxes, last_event) = (&own.app.node.sandboxes, events::latest(&own).await?);
    let events_retention_expired = last_event.is_none();
    let (template_id, alias, size, disk_size_mb, started_at, stopped_at) =
        match (sandboxes.get(&own.team, &own.id), last_event) {
            (Ok(it), _) => {
                let stopped_at = it.is_at_rest().then_some(it.end_at);
                let (template_id, alias) = (it.template_id.clone(), it.alias.clone());
                (template_id, alias, it.size, it.disk_mib, it.started_at, stopped_at)
            }
            (_, Some(it)) => {
                let stopped_at = it.stopped_at.or(Some(it.time));
                (it.template_id, it.alias, it.size, it.disk_mib, it.started_at, stopped_at)
            }
            (_, None) => return Err(events::no_sandbox(&own.id)),
        };
    let log = sandboxes.events(&own.team, &own.id).await;
    Ok(Json(SandboxRun {
        sandbox_id: own.id.clone(),
        template_id,
        alias,
        started_at,
        stopped_at,
        domain: origin.domain(&own.app.config),
        cpu_count: size.vcpus,
        memory_mb: size.memory_mib,
        disk_size_mb,
        retention_expired: matches!(log, Err(ortet_node::Error::NotFound(_))),
        events_retention_expired,
    }))
}
