//! Histories, labels, and sandboxes that have ended.

mod views;

use axum::routing::get;
use axum::{Json, Router};
use ortet_api::{
    HistoryEntry, HistoryQuery, LabelUpdate, Labels, ListedSandbox, Order, SandboxQuery,
};
use ortet_history::{Reach, Shown, Timeline};
use ortet_node::{EndedQuery, LabelChange};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Result;
use super::paging::{Page, Paging, commas, metadata_pairs};
use crate::error::ApiError;
use crate::extract::{JsonBody, Own, Query, RawBody, parse_json};
use crate::{App, limits, metadata};

const PAGE: u32 = 200;
const LARGEST_PAGE: u32 = 1000;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_sandbox_history))
        .routes(routes!(get_snapshot_history))
        .routes(routes!(get_summary))
        .routes(routes!(label_sandbox))
        .routes(routes!(label_snapshot))
}

/// What a gateway asks, to find the node for a request about a history and to complete that request.
pub(super) fn cluster_routes() -> Router<App> {
    Router::new()
        .route("/cluster/sandboxes/{id}/reach", get(reach))
        .route("/cluster/snapshots/{id}/source", get(source))
}

async fn reach(Own { app, team, id }: Own) -> Result<Json<Reach>> {
    Ok(Json(app.node.histories.of_sandbox(&team, &id).await?.reach().clone()))
}

async fn source(Own { app, team, id }: Own) -> Result<Json<String>> {
    Ok(Json(app.node.histories.source_of(&team, &id).await?.sandbox))
}

