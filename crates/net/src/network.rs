//! The node's source of sandbox networks.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::error::Context;
use crate::error::blocking;
use crate::kernel::links::{self, Attachment};
use crate::kernel::namespace::Namespace;
use crate::relay::{Relay, Sockets};
use crate::rules::Rules;
use crate::uplink::Uplink;
use crate::{Config, Error, Policy, Result, SandboxNet};

/// Making a namespace mostly holds one kernel lock, so more threads than this would only queue.
const BUILDERS: usize = 4;

/// Makes and adopts the networks of one node's sandboxes. It adds nothing to the host.
#[derive(Clone)]
pub struct Network(Arc<NetworkState>);

struct NetworkState {
    uplink: Option<Arc<Uplink>>,
    max_connections: usize,
    pool_size: usize,
    with_taps: Pool,
    /// Started by the first container, so that a node without any pays nothing.
    for_veths: OnceLock<Pool>,
    builders: Semaphore,
}

/// A namespace whose relay has its sockets but is not running, so nothing in it reaches anything.
struct Prepared {
    namespace: Namespace,
    sockets: Sockets,
}

impl Prepared {
    fn new(egress: bool, attachment: Attachment) -> Result<Self> {
        let namespace = Namespace::new().doing("make a network namespace (this needs root)")?;
        namespace
            .enter(|| links::configure_namespace(attachment))
            .doing("enter a new network namespace")??;
        Self::within(namespace, egress, attachment)
    }

    fn within(namespace: Namespace, egress: bool, attachment: Attachment) -> Result<Self> {
        let sockets = namespace
            .enter(|| Sockets::open(egress, attachment))
            .doing("enter the sandbox's network namespace")??;
        Ok(Self { namespace, sockets })
    }
}

/// Checks that this process can make a sandbox's network, with egress. It sends no packet.
pub fn probe() -> Result<()> {
    Prepared::new(true, Attachment::Taps).map(drop)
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
        let uplink = Uplink::new(config)?.map(Arc::new);
        let (egress, pool_size) = (config.egress, usize::from(config.pool));
        let first = blocking(move || Prepared::new(egress, Attachment::Taps)).await?;
        Ok(Self(Arc::new(NetworkState {
            uplink,
            max_connections: config.max_connections as usize,
            pool_size,
            with_taps: Pool::start(pool_size, Some(first), egress, Attachment::Taps),
            for_veths: OnceLock::new(),
            builders: Semaphore::new(BUILDERS),
        })))
    }

    /// Gives a new VM its network, with `policy` already in force. `id` is for logs.
    pub async fn create(&self, id: &str, policy: &Policy) -> Result<SandboxNet> {
        self.create_from(&self.0.with_taps, Attachment::Taps, id, policy).await
    }

    /// The same for a container, which reaches nothing until [`SandboxNet::plug`].
    pub async fn create_wired(&self, id: &str, policy: &Policy) -> Result<SandboxNet> {
        let pool = self.0.for_veths.get_or_init(|| {
            Pool::start(self.0.pool_size, None, self.0.uplink.is_some(), Attachment::Veths)
        });
        self.create_from(pool, Attachment::Veths, id, policy).await
    }

    async fn create_from(
        &self,
        pool: &Pool,
        attachment: Attachment,
        id: &str,
        policy: &Policy,
    ) -> Result<SandboxNet> {
        let rules = policy.compile()?;
        let pooled = pool.0.lock().try_recv();
        let prepared = match pooled {
            Ok(prepared) => prepared,
            Err(_) => self.prepare(move |egress| Prepared::new(egress, attachment)).await?,
        };
        self.serve(id, prepared, rules)
    }

    /// How many namespaces are ready for new VMs.
    pub fn pooled(&self) -> usize {
        self.0.with_taps.0.lock().len()
    }

    /// Takes over the network of a VM that an earlier server left running.
    pub async fn adopt(&self, id: &str, netns: OwnedFd, policy: &Policy) -> Result<SandboxNet> {
        let rules = policy.compile()?;
        let prepared =
            self.prepare(|egress| Prepared::within(netns.into(), egress, Attachment::Taps)).await?;
        self.serve(id, prepared, rules)
    }

    async fn prepare(
        &self,
        work: impl FnOnce(bool) -> Result<Prepared> + Send + 'static,
    ) -> Result<Prepared> {
        let egress = self.0.uplink.is_some();
        let _turn = self.0.builders.acquire().await;
        blocking(move || work(egress)).await
    }

    fn serve(&self, id: &str, prepared: Prepared, rules: Rules) -> Result<SandboxNet> {
        let relay = Relay::start(
            id,
            prepared.sockets,
            rules,
            self.0.uplink.clone(),
            self.0.max_connections,
        );
        Ok(SandboxNet::new(prepared.namespace, relay.doing("start the sandbox's relay")?))
    }
}

/// Namespaces that are made ahead, by a thread that ends when this is dropped.
struct Pool(Mutex<mpsc::Receiver<Prepared>>);

impl Pool {
    fn start(size: usize, first: Option<Prepared>, egress: bool, attachment: Attachment) -> Self {
        let (ready, pool) = mpsc::channel(size.max(1));
        let prepared = std::iter::repeat_with(move || Prepared::new(egress, attachment));
        let fill = move || fill(&ready, first.map(Ok).into_iter().chain(prepared));
        if size > 0
            && let Err(error) = std::thread::Builder::new().name("net-pool".into()).spawn(fill)
        {
            tracing::warn!(%error, "network namespaces will not be made ahead");
        }
        Self(Mutex::new(pool))
    }
}

fn fill(ready: &mpsc::Sender<Prepared>, prepared: impl Iterator<Item = Result<Prepared>>) {
    for next in prepared.take_while(|_| !ready.is_closed()) {
        match next {
            Ok(prepared) => drop(ready.blocking_send(prepared)),
            Err(error) => {
                // The host lacks some resource, and no event says when that ends.
                tracing::warn!(%error, "cannot prepare a network namespace");
                std::thread::sleep(std::time::Duration::from_secs(5));
            }
        }
    }
}
