//! The node's source of sandbox networks.

use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::error::Context;
use crate::error::blocking;
use crate::kernel::links::{self, Attachment};
use crate::kernel::namespace::Namespace;
use crate::relay::{Exits, Relay, Sockets};
use crate::resolve::{Unreachable, open_addresses};
use crate::rules::Rules;
use crate::uplink::{DNS_PORT, Uplink};
use crate::{Config, Error, Policy, PolicyError, Result, SandboxNet, Services, WebProxy};

/// Making a namespace mostly holds one kernel lock, so more threads than this would only queue.
const BUILDERS: usize = 4;

/// Makes and adopts the networks of one node's sandboxes. It adds nothing to the host.
#[derive(Clone)]
pub struct Network(Arc<NetworkState>);

struct NetworkState {
    exits: Arc<Exits>,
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
        // A connection takes two descriptors, and half of them all are kept for the rest of the server.
        let (files, _) =
            getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on open files")?;
        let slots = usize::try_from(files / 4).unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let exits = Arc::new(Exits {
            uplink: Uplink::new(config)?.map(Arc::new),
            proxy: OnceLock::new(),
            services: OnceLock::new(),
            slots: Arc::new(Semaphore::new(slots)),
        });
        let (egress, pool_size) = (config.egress, usize::from(config.pool));
        let first = blocking(move || Prepared::new(egress, Attachment::Taps)).await?;
        Ok(Self(Arc::new(NetworkState {
            exits,
            max_connections: config.max_connections as usize,
            pool_size,
            with_taps: Pool::start(pool_size, Some(first), egress, Attachment::Taps),
            for_veths: OnceLock::new(),
            builders: Semaphore::new(BUILDERS),
        })))
    }

    /// Sets the proxy, once. Until then, connections that need one are refused.
    pub fn hand_over_to(&self, proxy: Arc<dyn WebProxy>) {
        self.0.exits.proxy.get_or_init(|| proxy);
    }

    /// Sets the services, once. Until then, there are none.
    pub fn offer(&self, services: Arc<dyn Services>) {
        self.0.exits.services.get_or_init(|| services);
    }

    /// Checks a new policy, and that guests of this node may reach the servers that it names.
    pub async fn check(&self, policy: &Policy) -> Result<(), PolicyError> {
        let rules = policy.compile()?;
        let Some(uplink) = &self.0.exits.uplink else { return Ok(()) };
        let is_closed = |server: &&_| !uplink.admits(SocketAddrV4::new(**server, DNS_PORT));
        if let Some(server) = rules.dns_servers.iter().find(is_closed) {
            return Err(PolicyError::Closed {
                field: "network.dnsServers",
                entry: server.to_string(),
            });
        }
        if let Some(socks) = &policy.socks {
            socks.addresses(uplink).await?;
        }
        Ok(())
    }

    /// Where the node may connect for a team that names `host`: wherever a guest could.
    pub async fn open_addresses(
        &self,
        host: &str,
        port: u16,
    ) -> Result<Vec<SocketAddr>, Unreachable> {
        open_addresses(self.0.exits.uplink.as_ref().ok_or(Unreachable::NoEgress)?, host, port).await
    }

    /// Gives a new VM its network, with `policy` already in force. `id` is for logs.
    pub async fn create(&self, id: &str, policy: &Policy) -> Result<SandboxNet> {
        self.create_from(&self.0.with_taps, Attachment::Taps, id, policy).await
    }

    /// The same for a container, which reaches nothing until [`SandboxNet::plug`].
    pub async fn create_wired(&self, id: &str, policy: &Policy) -> Result<SandboxNet> {
        let pool = self.0.for_veths.get_or_init(|| {
            Pool::start(self.0.pool_size, None, self.0.exits.uplink.is_some(), Attachment::Veths)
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
        let egress = self.0.exits.uplink.is_some();
        let _turn = self.0.builders.acquire().await;
        blocking(move || work(egress)).await
    }

    fn serve(&self, id: &str, prepared: Prepared, rules: Rules) -> Result<SandboxNet> {
        let relay =
            Relay::start(id, prepared.sockets, rules, self.0.exits.clone(), self.0.max_connections);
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
