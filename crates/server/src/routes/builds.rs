//! Template builds: ask for one, start it, follow it.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use ortet_agent_proto::ENVD_VERSION;
use ortet_api::{
    BuildFailure, BuildInfo, BuildLogEntry, BuildProgress, BuildQuery, BuildStatus,
    BuildStatusQuery, CreatedBuild, LogLevel, NewBuild, Order, StartBuild, TemplateBuild,
};
use ortet_image::Level;
use ortet_node::{BuildState, Ceiling, LogEntry, SizeRequest};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use uuid::Uuid;

use super::paging::{Page, Paging, commas, variants};
use super::{AppState, Result, options, recipe, templates, views};
use crate::error::ApiError;
use crate::extract::{JsonBody, Own, Query};
use crate::keys::Caller;
use crate::{App, limits};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_build))
        .routes(routes!(start_build))
        .routes(routes!(get_build_status))
        .routes(routes!(list_builds))
}

pub(super) fn status(state: BuildState) -> BuildStatus {
    match state {
        BuildState::Waiting => BuildStatus::Waiting,
        BuildState::Building => BuildStatus::Building,
        BuildState::Ready => BuildStatus::Ready,
        BuildState::Failed => BuildStatus::Error,
    }
}

pub(super) fn view(build: &ortet_node::BuildInfo) -> TemplateBuild {
    let ready = build.state == BuildState::Ready;
    TemplateBuild {
        build_id: build.id,
        status: status(build.state),
        created_at: build.created_at,
        updated_at: build.updated_at,
        cpu_count: build.size.vcpus,
        memory_mb: build.size.memory_mib,
        tags: build.tags.clone(),
        ceiling: views::ceiling(build.ceiling),
        runtime: build.default_runtime().map(views::runtime),
        finished_at: (ready || build.state == BuildState::Failed).then_some(build.updated_at),
        disk_size_mb: ready.then_some(build.disk_mib),
        envd_version: ready.then(|| ENVD_VERSION.to_owned()),
    }
}

pub(super) fn log_entry(LogEntry { time, level, step, message }: LogEntry) -> BuildLogEntry {
    let level = match level {
        Level::Debug => LogLevel::Debug,
        Level::Info => LogLevel::Info,
        Level::Warn => LogLevel::Warn,
        Level::Error => LogLevel::Error,
    };
    BuildLogEntry { timestamp: time, level, message, step }
}

/// Ask for a build, which waits to be started. A new name makes a new template.
#[utoipa::path(post, path = "/v3/templates", tag = "builds", request_body = NewBuild,
    responses((status = 202, description = "Waiting", body = CreatedBuild)))]
async fn create_build(
    caller: Caller,
    State(app): AppState,
    JsonBody(body): JsonBody<NewBuild>,
) -> Result<(StatusCode, Json<CreatedBuild>)> {
    let request = ortet_node::NewBuild {
        name: body.name.or(body.alias).unwrap_or_default(),
        tags: body.tags.unwrap_or_default(),
        size: SizeRequest { vcpus: body.cpu_count, memory_mib: body.memory_mb },
        ceiling: Ceiling { vcpus: body.max_cpu_count, memory_mib: body.max_memory_mb },
        min_free_disk_mib: body.min_free_disk_mb,
        runtime: body.runtime.map(options::runtime),
    };
    limits::reference("name", &request.name)?;
    limits::at_most("tags", "entries", request.tags.len(), limits::TAGS)?;
    let (template, build) = app.node.builds.new_build(&caller.team, request).await?;
    let created = CreatedBuild {
        names: templates::names(&template),
        template_id: template.id,
        build_id: build.id,
        public: template.public,
        tags: build.tags,
        aliases: template.name.into_iter().collect(),
    };
    Ok((StatusCode::ACCEPTED, Json(created)))
}

