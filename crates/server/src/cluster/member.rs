//! A node as one of a cluster's: its heartbeat, and what it asks of the others.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use http::StatusCode;
use ortet_cluster::protocol::{
    Binding, CatalogVersion, FindHolders, FindHome, Heartbeat, HeartbeatReply, Holdings, ListNodes,
    Load, MAX_HOLDINGS, NodeEndpoint, Place,
};
use ortet_cluster::{CallError, Client, Secret};
use ortet_node::records::{AdoptionRecord, Record, SandboxInfoRecord, Versioned};
use ortet_node::{
    Admitted, Adoption, Child, Cluster, Error, Holder, Monitor, Needs, Node, PeerDirectory, Peers,
    Quota, Result, SandboxSummary, Sandboxes,
};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::bindings::{BindingSender, Bindings};
use super::{
    NODES_TRIED, NodeCallError, NodeClient, NodeResponse, homes, path, runtimes, template_key,
    unavailable,
};

const RETRY: Duration = Duration::from_millis(500);
/// How long work that can do without the scheduler waits for it.
const OPTIONAL_CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a node has to say that it keeps a paused sandbox. It may wait for its binding meanwhile.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(10);
const TEMPLATES_REMEMBERED: usize = 2048;
const ADOPTIONS_AT_ONCE: usize = 8;

/// What a node needs in order to join.
pub(crate) struct Link {
    pub client: Client,
    pub secret: Secret,
    /// Where the others reach it.
    pub address: SocketAddr,
}

pub(crate) struct Member {
    monitor: Arc<Monitor>,
    peers: Arc<Peers>,
    sandboxes: Arc<Sandboxes>,
    endpoint: NodeEndpoint,
    client: Client,
    pub node_client: NodeClient,
    bindings: Arc<Bindings>,
    /// What it has lately started or made: when, and whether that needs a node of its class.
    templates: Mutex<HashMap<u64, (Instant, bool)>>,
    repository: OnceLock<String>,
    /// Each is dropped once a heartbeat that has not begun yet is over.
    awaiting_heartbeat: Mutex<Vec<oneshot::Sender<()>>>,
    heartbeat_wanted: Notify,
}

impl Member {
    /// Joins, and stays a member until the process ends.
    pub async fn start(node: &Node, Link { client, secret, address }: Link) -> Arc<Self> {
        let member = Arc::new(Self {
            monitor: node.monitor.clone(),
            peers: node.peers.clone(),
            sandboxes: node.sandboxes.clone(),
            endpoint: NodeEndpoint { node: node.id.clone(), address },
            client: client.clone(),
            node_client: NodeClient::new(secret.clone()),
            bindings: Arc::default(),
            templates: Mutex::default(),
            repository: OnceLock::new(),
            awaiting_heartbeat: Mutex::default(),
            heartbeat_wanted: Notify::new(),
        });
        node.cluster.join(member.clone());
        if let Err(error) =
            node.peers.join(&secret.proof("peers"), address.ip(), member.clone()).await
        {
            tracing::error!(%error, "going on without peers");
        }
        let (accept, accepted) = watch::channel(false);
        tokio::spawn(BindingSender::new(node, client, member.bindings.clone()).run(accepted));
        tokio::spawn(member.clone().learn_repository());
        tokio::spawn(member.clone().send_heartbeats(accept));
        member
    }

    /// Notes that the node has a template's layers at hand.
    pub fn has_cached(&self, team: &str, reference: &str, needs_own_class: Option<bool>) {
        let mut templates = self.templates.lock();
        let entry =
            templates.entry(template_key(team, reference)).or_insert((Instant::now(), false));
        *entry = (Instant::now(), needs_own_class.unwrap_or(entry.1));
        if templates.len() > TEMPLATES_REMEMBERED {
            let oldest = templates.values().map(|(used, _)| *used).min();
            templates.retain(|_, (used, _)| Some(*used) != oldest);
        }
    }

    /// Sends a heartbeat now, and waits for it. So the scheduler knows the node's present state
    /// when this returns, unless it cannot be reached.
    pub async fn report_now(&self) {
        let (waiter, over) = oneshot::channel();
        self.awaiting_heartbeat.lock().push(waiter);
        self.heartbeat_wanted.notify_one();
        let _ = timeout(OPTIONAL_CALL_TIMEOUT, over).await;
    }

