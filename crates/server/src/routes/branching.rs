//! Forks, rollbacks, and the families that they and snapshots make.

use std::iter;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::{HeaderMap, StatusCode};
use ortet_api::{
    ForkRequest, ForkResult, LineageQuery, Relative, RelativeKind, RelativeState, RollbackRequest,
    Sandbox,
};
use ortet_net::{Policy, PolicyChange};
use ortet_node::{Child, Error, Fork, Fresh, IdempotencyKey, MemberState, Settings};
use ortet_util::Digest;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::create::Repeatable;
use super::options::{self, Generation};
use super::{AppState, Result, egress, views};
use crate::error::ApiError;
use crate::extract::{JsonBody, Origin, Own, Query};
use crate::keys::Caller;
use crate::{App, idempotency, limits, metadata};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(fork_sandbox))
        .routes(routes!(roll_back_sandbox))
        .routes(routes!(get_lineage))
        .routes(routes!(list_lineages))
}

/// Lays what a request gives over a parent's settings. What it leaves out stays, so that a fork is
/// never more open than its parent unless that was asked for.
fn adjust(settings: &mut Settings, body: &ForkRequest, change: &PolicyChange) {
    settings.env.extend(body.env_vars.clone().unwrap_or_default());
    for (key, is_replaced) in [
        (metadata::RUNTIME, body.runtime.is_some()),
        (metadata::DOWNLOADS, change.downloads.is_some()),
        (metadata::SERVICES, change.services.is_some() || body.fresh.is_some()),
        (metadata::BANDWIDTH, change.bytes_per_second.is_some()),
    ] {
        if is_replaced {
            // The parent's label would no longer be true.
            settings.metadata.remove(key);
        }
    }
    settings.metadata.extend(body.metadata.clone().unwrap_or_default());
    let (egress, ingress) = (&mut settings.egress, &mut settings.ingress);
    if body.fresh.is_some() {
        (egress.allow_internet, egress.allow_out, egress.services) = (false, vec![], vec![]);
    }
    *egress = std::mem::take(egress).with(change);
    let network = body.network.clone().unwrap_or_default();
    network.https_ports.into_iter().for_each(|ports| ingress.https_ports = ports);
    ingress.mask_request_host = network.mask_request_host.or(ingress.mask_request_host.take());
    ingress.expose_localhost_ports =
        network.expose_localhost_ports.or(ingress.expose_localhost_ports);
    ingress.allow_public_traffic = network.allow_public_traffic.or(ingress.allow_public_traffic);
    // Without an access token, anyone could still run commands in a private child.
    settings.no_access_token &= ingress.allow_public_traffic != Some(false);
}

/// Refuses what a create would refuse.
fn check(body: &ForkRequest, change: &PolicyChange, mut parents: Settings) -> Result<()> {
    if let Some(fresh) = &body.fresh {
        if body.memory == Some(false) {
            let why = "A fresh fork has none of its parent's memory anyway; leave memory out";
            return Err(ApiError::invalid(why));
        }
        fresh.start.iter().try_for_each(|start| limits::reference("fresh.start", start))?;
    }
    adjust(&mut parents, body, change);
    limits::metadata(&parents.metadata)?;
    limits::variables("envVars", &parents.env)?;
    options::ingress(&body.network.clone().unwrap_or_default()).map(drop)
}

/// Make running copies of a sandbox, which may be paused. They have its RAM unless memory is false.
/// With fresh, they start from its starting state instead, and take only some of its files.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/fork", tag = "sandboxes",
    params(("sandboxID" = String, Path), Repeatable), request_body = ForkRequest,
    responses((status = 201, description = "One entry for each child", body = [ForkResult])))]
async fn fork_sandbox(
    own: Own,
    origin: Origin,
    headers: HeaderMap,
    JsonBody(body): JsonBody<ForkRequest>,
) -> Result<(StatusCode, Json<Vec<ForkResult>>)> {
    let request = || Digest::of(serde_json::to_vec(&(&own.id, &body)).expect("it was just JSON"));
    let key = idempotency::key(&headers)?.map(|key| (key, request()));
    let (app, team) = (own.app.clone(), own.team.clone());
    // Boxed, since each future that wraps it would hold copies of it on the stack.
    let work = Box::pin(fork(own, origin, body, key.map(idempotency::for_node)));
    // The fork is finished even if the client hangs up.
    let results = tokio::spawn(async move {
        match key {
            Some((key, request)) => app.forks.once(&team, key, request, work).await,
            None => work.await,
        }
    });
    Ok((StatusCode::CREATED, Json(results.await.map_err(ApiError::internal)??)))
}

