//! Diffs, and the files of a state. Every node can read a snapshot or a template, and only its own
//! node can read a sandbox. If two sandboxes are on two nodes, one of those lends the other its disks.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, Uri};

use super::directory::{LiveNode, Location};
use super::forward::{ApiRequest, no_node};
use super::{Dispatcher, Result};
use crate::cluster::{LOAN, NodeResponse, path};
use crate::error::ApiError;
use crate::proxy;

/// The state that the query names with `key`. A node says what is wrong with a query.
fn named(call: &ApiRequest, key: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(call.head.uri.query()?.as_bytes());
    Some(pairs.find(|(other, _)| other == key)?.1.into_owned())
}

fn refusal(answer: &NodeResponse) -> ApiError {
    ApiError::new(answer.status, answer.message())
}

impl Dispatcher {
    /// `sandbox` is the later state, if the path names it.
    pub(super) async fn diff(&self, call: &ApiRequest, sandbox: Option<&str>) -> Result<Response> {
        let to = sandbox.map(Into::into).or_else(|| named(call, "to")).unwrap_or_default();
        let from = named(call, "from").unwrap_or_default();
        match tokio::try_join!(self.node_with(call, &from), self.node_with(call, &to))? {
            (Some(lender), Some(remote)) if lender.endpoint != remote.endpoint => {
                let mut call = call.clone();
                let loan = self.lend(&lender, &call, &from).await?;
                call.head.headers.insert(LOAN, loan);
                self.relay(&remote, &call).await
            }
            (_, Some(remote)) | (Some(remote), _) => self.relay(&remote, call).await,
            (None, None) => self.export(call, &to).await,
        }
    }

    pub(super) async fn browse(&self, call: &ApiRequest) -> Result<Response> {
        let state = named(call, "of").unwrap_or_default();
        match self.node_with(call, &state).await? {
            Some(remote) => self.relay(&remote, call).await,
            None => self.export(call, &state).await,
        }
    }

    /// The node of a state that is a sandbox.
    async fn node_with(&self, call: &ApiRequest, state: &str) -> Result<Option<LiveNode>> {
        if !ortet_node::is_sandbox_id(state) {
            return Ok(None);
        }
        // Asking for the sandbox checks its team, and finds it a node if its own is away.
        let mut get = call.clone();
        get.head.uri = Uri::try_from(format!("/sandboxes/{state}")).map_err(ApiError::internal)?;
        let found = self.on_sandbox(&get, state).await?;
        if found.status != StatusCode::OK {
            return Err(refusal(&found));
        }
        match self.locate(state, true).await? {
            Location::At(remote) => Ok(Some(remote)),
            _ => Err(no_node()),
        }
    }

    async fn lend(&self, lender: &LiveNode, call: &ApiRequest, id: &str) -> Result<HeaderValue> {
        let body = serde_json::json!({ "team": &*call.caller.team, "sandbox": id });
        let asked = self.node_client.ask(&lender.endpoint, path::LEND, &body);
        let answer = lender.unless_away(asked).await?;
        if !answer.status.is_success() {
            return Err(refusal(&answer));
        }
        let name = answer.json::<String>().and_then(|name| name.parse().ok());
        name.ok_or_else(|| ApiError::internal("a node gave its loan no name"))
    }

    async fn relay(&self, remote: &LiveNode, call: &ApiRequest) -> Result<Response> {
        match self.stream_from(remote, call).await? {
            Ok(response) => proxy::relay_until(response, &remote.away),
            Err(answer) => Ok(answer.into_response()),
        }
    }
}