    /// Apart from the heartbeat, which must go on while the repository is down.
    async fn learn_repository(self: Arc<Self>) {
        loop {
            match self.monitor.repository_id().await {
                Ok(id) => return drop(id.map(|id| self.repository.set(id))),
                Err(_) => sleep(OPTIONAL_CALL_TIMEOUT).await,
            }
        }
    }

    async fn send_heartbeats(self: Arc<Self>, accept: watch::Sender<bool>) {
        let (mut known, mut last_error) = (0, Some(String::new()));
        loop {
            let waiters = std::mem::take(&mut *self.awaiting_heartbeat.lock());
            let reply = self.heartbeat(known).await;
            drop(waiters);
            let error_text = reply.as_ref().err().map(ToString::to_string);
            match &error_text {
                _ if error_text == last_error => {}
                Some(error) => tracing::warn!("a heartbeat failed: {error}"),
                None => tracing::info!("the cluster has this node at {}", self.endpoint.address),
            }
            last_error = error_text;
            match reply {
                Ok(HeartbeatReply { interval_ms, holdings, orphans }) => {
                    accept.send_replace(true);
                    known = holdings;
                    tokio::spawn(adopt_all(self.sandboxes.clone(), orphans));
                    let interval = Duration::from_millis(interval_ms);
                    let _ = timeout(interval, self.heartbeat_wanted.notified()).await;
                }
                Err(error) => {
                    if matches!(error, CallError::Refused(_)) {
                        accept.send_replace(false);
                    }
                    sleep(RETRY).await;
                }
            }
        }
    }

    async fn heartbeat(&self, known_holdings: u64) -> Result<HeartbeatReply, CallError> {
        let monitor = self.monitor.clone();
        let room = tokio::task::spawn_blocking(move || monitor.headroom()).await;
        let small = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let load = match room {
            Ok(Ok(room)) => Load {
                cpus: small(room.cpus as u64),
                runnable: room.runnable,
                memory_mib: small(room.memory.total_mib),
                available_mib: small(room.memory.available_mib),
                draining: room.draining,
            },
            _ => Load { draining: true, ..Load::default() },
        };
        let holdings = Some(self.holdings().await).filter(|now| now.digest() != known_holdings);
        let (endpoint, class) = (self.endpoint.clone(), self.monitor.class());
        let repository = self.repository.get().cloned();
        let other_classes = self.monitor.other_classes();
        let runtimes = runtimes::advertised(self.monitor.runtime_rules());
        let heartbeat =
            Heartbeat { endpoint, class, other_classes, runtimes, repository, load, holdings };
        self.client.call(heartbeat).await
    }

    async fn holdings(&self) -> Holdings {
        let mut holdings = Holdings::default();
        if let Ok(Some(holder)) = timeout(RETRY, self.peers.report()).await {
            (holdings.peer_address, holdings.layers) = (Some(holder.address), holder.layers);
            holdings.layers.truncate(MAX_HOLDINGS);
        }
        for (template, (_, bound)) in &*self.templates.lock() {
            holdings.templates.push(*template);
            holdings.class_bound.extend(bound.then_some(*template));
        }
        for list in [&mut holdings.templates, &mut holdings.class_bound, &mut holdings.layers] {
            list.sort_unstable();
        }
        holdings
    }

    /// Asks other nodes in turn, until one does it.
    async fn ask_other_nodes(
        &self,
        mut place: Place,
        path: &'static str,
        body: &(impl Serialize + Sync),
    ) -> Result<(NodeEndpoint, NodeResponse)> {
        place.except.push(self.endpoint.node.clone());
        let mut why = "the cluster has reached its maximum number of concurrent sandboxes".into();
        for _ in 0..NODES_TRIED {
            let endpoint = self.client.call(place.clone()).await.map_err(|it| unavailable(&it))?;
            let Some(endpoint) = endpoint else { break };
            match self.node_client.ask(&endpoint, path, body).await {
                Ok(answer) if answer.status.is_success() => return Ok((endpoint, answer)),
                Ok(answer) if answer.redirects(&endpoint, &mut place) => why = answer.message(),
                Ok(answer) if answer.status == StatusCode::TOO_MANY_REQUESTS => {
                    return Err(Error::Exhausted(answer.message()));
                }
                Ok(answer) => return Err(answer.blame(&endpoint)),
                Err(NodeCallError::NotSent(..)) => place.except.push(endpoint.node),
                Err(broken) => return Err(Error::Platform(broken.to_string())),
            }
        }
        runtimes::check_some_node_allows(&self.client, &place).await?;
        Err(Error::NoRoom(why))
    }
}

