//! The proxy into sandboxes. The guest agent trusts whatever reaches it, so every token is checked
//! here, and before a paused sandbox is woken.

mod body;
mod headers;
mod padding;
mod ports;
mod recording;
mod shared_origin;
mod signature;
mod target;
mod tls;
mod upgrade;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    AUTHORIZATION, ORIGIN,
};
use http::{HeaderValue, Method, Request, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use ortet_agent_client::{Body, BoxError};
use ortet_agent_proto::{CONTROL_PORT, ENVD_PORT};
use ortet_api::ErrorBody;
use ortet_api::header::{ACCESS_TOKEN, API_KEY, SANDBOX_ID, TRAFFIC_TOKEN};
use ortet_node::{Node, Route, SandboxInfo};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

pub(crate) use self::headers::{masked_host, remove_hop_by_hop, remove_keys};
use self::recording::Recording;
use self::signature::{Denied, Signed};
pub(crate) use self::target::Target;
pub(crate) use self::upgrade::{ready_to_pass, switch};
use crate::cluster::Hint;
use crate::error::ApiError;
use crate::{App, secret};

const ANY: HeaderValue = HeaderValue::from_static("*");

/// Why a request did not reach a guest or get its answer. The SDKs search the first two messages.
#[derive(Debug, thiserror::Error)]
enum Unreachable {
    #[error("The sandbox was not found")]
    Gone,
    #[error("The sandbox is running but the port is not open")]
    PortClosed,
    #[error("The connection into the sandbox failed: {0}")]
    Broken(BoxError),
}

impl Unreachable {
    fn broken(cause: impl Into<BoxError>) -> Self {
        Self::Broken(cause.into())
    }
}

impl From<Unreachable> for ApiError {
    fn from(error: Unreachable) -> Self {
        let refusal = Self::new(StatusCode::BAD_GATEWAY, error.to_string());
        if matches!(error, Unreachable::Broken(_)) { refusal.may_have_run() } else { refusal }
    }
}

impl From<Denied> for ApiError {
    fn from(error: Denied) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, error.to_string())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GatewayError {
    #[serde(flatten)]
    error: ErrorBody,
    sandbox_id: String,
    port: u16,
}

/// What the response to a request for a sandbox needs to know of it.
pub(crate) struct Ending {
    id: Option<String>,
    port: u16,
    cross_origin: bool,
    multiplexed: bool,
    has_own_origin: bool,
}

impl Ending {
    pub fn of<B>(Target { id, port, .. }: &Target, request: &Request<B>) -> Self {
        let cross_origin = *port == ENVD_PORT && request.headers().contains_key(ORIGIN);
        let multiplexed = request.version() == Version::HTTP_2;
        let has_own_origin = target::by_host_header(request.headers()).is_some();
        Self { id: id.clone(), port: *port, cross_origin, multiplexed, has_own_origin }
    }

    pub fn respond(self, outcome: Result<Response, ApiError>) -> Response {
        let Self { id, port, cross_origin, multiplexed, has_own_origin } = self;
        let mut response = match (outcome, id) {
            (Ok(mut response), _) => {
                response.extensions_mut().insert(crate::listener::Unhurried);
                if multiplexed && port == ENVD_PORT { padding::pad(response) } else { response }
            }
            // A 401 is envd's own answer on E2B, and clients compare the whole body.
            (Err(error), Some(sandbox_id)) if error.status != StatusCode::UNAUTHORIZED => {
                error.respond(|error| GatewayError { error, sandbox_id, port })
            }
            (Err(error), _) => error.into_response(),
        };
        if !has_own_origin {
            shared_origin::confine(response.headers_mut());
            if port == ENVD_PORT {
                shared_origin::confine_file(response.headers_mut());
            }
        }
        if cross_origin {
            response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
            response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, ANY);
        }
        response
    }
}

/// The sandbox does not run here, and has seen nothing of the request.
pub(crate) fn gone() -> ApiError {
    ApiError::from(Unreachable::Gone).with_hint(Hint::Absent)
}

pub(crate) fn bad_signature() -> ApiError {
    Denied::Invalid.into()
}

/// Refuses a request that names no sandbox, unless it has the form of a signed file URL.
pub(crate) fn check_signed(method: &Method, uri: &Uri) -> Result<(), ApiError> {
    Ok(Signed::parse(method, uri).map(drop)?)
}

/// The sandbox whose token has signed a file URL.
pub(crate) fn signer(
    node: &Node,
    method: &Method,
    uri: &Uri,
) -> Result<Arc<SandboxInfo>, ApiError> {
    let signed = Signed::parse(method, uri)?;
    let signs =
        |it: &SandboxInfo| it.access_token.as_ref().is_some_and(|token| signed.is_by(token));
    node.table.find(signs).ok_or_else(bad_signature)
}

/// Streams a node's response, until `closed`.
pub(crate) fn relay_until(
    response: Response<Incoming>,
    closed: &CancellationToken,
) -> Result<Response, ApiError> {
    Ok(body::relay(response, closed)?)
}

/// The proxy, as one client connection uses it.
pub(crate) struct Proxy {
    app: App,
    ports: ports::Ports,
}

impl Proxy {
    pub fn new(app: App) -> Self {
        Self { app, ports: ports::Ports::default() }
    }