async fn fork(
    Own { app, team, id }: Own,
    origin: Origin,
    body: ForkRequest,
    idempotency_key: Option<IdempotencyKey>,
) -> Result<Vec<ForkResult>> {
    let count = body.count.unwrap_or(1);
    let children = match idempotency::made_earlier(&app.node, &team, idempotency_key.as_ref())? {
        Some(made) => {
            let failed = Error::Conflict("it did not start when this fork was first made".into());
            made.into_iter().map(Ok).chain(iter::repeat(Err(failed))).take(count as usize).collect()
        }
        None => {
            // A pause that another node published is not known here yet.
            let known = app.node.sandboxes.get(&team, &id).map(|parent| parent.settings.clone());
            let (network, labels) =
                (body.network.clone().unwrap_or_default(), body.metadata.as_ref());
            let change =
                egress::given(network, body.allow_internet_access, body.egress.clone(), labels)?;
            check(&body, &change, known.unwrap_or_default())?;
            app.node.policies.check(&team, &Policy::default().with(&change)).await?;
            super::datasets::check_not_given(body.metadata.as_ref())?;
            let fresh = body.fresh.clone();
            let fork = Fork {
                count,
                timeout: body.timeout.map(|seconds| Duration::from_secs(seconds.into())),
                disk_only: body.memory == Some(false),
                fresh: fresh.map(|fresh| Fresh { paths: fresh.paths, start: fresh.start }),
                runtime: options::chosen_runtime(body.runtime, body.metadata.as_ref())?,
                idempotency_key,
            };
            app.node
                .launcher
                .fork(&team, &id, fork, |settings| adjust(settings, &body, &change))
                .await?
        }
    };
    let results = children.into_iter().map(|child| ForkResult {
        sandbox: child.as_ref().ok().map(|Child { info, node }| Sandbox {
            client_id: node.clone(),
            ..views::sandbox(&app, &origin, info)
        }),
        error: child.err().map(|error| ApiError::from(error).into_body()),
    });
    Ok(results.collect())
}

/// Put a sandbox back to the state in a snapshot. It keeps its id, tokens and settings.
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/rollback", tag = "sandboxes",
    params(("sandboxID" = String, Path)), request_body = RollbackRequest,
    responses((status = 200, description = "It runs from the snapshot", body = Sandbox)))]
async fn roll_back_sandbox(
    Own { app, team, id }: Own,
    origin: Origin,
    JsonBody(body): JsonBody<RollbackRequest>,
) -> Result<Json<Sandbox>> {
    limits::reference("snapshotID", &body.snapshot_id)?;
    let info = app
        .node
        .snapshots
        .roll_back(&team, &id, &body.snapshot_id, Generation::V2.timeout(None))
        .await?;
    Ok(Json(views::sandbox(&app, &origin, &info)))
}

/// Get a sandbox's whole family. It may have been deleted, if something that came from it has not.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/lineage", tag = "sandboxes",
    params(("sandboxID" = String, Path), LineageQuery),
    responses((status = 200, description = "Each after its parent", body = [Relative])))]
async fn get_lineage(own: Own, Query(query): Query<LineageQuery>) -> Result<Json<Vec<Relative>>> {
    let family = own.app.node.lineage.list(&own.team, Some(&own.id), query.ended == Some(true));
    Ok(Json(family.await?.into_iter().map(view).collect()))
}

/// Get the families of all sandboxes and snapshots.
#[utoipa::path(get, path = "/lineage", tag = "sandboxes", params(LineageQuery),
    responses((status = 200, description = "Each after its parent", body = [Relative])))]
async fn list_lineages(
    caller: Caller,
    State(app): AppState,
    Query(query): Query<LineageQuery>,
) -> Result<Json<Vec<Relative>>> {
    let families = app.node.lineage.list(&caller.team, None, query.ended == Some(true));
    Ok(Json(families.await?.into_iter().map(view).collect()))
}

fn view(relative: ortet_node::Relative) -> Relative {
    let ortet_node::Relative {
        id,
        parent,
        build_id,
        state,
        stored_bytes,
        metadata,
        started_at,
        ended_at,
    } = relative;
    let kind = if build_id.is_some() { RelativeKind::Snapshot } else { RelativeKind::Sandbox };
    let state = match state {
        MemberState::Running => RelativeState::Running,
        MemberState::Paused => RelativeState::Paused,
        MemberState::Stored => RelativeState::Stored,
        MemberState::Deleted => RelativeState::Deleted,
    };
    let build_id = build_id.map(|id| id.to_string());
    Relative { id, parent, kind, state, stored_bytes, build_id, metadata, started_at, ended_at }
}
