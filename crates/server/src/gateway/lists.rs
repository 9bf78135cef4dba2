//! Answers that are made from those of all nodes.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;
use ortet_api::header::NEXT_TOKEN;
use ortet_api::{
    LineageQuery, ListedSandbox, NodeInfo, Order, Relative, RelativeState, SandboxEvent,
    SandboxQuery, SandboxState, Template, TemplateQuery,
};
use ortet_cluster::protocol::{BindingState, Located};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::directory::Location;
use super::forward::{ApiRequest, Gathered, some_node_is_silent};
use super::sandboxes::no_sandbox;
use super::{Dispatcher, Result};
use crate::cluster::NodeResponse;
use crate::error::ApiError;
use crate::routes::paging::Paging;

/// Says how many nodes a list lacks.
const MISSING: &str = "x-ortet-missing-nodes";

impl Gathered {
    pub(super) fn items<T: DeserializeOwned>(&self) -> Vec<T> {
        self.answers.iter().filter_map(NodeResponse::json::<Vec<T>>).flatten().collect()
    }

    /// Why there is nothing on a sandbox.
    pub(super) fn not_found_error(&self, id: &str) -> ApiError {
        if self.missing == 0 { no_sandbox(id) } else { some_node_is_silent() }
    }

    fn mark(&self, list: impl IntoResponse) -> Response {
        ((self.missing > 0).then(|| [(MISSING, self.missing.to_string())]), list).into_response()
    }

    /// `list`, unless the nodes have refused the request.
    pub(super) fn or_refusal(mut self, list: Result<impl IntoResponse>) -> Result<Response> {
        if !self.answers.iter().any(|answer| answer.status.is_success()) {
            return Ok(self.answers.swap_remove(0).into_response());
        }
        Ok(self.mark(list?))
    }

    /// Merges pages, or whole lists if there is no `paging`. Of two items with one id, the one
    /// that comes first in `items` is kept.
    fn merge<T: Serialize>(
        self,
        mut items: Vec<T>,
        (paging, order): (Option<Paging>, Order),
        key: fn(&T) -> (Timestamp, &str),
    ) -> Result<Response> {
        let mut seen = HashSet::new();
        items.retain(|item| seen.insert(key(item).1.to_owned()));
        let Some(paging) = paging else {
            items.sort_by(|a, b| key(a).cmp(&key(b)));
            if order == Order::Desc {
                items.reverse();
            }
            return self.or_refusal(Ok(Json(items)));
        };
        let tokens = self.answers.iter().filter_map(|it| it.headers.get(NEXT_TOKEN)?.to_str().ok());
        let page = paging.merge(items, order, key, tokens);
        self.or_refusal(page)
    }
}

impl Dispatcher {
    pub(super) async fn list_nodes(&self, call: &ApiRequest) -> Result<Response> {
        call.caller.check_admin()?;
        let gathered = self.on_all_nodes(call).await?;
        let mut nodes: Vec<NodeInfo> = gathered.items();
        nodes.sort_by(|a, b| a.node_id.cmp(&b.node_id));
        gathered.or_refusal(Ok(Json(nodes)))
    }

    pub(super) async fn list_sandboxes(&self, call: &ApiRequest, paged: bool) -> Result<Response> {
        let SandboxQuery { limit, next_token, order, .. } = call.query()?;
        let gathered = self.on_all_nodes(call).await?;
        let mut all: Vec<ListedSandbox> = gathered.items();
        // While a sandbox moves, two nodes list it.
        all.sort_by_key(|it| Reverse((it.started_at, it.state == SandboxState::Running)));
        let how = match paged {
            true => (Some(Paging { limit, next_token }), order.unwrap_or(Order::Desc)),
            false => (None, Order::Desc),
        };
        gathered.merge(all, how, |sandbox| (sandbox.started_at, &sandbox.sandbox_id))
    }

