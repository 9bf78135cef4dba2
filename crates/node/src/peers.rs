//! Layers from other nodes of a cluster. `docs/peers.md` describes how.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ortet_peers::{Holder, Options, PeerDirectory, Swarm};
use ortet_store::Provider;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::timeout;

use crate::Node;
use crate::error::{Doing, Result, blocking};

/// How long a report waits for the storage daemon, and a shutdown for peers to hear of it.
const PATIENCE: Duration = Duration::from_millis(500);

/// Whether and where this node exchanges layers with others.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PeersConfig {
    /// Whether the node reads layers from other nodes, and serves them its own. It needs a cluster.
    pub enabled: bool,
    /// The UDP address to serve on, which every other node must be able to reach.
    ///
    /// Port 0 takes any free port. With an unspecified address such as `0.0.0.0`, the node listens
    /// only on its address in the cluster, if that is one of the host's own addresses.
    pub listen: SocketAddr,
    /// How long a peer may take to connect, and to send each chunk: 100 to 8000.
    ///
    /// A whole request, of up to 4 MiB, may take three times as long.
    pub timeout_ms: u64,
}

impl Default for PeersConfig {
    fn default() -> Self {
        Self { enabled: false, listen: (Ipv4Addr::UNSPECIFIED, 7070).into(), timeout_ms: 2000 }
    }
}

pub(crate) struct Peers {
    config: PeersConfig,
    pub swarm: tokio::sync::OnceCell<Swarm>,
    /// What the storage daemon last said of its cache.
    cached: Mutex<Vec<(u64, u64)>>,
}

impl Peers {
    pub(crate) fn new(config: PeersConfig) -> Self {
        Self { config, swarm: tokio::sync::OnceCell::new(), cached: Mutex::default() }
    }
}

impl Node {
    /// Begins to read from peers and to serve them, unless peers are off or it has begun already.
    /// `ip` is where other nodes reach this one.
    pub async fn join_peers(
        &self,
        cluster_secret: &str,
        ip: IpAddr,
        directory: Arc<dyn PeerDirectory>,
    ) -> Result<()> {
        let (host, PeersConfig { enabled, listen, timeout_ms }) =
            (&self.0.host, self.0.peers.config.clone());
        if !enabled {
            return Ok(());
        }
        let join = || async {
            let provider = Provider::new(host.layers.clone(), &self.0.data_dir.join("cache"));
            let options = Options {
                secret: cluster_secret,
                listen,
                ip,
                timeout: Duration::from_millis(timeout_ms),
            };
            let swarm = Swarm::join(options, provider, directory).await;
            let swarm = swarm.doing("serve peers (see peers.listen)")?;
            let reader = swarm.clone();
            let relay = host.blockd.relay_peers(move |blob, chunks| {
                let swarm = reader.clone();
                async move { swarm.read(blob, chunks).await }
            });
            let relay = relay.doing("offer peers to the storage daemon")?;
            let (stopping, closer) = (self.0.stopping.clone(), swarm.clone());
            host.tasks.spawn(async move {
                stopping.run_until_cancelled(relay).await;
                let _ = timeout(PATIENCE, closer.close()).await;
            });
            Ok(swarm)
        };
        self.0.peers.swarm.get_or_try_init(join).await.map(drop)
    }

    /// What the directory should know of this node, while it serves peers.
    pub async fn peer_report(&self) -> Option<Holder> {
        let peers = &self.0.peers;
        let swarm = peers.swarm.get().filter(|_| !self.0.stopping.is_cancelled())?.clone();
        if let Ok(Ok(cached)) = timeout(PATIENCE, self.0.host.blockd.cached()).await {
            *peers.cached.lock() = cached;
        }
        let cached = peers.cached.lock().clone();
        blocking(move || Ok(swarm.report(&cached))).await.ok()
    }
}