    pub async fn forward(&self, target: Target, request: Request<axum::body::Body>) -> Response {
        let ending = Ending::of(&target, &request);
        let mut request = request.map(|body| body.map_err(BoxError::from).boxed_unsync());
        *request.uri_mut() = target.uri;
        ending.respond(self.try_forward(target.id.as_deref(), target.port, request).await)
    }

    async fn try_forward(
        &self,
        id: Option<&str>,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response, ApiError> {
        let node = &self.app.node;
        let sandbox = match id {
            Some(id) => node.table.peek(id).ok_or_else(gone)?,
            None => signer(node, request.method(), request.uri())?,
        };
        match port {
            ENVD_PORT => admit_to_envd(&sandbox, &mut request)?,
            CONTROL_PORT => return Err(Unreachable::PortClosed.into()),
            _ => admit_to_port(&sandbox, &request)?,
        }
        let lacks_token = headers::lacks_interpreters_token(request.headers(), &sandbox, port);
        headers::remove_credentials(request.headers_mut(), &sandbox, &self.app.keys);
        let route = node.sandboxes.route(&sandbox.id).await.map_err(|error| match error {
            ortet_node::Error::NotFound(_) => self.explain(gone(), &sandbox.id),
            error => ApiError::from(error),
        })?;
        let watched = (port == ENVD_PORT).then(|| node.histories.watch(&sandbox.id, &request));
        let recording = watched.flatten().map(|exchange| Recording::of(exchange, &mut request));
        let exchange = async {
            match port {
                ENVD_PORT => ask_envd(&route, request).await.map(|response| match recording {
                    Some(recording) => recording.through(response),
                    None => response,
                }),
                _ => {
                    let scheme = self.app.config.scheme();
                    self.ports.forward(&route, port, scheme, lacks_token, request).await
                }
            }
        };
        match route.closed.run_until_cancelled(exchange).await {
            Some(Ok(response)) => Ok(response.map(|body| body::carrying(body, route.open))),
            Some(Err(error)) if !route.closed.is_cancelled() => Err(error.into()),
            _ => Err(self.explain(Unreachable::Gone.into(), &sandbox.id).may_have_run()),
        }
    }

    /// Adds to the error of a sandbox that does not run, if it still exists.
    fn explain(&self, mut gone: ApiError, id: &str) -> ApiError {
        if let Some(sandbox) = self.app.node.table.peek(id).filter(|it| it.is_at_rest()) {
            let paused = || format!("it is paused; connect to it, or run `ortet resume {id}`");
            gone.message =
                format!("{}: {}", gone.message, sandbox.failure().unwrap_or_else(paused));
        }
        gone
    }
}

fn carries(request: &Request<Body>, header: &str, token: &str) -> bool {
    request.headers().get(header).is_some_and(|given| secret::same(given, token))
}

fn admit_to_envd(sandbox: &SandboxInfo, request: &mut Request<Body>) -> Result<(), ApiError> {
    if request.uri().path() == "/init" {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "/init is for the host alone"));
    }
    let Some(token) = &sandbox.access_token else {
        return Ok(());
    };
    if carries(request, ACCESS_TOKEN, token) {
        return Ok(());
    }
    if request.uri().path() == "/health" {
        // Anyone may ask, but a stranger's asking resumes nothing.
        return if sandbox.is_at_rest() { Err(gone()) } else { Ok(()) };
    }
    Signed::parse(request.method(), request.uri())?.check(token, Timestamp::now().as_second())?;
    // This header could name another user than the one signed for.
    request.headers_mut().remove(AUTHORIZATION);
    Ok(())
}

fn admit_to_port(sandbox: &SandboxInfo, request: &Request<Body>) -> Result<(), ApiError> {
    match &sandbox.traffic_token {
        Some(token) if !carries(request, TRAFFIC_TOKEN, token) => Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("The sandbox is private: send its trafficAccessToken as {TRAFFIC_TOKEN}"),
        )),
        _ => Ok(()),
    }
}

async fn ask_envd(route: &Route, mut request: Request<Body>) -> Result<Response, Unreachable> {
    headers::remove_hop_by_hop(request.headers_mut());
    request.headers_mut().remove(API_KEY);
    let response = route.agent.envd(request).await.map_err(Unreachable::broken)?;
    body::relay(response, &route.closed)
}

/// Answers a browser that asks whether it may call envd. Its question carries no token, and often
/// no sandbox id. Other ports answer for themselves.
pub(crate) fn preflight<B>(request: &Request<B>) -> Option<Response> {
    if request.method() != Method::OPTIONS {
        return None;
    }
    let asked = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS);
    let for_envd = match Target::of(request) {
        Ok(Some(target)) => target.port == ENVD_PORT,
        _ => asked?.to_str().ok()?.to_ascii_lowercase().contains(SANDBOX_ID),
    };
    let allowed = [
        (ACCESS_CONTROL_ALLOW_ORIGIN, ANY),
        (ACCESS_CONTROL_ALLOW_METHODS, ANY),
        (ACCESS_CONTROL_ALLOW_HEADERS, asked.cloned().unwrap_or(ANY)),
        (ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
    ];
    for_envd.then(|| (StatusCode::NO_CONTENT, allowed).into_response())
}
