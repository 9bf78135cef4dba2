//! The node's iroh endpoint, which reads from peers and serves them.

mod holders;
mod peer;
mod serve;
#[cfg(test)]
mod tests;
mod wire;

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use iroh::Endpoint;
use iroh::endpoint::{NetReportConfig, PortmapperConfig, QuicTransportConfig, presets};
use ortet_store::{Provider, SharedBlob};
use parking_lot::Mutex;

use self::holders::Holders;
use self::peer::ReadError;
use self::wire::{ALPN, Address, Membership, STREAMS};
use crate::{Counters, Error, Holder, Options, PeerDirectory};

/// The most layers in a report.
const MAX_REPORTED: usize = 16_384;
/// How many peers one read asks in turn.
const MAX_TRIES: usize = 4;

/// One node among its peers. Clones are handles to the same one, which serves until it is closed.
#[derive(Clone)]
pub struct Swarm(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    address: String,
    membership: Membership,
    provider: Provider,
    holders: Arc<Holders>,
    timeout: Duration,
    counters: Mutex<Counters>,
}

impl Swarm {
    /// Opens an endpoint under a new identity, and begins to serve.
    pub async fn join(
        options: Options<'_>,
        provider: Provider,
        directory: Arc<dyn PeerDirectory>,
    ) -> Result<Self, Error> {
        let Options { secret, mut listen, ip, timeout } = options;
        // Or iroh would have peers try the address of every interface, such as a container bridge's.
        if listen.ip().is_unspecified() && UdpSocket::bind((ip, 0)).is_ok() {
            listen.set_ip(ip);
        }
        let endpoint = bind(listen).await?;
        let port = endpoint.bound_sockets().first().map_or(listen.port(), SocketAddr::port);
        let address = Address { id: endpoint.id(), socket: (ip, port).into() }.to_string();
        let inner = Arc::new(Inner {
            endpoint,
            holders: Arc::new(Holders::new(directory, address.clone(), timeout)),
            address,
            membership: Membership::new(secret),
            provider,
            timeout,
            counters: Mutex::default(),
        });
        tokio::spawn(serve::accept(inner.clone()));
        Ok(Self(inner))
    }

    /// What the directory should know of this node. `cached` is from
    /// [`Images::cached`](ortet_store::Images::cached).
    pub fn report(&self, cached: &[(u64, u64)]) -> Holder {
        let mut layers = self.0.provider.inventory(cached);
        layers.truncate(MAX_REPORTED);
        Holder { address: self.0.address.clone(), layers }
    }

    /// Up to [`SharedBlob::MAX_RUN`] chunks in order, each either verified or `None`.
    pub async fn read(&self, blob: SharedBlob, chunks: Range<u64>) -> Vec<Option<Bytes>> {
        let run = chunks.start..chunks.end.min(chunks.start.saturating_add(SharedBlob::MAX_RUN));
        let mut found: Vec<_> = run.map(|_| None).collect();
        let peers = self.0.holders.of(blob.digest.prefix()).await;
        for peer in peers.iter().filter(|peer| !peer.is_backed_off()).take(MAX_TRIES) {
            let outcome = peer.read(&self.0, blob, chunks.start, &mut found).await;
            // A guest is waiting, so it sits through one silence at most.
            if found.iter().all(Option::is_some) || matches!(outcome, Err(ReadError::TimedOut)) {
                break;
            }
        }
        found
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        *self.0.counters.lock()
    }

    /// Stops serving, and tells the peers that are connected.
    pub async fn close(&self) {
        self.0.endpoint.close().await;
    }
}

/// An endpoint that talks only to the addresses that it is given: `Minimal` has no relay and no
/// address lookup, and without a relay iroh sends no probes.
async fn bind(address: SocketAddr) -> Result<Endpoint, Error> {
    let transport = QuicTransportConfig::builder()
        .max_concurrent_bidi_streams((2 * STREAMS).into())
        .max_concurrent_uni_streams(0_u8.into())
        .datagram_receive_buffer_size(None);
    let failed = |cause| Error::Listen { address, cause };
    let builder = Endpoint::builder(presets::Minimal)
        .clear_ip_transports()
        .portmapper_config(PortmapperConfig::Disabled)
        .net_report_config(NetReportConfig::minimal())
        .transport_config(transport.build())
        .alpns(vec![ALPN.to_vec()])
        .bind_addr(address)
        .map_err(|error| failed(format!("{error:#}")))?;
    builder.bind().await.map_err(|error| failed(format!("{error:#}")))
}
