//! An async client: [`Client`] for the control plane, [`Envd`] for commands and files in a sandbox.

mod control;
mod datasets;
mod diffs;
mod envd;
mod frames;
mod history;
mod overview;
mod process;
mod secrets;
mod services;
mod volumes;
mod webhooks;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::RequestBuilder;
use reqwest::header::HeaderValue;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use diffs::DiffOf;
pub use envd::Envd;
pub use process::{Event, Exec, Exit, Output, Process, Signal, Stream, TerminalSize};
pub use reqwest::{Body, Method, Response, Upgraded, Url};
pub use services::ForwardClient;

use crate::header;

/// The most that is read of a reply that is held in memory. A guest may be the one replying.
const MAX_REPLY: usize = 256 << 20;
/// The most that is read of an error's body.
const MAX_ERROR: usize = 64 << 10;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The node's address cannot be used.
    #[error("{0:?} is not a node's URL; give one such as http://127.0.0.1:8000")]
    Url(String),
    /// A key or token cannot be sent.
    #[error("the key holds characters that an HTTP header cannot carry")]
    Key,
    /// A name or id that a URL's path cannot hold.
    #[error("{0:?} is not a valid name or id")]
    Name(String),
    /// No connection could be made, so nothing was sent.
    #[error("cannot reach {url}: {cause}")]
    Unreachable {
        /// The node.
        url: String,
        /// What the system said.
        cause: String,
    },
    /// The connection broke, so the request may or may not have taken effect.
    #[error("the connection to the node broke: {0}")]
    Broken(String),
    /// The node, or its proxy, said no.
    #[error("{message}")]
    Status {
        /// The HTTP status.
        status: u16,
        /// The node's explanation.
        message: String,
    },
    /// The agent in the sandbox said no.
    #[error("{message}")]
    Rpc {
        /// A Connect error code, such as `not_found`.
        code: String,
        /// The agent's explanation.
        message: String,
    },
    /// The reply is not what the protocol allows.
    #[error("the reply makes no sense: {0}")]
    Protocol(String),
}

/// The result of a request.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The HTTP status, if the node answered with one.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// Whether the agent answered with this Connect error code.
    pub fn is_rpc(&self, wanted: &str) -> bool {
        matches!(self, Self::Rpc { code, .. } if code == wanted)
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        // Only the innermost cause says anything, and the outer ones quote signed URLs.
        let url = error.url().map(|url| url.origin().ascii_serialization());
        let error = error.without_url();
        let cause = ortet_util::root_cause(&error).to_string();
        match url {
            Some(url) if error.is_connect() => Self::Unreachable { url, cause },
            _ => Self::Broken(cause),
        }
    }
}

/// A node and a key. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
    key: HeaderValue,
    node: crate::NodeQuery,
}

impl Client {
    /// A client for the node at `url`. It connects when it is first used.
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let base = Url::parse(url)
            .ok()
            .filter(|base| matches!(base.scheme(), "http" | "https"))
            .ok_or_else(|| Error::Url(url.to_owned()))?;
        // An error only means that the process has chosen its provider already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            http: http_client(&base).build()?,
            base,
            key: secret_header(key)?,
            node: crate::NodeQuery::default(),
        })
    }

    /// Has a gateway pass drains, and requests for metrics and about storage, to the node with this id.
    #[must_use]
    pub fn for_node(&self, node: Option<String>) -> Self {
        Self { node: crate::NodeQuery { node }, ..self.clone() }
    }

    /// The node's URL.
    pub fn url(&self) -> &Url {
        &self.base
    }

    /// A request with the key, to the path made of `segments`, each of which is escaped.
    pub fn request(&self, method: Method, segments: &[&str]) -> Result<RequestBuilder> {
        Ok(self
            .anonymous(method, segments)?
            .header(header::API_KEY, self.key.clone())
            .query(&self.node))
    }

    fn anonymous(&self, method: Method, segments: &[&str]) -> Result<RequestBuilder> {
        // These would vanish from the path, and so select another route.
        if let Some(odd) = segments.iter().find(|s| matches!(**s, "" | "." | "..")) {
            return Err(Error::Name((*odd).to_owned()));
        }
        let mut url = self.base.clone();
        url.path_segments_mut()
            .map_err(|()| Error::Url(self.base.to_string()))?
            .pop_if_empty()
            .extend(segments);
        Ok(self.http.request(method, url))
    }
}

fn http_client(base: &Url) -> reqwest::ClientBuilder {
    // A guest writes some replies, and must not be able to send the client elsewhere.
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(30))
        .user_agent(concat!("ortet/", env!("CARGO_PKG_VERSION")));
    // By default an upload fails once the guest has taken none of it for 30 s.
    #[cfg(target_os = "linux")]
    {
        builder = builder.tcp_user_timeout(None);
    }
    if is_loopback(base) {
        builder = builder.no_proxy();
        if base.scheme() == "http" {
            // Loading the system's roots would take longer than most requests do.
            builder = builder.tls_certs_only([]);
        }
    }
    builder
}

/// Whether `url` names this machine.
pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// The value of [`SandboxQuery::metadata`](crate::SandboxQuery::metadata) that matches `pairs`.
pub fn metadata_filter(pairs: &BTreeMap<String, String>) -> String {
    let once = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let twice = |text: &str| once(&once(text));
    let pairs: Vec<_> = pairs.iter().map(|(k, v)| format!("{}={}", twice(k), twice(v))).collect();
    pairs.join("&")
}

fn secret_header(text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|_| Error::Key)?;
    value.set_sensitive(true);
    Ok(value)
}

/// Sends a request, and turns any status but a success into an error.
async fn send(request: RequestBuilder) -> Result<Response> {
    check(request.send().await?).await
}

async fn check(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = read(response, MAX_ERROR).await.unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let message = match body["message"].as_str() {
        Some(message) => message.to_owned(),
        None => format!("the server answered {status}; is it an ortet node?"),
    };
    Err(match body["code"].as_str() {
        Some(code) => Error::Rpc { code: code.to_owned(), message },
        None => Error::Status { status: status.as_u16(), message },
    })
}

async fn read(mut response: Response, limit: usize) -> Result<Bytes> {
    let mut body = BytesMut::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Err(Error::Protocol(format!("it is longer than {limit} bytes")));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| Error::Protocol(error.to_string()))
}

/// Sends a request and parses its reply.
async fn call<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    parse(&read(send(request).await?, MAX_REPLY).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment_of_the_path() {
        let client = Client::new("http://127.0.0.1:1/prefix/", "key").unwrap();
        let request = client.request(Method::GET, &["templates", "team/a:b?c#d%2e"]).unwrap();
        assert_eq!(
            request.build().unwrap().url().path(),
            "/prefix/templates/team%2Fa:b%3Fc%23d%252e"
        );
        assert!(matches!(client.request(Method::GET, &["templates", ".."]), Err(Error::Name(_))));
    }

    #[test]
    fn a_metadata_filter_is_encoded_as_the_sdk_does() {
        let pairs = BTreeMap::from([("k y".to_owned(), "a&b=c".to_owned())]);
        assert_eq!(metadata_filter(&pairs), "k%2520y=a%2526b%253Dc");
    }

    #[test]
    fn an_address_without_a_scheme_is_refused() {
        assert!(matches!(Client::new("localhost:8000", "key"), Err(Error::Url(_))));
    }
}
