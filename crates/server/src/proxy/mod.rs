//! The proxy into sandboxes. The guest agent trusts whatever reaches it, so every token is checked
//! here, and before a paused sandbox is woken.

mod body;
mod headers;
mod ports;
mod signature;
mod target;
mod tls;

use axum::response::{IntoResponse, Response};
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    AUTHORIZATION, ORIGIN,
};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use ortet_agent_client::{Body, BoxError};
use ortet_agent_proto::{CONTROL_PORT, ENVD_PORT};
use ortet_api::ErrorBody;
use ortet_api::header::{ACCESS_TOKEN, API_KEY, SANDBOX_ID, TRAFFIC_TOKEN};
use ortet_node::{Route, SandboxInfo};
use serde::Serialize;

pub(crate) use self::headers::masked_host;
use self::signature::{Denied, Signed};
pub(crate) use self::target::Target;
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
        Self::new(StatusCode::BAD_GATEWAY, error.to_string())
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

/// The proxy, as one client connection uses it.
pub(crate) struct Proxy {
    app: App,
    ports: ports::Ports,
}

impl Proxy {
    pub fn new(app: App) -> Self {
        Self { app, ports: ports::Ports::default() }
    }

    pub async fn forward(&self, target: Target, request: Request<Incoming>) -> Response {
        let Target { id, port, uri } = target;
        let cross_origin = port == ENVD_PORT && request.headers().contains_key(ORIGIN);
        let mut request = request.map(|body| body.map_err(BoxError::from).boxed_unsync());
        *request.uri_mut() = uri;
        let mut response = match (self.try_forward(id.as_deref(), port, request).await, id) {
            (Ok(mut response), _) => {
                response.extensions_mut().insert(crate::listener::Unhurried);
                response
            }
            // A 401 is envd's own answer on E2B, and clients compare the whole body.
            (Err(error), Some(sandbox_id)) if error.status != StatusCode::UNAUTHORIZED => {
                error.respond(|error| GatewayError { error, sandbox_id, port })
            }
            (Err(error), _) => error.into_response(),
        };
        if cross_origin {
            response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
            response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, ANY);
        }
        response
    }

    async fn try_forward(
        &self,
        id: Option<&str>,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response, ApiError> {
        let node = &self.app.node;
        let sandbox = match id {
            Some(id) => node.peek(id).ok_or(Unreachable::Gone)?,
            None => {
                let signed = Signed::parse(request.method(), request.uri())?;
                let signer = |sandbox: &SandboxInfo| {
                    sandbox.access_token.as_ref().is_some_and(|token| signed.is_by(token))
                };
                node.find(signer).ok_or(Denied::Invalid)?
            }
        };
        match port {
            ENVD_PORT => admit_to_envd(&sandbox, &mut request)?,
            CONTROL_PORT => return Err(Unreachable::PortClosed.into()),
            _ => admit_to_port(&sandbox, &request)?,
        }
        headers::remove_credentials(request.headers_mut(), &sandbox, &self.app.keys);
        let route = node.route(&sandbox.id).await.map_err(|error| match error {
            ortet_node::Error::NotFound(_) => Unreachable::Gone.into(),
            error => ApiError::from(error),
        })?;
        let exchange = async {
            match port {
                ENVD_PORT => ask_envd(&route, request).await,
                _ => self.ports.forward(&route, port, self.app.config.scheme(), request).await,
            }
        };
        match route.closed.run_until_cancelled(exchange).await {
            Some(Ok(response)) => Ok(response),
            Some(Err(error)) if !route.closed.is_cancelled() => Err(error.into()),
            _ => Err(Unreachable::Gone.into()),
        }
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
        // Anyone may ask, but a stranger's asking wakes nothing.
        return sandbox.paused.map_or(Ok(()), |_| Err(Unreachable::Gone.into()));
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
    body::relay(response, route)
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