/// Start a build, once its files are uploaded.
#[utoipa::path(post, path = "/v2/templates/{templateID}/builds/{buildID}", tag = "builds",
    params(("templateID" = String, Path), ("buildID" = Uuid, Path)), request_body = StartBuild,
    responses((status = 202, description = "Building")))]
async fn start_build(
    Own { app, team, id: (template_id, build_id) }: Own<(String, Uuid)>,
    body: Result<JsonBody<StartBuild>>,
) -> Result<StatusCode> {
    let upload = |hash: &str| {
        app.node.uploads.find(&team, hash)?.ok_or_else(|| {
            ApiError::invalid(format!("The files with hash {hash} have not been uploaded"))
        })
    };
    let plan = body.and_then(|JsonBody(body)| match body.ready_made {
        Some(_) if &*team != ortet_node::ADMIN_TEAM => Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "Only the admin key installs a ready-made template; a create that names one builds it",
        )),
        _ => recipe::plan(body, upload),
    });
    if let Err(refusal) = &plan {
        app.node.builds.refuse_build(&team, &template_id, build_id, &refusal.message).await;
    }
    app.node.builds.start_build(&team, &template_id, build_id, plan?).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Get a build's state and a part of its log.
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status", tag = "builds",
    params(("templateID" = String, Path), ("buildID" = Uuid, Path), BuildStatusQuery),
    responses((status = 200, description = "The build", body = BuildInfo)))]
async fn get_build_status(
    Own { app, team, id: (template_id, build_id) }: Own<(String, Uuid)>,
    Query(query): Query<BuildStatusQuery>,
) -> Result<Json<BuildInfo>> {
    let offset = query.logs_offset.unwrap_or(0) as usize;
    let limit = query.limit.unwrap_or(limits::LOG_ENTRIES).min(limits::LOG_ENTRIES) as usize;
    // With a level, the offset counts only the entries that pass it.
    let (first, most) = query.level.map_or((offset, limit), |_| (0, usize::MAX));
    let found = app.node.builds.build_status(&team, &template_id, build_id, first, most).await?;
    let entries = found.log.into_iter().map(log_entry);
    let entries = entries.filter(|entry| Some(entry.level) >= query.level);
    Ok(Json(BuildInfo {
        template_id: found.build.template_id,
        build_id,
        status: status(found.build.state),
        logs: Vec::new(),
        log_entries: entries.skip(offset - first).take(limit).collect(),
        reason: found.build.failure.map(|why| BuildFailure {
            blame: <&str>::from(why.blame()).into(),
            message: why.message,
            step: why.step,
        }),
        progress: found.progress.map(|at| BuildProgress {
            what: at.what,
            done: at.done,
            total: at.total,
        }),
    }))
}

/// List a template's builds, newest first, a page at a time.
#[utoipa::path(get, path = "/templates/{templateID}/builds", tag = "builds",
    params(("templateID" = String, Path), BuildQuery),
    responses((status = 200, description = "A page", body = [TemplateBuild],
        headers(("X-Next-Token" = String, description = "Present if more remain")))))]
async fn list_builds(own: Own, Query(query): Query<BuildQuery>) -> Result<Page<TemplateBuild>> {
    let statuses: Vec<BuildStatus> = variants("statuses", query.statuses.as_deref())?;
    let tags: Vec<_> = commas(query.tags.as_deref()).collect();
    let template = own.app.node.templates.get_with_failed(&own.team, &own.id).await?;
    let builds = template.builds.iter().map(view).filter(|build| {
        (statuses.is_empty() || statuses.contains(&build.status))
            && (tags.is_empty() || build.tags.iter().any(|tag| tags.contains(&tag.as_str())))
    });
    let builds = builds.map(|build| (build.build_id.to_string(), build)).collect();
    let paging = Paging { limit: query.limit, next_token: query.next_token };
    let page = paging.cut(builds, Order::Desc, |(id, build)| (build.created_at, id))?;
    Ok(page.map(|(_, build)| build))
}
