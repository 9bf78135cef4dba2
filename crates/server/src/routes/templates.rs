//! The catalogue of templates, and their tags.

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use http::StatusCode;
use jiff::Timestamp;
use ortet_agent_proto::ENVD_VERSION;
use ortet_api::{
    AssignTags, AssignedTags, DeleteTags, Order, Template, TemplateAlias, TemplateDetail,
    TemplateNames, TemplateQuery, TemplateTag, TemplateUpdate, TemplateWithBuilds,
};
use ortet_node::{ADMIN_TEAM, DEFAULT_TAG, Share, TemplateInfo};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::{AppState, Result, builds};
use crate::error::ApiError;
use crate::extract::{JsonBody, Own, Query};
use crate::keys::{self, Caller};
use crate::{App, limits};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(list_all_templates))
        .routes(routes!(get_template, update_template))
        .routes(routes!(get_template_with_builds, update_template_v1, delete_template))
        .routes(routes!(list_default_templates))
        .routes(routes!(get_alias))
        .routes(routes!(list_tags))
        .routes(routes!(assign_tags, delete_tags))
}

pub(super) fn names(template: &TemplateInfo) -> Vec<String> {
    template.name.iter().map(|name| format!("{}/{name}", template.team)).collect()
}

fn updated_at(template: &TemplateInfo) -> Timestamp {
    template.builds.iter().map(|build| build.updated_at).max().unwrap_or(template.created_at)
}

fn is_default(template: &TemplateInfo) -> bool {
    template.public && template.team == ADMIN_TEAM
}

fn view(template: TemplateInfo) -> Template {
    let build = template.main_build();
    Template {
        template_id: template.id.clone(),
        build_id: build.id,
        cpu_count: build.size.vcpus,
        memory_mb: build.size.memory_mib,
        disk_size_mb: build.disk_mib,
        public: template.public,
        aliases: template.name.iter().cloned().collect(),
        names: names(&template),
        created_at: template.created_at,
        updated_at: updated_at(&template),
        created_by: None,
        last_spawned_at: template.last_spawned_at,
        spawn_count: template.spawn_count,
        build_count: template.builds.len() as u64,
        envd_version: ENVD_VERSION.to_owned(),
        runtime: build.default_runtime().map(super::views::runtime),
        build_status: builds::status(build.state),
        ceiling: super::views::ceiling(build.ceiling),
    }
}

/// Snapshots have a list of their own.
async fn built(app: &App, team: &str) -> Result<Vec<TemplateInfo>> {
    let all = app.node.templates.list(team).await?;
    Ok(all.into_iter().filter(|template| !template.is_snapshot).collect())
}

/// List the team's templates and the public ones, newest first, a page at a time.
#[utoipa::path(get, path = "/v2/templates", tag = "templates", params(TemplateQuery),
    responses((status = 200, description = "A page", body = [Template],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn list_templates(
    caller: Caller,
    State(app): AppState,
    Query(TemplateQuery { next_token, limit }): Query<TemplateQuery>,
) -> Result<Page<Template>> {
    let (all, paging) = (built(&app, &caller.team).await?, Paging { limit, next_token });
    Ok(paging.cut(all, Order::Desc, |template| (template.created_at, &template.id))?.map(view))
}

/// List the same templates all at once, oldest first.
#[utoipa::path(get, path = "/templates", tag = "templates",
    responses((status = 200, description = "The templates", body = [Template])))]
async fn list_all_templates(caller: Caller, State(app): AppState) -> Result<Json<Vec<Template>>> {
    let mut all = built(&app, &caller.team).await?;
    all.sort_unstable_by_key(|template| template.created_at);
    Ok(Json(all.into_iter().map(view).collect()))
}

/// List the operator's public templates, such as `base`, by id.
#[utoipa::path(get, path = "/default-templates", tag = "templates",
    responses((status = 200, description = "The templates", body = [Template])))]
async fn list_default_templates(
    caller: Caller,
    State(app): AppState,
) -> Result<Json<Vec<Template>>> {
    let mut all = built(&app, &caller.team).await?;
    all.sort_unstable_by(|a, b| a.id.cmp(&b.id));
    Ok(Json(all.into_iter().filter(is_default).map(view).collect()))
}

/// Get a template with a page of its builds.
#[utoipa::path(get, path = "/templates/{templateID}", tag = "templates",
    params(("templateID" = String, Path), TemplateQuery),
    responses((status = 200, description = "The template", body = TemplateWithBuilds,
        headers(("X-Next-Token" = String, description = "Present if more builds remain")))))]
async fn get_template_with_builds(
    own: Own,
    Query(TemplateQuery { next_token, limit }): Query<TemplateQuery>,
) -> Result<Response> {
    let template = own.app.node.templates.get_with_failed(&own.team, &own.id).await?;
    let all = template.builds.iter().map(|it| (it.id.to_string(), builds::view(it))).collect();
    let page =
        Paging { limit, next_token }.cut(all, Order::Desc, |(id, it)| (it.created_at, id))?;
    let (is_default, template) = (is_default(&template), view(template));
    let page = page.map(|(_, build)| build);
    Ok(page.respond(|builds| TemplateWithBuilds { template, is_default, builds }))
}

