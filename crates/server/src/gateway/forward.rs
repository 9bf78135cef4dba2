//! An API request that has been read and vouched for, and the ways of passing it to nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::request::Parts;
use http::{Request, Uri};
use ortet_api::Runtime;
use ortet_cluster::protocol::Place;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::directory::LiveNode;
use super::{Dispatcher, Result};
use crate::cluster::{NodeCallError, NodeResponse, full_body};
use crate::error::ApiError;
use crate::keys::Caller;
use crate::metadata;

/// How long a list waits for one node.
const GATHER_TIMEOUT: Duration = Duration::from_secs(10);
const NODES_AT_ONCE: usize = 128;

#[derive(Clone)]
pub(super) struct ApiRequest {
    pub caller: Caller,
    pub head: Parts,
    pub body: Bytes,
}

impl ApiRequest {
    /// A string in the body. If there is none, a node says what is wrong.
    pub fn text(&self, names: &[&str]) -> Option<String> {
        let body: serde_json::Map<_, _> = crate::extract::parse_json(&self.body).ok()?;
        names.iter().find_map(|name| Some(body.get(*name)?.as_str()?.to_owned()))
    }

    /// Where it can go, by its team and by the runtime that its body names. If that names none,
    /// the first node to be asked finds the template's default, or says what is wrong.
    pub fn place(&self) -> Place {
        #[derive(Deserialize)]
        struct Choice {
            runtime: Option<Runtime>,
            metadata: Option<BTreeMap<String, String>>,
        }
        let chosen = crate::extract::parse_json(&self.body).and_then(|choice: Choice| {
            metadata::option(choice.metadata.as_ref(), metadata::RUNTIME, choice.runtime)
        });
        let runtime = chosen.ok().flatten().map(|runtime| runtime.to_string());
        Place { team: Some(self.caller.team.to_string()), runtime, ..Place::default() }
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T> {
        crate::extract::parse_query(&self.head.uri)
    }

    pub fn to(&self, path: &'static str) -> Self {
        let mut other = self.clone();
        other.head.uri = Uri::from_static(path);
        other
    }
}

/// What the nodes answered.
pub(super) struct Gathered {
    pub answers: Vec<NodeResponse>,
    /// How many did not.
    pub missing: usize,
}

pub(super) fn no_node() -> ApiError {
    ApiError::unavailable("The cluster has no node that can take the request")
}

pub(super) fn some_node_is_silent() -> ApiError {
    ApiError::unavailable("The nodes that answer do not know of it, and some do not answer")
}

impl Dispatcher {
    pub(super) async fn on_node(
        &self,
        remote: &LiveNode,
        call: &ApiRequest,
    ) -> Result<NodeResponse, NodeCallError> {
        let request = Request::from_parts(call.head.clone(), full_body(call.body.clone()));
        remote.unless_away(self.node_client.exchange(&remote.endpoint, request)).await
    }

    pub(super) async fn on_any_node(&self, call: &ApiRequest) -> Result<NodeResponse> {
        let (mut nodes, mut error) = (self.nodes().await?, no_node());
        fastrand::shuffle(&mut nodes);
        for remote in &nodes {
            match self.on_node(remote, call).await {
                Ok(answer) => return Ok(answer),
                Err(broken @ NodeCallError::Broken(..)) if !call.head.method.is_safe() => {
                    return Err(broken.into());
                }
                Err(failure) => error = failure.into(),
            }
        }
        Err(error)
    }

    /// The answers of `nodes` as they come, with `None` for each that gives none.
    pub(super) fn answers(
        &self,
        nodes: Vec<LiveNode>,
        call: &ApiRequest,
    ) -> impl Stream<Item = Option<NodeResponse>> {
        let ask = move |remote: LiveNode| async move {
            let answer = tokio::time::timeout(GATHER_TIMEOUT, self.on_node(&remote, call)).await;
            answer.ok()?.ok().filter(|answer| !answer.status.is_server_error())
        };
        stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE)
    }

    /// Asks every node. It is an error only if none answers.
    pub(super) async fn on_all_nodes(&self, call: &ApiRequest) -> Result<Gathered> {
        let all: Vec<_> = self.answers(self.nodes().await?, call).collect().await;
        let missing = all.iter().filter(|answer| answer.is_none()).count();
        let answers: Vec<_> = all.into_iter().flatten().collect();
        if answers.is_empty() { Err(no_node()) } else { Ok(Gathered { answers, missing }) }
    }
}