    pub(super) async fn list_templates(&self, call: &ApiRequest, paged: bool) -> Result<Response> {
        let TemplateQuery { limit, next_token } = call.query()?;
        let gathered = self.on_all_nodes(call).await?;
        let mut all: Vec<Template> = gathered.items();
        let mut spawns = HashMap::<_, (u64, Option<Timestamp>)>::new();
        for template in &all {
            let (count, last) = spawns.entry(template.template_id.clone()).or_default();
            (*count, *last) = (*count + template.spawn_count, template.last_spawned_at.max(*last));
        }
        all.iter_mut()
            .for_each(|it| (it.spawn_count, it.last_spawned_at) = spawns[&it.template_id]);
        // Only its home knows a build under way.
        all.sort_by_key(|template| Reverse(template.updated_at));
        let how = match paged {
            true => (Some(Paging { limit, next_token }), Order::Desc),
            false => (None, Order::Asc),
        };
        gathered.merge(all, how, |template| (template.created_at, &template.template_id))
    }

    pub(super) async fn lineage(&self, call: &ApiRequest, id: Option<&str>) -> Result<Response> {
        let gathered = match (id, call.query::<LineageQuery>()?.ended) {
            (Some(id), Some(true)) => self.gather_family(call, id).await?,
            (Some(_), _) => self.on_all_nodes(&call.to("/lineage")).await?,
            (None, _) => self.on_all_nodes(call).await?,
        };
        let mut all = join_families(gathered.items());
        if let Some(id) = id {
            let mut roots = HashMap::<String, String>::new();
            for Relative { id, parent, .. } in &all {
                let root = parent.as_ref().and_then(|parent| roots.get(parent)).unwrap_or(id);
                roots.insert(id.clone(), root.clone());
            }
            let Some(wanted) = roots.get(id) else {
                // If it exists, its node is away, and this says so.
                self.on_sandbox(call, id).await?;
                return Err(gathered.not_found_error(id));
            };
            all.retain(|relative| roots[&relative.id] == *wanted);
        }
        gathered.or_refusal(Ok(Json(all)))
    }

    /// A sandbox's events are on each node that it has been on, and its loss is in etcd.
    pub(super) async fn events(&self, call: &ApiRequest, id: &str) -> Result<Response> {
        let found = self.look_up(id, false).await.ok().flatten();
        let found = found.filter(|found| found.binding.team == *call.caller.team);
        let lost = match found {
            Some(Located { binding, .. }) if let BindingState::Lost(time) = binding.state => {
                let detail = format!("node {} fell silent, and was given up", binding.node);
                let (kind, blame) = ("node_lost".into(), "platform".into());
                Some(SandboxEvent { time, kind, blame, detail })
            }
            Some(Located { binding, .. }) if binding.moves == 0 => {
                return Ok(self.on_sandbox(call, id).await?.into_response());
            }
            _ => None,
        };
        let gathered = match (self.on_all_nodes(call).await, &lost) {
            (Err(_), Some(lost)) => return Ok(Json([lost]).into_response()),
            (gathered, _) => gathered?,
        };
        let mut events: Vec<SandboxEvent> = gathered.items();
        events.extend(lost.filter(|lost| events.iter().all(|event| event.kind != lost.kind)));
        events.sort_by_key(|event| event.time);
        if events.is_empty() {
            Err(gathered.not_found_error(id))
        } else {
            Ok(gathered.mark(Json(events)))
        }
    }

    pub(super) async fn logs(&self, call: &ApiRequest, id: &str) -> Result<NodeResponse> {
        // A node that it has left would still answer.
        if !matches!(self.locate(id, true).await?, Location::Unknown) {
            return self.on_sandbox(call, id).await;
        }
        // It has ended, and its last node keeps its events.
        let gathered = self.on_all_nodes(call).await?;
        let not_found = gathered.not_found_error(id);
        gathered.answers.into_iter().find(|it| it.status != StatusCode::NOT_FOUND).ok_or(not_found)
    }
}

/// Each node lists a member after its parent, and node_client one that it does not have deleted.
fn join_families(listed: Vec<Relative>) -> Vec<Relative> {
    let (mut all, mut places) = (Vec::<Relative>::new(), HashMap::new());
    for relative in listed {
        let place = *places.entry(relative.id.clone()).or_insert(all.len());
        match all.get_mut(place) {
            None => all.push(relative),
            Some(known)
                if known.state == RelativeState::Deleted
                    && (relative.state != known.state || known.started_at.is_none()) =>
            {
                *known = Relative { parent: known.parent.take(), ..relative };
            }
            Some(_) => {}
        }
    }
    all
}