/// Get what was done in a sandbox and, up to its fork, in its ancestors. It may have ended.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/history", tag = "history",
    params(("sandboxID" = String, Path), HistoryQuery),
    responses((status = 200, description = "A page", body = [HistoryEntry],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn get_sandbox_history(
    own: Own,
    Query(query): Query<HistoryQuery>,
    RawBody(body): RawBody,
) -> Result<Page<HistoryEntry>> {
    let timeline = own.app.node.histories.of_sandbox(&own.team, &own.id).await?;
    page(own, timeline, query, &body).await
}

/// Get the history of a snapshot's sandbox, up to the snapshot.
#[utoipa::path(get, path = "/snapshots/{snapshotID}/history", tag = "history",
    params(("snapshotID" = String, Path), HistoryQuery),
    responses((status = 200, description = "A page", body = [HistoryEntry],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn get_snapshot_history(
    own: Own,
    Query(query): Query<HistoryQuery>,
    RawBody(body): RawBody,
) -> Result<Page<HistoryEntry>> {
    limits::reference("snapshotID", &own.id)?;
    let timeline = own.app.node.histories.of_snapshot(&own.team, &own.id).await?;
    page(own, timeline, query, &body).await
}

/// The sandbox to compare with may be on another node. A gateway then sends its reach as `body`.
async fn page(
    Own { app, team, .. }: Own,
    timeline: Timeline,
    query: HistoryQuery,
    body: &[u8],
) -> Result<Page<HistoryEntry>> {
    let HistoryQuery { kind, inherited, apart_from, shared_with, order, next_token, limit } = query;
    let kinds = Vec::from_iter(commas(kind.as_deref()).map(str::to_owned));
    if let Some(unknown) = kinds.iter().find(|kind| !views::KINDS.contains(&kind.as_str())) {
        let known = views::KINDS.join(", ");
        return Err(ApiError::invalid(format!("kind: {unknown:.64} is none of {known}")));
    }
    if apart_from.is_some() && shared_with.is_some() {
        return Err(ApiError::invalid("Give apartFrom or sharedWith, and not both"));
    }
    let wants_shared = shared_with.is_some();
    let other: Option<Reach> = match apart_from.or(shared_with) {
        Some(_) if !body.is_empty() => Some(parse_json(body)?),
        Some(other) => Some(app.node.histories.of_sandbox(&team, &other).await?.reach().clone()),
        None => None,
    };
    let (own, secrets) = (timeline.sandbox().to_owned(), app.node.histories.secrets(&team).await);
    let is_wanted = move |Shown { sandbox, entry, .. }: &Shown| {
        let is_shared =
            |other: &Reach| other.get(sandbox).is_some_and(|until| entry.time <= *until);
        (kinds.is_empty() || kinds.iter().any(|kind| kind == views::kind(entry)))
            && (inherited != Some(false) || *sandbox == own)
            && other.as_ref().is_none_or(|other| is_shared(other) == wants_shared)
    };
    let cut = move || {
        let mut entries = timeline.entries();
        entries.retain(is_wanted);
        let paging = Paging { limit: limit.or(Some(PAGE)), next_token };
        let order = order.unwrap_or(Order::Asc);
        let page = paging.cut_within(LARGEST_PAGE, entries, order, |it| (it.entry.time, &it.id))?;
        // A copy, so that no recorder waits for this.
        let secrets = secrets.read().clone();
        Ok(page.map(|mut shown| {
            secrets.cover_entry(&mut shown.entry);
            views::entry(shown)
        }))
    };
    tokio::task::spawn_blocking(cut).await.map_err(ApiError::internal)?
}

/// Get a sandbox as a list shows it, also if it has ended.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/summary", tag = "history",
    params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandbox", body = ListedSandbox)))]
async fn get_summary(Own { app, team, id }: Own) -> Result<Json<ListedSandbox>> {
    Ok(Json(match app.node.table.peek(&id).filter(|info| info.team == *team) {
        Some(info) => super::views::listed(&app, &info),
        None => views::ended(&app, app.node.histories.ended(&team, &id).await?),
    }))
}

/// The ended sandboxes that could be on a page of `GET /v2/sandboxes`, and one more.
pub(super) async fn ended_for_page(
    app: &App,
    team: &str,
    query: &SandboxQuery,
    template_id: Option<String>,
) -> Result<Vec<ListedSandbox>> {
    let paging = Paging { limit: query.limit, next_token: query.next_token.clone() };
    let wanted = EndedQuery {
        labels: metadata_pairs(query.metadata.as_deref())?,
        template_id,
        started_after: query.started_after,
        is_descending: query.order != Some(Order::Asc),
        after: paging.after()?,
        limit: paging.size(limits::PAGE)? + 1,
    };
    let found = app.node.histories.list_ended(team, wanted).await?;
    Ok(found.into_iter().map(|ended| views::ended(app, ended)).collect())
}

fn change(LabelUpdate { metadata: values }: LabelUpdate) -> Result<LabelChange> {
    values.keys().try_for_each(|key| metadata::check_is_no_option(key))?;
    let check = |labels: &_| limits::metadata(labels).map_err(|refusal| refusal.message);
    Ok(LabelChange { values, check })
}

/// Set or remove labels of a sandbox, which may have ended.
#[utoipa::path(patch, path = "/sandboxes/{sandboxID}/metadata", tag = "history",
    params(("sandboxID" = String, Path)), request_body = LabelUpdate,
    responses((status = 200, description = "All its labels", body = Labels)))]
async fn label_sandbox(own: Own, JsonBody(body): JsonBody<LabelUpdate>) -> Result<Json<Labels>> {
    let metadata = own.app.node.histories.label(&own.team, &own.id, change(body)?).await?;
    Ok(Json(Labels { metadata }))
}

/// Set or remove labels of a snapshot.
#[utoipa::path(patch, path = "/snapshots/{snapshotID}/metadata", tag = "history",
    params(("snapshotID" = String, Path)), request_body = LabelUpdate,
    responses((status = 200, description = "All its labels", body = Labels)))]
async fn label_snapshot(own: Own, JsonBody(body): JsonBody<LabelUpdate>) -> Result<Json<Labels>> {
    limits::reference("snapshotID", &own.id)?;
    let metadata = own.app.node.templates.label_snapshot(&own.team, &own.id, change(body)?).await?;
    Ok(Json(Labels { metadata }))
}
