//! API requests whose bodies or answers are too long to hold, and so are streamed.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use ortet_cluster::protocol::Place;

use super::directory::{LiveNode, Location};
use super::forward::{ApiRequest, no_node};
use super::{Dispatcher, Result};
use crate::cluster::{NODES_TRIED, NodeCallError, NodeResponse, full_body, template_key};
use crate::proxy;

impl Dispatcher {
    /// A success as a stream, or else the whole refusal.
    pub(super) async fn stream_from(
        &self,
        remote: &LiveNode,
        call: &ApiRequest,
    ) -> Result<Result<Response<Incoming>, NodeResponse>, NodeCallError> {
        let request = Request::from_parts(call.head.clone(), full_body(call.body.clone()));
        let exchange = async {
            match self.node_client.send(&remote.endpoint, request).await? {
                response if response.status().is_success() => Ok(Ok(response)),
                refusal => NodeResponse::read(&remote.endpoint, refusal).await.map(Err),
            }
        };
        remote.unless_away(exchange).await
    }

    /// A snapshot with RAM takes a node that can restore it, as a create does.
    pub(super) async fn export(&self, call: &ApiRequest, reference: &str) -> Result<Response> {
        let template = Some(template_key(&call.caller.team, reference));
        let (mut place, mut last) = (Place { template, ..call.place() }, Err(no_node()));
        for _ in 0..NODES_TRIED {
            let Some(endpoint) = self.scheduler.call(place.clone()).await? else { break };
            let remote = self.directory.remote(endpoint);
            match self.stream_from(&remote, call).await {
                Ok(Ok(response)) => {
                    let mut response = proxy::relay_until(response, &remote.away)?;
                    response.extensions_mut().insert(crate::listener::Unhurried);
                    return Ok(response);
                }
                Ok(Err(answer)) if answer.redirects(&remote.endpoint, &mut place) => {
                    last = Ok(answer);
                }
                Ok(Err(answer)) => return Ok(answer.into_response()),
                Err(NodeCallError::NotSent(node, _)) => place.except.push(node),
                Err(broken) => return Err(broken.into()),
            }
        }
        last.map(NodeResponse::into_response)
    }

    pub(super) async fn import(&self, request: Request<Body>) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        self.vouch_for(&mut head).await?;
        let endpoint = self.scheduler.call(Place::default()).await?.ok_or_else(no_node)?;
        let remote = self.directory.remote(endpoint);
        let request = Request::from_parts(head, body.map_err(Into::into).boxed_unsync());
        Ok(remote
            .unless_away(self.node_client.exchange(&remote.endpoint, request))
            .await?
            .into_response())
    }

    /// Every node has every volume, and checks the token itself.
    pub(super) async fn volume_content(&self, request: Request<Body>) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        proxy::remove_hop_by_hop(&mut head.headers);
        // A body can be sent only once. Without one, a node that cannot be reached is passed over.
        let has_body = !hyper::body::Body::is_end_stream(&body);
        let mut body = Some(body.map_err(Into::into).boxed_unsync());
        let (mut nodes, mut error) = (self.nodes().await?, no_node());
        fastrand::shuffle(&mut nodes);
        for remote in &nodes {
            let body = body.take().unwrap_or_else(|| full_body(Default::default()));
            let sent =
                self.node_client.send(&remote.endpoint, Request::from_parts(head.clone(), body));
            match remote.unless_away(sent).await {
                Ok(response) => return proxy::relay_until(response, &remote.away),
                Err(failure @ NodeCallError::NotSent(..)) if !has_body => error = failure.into(),
                Err(failure) => return Err(failure.into()),
            }
        }
        Err(error)
    }

    pub(super) async fn download(&self, call: &ApiRequest, id: &str) -> Result<Response> {
        // Asking for the sandbox finds it a node if its own is away.
        let mut get = call.clone();
        get.head.method = http::Method::GET;
        let path = call.head.uri.path().rsplit_once('/').unwrap_or_default().0;
        (get.head.uri, get.body) = (path.parse().unwrap_or_default(), Default::default());
        let found = self.on_sandbox(&get, id).await?;
        let (StatusCode::OK, Location::At(remote)) = (found.status, self.locate(id, true).await?)
        else {
            return if found.status.is_success() {
                Err(no_node())
            } else {
                Ok(found.into_response())
            };
        };
        match self.stream_from(&remote, call).await? {
            Ok(response) => proxy::relay_until(response, &remote.away),
            Err(answer) => Ok(answer.into_response()),
        }
    }
}