/// Get a template by its id or `[team/]name`.
#[utoipa::path(get, path = "/v2/templates/{templateID}", tag = "templates",
    params(("templateID" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateDetail)))]
async fn get_template(own: Own) -> Result<Json<TemplateDetail>> {
    let template = own.app.node.templates.get(&own.team, &own.id).await?;
    let build = builds::view(template.main_build());
    Ok(Json(TemplateDetail {
        names: names(&template),
        public: template.public,
        created_at: template.created_at,
        updated_at: updated_at(&template),
        created_by: None,
        last_spawned_at: template.last_spawned_at,
        spawn_count: template.spawn_count,
        build_count: template.builds.len() as u64,
        is_default: is_default(&template),
        build_status: build.status,
        default_build: build.tags.iter().any(|tag| tag == DEFAULT_TAG).then_some(build),
        shared_with: if template.team == *own.team { template.shared_with } else { Vec::new() },
        template_id: template.id,
    }))
}

/// Share a template with every team or with some, or stop doing so.
#[utoipa::path(patch, path = "/v2/templates/{templateID}", tag = "templates",
    params(("templateID" = String, Path)), request_body = TemplateUpdate,
    responses((status = 200, description = "Changed", body = TemplateNames)))]
async fn update_template(
    Own { app, team, id }: Own,
    JsonBody(body): JsonBody<TemplateUpdate>,
) -> Result<Json<TemplateNames>> {
    let TemplateUpdate { public, shared_with, share_memory } = body;
    if let Some(teams) = &shared_with {
        limits::at_most("sharedWith", "teams", teams.len(), limits::TEAMS)?;
        let checked = teams.iter().try_for_each(|team| keys::check_team(team));
        checked.map_err(|error| ApiError::invalid(format!("sharedWith: {error}")))?;
    }
    let template = if public.is_some() || shared_with.is_some() {
        let (teams, with_memory) = (shared_with.map(Vec::into_iter), share_memory == Some(true));
        let share = Share { public, teams: teams.map(Iterator::collect), with_memory };
        app.node.templates.share(&team, &id, share).await?
    } else {
        app.node.templates.get(&team, &id).await?
    };
    Ok(Json(TemplateNames { names: names(&template) }))
}

/// Share a template, as older clients do.
#[utoipa::path(patch, path = "/templates/{templateID}", tag = "templates",
    params(("templateID" = String, Path)), request_body = TemplateUpdate,
    responses((status = 200, description = "Changed", body = TemplateNames)))]
async fn update_template_v1(
    own: Own,
    body: JsonBody<TemplateUpdate>,
) -> Result<Json<TemplateNames>> {
    update_template(own, body).await
}

/// Delete a template or a snapshot. Sandboxes made from it are not affected.
#[utoipa::path(delete, path = "/templates/{templateID}", tag = "templates",
    params(("templateID" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_template(own: Own) -> Result<StatusCode> {
    own.app.node.templates.delete(&own.team, &own.id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Ask whether `name` exists, or whether `name:tag` is ready to start sandboxes from.
#[utoipa::path(get, path = "/templates/aliases/{alias}", tag = "templates",
    params(("alias" = String, Path)),
    responses((status = 200, description = "It is", body = TemplateAlias)))]
async fn get_alias(own: Own) -> Result<Json<TemplateAlias>> {
    let template = own.app.node.templates.get_named(&own.team, &own.id).await?;
    Ok(Json(TemplateAlias { template_id: template.id, public: template.public }))
}

/// List a template's tags, those of builds under way included.
#[utoipa::path(get, path = "/templates/{templateID}/tags", tag = "templates",
    params(("templateID" = String, Path)),
    responses((status = 200, description = "The tags", body = [TemplateTag])))]
async fn list_tags(own: Own) -> Result<Json<Vec<TemplateTag>>> {
    let tags = own.app.node.templates.tags(&own.team, &own.id).await?.into_iter().map(|tag| {
        TemplateTag { tag: tag.tag, build_id: tag.build_id, created_at: tag.created_at }
    });
    Ok(Json(tags.collect()))
}

/// Point tags at a build.
#[utoipa::path(post, path = "/templates/tags", tag = "templates", request_body = AssignTags,
    responses((status = 201, description = "Assigned", body = AssignedTags)))]
async fn assign_tags(
    caller: Caller,
    State(app): AppState,
    JsonBody(AssignTags { target, tags }): JsonBody<AssignTags>,
) -> Result<(StatusCode, Json<AssignedTags>)> {
    limits::within("the number of tags", tags.len(), 1..=limits::TAGS)?;
    let build = app.node.templates.assign_tags(&caller.team, &target, &tags).await?;
    Ok((StatusCode::CREATED, Json(AssignedTags { tags, build_id: build.id })))
}

/// Remove tags from a template.
#[utoipa::path(delete, path = "/templates/tags", tag = "templates", request_body = DeleteTags,
    responses((status = 204, description = "Removed")))]
async fn delete_tags(
    caller: Caller,
    State(app): AppState,
    JsonBody(DeleteTags { name, tags }): JsonBody<DeleteTags>,
) -> Result<StatusCode> {
    limits::within("the number of tags", tags.len(), 1..=limits::TAGS)?;
    app.node.templates.remove_tags(&caller.team, &name, &tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
