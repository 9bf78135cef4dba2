//! API requests whose bodies or answers are too long to hold, and so are streamed.

use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use ortet_cluster::protocol::Place;

use super::call::{Call, no_node};
use super::directory::{Remote, Whereabouts};
use super::{Result, Shared};
use crate::cluster::{Answer, Failure, NODES_TRIED, template_key, whole};
use crate::proxy;

impl Shared {
    /// A success as a stream, or else the whole refusal.
    async fn stream_from(
        &self,
        remote: &Remote,
        call: &Call,
    ) -> Result<Result<Response<Incoming>, Answer>, Failure> {
        let request = Request::from_parts(call.head.clone(), whole(call.body.clone()));
        let exchange = async {
            match self.calls.send(&remote.seat, request).await? {
                response if response.status().is_success() => Ok(Ok(response)),
                refusal => Answer::read(&remote.seat, refusal).await.map(Err),
            }
        };
        remote.attend(exchange).await
    }

    /// A snapshot with RAM takes a node that can restore it, as a create does.
    pub(super) async fn export(&self, call: &Call, reference: &str) -> Result<Response> {
        let template = Some(template_key(&call.caller.team, reference));
        let (mut place, mut last) = (Place { template, ..call.place() }, Err(no_node()));
        for _ in 0..NODES_TRIED {
            let Some(seat) = self.scheduler.call(place.clone()).await? else { break };
            let remote = self.directory.remote(seat);
            match self.stream_from(&remote, call).await {
                Ok(Ok(response)) => {
                    let mut response = proxy::relay_until(response, &remote.away)?;
                    response.extensions_mut().insert(crate::listener::Unhurried);
                    return Ok(response);
                }
                Ok(Err(answer)) if answer.sends_elsewhere(&remote.seat, &mut place) => {
                    last = Ok(answer);
                }
                Ok(Err(answer)) => return Ok(answer.into_response()),
                Err(Failure::Unsent(node, _)) => place.except.push(node),
                Err(broken) => return Err(broken.into()),
            }
        }
        last.map(Answer::into_response)
    }

    pub(super) async fn import(&self, request: Request<Incoming>) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        self.vouch_for(&mut head).await?;
        let seat = self.scheduler.call(Place::default()).await?.ok_or_else(no_node)?;
        let remote = self.directory.remote(seat);
        let request = Request::from_parts(head, body.map_err(Into::into).boxed_unsync());
        Ok(remote.attend(self.calls.exchange(&remote.seat, request)).await?.into_response())
    }

    pub(super) async fn download(&self, call: &Call, id: &str) -> Result<Response> {
        // Asking for the sandbox finds it a node if its own is away.
        let mut get = call.clone();
        get.head.method = http::Method::GET;
        let path = call.head.uri.path().rsplit_once('/').unwrap_or_default().0;
        (get.head.uri, get.body) = (path.parse().unwrap_or_default(), Default::default());
        let found = self.on_sandbox(&get, id).await?;
        let (StatusCode::OK, Whereabouts::At(remote)) =
            (found.status, self.locate(id, true).await?)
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