async fn adopt_all(sandboxes: Arc<Sandboxes>, orphans: Vec<(String, Binding)>) {
    let adopt = |(id, binding): (String, Binding)| {
        let (sandboxes, sandbox) = (sandboxes.clone(), id.clone());
        let adoption = Adoption { id, team: binding.team, from: Some(binding.node), run_for: None };
        async move {
            if let Err(error) = sandboxes.adopt(adoption).await {
                tracing::info!(sandbox, %error, "cannot take over from a node that is away");
            }
        }
    };
    stream::iter(orphans).for_each_concurrent(ADOPTIONS_AT_ONCE, adopt).await;
}

#[async_trait::async_trait]
impl Cluster for Member {
    async fn admit(&self, summary: SandboxSummary, quota: Quota) -> Result<Admitted> {
        self.bindings.admit(summary, quota).await
    }

    fn changed(&self, id: &str) {
        self.bindings.changed(id);
    }

    async fn flush(&self) {
        self.bindings.flush().await;
    }

    async fn catalog(&self, changed: bool) -> Option<u64> {
        timeout(OPTIONAL_CALL_TIMEOUT, self.client.call(CatalogVersion { changed }))
            .await
            .ok()?
            .ok()
    }

    async fn await_build(&self, team: &str, reference: &str) -> Result<bool> {
        let find = FindHome(homes::names(team, reference, None));
        let home = homes::endpoint(self.client.call(find).await.map_err(|it| unavailable(&it))?)?;
        let Some(home) = home.filter(|home| home.node != self.endpoint.node) else {
            return Ok(false);
        };
        let body = serde_json::json!({ "team": team, "reference": reference });
        loop {
            let answer = self.node_client.ask(&home, path::AWAIT_BUILD, &body).await;
            let answer = answer.map_err(|failure| Error::Unavailable(failure.to_string()))?;
            match answer.status {
                StatusCode::ACCEPTED => {}
                StatusCode::NO_CONTENT => return Ok(true),
                StatusCode::NOT_FOUND => return Ok(false),
                StatusCode::BAD_REQUEST => return Err(Error::Invalid(answer.message())),
                _ => return Err(answer.blame(&home)),
            }
        }
    }

    async fn hand_over(&self, sandbox: Adoption, needs: Needs) -> Result<()> {
        let sandbox = Versioned(AdoptionRecord::of(&sandbox));
        self.ask_other_nodes(runtimes::place(needs), path::ADOPT, &sandbox).await.map(drop)
    }

    async fn leave_with(&self, node: &str, sandbox: Adoption) -> Option<String> {
        let sandbox = Versioned(AdoptionRecord::of(&sandbox));
        let kept = async {
            let endpoints = self.client.call(ListNodes).await.ok()?;
            // A node that has been replaced is listed a while longer, with its successor's address.
            let endpoint = endpoints
                .iter()
                .find(|it| it.node == node && it.address != self.endpoint.address)?;
            self.node_client.ask(endpoint, path::ADOPT, &sandbox).await.ok()?.json()
        };
        timeout(KEEPER_TIMEOUT, kept).await.ok()?
    }

    async fn spread(&self, capture: &str, needs: Needs) -> Result<Child> {
        // So that siblings gather where the capture has been fetched already.
        let place = Place { template: Some(template_key("", capture)), ..runtimes::place(needs) };
        let body = serde_json::json!({ "capture": capture });
        let (NodeEndpoint { node, .. }, answer) =
            self.ask_other_nodes(place, path::GROW, &body).await?;
        let Versioned::<SandboxInfoRecord>(info) =
            answer.json().ok_or_else(|| Error::Platform(format!("node {node} made no sense")))?;
        Ok(Child { info: Arc::new(info.value()), node })
    }
}

#[async_trait::async_trait]
impl PeerDirectory for Member {
    async fn holders(&self, layers: &[u64]) -> Vec<Holder> {
        let find = FindHolders { node: self.endpoint.node.clone(), layers: layers.to_vec() };
        let found =
            timeout(OPTIONAL_CALL_TIMEOUT, self.client.call(find)).await.ok().and_then(Result::ok);
        found.into_iter().flatten().map(|(address, layers)| Holder { address, layers }).collect()
    }
}
