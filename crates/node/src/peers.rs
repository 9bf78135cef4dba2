//! Layers from other nodes of a cluster. `docs/peers.md` describes how.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ortet_peers::{Holder, Options, PeerDirectory, Swarm};
use ortet_store::{Layers, Provider};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::config::PeersConfig;
use crate::error::{Context, Result, blocking};
use crate::lifetime::Lifetime;

/// How long a report waits for the storage daemon, and a shutdown for peers to hear of it.
const PATIENCE: Duration = Duration::from_millis(500);

/// Reads layers from other nodes, and serves them.
pub struct Peers {
    blockd: ortet_blockd::Client,
    layers: Layers,
    lifetime: Lifetime,
    cache_dir: PathBuf,
    config: PeersConfig,
    pub(crate) swarm: tokio::sync::OnceCell<Swarm>,
    /// What the storage daemon last said of its cache.
    cached: Mutex<Vec<(u64, u64)>>,
}

impl Peers {
    pub(crate) fn new(
        config: PeersConfig,
        blockd: &ortet_blockd::Client,
        layers: &Layers,
        lifetime: &Lifetime,
        data_dir: &Path,
    ) -> Arc<Self> {
        let (swarm, cached) = Default::default();
        let (blockd, layers, lifetime) = (blockd.clone(), layers.clone(), lifetime.clone());
        Arc::new(Self {
            config,
            blockd,
            layers,
            lifetime,
            cache_dir: data_dir.join("cache"),
            swarm,
            cached,
        })
    }

    /// Begins to read from peers and to serve them, unless peers are off or it has begun already.
    /// `ip` is where other nodes reach this one.
    pub async fn join(
        &self,
        cluster_secret: &str,
        ip: IpAddr,
        directory: Arc<dyn PeerDirectory>,
    ) -> Result<()> {
        let PeersConfig { enabled, listen, timeout_ms } = self.config.clone();
        if !enabled {
            return Ok(());
        }
        let join = || async {
            let provider = Provider::new(self.layers.clone(), &self.cache_dir);
            let options = Options {
                secret: cluster_secret,
                listen,
                ip,
                timeout: Duration::from_millis(timeout_ms),
            };
            let swarm = Swarm::join(options, provider, directory).await;
            let swarm = swarm.doing("serve peers (see peers.listen)")?;
            let reader = swarm.clone();
            let relay = self.blockd.relay_peers(move |blob, chunks| {
                let swarm = reader.clone();
                async move { swarm.read(blob, chunks).await }
            });
            let relay = relay.doing("offer peers to the storage daemon")?;
            let (stopping, closer) = (self.lifetime.stopping.clone(), swarm.clone());
            self.lifetime.tasks.spawn(async move {
                stopping.run_until_cancelled(relay).await;
                let _ = timeout(PATIENCE, closer.close()).await;
            });
            Ok(swarm)
        };
        self.swarm.get_or_try_init(join).await.map(drop)
    }

    /// What the directory should know of this node, while it serves peers.
    pub async fn report(&self) -> Option<Holder> {
        let swarm = self.swarm.get().filter(|_| !self.lifetime.stopping.is_cancelled())?.clone();
        if let Ok(Ok(cached)) = timeout(PATIENCE, self.blockd.cached()).await {
            *self.cached.lock() = cached;
        }
        let cached = self.cached.lock().clone();
        blocking(move || Ok(swarm.report(&cached))).await.ok()
    }
}
