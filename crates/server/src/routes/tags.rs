//! E2B's views of the tags that name a ready build. ortet keeps no history of a tag, so each has
//! one assignment.

use axum::Json;
use jiff::Timestamp;
use ortet_api::{
    Order, TagAssignment, TagAssignments, TagCount, TagExists, TagGroup, TagGroups, TagGroupsQuery,
    TagOrder, TagQuery,
};
use ortet_node::{BuildState, Templates};
use ortet_util::Digest;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Result;
use super::paging::Paging;
use crate::extract::{Own, Query};
use crate::{App, limits};

const DEFAULT_PAGE: u32 = 25;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(count_tags))
        .routes(routes!(check_tag))
        .routes(routes!(list_tag_groups))
        .routes(routes!(list_tag_assignments))
}

async fn ready_tags(app: &App, team: &str, template: &str) -> Result<Vec<(String, TagAssignment)>> {
    let template = app.node.templates.get(team, template).await?;
    let mut tags = Vec::new();
    for build in template.builds.iter().filter(|build| build.state == BuildState::Ready) {
        for tag in &build.tags {
            let hash = Digest::of(format!("{} {tag}", build.id));
            let id = uuid::Builder::from_random_bytes(std::array::from_fn(|index| hash.0[index]));
            let assignment = TagAssignment {
                assignment_id: id.into_uuid(),
                build_id: build.id,
                assigned_at: build.created_at,
                build_created_at: build.created_at,
                build_finished_at: build.updated_at,
            };
            tags.push((tag.clone(), assignment));
        }
    }
    Ok(tags)
}

/// Count the tags that name a ready build.
#[utoipa::path(get, path = "/templates/{templateID}/tags/count", tag = "templates",
    params(("templateID" = String, Path)),
    responses((status = 200, description = "The count", body = TagCount)))]
async fn count_tags(Own { app, team, id }: Own) -> Result<Json<TagCount>> {
    Ok(Json(TagCount { total: ready_tags(&app, &team, &id).await?.len() as u64 }))
}

/// Ask whether a tag names a ready build.
#[utoipa::path(get, path = "/templates/{templateID}/tags/exists", tag = "templates",
    params(("templateID" = String, Path), TagQuery),
    responses((status = 200, description = "The answer", body = TagExists)))]
async fn check_tag(own: Own, Query(query): Query<TagQuery>) -> Result<Json<TagExists>> {
    let normalized_tag = Templates::normalized_tag(&query.tag)?;
    let tags = ready_tags(&own.app, &own.team, &own.id).await?;
    Ok(Json(TagExists { exists: tags.iter().any(|it| it.0 == normalized_tag), normalized_tag }))
}

/// List the tags that name a ready build, each with that build, a page at a time.
#[utoipa::path(get, path = "/templates/{templateID}/tags/groups", tag = "templates",
    params(("templateID" = String, Path), TagGroupsQuery),
    responses((status = 200, description = "A page", body = TagGroups)))]
async fn list_tag_groups(own: Own, Query(query): Query<TagGroupsQuery>) -> Result<Json<TagGroups>> {
    let limit = query.tags_limit.unwrap_or(DEFAULT_PAGE);
    let limit = Some(limits::within("tagsLimit", limit, 1..=limits::PAGE)?);
    let search = query.search.unwrap_or_default().trim().to_ascii_lowercase();
    let mut tags = ready_tags(&own.app, &own.team, &own.id).await?;
    tags.retain(|(tag, _)| tag.contains(&search));
    let (order, by_time) = match query.sort.unwrap_or(TagOrder::LatestDesc) {
        TagOrder::LatestAsc => (Order::Asc, true),
        TagOrder::LatestDesc => (Order::Desc, true),
        TagOrder::NameAsc => (Order::Asc, false),
        TagOrder::NameDesc => (Order::Desc, false),
    };
    let page = Paging { limit, next_token: query.tags_cursor }.cut(tags, order, |(tag, it)| {
        (if by_time { it.assigned_at } else { Timestamp::UNIX_EPOCH }, tag)
    })?;
    let group = |(tag, it)| TagGroup { tag, assignments: vec![it], has_more: false };
    let (tags, next_cursor) = page.map(group).into_parts();
    Ok(Json(TagGroups { tags, next_cursor }))
}

/// Get the ready build that a tag names.
#[utoipa::path(get, path = "/templates/{templateID}/tags/{tag}/assignments", tag = "templates",
    params(("templateID" = String, Path), ("tag" = String, Path)),
    responses((status = 200, description = "One assignment, or none", body = TagAssignments)))]
async fn list_tag_assignments(
    Own { app, team, id: (template, tag) }: Own<(String, String)>,
) -> Result<Json<TagAssignments>> {
    let wanted = Templates::normalized_tag(&tag)?;
    let tags = ready_tags(&app, &team, &template).await?.into_iter();
    let data = tags.filter(|(tag, _)| *tag == wanted).map(|(_, it)| it).collect();
    Ok(Json(TagAssignments { data, next_cursor: None }))
}
