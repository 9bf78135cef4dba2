//! Requests about histories and labels. The scheduler forgets a sandbox that has ended, and the last
//! node that had it answers for it.

use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode};
use ortet_api::{HistoryQuery, ListedSandbox, Relative};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::directory::Location;
use super::forward::{ApiRequest, Gathered, some_node_is_silent};
use super::{Dispatcher, Result};
use crate::cluster::NodeResponse;
use crate::error::ApiError;

impl ApiRequest {
    /// A `GET` by the same caller, whose path has `id` between `before` and `after`.
    fn about(&self, before: &str, id: &str, after: &str) -> Result<Self> {
        let uri = format!("{before}/{}/{after}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let mut other = Self { body: bytes::Bytes::new(), ..self.clone() };
        other.head.method = Method::GET;
        other.head.uri = uri.parse().map_err(|_| ApiError::invalid("The id is too long"))?;
        Ok(other)
    }
}

impl Dispatcher {
    /// Like [`Self::on_sandbox`], for a sandbox that may have ended.
    pub(super) async fn on_last_node(&self, call: &ApiRequest, id: &str) -> Result<NodeResponse> {
        let is_known = !matches!(self.locate(id, true).await?, Location::Unknown);
        if is_known {
            match self.on_sandbox(call, id).await {
                Ok(NodeResponse { status: StatusCode::NOT_FOUND, .. })
                | Err(ApiError { status: StatusCode::NOT_FOUND, .. }) => {}
                answer => return answer,
            }
        }
        let Gathered { answers, missing } = self.on_all_nodes(call).await?;
        match answers.into_iter().find(|answer| answer.status != StatusCode::NOT_FOUND) {
            Some(answer) => Ok(answer),
            None if missing > 0 => Err(some_node_is_silent()),
            // This says whether it was lost, or finds it in the repository.
            None => self.on_sandbox(call, id).await,
        }
    }

    pub(super) async fn sandbox_history(&self, call: &ApiRequest, id: &str) -> Result<Response> {
        Ok(match self.with_reach_of_other(call).await? {
            Ok(call) => self.on_last_node(&call, id).await?.into_response(),
            Err(refusal) => refusal.into_response(),
        })
    }

    /// Any node can read it from the repository, but the node of its sandbox has the latest.
    pub(super) async fn snapshot_history(&self, call: &ApiRequest, name: &str) -> Result<Response> {
        let call = match self.with_reach_of_other(call).await? {
            Ok(call) => call,
            Err(refusal) => return Ok(refusal.into_response()),
        };
        let source = self.on_any_node(&call.about("/cluster/snapshots", name, "source")?).await?;
        let Some(id) = source.json::<String>() else { return Ok(source.into_response()) };
        let summary = self.on_last_node(&call.about("/sandboxes", &id, "summary")?, &id).await;
        let node = summary.ok().and_then(|it| it.json::<ListedSandbox>()).map(|it| it.client_id);
        let nodes = self.nodes().await?;
        let answer = match nodes.iter().find(|remote| node.as_ref() == Some(&remote.endpoint.node))
        {
            Some(remote) => self.on_node(remote, &call).await?,
            None => self.on_any_node(&call).await?,
        };
        Ok(answer.into_response())
    }

    /// If the request compares with another sandbox, puts what that one's history draws on in its body.
    async fn with_reach_of_other(
        &self,
        call: &ApiRequest,
    ) -> Result<Result<ApiRequest, NodeResponse>> {
        let HistoryQuery { apart_from, shared_with, .. } = call.query()?;
        let Some(other) = apart_from.or(shared_with) else { return Ok(Ok(call.clone())) };
        let reach = call.about("/cluster/sandboxes", &other, "reach")?;
        Ok(match self.on_last_node(&reach, &other).await? {
            reach if reach.status.is_success() => {
                Ok(ApiRequest { body: reach.body, ..call.clone() })
            }
            refusal => Err(refusal),
        })
    }

    /// What each node has of one family, with its ended members.
    pub(super) async fn gather_family(&self, call: &ApiRequest, id: &str) -> Result<Gathered> {
        let gathered = self.on_all_nodes(call).await?;
        // Nodes that do not know this member may have others, which they find by the first ancestor.
        match gathered.items::<Relative>().into_iter().next().map(|it| it.build_id.unwrap_or(it.id))
        {
            Some(root) if root != id => {
                self.on_all_nodes(&call.about("/sandboxes", &root, "lineage?ended=true")?).await
            }
            _ => Ok(gathered),
        }
    }
}
