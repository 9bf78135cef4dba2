//! The scheduler's gRPC service.

mod bindings;
mod keys;
mod leases;
mod members;
mod mirror;
mod placement;
mod records;
mod store;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ortet_discovery::Source;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower::service_fn;

use self::records::Record;
use self::store::Store;
use crate::client::PROOF;
use crate::codec::Json;
use crate::etcd::Etcd;
use crate::protocol::*;
use crate::{ConfigError, SchedulerConfig, Secret};

const MAX_NAME_BYTES: usize = 64;
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A scheduler that is listening, and answers once it is [run](Scheduler::run).
pub struct Scheduler {
    incoming: TcpIncoming,
    shared: Arc<Shared>,
    /// Ends with the scheduler.
    _tasks: JoinSet<()>,
}

struct Shared {
    config: SchedulerConfig,
    secret: Secret,
    store: Arc<Store>,
    renewals: Mutex<leases::Due>,
    /// Paused sandboxes whose node is away, until another node's heartbeat takes them.
    orphans: Mutex<Vec<(String, Binding)>>,
}

impl Scheduler {
    /// Binds, and begins to follow etcd and the list of nodes.
    pub fn bind(config: SchedulerConfig, secret: Secret) -> Result<Self, ConfigError> {
        config.validate()?;
        let (store, upkeep) = Store::new(Etcd::new(&config)?, &config.etcd_prefix);
        let source = match &config.kubernetes {
            Some(kubernetes) => Some(Source::Kubernetes(kubernetes.clone())),
            None => (!config.nodes.is_empty()).then(|| Source::Static(config.nodes.clone())),
        };
        let listed = source.map(ortet_discovery::follow).transpose();
        let listed = listed.map_err(|error| ConfigError(error.to_string()))?;
        let incoming = TcpIncoming::bind(config.listen).map_err(|error| {
            let address = config.listen;
            ConfigError(format!(
                "cannot listen on {address}: {error}; choose another with --listen"
            ))
        })?;

        let mut tasks = JoinSet::new();
        tasks.spawn(upkeep);
        if let Some(listed) = listed {
            store.list_nodes(BTreeSet::new());
            tasks.spawn(follow_list(store.clone(), listed));
        }
        let (renewals, orphans) = (Mutex::default(), Mutex::default());
        let shared = Arc::new(Shared { config, secret, store, renewals, orphans });
        let sweeper = shared.clone();
        tasks.spawn(async move { sweeper.sweep().await });
        Ok(Self { incoming: incoming.with_nodelay(Some(true)), shared, _tasks: tasks })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.incoming.local_addr().unwrap_or(self.shared.config.listen)
    }

    /// Serves until it is dropped. No call needs to be finished, since its caller sends it again.
    pub async fn run(self) -> Result<(), ConfigError> {
        let Self { incoming, shared, _tasks } = self;
        let service = service_fn(move |request| {
            let shared = shared.clone();
            async move { Ok::<_, Infallible>(shared.answer(request).await) }
        });
        let server = Server::builder()
            .max_concurrent_streams(4096)
            .http2_keepalive_interval(Some(KEEPALIVE));
        let served = server.serve_with_incoming(service, incoming).await;
        served.map_err(|error| ConfigError(format!("cannot serve: {error}")))
    }
}

async fn follow_list(store: Arc<Store>, mut list: watch::Receiver<Option<BTreeSet<SocketAddr>>>) {
    loop {
        let listed = list.borrow_and_update().clone();
        if let Some(listed) = listed {
            let names: Vec<_> = listed.iter().map(ToString::to_string).collect();
            store.list_nodes(listed);
            tracing::info!("the listed nodes are now: {}", names.join(", "));
        }
        if list.changed().await.is_err() {
            return;
        }
    }
}

/// Refuses what could not be part of a key.
fn check_name(name: &str) -> Result<(), Status> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Status::invalid_argument(format!("an id must have 1 to {MAX_NAME_BYTES} bytes")))
}

async fn serve<C: Call, F: Future<Output = Result<C::Reply, Status>>>(
    request: http::Request<Body>,
    answer: impl Fn(C) -> F,
) -> http::Response<Body> {
    let service = service_fn(|request: tonic::Request<C>| {
        let reply = answer(request.into_inner());
        async { reply.await.map(tonic::Response::new) }
    });
    Grpc::new(Json::new()).unary(service, request).await
}

impl Shared {
    async fn answer(&self, request: http::Request<Body>) -> http::Response<Body> {
        let proof = request.headers().get(PROOF);
        if !proof.is_some_and(|proof| self.secret.confirms(PROOF, proof.as_bytes())) {
            return Status::unauthenticated("the cluster has another secret").into_http();
        }
        macro_rules! route {
            ($($call:ident => $method:ident,)*) => {
                match request.uri().path() {
                    $($call::PATH => {
                        Box::pin(serve(request, |call: $call| self.$method(call))).await
                    })*
                    _ => Status::unimplemented("this scheduler is older than its caller").into_http(),
                }
            };
        }
        route! {
            Heartbeat => heartbeat,
            Bind => bind,
            Audit => audit,
            Place => place,
            IsAllowed => is_allowed,
            Locate => locate,
            FindHome => find_home,
            MakeHome => make_home,
            ListNodes => list_nodes,
            Catalog => catalog,
            FindHolders => find_holders,
            FindKey => find_key,
            ListKeys => list_keys,
            AddKey => add_key,
            RevokeKey => revoke_key,
        }
    }

    /// How long after reaching etcd this scheduler cannot tell that a node is away.
    fn grace(&self) -> Duration {
        Duration::from_secs(self.config.node_timeout_seconds.into())
    }

    fn lost_after(&self) -> Duration {
        Duration::from_secs(self.config.lost_after_seconds.into())
    }

    /// A record from the mirror, or from etcd if the mirror has none or is in doubt. While etcd is
    /// down, an old record still serves.
    async fn read(&self, key: String, fresh: bool) -> Result<Option<Record>, Status> {
        let known = self.store.mirror()?.get(&key).cloned();
        if known.is_some() && !fresh {
            return Ok(known);
        }
        let read = self.store.transact(1, move |draft| draft.get(&key)).await;
        read.or_else(|status| known.map(Some).ok_or(status))
    }

    async fn catalog(&self, Catalog { changed }: Catalog) -> Result<u64, Status> {
        let mark = self.store.transact(1, move |draft| {
            if changed {
                draft.put(records::CATALOG.into(), Record::Mark(fastrand::u64(1..)), 0);
            }
            draft.get(records::CATALOG)
        });
        Ok(if let Some(Record::Mark(mark)) = mark.await? { mark } else { 0 })
    }
}
