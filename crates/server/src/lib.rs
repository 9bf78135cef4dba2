//! ortet's HTTP face: E2B's control plane and the proxy into sandboxes, on one listener.
//!
//! ```text
//! listener ──► names a sandbox? ── yes ──► proxy: tokens ──► envd, or a tunnel to a port
//!                    └──────────── no ───► routes: API key ──► Node
//! ```
//!
//! The server holds no state about sandboxes. It checks who is asking, bounds what they send, and
//! translates between the wire and [`Node`]. A [`Gateway`] has the same face, with many nodes
//! behind it.

mod cluster;
mod config;
mod console;
mod error;
mod extract;
mod fields;
mod forwarding;
mod gateway;
mod idempotency;
mod keys;
mod limits;
mod listener;
mod metadata;
mod proxy;
mod routes;
mod secret;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::future::LocalBoxFuture;
use ortet_node::Node;
use tower_service::Service;

pub use crate::config::{Config, ConfigError};
pub use crate::gateway::Gateway;
pub use crate::keys::KeyError;
pub use crate::listener::TlsError;
use crate::listener::{Handler, Listener};
use crate::proxy::{Proxy, Target};
pub use crate::routes::openapi_json;

/// Why a server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings cannot work.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The cluster's settings cannot work.
    #[error(transparent)]
    Cluster(#[from] ortet_cluster::ConfigError),
    /// The keys cannot be loaded.
    #[error(transparent)]
    Keys(#[from] KeyError),
    /// The certificate cannot be served.
    #[error(transparent)]
    Tls(#[from] TlsError),
    /// Keys would cross a network in the clear.
    #[error(
        "cannot listen on {0} without TLS: keys and sandbox traffic would cross the network in the \
         clear. Give --domain, or set server.tls_certificate and server.tls_key, or on a private \
         network set server.allow_plain_http = true"
    )]
    PlainHttp(SocketAddr),
    /// The address is taken, or is not this host's.
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen {
        /// The address asked for.
        address: SocketAddr,
        /// The system's answer.
        cause: std::io::Error,
    },
}

/// What every request shares.
struct ServerState {
    config: Config,
    node: Node,
    keys: keys::Keys,
    member: Option<Arc<cluster::Member>>,
    creates: idempotency::Answers<ortet_api::Sandbox>,
    forks: idempotency::Answers<Vec<ortet_api::ForkResult>>,
    replies: idempotency::Answers<ortet_node::Reply>,
    /// Signs upload URLs, which therefore end with the process.
    upload_key: ring::hmac::Key,
}

type App = Arc<ServerState>;

/// A server that is listening, and answers once it is [run](Server::run).
pub struct Server {
    listener: Listener,
    config: Config,
    keys: keys::Keys,
    link: Option<cluster::Link>,
}

fn admin_key() -> Option<String> {
    std::env::var("ORTET_API_KEY").ok().filter(|key| !key.trim().is_empty())
}

impl Server {
    /// Loads the keys and the certificate, and binds. The admin key is `ORTET_API_KEY` if that is
    /// set, else the file `api-key` in `data_dir`, which is made if it is missing.
    pub async fn bind(config: Config, data_dir: &Path) -> Result<Self, Error> {
        config.validate()?;
        let keys = keys::Keys::open(data_dir, admin_key())?;
        let (listener, listen) = Listener::bind(&config)?;
        Ok(Self { listener, config: Config { listen, ..config }, keys, link: None })
    }

    /// Has its node join a cluster when it runs.
    pub fn join(&mut self, cluster: &ortet_cluster::Config) -> Result<(), Error> {
        if self.config.uses_tls() {
            let why = "gateways speak plain HTTP to nodes; turn TLS on only for gateways";
            return Err(ortet_cluster::ConfigError::Invalid(why.into()).into());
        }
        let secret = ortet_cluster::Secret::load(cluster)?;
        let client = ortet_cluster::Client::new(&cluster.schedulers, &secret)?;
        let address = cluster.advertised(self.config.listen)?;
        self.link = Some(cluster::Link { client, secret, address });
        Ok(())
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.config.listen
    }

    /// Serves `node` until `shutdown`, then gives requests in flight a few seconds to finish.
    ///
    /// The futures are boxed because an `async fn` is compiled anew in each crate that awaits it,
    /// along with all that it calls, and this one calls most of the program.
    pub fn run(self, node: Node, shutdown: LocalBoxFuture<'_, ()>) -> LocalBoxFuture<'_, ()> {
        Box::pin(self.serve(node, shutdown))
    }

    async fn serve(self, node: Node, shutdown: LocalBoxFuture<'_, ()>) {
        let member = match self.link {
            Some(link) => Some(cluster::Member::start(&node, link).await),
            None => None,
        };
        node.services.expect_clients();
        let app = Arc::new(ServerState {
            config: self.config,
            node,
            keys: self.keys,
            member,
            creates: idempotency::Answers::new(),
            forks: idempotency::Answers::new(),
            replies: idempotency::Answers::new(),
            upload_key: ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &secret::random::<32>()),
        });
        let api = routes::router(Arc::clone(&app));
        let front = || Front { api: api.clone(), proxy: Arc::new(Proxy::new(Arc::clone(&app))) };
        self.listener.run(front, shutdown).await;
    }
}

/// Sends each request of one connection to the proxy or to the API.
#[derive(Clone)]
struct Front {
    api: Router,
    proxy: Arc<Proxy>,
}

impl Handler for Front {
    async fn handle(mut self, request: http::Request<Body>) -> Response {
        if let Some(response) = proxy::preflight(&request) {
            return response;
        }
        match Target::of(&request) {
            Ok(Some(target)) => self.proxy.forward(target, request).await,
            Ok(None) if let Some(page) = console::respond(&request) => page,
            Ok(None) => self.api.call(request).await.into_response(),
            Err(error) => error.into_response(),
        }
    }
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
