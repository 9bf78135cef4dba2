//! Lifecycle events, deliveries, runs and samples. Each node has those of its own sandboxes.

use std::collections::VecDeque;

use axum::Json;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::future::join_all;
use ortet_api::{LatestMetrics, LifecycleEvent, SandboxRun, WebhookStatus};
use ortet_node::records::LifecycleQuery;
use serde::de::DeserializeOwned;

use super::directory::LiveNode;
use super::forward::{ApiRequest, Gathered, no_node, some_node_is_silent};
use super::{Dispatcher, Result};
use crate::cluster::NodeResponse;
use crate::limits::PAGE;
use crate::routes::events::query_in;

/// One node's events, which are fetched a page at a time.
struct Source {
    node: LiveNode,
    unused: VecDeque<LifecycleEvent>,
    /// The offset of the next page, unless the last one was short.
    next: Option<u32>,
}

impl Source {
    fn new(node: LiveNode, answer: &NodeResponse, query: &LifecycleQuery) -> Self {
        let unused: VecDeque<_> = answer.json().unwrap_or_default();
        let next = (unused.len() == query.limit as usize).then_some(query.offset + query.limit);
        Self { node, unused, next }
    }
}

fn asking_for(call: &ApiRequest, query: &LifecycleQuery) -> ApiRequest {
    let LifecycleQuery { offset, limit, oldest_first, types, .. } = query;
    let types: Vec<_> = types.iter().map(|it| it.name()).collect();
    let (path, types, mut call) = (call.head.uri.path(), types.join(","), call.clone());
    let uri = format!("{path}?offset={offset}&limit={limit}&orderAsc={oldest_first}&types={types}");
    call.head.uri = uri.parse().expect("the path was one, and the rest is plain");
    call
}

impl Gathered {
    fn objects<T: DeserializeOwned>(&self) -> impl Iterator<Item = T> {
        self.answers.iter().filter_map(NodeResponse::json)
    }
}

impl Dispatcher {
    /// Merges the nodes' lists by time, and holds only one page of each.
    pub(super) async fn lifecycle(&self, call: &ApiRequest, id: Option<&str>) -> Result<Response> {
        let wanted = query_in(&call.head.uri)?;
        let count = wanted.offset + wanted.limit;
        let mut query = LifecycleQuery { offset: 0, limit: count.min(PAGE), ..wanted.clone() };
        let (nodes, first) = (self.nodes().await?, asking_for(call, &query));
        let asked: Vec<_> = nodes.iter().map(|node| self.answer_of(node, &first)).collect();
        let answers = join_all(asked).await;
        let (mut sources, mut gathered) =
            (Vec::new(), Gathered { answers: Vec::new(), missing: 0 });
        for (node, answer) in nodes.into_iter().zip(answers) {
            gathered.missing += usize::from(answer.is_none());
            sources.extend(answer.as_ref().map(|answer| Source::new(node, answer, &query)));
            gathered.answers.extend(answer);
        }
        if !gathered.answers.iter().any(|answer| answer.status.is_success()) {
            return Err(id.map_or_else(no_node, |id| gathered.not_found_error(id)));
        }

        let mut page = Vec::new();
        for index in 0..count {
            for source in &mut sources {
                if let (true, Some(offset)) = (source.unused.is_empty(), source.next) {
                    query.offset = offset;
                    let answer = self.answer_of(&source.node, &asking_for(call, &query)).await;
                    let answer = answer.ok_or_else(some_node_is_silent)?;
                    *source = Source::new(source.node.clone(), &answer, &query);
                }
            }
            let lists = sources.iter_mut().map(|it| &mut it.unused).filter(|it| !it.is_empty());
            let key = |list: &&mut VecDeque<LifecycleEvent>| (list[0].timestamp, list[0].id);
            let next =
                if wanted.oldest_first { lists.min_by_key(key) } else { lists.max_by_key(key) };
            let Some(event) = next.and_then(VecDeque::pop_front) else { break };
            page.extend((index >= wanted.offset).then_some(event));
        }
        gathered.or_refusal(Ok(Json(page)))
    }

    async fn answer_of(&self, node: &LiveNode, call: &ApiRequest) -> Option<NodeResponse> {
        self.answers(vec![node.clone()], call).collect::<Vec<_>>().await.pop().flatten()
    }

    pub(super) async fn webhook_status(&self, call: &ApiRequest) -> Result<Response> {
        let (gathered, mut all) = (self.on_all_nodes(call).await?, WebhookStatus::default());
        for status in gathered.objects::<WebhookStatus>() {
            all.delivered += status.delivered;
            all.pending += status.pending;
            all.dropped += status.dropped;
            all.last_delivery_at = all.last_delivery_at.max(status.last_delivery_at);
            if status.last_failure_at > all.last_failure_at {
                (all.last_failure_at, all.last_failure) =
                    (status.last_failure_at, status.last_failure);
            }
        }
        gathered.or_refusal(Ok(Json(all)))
    }

    pub(super) async fn latest_metrics(&self, call: &ApiRequest) -> Result<Response> {
        let gathered = self.on_all_nodes(call).await?;
        let sandboxes = gathered.objects::<LatestMetrics>().flat_map(|it| it.sandboxes).collect();
        gathered.or_refusal(Ok(Json(LatestMetrics { sandboxes })))
    }

    /// Each node that a sandbox has been on knows a run of it.
    pub(super) async fn latest_run(&self, call: &ApiRequest, id: &str) -> Result<Response> {
        let gathered = self.on_all_nodes(call).await?;
        let runs = gathered.objects::<SandboxRun>();
        let latest = runs.max_by_key(|run| {
            (run.started_at, !run.events_retention_expired, !run.retention_expired)
        });
        let latest = latest.ok_or_else(|| gathered.not_found_error(id))?;
        gathered.or_refusal(Ok(Json(latest)))
    }
}
