//! The relay: the only way out of a sandbox's namespace, and where its policy is enforced.
//!
//! It takes the guest's TCP connections, UDP datagrams and pings in the namespace, and repeats those
//! that are permitted from sockets of the node. No packet of the guest's own making leaves.

use std::io;
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::socket::{
    Backlog, MsgFlags, SockProtocol, SockType, SockaddrIn, bind, listen, recv, sendto, setsockopt,
    sockopt,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::bandwidth::Bandwidth;
use self::packet::Held;
use crate::error::Context;
use crate::kernel::links::Attachment;
use crate::kernel::{filter, ip_socket, readable, set_option};
use crate::open_connections::OpenConnections;
use crate::rules::Rules;
use crate::uplink::Uplink;
use crate::{
    Attempt, ConnectionLog, Denials, Error, NetMemory, Outcome, Owner, Protocol, Result, Services,
    WebProxy,
};

mod bandwidth;
mod datagram;
pub(crate) mod dns;
pub(crate) mod greeting;
mod guest;
pub(crate) mod packet;
mod permit;
mod service;
mod stream;
mod tcp;
mod web;

/// The largest IP packet, with room for the netlink message around it.
const MAX_PACKET: usize = (1 << 16) + 512;
/// The kernel's buffer for each direction of a connection with the guest, who is microseconds away.
const STREAM_BUFFER: usize = 128 << 10;
/// The kernel's buffer for all of a guest's datagrams.
const DATAGRAM_BUFFER: usize = 1 << 20;

/// The relay's sockets inside a sandbox's namespace.
pub(crate) struct Sockets {
    /// Receives the packets that the filter holds back. It can be missing only with egress off, on
    /// a kernel without the netfilter modules.
    log: Option<OwnedFd>,
    listener: TcpListener,
    datagrams: OwnedFd,
    /// Sends packets of our own making.
    raw: OwnedFd,
    open: Arc<OpenConnections>,
}

impl Sockets {
    /// Opens them in the calling thread's namespace.
    pub fn open(egress: bool, attachment: Attachment) -> Result<Self> {
        let log = match filter::install(attachment).and_then(|()| filter::open_log()) {
            Err(error) if egress => return Err(Error::Filter(error)),
            // Without the rules the kernel refuses everything by itself, and we only miss the count.
            log => log.ok(),
        };
        let open = Arc::new(OpenConnections::default());
        if attachment == Attachment::Taps {
            open.take_note().doing("count the guest's connections")?;
        }
        Ok(Self {
            log,
            listener: open_listener().doing("listen for the guest's connections")?,
            datagrams: open_datagrams(attachment).doing("listen for the guest's datagrams")?,
            raw: ip_socket(SockType::Raw, SockProtocol::Raw).doing("open a raw socket")?,
            open,
        })
    }
}

fn open_listener() -> io::Result<TcpListener> {
    let socket = ip_socket(SockType::Stream, SockProtocol::Tcp)?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    // Accepted connections inherit the rest.
    setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
    setsockopt(&socket, sockopt::RcvBufForce, &STREAM_BUFFER)?;
    setsockopt(&socket, sockopt::SndBufForce, &STREAM_BUFFER)?;
    // Notices a guest that has closed and forgotten a connection which the other end keeps open.
    setsockopt(&socket, sockopt::KeepAlive, &true)?;
    setsockopt(&socket, sockopt::TcpKeepIdle, &120)?;
    crate::outbound::reset_on_close(&socket, true)?;
    bind(socket.as_raw_fd(), &SockaddrIn::from(filter::LISTENER))?;
    listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

fn open_datagrams(attachment: Attachment) -> io::Result<OwnedFd> {
    let socket = ip_socket(SockType::Datagram, SockProtocol::Udp)?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    setsockopt(&socket, sockopt::Ipv4OrigDstAddr, &true)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, attachment.user_index()?)?;
    setsockopt(&socket, sockopt::RcvBufForce, &DATAGRAM_BUFFER)?;
    bind(socket.as_raw_fd(), &SockaddrIn::from(filter::RESOLVER))?;
    Ok(socket)
}

/// Where all of a node's relays can send what they permit.
pub(crate) struct Exits {
    /// Missing if egress is off.
    pub uplink: Option<Arc<Uplink>>,
    pub proxy: OnceLock<Arc<dyn WebProxy>>,
    pub services: OnceLock<Arc<dyn Services>>,
    /// Connections left for all sandboxes together.
    pub slots: Arc<Semaphore>,
}

pub(crate) struct Relay {
    id: String,
    exits: Arc<Exits>,
    owner: watch::Sender<Option<Arc<Owner>>>,
    pub log: Arc<ConnectionLog>,
    outward: Bandwidth,
    inward: Bandwidth,
    rules: watch::Sender<Arc<Rules>>,
    /// Connections left for this sandbox.
    slots: Arc<Semaphore>,
    max_connections: usize,
    connections: tcp::Connections,
    pub open: Arc<OpenConnections>,
    flows: datagram::Flows,
    resolver: dns::Resolver,
    raw: OwnedFd,
    denied_packets: AtomicU64,
    denied_lookups: AtomicU64,
    stopped: CancellationToken,
}

impl Relay {
    pub fn start(
        id: &str,
        sockets: Sockets,
        rules: Rules,
        exits: Arc<Exits>,
        max_connections: usize,
    ) -> io::Result<Arc<Self>> {
        let listener = tokio::net::TcpListener::from_std(sockets.listener)?;
        let datagrams = readable(sockets.datagrams)?;
        let log = sockets.log.map(readable).transpose()?;
        let relay = Arc::new(Self {
            id: id.into(),
            exits,
            owner: watch::Sender::default(),
            log: Arc::default(),
            outward: Bandwidth::default(),
            inward: Bandwidth::default(),
            rules: watch::Sender::new(Arc::new(rules)),
            slots: Arc::new(Semaphore::new(max_connections)),
            max_connections,
            connections: tcp::Connections::default(),
            flows: datagram::Flows::default(),
            resolver: dns::Resolver::default(),
            raw: sockets.raw,
            open: sockets.open,
            denied_packets: AtomicU64::new(0),
            denied_lookups: AtomicU64::new(0),
            stopped: CancellationToken::new(),
        });
        relay.spawn(tcp::accept(relay.clone(), listener));
        relay.spawn(datagram::receive(relay.clone(), datagrams));
        if let Some(log) = log {
            relay.spawn(receive_held(relay.clone(), log));
        }
        Ok(relay)
    }

    pub fn set_rules(&self, rules: Rules) {
        self.rules.send_replace(Arc::new(rules));
    }

    pub fn set_owner(&self, owner: Owner) {
        self.owner.send_replace(Some(owner.into()));
    }

    /// An adopted guest runs before the node has said whose it is.
    async fn owner(&self) -> Arc<Owner> {
        let mut owner = self.owner.subscribe();
        let known = owner.wait_for(Option::is_some).await;
        known.ok().and_then(|owner| owner.clone()).expect("the relay holds the sender")
    }

    pub fn denials(&self) -> Denials {
        Denials {
            packets: self.denied_packets.load(Ordering::Relaxed),
            lookups: self.denied_lookups.load(Ordering::Relaxed),
        }
    }

    /// Whether a connection, a flow or a look-up of the guest's is open, or is being made.
    pub fn is_in_use(&self) -> bool {
        self.slots.available_permits() < self.max_connections
    }

    pub fn memory(&self) -> NetMemory {
        NetMemory { denials: self.denials(), answers: self.resolver.answers.lock().clone() }
    }

    pub fn recall(&self, NetMemory { denials, answers }: &NetMemory) {
        self.denied_packets.fetch_add(denials.packets, Ordering::Relaxed);
        self.denied_lookups.fetch_add(denials.lookups, Ordering::Relaxed);
        self.resolver.answers.lock().extend(answers.iter().cloned());
    }

    /// Ends every task, and with them every socket.
    pub fn stop(&self) {
        self.stopped.cancel();
    }

    fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    fn deny(&self, protocol: Protocol, to: SocketAddrV4, why: &'static str) {
        let name = self.resolver.names_of(*to.ip()).into_iter().next();
        self.refuse(Attempt { protocol, to, name, outcome: Outcome::Refused(why) });
    }

    fn refuse(&self, attempt: Attempt) {
        let is_lookup = attempt.protocol == Protocol::Dns;
        let count = if is_lookup { &self.denied_lookups } else { &self.denied_packets };
        count.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(sandbox = self.id, to = %attempt.to, outcome = ?attempt.outcome, "denied");
        self.log.add(attempt);
    }

    /// Sends an IP packet within the namespace. Like any packet, it may be lost.
    fn send(&self, packet: &[u8]) {
        let to = SockaddrIn::from(SocketAddrV4::new(packet::destination(packet), 0));
        if let Err(error) = sendto(self.raw.as_raw_fd(), packet, &to, MsgFlags::empty()) {
            tracing::trace!(sandbox = self.id, %error, "dropped a packet");
        }
    }
}

/// Acts on the packets that the filter holds back.
async fn receive_held(relay: Arc<Relay>, log: AsyncFd<OwnedFd>) {
    let mut rate_limiter = RateLimiter::default();
    loop {
        let read = log.async_io(Interest::READABLE, |log| {
            with_buffer(|buffer| {
                Ok(recv(log.as_raw_fd(), buffer, MsgFlags::empty())
                    .map(|n| buffer[..n].to_vec())?)
            })
        });
        // The one error is that packets were lost to a flood, and the guest will send those again.
        for packet in filter::logged_packets(&read.await.unwrap_or_default()) {
            match Held::parse(packet) {
                Some(Held::Syn(syn)) => tcp::open(&relay, syn),
                Some(Held::Ping(ping)) => drop(datagram::forward(&relay, ping.key(), ping.body)),
                None => {
                    relay.deny(
                        Protocol::Other,
                        SocketAddrV4::new(packet::destination(packet), 0),
                        "not a packet that is relayed",
                    );
                }
            }
        }
        rate_limiter.step().await;
    }
}

/// Lends this thread's packet buffer, so that idle sandboxes and flows hold none.
fn with_buffer<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; MAX_PACKET].into());
    BUFFER.with_borrow_mut(|buffer| work(buffer))
}

/// Bounds the work that a guest can start: a thousand steps a second, after a burst of two thousand.
/// What comes faster waits in a socket's buffer, or is dropped by the kernel when that is full.
#[derive(Default)]
struct RateLimiter(Option<Instant>);

impl RateLimiter {
    const STEP: Duration = Duration::from_millis(1);
    const BURST: Duration = Duration::from_secs(2);

    async fn step(&mut self) {
        let now = Instant::now();
        let paid_until = self.0.map_or(now, |until| until.max(now)) + Self::STEP;
        self.0 = Some(paid_until);
        if paid_until > now + Self::BURST {
            tokio::time::sleep_until(paid_until - Self::BURST).await;
        }
    }
}
