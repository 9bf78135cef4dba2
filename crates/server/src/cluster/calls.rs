//! HTTP requests to nodes.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use ortet_api::ErrorBody;
use ortet_cluster::Secret;
use ortet_cluster::protocol::{Place, Seat};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Hint, vouch};
use crate::error::ApiError;
use crate::keys::Caller;

pub(crate) type RequestBody = ortet_agent_client::Body;

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
/// For a component's own request. A start may wait 50 s for its turn, and then read a cold image.
const ASK_PATIENCE: Duration = Duration::from_secs(180);
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub(crate) struct Calls {
    http: Client<HttpConnector, RequestBody>,
    pub secret: Secret,
}

/// A node gave no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// It has not seen the request.
    #[error("node {0} cannot be reached: {1}")]
    Unsent(String, String),
    /// It may have acted on it.
    #[error("the connection to node {0} failed: {1}")]
    Broken(String, String),
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unsent(..) => Self::unavailable(failure),
            Failure::Broken(..) => Self::new(StatusCode::BAD_GATEWAY, failure.to_string()),
        }
    }
}

/// A node's whole response.
pub(crate) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub async fn read(seat: &Seat, response: Response<Incoming>) -> Result<Self, Failure> {
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| Failure::Broken(seat.node.clone(), innermost(&*error)))?;
        Ok(Self { status: head.status, headers: head.headers, body: body.to_bytes() })
    }

    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        self.status.is_success().then(|| serde_json::from_slice(&self.body).ok())?
    }

    /// What a refusal says.
    pub fn message(&self) -> String {
        let body = serde_json::from_slice::<ErrorBody>(&self.body);
        body.map_or_else(|_| self.status.to_string(), |body| body.message)
    }

    /// This refusal, as a fault of the node that gave it.
    pub fn blame(&self, seat: &Seat) -> ortet_node::Error {
        ortet_node::Error::Platform(format!("node {}: {}", seat.node, self.message()))
    }

    /// Whether this refuses a start that another node might make. `place` then leads to one.
    pub fn sends_elsewhere(&self, seat: &Seat, place: &mut Place) -> bool {
        match Hint::of(&self.headers) {
            Some(Hint::Class(class)) => place.class = Some(class),
            Some(Hint::Runtime(runtime)) => place.runtime = Some(runtime),
            Some(Hint::Full) => {}
            _ => return false,
        }
        place.except.push(seat.node.clone());
        true
    }
}

impl IntoResponse for Answer {
    fn into_response(mut self) -> Response {
        self.headers.remove(super::HINT);
        crate::proxy::remove_hop_by_hop(&mut self.headers);
        let mut response = Response::new(self.body.into());
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}

pub(crate) fn whole(bytes: Bytes) -> RequestBody {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl Calls {
    pub fn new(secret: Secret) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_PATIENCE));
        connector.set_keepalive(Some(Duration::from_secs(60)));
        let mut builder = Client::builder(TokioExecutor::new());
        Self { http: builder.pool_timer(TokioTimer::new()).build(connector), secret }
    }

    /// Sends a request as it is, but for its destination.
    pub async fn send(
        &self,
        seat: &Seat,
        mut request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, Failure> {
        let path = request.uri().path_and_query().cloned();
        let uri = Uri::builder().scheme("http").authority(seat.address.to_string());
        let uri = uri.path_and_query(path.unwrap_or(PathAndQuery::from_static("/"))).build();
        *request.uri_mut() =
            uri.map_err(|it| Failure::Unsent(seat.node.clone(), it.to_string()))?;
        *request.version_mut() = http::Version::HTTP_11;
        self.http.request(request).await.map_err(|error| {
            let failure = if error.is_connect() { Failure::Unsent } else { Failure::Broken };
            failure(seat.node.clone(), innermost(&error))
        })
    }

    /// The same, and reads the response.
    pub async fn exchange(
        &self,
        seat: &Seat,
        request: Request<RequestBody>,
    ) -> Result<Answer, Failure> {
        Answer::read(seat, self.send(seat, request).await?).await
    }

    /// Posts to one of the cluster's own routes.
    pub async fn ask(
        &self,
        seat: &Seat,
        path: &'static str,
        body: &impl Serialize,
    ) -> Result<Answer, Failure> {
        let body = whole(serde_json::to_vec(body).expect("it is plain data").into());
        let mut request = Request::post(path).body(body).expect("the path is ours");
        vouch(&self.secret, &Caller::admin(), request.headers_mut());
        let late = |_| Failure::Broken(seat.node.clone(), format!("no answer in {ASK_PATIENCE:?}"));
        tokio::time::timeout(ASK_PATIENCE, self.exchange(seat, request)).await.map_err(late)?
    }
}
