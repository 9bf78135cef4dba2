//! One E2B endpoint in front of many nodes. It keeps nothing that it cannot ask for again.
//!
//! ```text
//! listener ──► names a sandbox? ── yes ──► traffic: streamed to its node, which checks the tokens
//!                    └──────────── no ───► api: the key ──► one node, or all of them
//! ```

mod api;
mod diffs;
mod directory;
mod events;
mod forward;
mod history;
mod keys;
mod lists;
mod metrics;
mod overview;
mod replay;
mod sandboxes;
mod services;
mod templates;
mod traffic;
mod transfer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::future::LocalBoxFuture;
use ortet_cluster::{Client, ConfigError, Secret};
use tokio::sync::Semaphore;

use self::directory::Directory;
use self::metrics::Metrics;
use crate::cluster::{HEADER_PREFIX, NodeClient};
use crate::error::ApiError;
use crate::listener::{Handler, Listener};
use crate::proxy::{self, Target};
use crate::{Config, Error, console};

const LOOKUPS_AT_ONCE: usize = 128;
const SEARCHES_AT_ONCE: usize = 16;

type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A gateway that is listening, and answers once it is [run](Gateway::run).
pub struct Gateway {
    listener: Listener,
    dispatcher: Arc<Dispatcher>,
}

/// Finds the node or nodes that each request is for, and passes the request on.
struct Dispatcher {
    config: Config,
    scheduler: Client,
    node_client: NodeClient,
    directory: Directory,
    keys: keys::Keys,
    metrics: Metrics,
    /// Anyone can cause a look-up in the scheduler or a search of all nodes, so few run at once.
    lookups: Semaphore,
    searches: Semaphore,
}

impl Gateway {
    /// Loads the certificate, and binds. The admin key is `ORTET_API_KEY`.
    pub fn bind(config: Config, cluster: &ortet_cluster::Config) -> Result<Self, Error> {
        config.validate()?;
        let missing = "a gateway needs the admin key in ORTET_API_KEY, the same in each of them";
        let admin_key = crate::admin_key().ok_or_else(|| ConfigError::Invalid(missing.into()))?;
        let secret = Secret::load(cluster)?;
        let scheduler = Client::new(&cluster.schedulers, &secret)?;
        let (listener, listen) = Listener::bind(&config)?;
        let dispatcher = Dispatcher {
            config: Config { listen, ..config },
            scheduler,
            node_client: NodeClient::new(secret),
            directory: Directory::default(),
            keys: keys::Keys::new(&admin_key),
            metrics: Metrics::new(),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
            searches: Semaphore::new(SEARCHES_AT_ONCE),
        };
        Ok(Self { listener, dispatcher: Arc::new(dispatcher) })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.dispatcher.config.listen
    }

    /// Serves until `shutdown`, then gives requests in flight a few seconds to finish.
    ///
    /// The futures are boxed for the same reason as those of [`Server::run`](crate::Server::run).
    pub fn run(self, shutdown: LocalBoxFuture<'_, ()>) -> LocalBoxFuture<'_, ()> {
        Box::pin(self.serve(shutdown))
    }

    async fn serve(self, shutdown: LocalBoxFuture<'_, ()>) {
        tokio::select! {
            () = self.dispatcher.follow_nodes() => {}
            () = self.listener.run(|| RequestHandler(self.dispatcher.clone()), shutdown) => {}
        }
    }
}

#[derive(Clone)]
struct RequestHandler(Arc<Dispatcher>);

impl Handler for RequestHandler {
    async fn handle(self, mut request: http::Request<Body>) -> Response {
        if let Some(response) = proxy::preflight(&request) {
            return response;
        }
        let ours = request.headers().keys().filter(|name| name.as_str().starts_with(HEADER_PREFIX));
        for name in ours.cloned().collect::<Vec<_>>() {
            request.headers_mut().remove(name);
        }
        let began = Instant::now();
        let (kind, response) = match Target::of(&request) {
            Ok(Some(target)) => ("traffic", Box::pin(self.0.traffic(target, request)).await),
            Ok(None) if let Some(page) = console::respond(&request) => ("api", page),
            Ok(None) => ("api", Box::pin(self.0.api(request)).await.into_response()),
            Err(error) => ("traffic", error.into_response()),
        };
        self.0.metrics.count(kind, response.status(), began.elapsed());
        response
    }
}
