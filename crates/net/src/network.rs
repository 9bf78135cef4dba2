//! The node's source of sandbox networks.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::error::During;
use crate::kernel::links;
use crate::kernel::namespace::Namespace;
use crate::relay::{Relay, Sockets};
use crate::rules::Rules;
use crate::uplink::Uplink;
use crate::{Config, Error, Policy, Result, SandboxNet};

/// Making a namespace mostly holds one kernel lock, so more threads than this would only queue.
const BUILDERS: usize = 4;

/// Makes and adopts the networks of one node's sandboxes. It adds nothing to the host.
#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    uplink: Option<Arc<Uplink>>,
    max_connections: usize,
    pool: Mutex<mpsc::Receiver<Prepared>>,
    builders: Semaphore,
}

/// A namespace whose relay has its sockets but is not running, so nothing in it reaches anything.
struct Prepared {
    namespace: Namespace,
    sockets: Sockets,
}

impl Prepared {
    fn new(egress: bool) -> Result<Self> {
        let namespace = Namespace::new().during("make a network namespace (this needs root)")?;
        namespace.enter(links::furnish).during("enter a new network namespace")??;
        Self::within(namespace, egress)
    }

    fn within(namespace: Namespace, egress: bool) -> Result<Self> {
        let sockets = namespace
            .enter(|| Sockets::open(egress))
            .during("enter the sandbox's network namespace")??;
        Ok(Self { namespace, sockets })
    }
}

/// Checks that this process can make a sandbox's network, with egress. It sends no packet.
pub fn probe() -> Result<()> {
    Prepared::new(true).map(drop)
}

impl Network {
    /// Checks the settings and the kernel, and starts filling the pool.
    pub async fn start(config: &Config) -> Result<Self> {
        if config.max_connections == 0 {
            return Err(Error::Config {
                key: "max_connections",
                value: "0".into(),
                expected: "at least 1",
            });
        }
        let (ready, pool) = mpsc::channel(usize::from(config.pool).max(1));
        let network = Self(Arc::new(Shared {
            uplink: Uplink::new(config)?.map(Arc::new),
            max_connections: config.max_connections as usize,
            pool: Mutex::new(pool),
            builders: Semaphore::new(BUILDERS),
        }));
        let first = network.prepare(Prepared::new).await?;
        if config.pool > 0 {
            let egress = config.egress;
            std::thread::Builder::new()
                .name("net-pool".into())
                .spawn(move || fill(&ready, first, egress))
                .during("start the thread that prepares namespaces")?;
        }
        Ok(network)
    }

    /// Gives a new sandbox its network, with `policy` already in force. `id` is for logs.
    pub async fn create(&self, id: &str, policy: &Policy) -> Result<SandboxNet> {
        let rules = policy.compile()?;
        let pooled = self.0.pool.lock().try_recv();
        let prepared = match pooled {
            Ok(prepared) => prepared,
            Err(_) => self.prepare(Prepared::new).await?,
        };
        self.serve(id, prepared, rules)
    }

    /// How many namespaces are ready for new sandboxes.
    pub fn pooled(&self) -> usize {
        self.0.pool.lock().len()
    }

    /// Takes over the network of a sandbox that an earlier server left running.
    pub async fn adopt(&self, id: &str, netns: OwnedFd, policy: &Policy) -> Result<SandboxNet> {
        let rules = policy.compile()?;
        let prepared = self.prepare(|egress| Prepared::within(netns.into(), egress)).await?;
        self.serve(id, prepared, rules)
    }

    async fn prepare(
        &self,
        work: impl FnOnce(bool) -> Result<Prepared> + Send + 'static,
    ) -> Result<Prepared> {
        let egress = self.0.uplink.is_some();
        let _turn = self.0.builders.acquire().await;
        tokio::task::spawn_blocking(move || work(egress))
            .await
            .during("prepare a network namespace")?
    }

    fn serve(&self, id: &str, prepared: Prepared, rules: Rules) -> Result<SandboxNet> {
        let relay = Relay::start(
            id,
            prepared.sockets,
            rules,
            self.0.uplink.clone(),
            self.0.max_connections,
        );
        Ok(SandboxNet::new(prepared.namespace, relay.during("start the sandbox's relay")?))
    }
}

/// Keeps the pool full until the `Network` is dropped.
fn fill(ready: &mpsc::Sender<Prepared>, first: Prepared, egress: bool) {
    let mut next = Ok(first);
    while !ready.is_closed() {
        match next {
            Ok(prepared) => drop(ready.blocking_send(prepared)),
            Err(error) => {
                // The host is short of something, and no event says when that ends.
                tracing::warn!(%error, "cannot prepare a network namespace");
                std::thread::sleep(std::time::Duration::from_secs(5));
            }
        }
        next = Prepared::new(egress);
    }
}
