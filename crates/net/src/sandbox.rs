//! One sandbox's network.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ortet_agent_proto::link::AGENT;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::OnceCell;

use crate::error::Context;
use crate::kernel::links::Carrier;
use crate::kernel::namespace::{Namespace, enter, sysctls};
use crate::kernel::veth;
use crate::relay::{Relay, dns};
use crate::{ConnectionLog, OpenConnection, Owner, Policy, Result};

const CARRIER_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a guest has been refused since its network was created or adopted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denials {
    /// Connections refused or ended, and datagrams dropped.
    pub packets: u64,
    /// DNS queries refused.
    pub lookups: u64,
}

impl std::ops::Add for Denials {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { packets: self.packets + other.packets, lookups: self.lookups + other.lookups }
    }
}

/// What a network has learnt about its guest, for a network that takes its place.
#[derive(Clone, Default)]
pub struct NetMemory {
    /// What the guest has been refused.
    pub denials: Denials,
    /// The guest may still use these addresses, which only their names permit.
    pub(crate) answers: VecDeque<dns::Answer>,
}

/// A namespace with the host's ends of both links, and the relay that serves it. Dropping it ends the guest's egress
/// without waiting for anything; the kernel frees the namespace once the VMM has left it too.
pub struct SandboxNet {
    namespace: Namespace,
    relay: Arc<Relay>,
    carrier: OnceCell<()>,
    detached: AtomicBool,
}

impl SandboxNet {
    pub(crate) fn new(namespace: Namespace, relay: Arc<Relay>) -> Self {
        Self { namespace, relay, carrier: OnceCell::new(), detached: AtomicBool::new(false) }
    }

    /// The namespace, for the VMM to join.
    pub fn netns(&self) -> io::Result<OwnedFd> {
        self.namespace.descriptor()
    }

    /// Gives a container `lo`, `eth0` and `agent0`, in place of any links that it or this network
    /// had before. It blocks. Only for a network from [`crate::Network::create_wired`].
    pub fn plug(&self, container_netns: BorrowedFd) -> Result<()> {
        veth::plug(&self.namespace, container_netns)?;
        let noted = enter(container_netns, || self.relay.open.take_note());
        noted.flatten().doing("count the guest's connections")
    }

    /// Connects to a port of the guest's agent. The first call waits for the VMM to open its tap, or
    /// for the container to be plugged in.
    pub async fn connect_agent(&self, port: u16) -> io::Result<TcpStream> {
        self.carrier.get_or_try_init(|| self.wait_for_carrier()).await?;
        let socket = self.namespace.enter(TcpSocket::new_v4)??;
        socket.bind_device(Some(AGENT.tap.as_bytes()))?;
        socket.set_nodelay(true)?;
        socket.connect((AGENT.guest_ip, port).into()).await
    }

    /// Listens at the host's end of a VM's agent link, which nothing but this guest can reach, and
    /// to which no policy applies.
    pub fn listen_for_agent(&self, port: u16) -> io::Result<TcpListener> {
        let socket = self.namespace.enter(TcpSocket::new_v4)??;
        socket.bind_device(Some(AGENT.tap.as_bytes()))?;
        socket.set_reuseaddr(true)?;
        socket.bind((AGENT.host_ip, port).into())?;
        socket.listen(16)
    }

    async fn wait_for_carrier(&self) -> io::Result<()> {
        let carrier = self.namespace.enter(Carrier::watch)??;
        tokio::time::timeout(CARRIER_TIMEOUT, carrier.wait(AGENT.tap)).await.map_err(|_| {
            io::Error::new(io::ErrorKind::NotConnected, "no guest is attached to the agent's link")
        })?
    }

    /// Replaces the policy. Nothing that the new one forbids is passed on after this returns, and
    /// connections that it forbids are reset. An invalid policy changes nothing.
    pub fn set_policy(&self, policy: &Policy) -> Result<()> {
        self.relay.set_rules(policy.compile()?);
        Ok(())
    }

    /// Says whose guest it is. Connections for the proxy or for a service wait until this is known.
    pub fn set_owner(&self, owner: Owner) {
        self.relay.set_owner(owner);
    }

    /// Where the guest has connected, and what it has been refused.
    pub fn log(&self) -> &Arc<ConnectionLog> {
        &self.relay.log
    }

    /// What the guest has been refused so far.
    pub fn denials(&self) -> Denials {
        self.relay.denials()
    }

    /// Counts a connection into the guest among the open ones, as those out of it are.
    pub fn count_connection(&self) -> OpenConnection {
        self.relay.open.add()
    }

    /// How many connections would be cut if the guest or this server stopped now.
    pub fn open_connections(&self) -> u32 {
        self.relay.open.count()
    }

    /// When a connection into or out of the guest was last open, if ever. That is now while the
    /// guest has a UDP flow or a look-up open.
    pub fn last_used(&self) -> Option<Instant> {
        let is_in_use = self.open_connections() > 0 || self.relay.is_in_use();
        if is_in_use { Some(Instant::now()) } else { self.relay.open.last_change() }
    }

    /// What [`Self::recall`] takes.
    pub fn memory(&self) -> NetMemory {
        self.relay.memory()
    }

    /// Goes on from the network that the guest had before.
    pub fn recall(&self, memory: &NetMemory) {
        self.relay.recall(memory);
    }

    /// How many were cut when the server before this one ended, if the guest was adopted.
    pub fn connections_cut_by_restart(&self) -> u32 {
        self.relay.open.left_open()
    }

    /// Says that the guest will outlive this handle, for a later server to adopt. It has no egress
    /// from the drop until then.
    pub fn detach(&self) {
        self.relay.open.stop_noting();
        self.detached.store(true, Ordering::Relaxed);
    }
}

impl Drop for SandboxNet {
    fn drop(&mut self) {
        self.relay.stop();
        if !*self.detached.get_mut() {
            // Closed sockets would keep the namespace for minutes, resending to a guest that is gone.
            if let Err(error) =
                self.namespace.enter(|| sysctls("ipv4", &[("tcp_orphan_retries", "1")])).flatten()
            {
                tracing::debug!(%error, "a network namespace may linger");
            }
        }
    }
}
