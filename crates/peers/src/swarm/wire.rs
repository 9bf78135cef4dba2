//! What peers say to each other.
//!
//! Each request has a QUIC stream of its own. The reply has, for each wanted chunk in order, a
//! length of 4 bytes and then the chunk with its proof. A length of 0 says that the peer lacks it.
//! Numbers are big-endian.

use std::fmt;
use std::net::SocketAddr;

use iroh::{EndpointAddr, EndpointId};
use ortet_store::{Digest, SharedBlob};

/// The protocol, with its version.
pub(crate) const ALPN: &[u8] = b"ortet/layers/1";
/// How many requests a node has under way with one peer.
pub(crate) const STREAMS: u8 = 4;
const MAX_ADDRESS_BYTES: usize = 256;
const _: () = assert!(SharedBlob::MAX_RUN <= u16::BITS as u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Request {
    /// See [`Membership::pass`].
    pub pass: blake3::Hash,
    pub digest: Digest,
    pub first: u64,
    /// Bit n asks for chunk `first + n`.
    pub wanted: u16,
}

impl Request {
    pub const LEN: usize = 32 + 32 + 8 + 2;

    pub fn encode(&self) -> Vec<u8> {
        let (first, wanted) = (self.first.to_be_bytes(), self.wanted.to_be_bytes());
        [&self.pass.as_bytes()[..], &self.digest.0, &first, &wanted].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (pass, rest) = bytes.split_first_chunk()?;
        let (digest, rest) = rest.split_first_chunk()?;
        let (first, wanted) = rest.split_first_chunk()?;
        let (first, wanted) = (u64::from_be_bytes(*first), wanted.try_into().ok()?);
        first.checked_add(SharedBlob::MAX_RUN)?;
        let pass = blake3::Hash::from_bytes(*pass);
        Some(Self { pass, digest: Digest(*digest), first, wanted: u16::from_be_bytes(wanted) })
    }

    /// The wanted chunks, each with its place in the run.
    pub fn chunks(self) -> impl Iterator<Item = (usize, u64)> {
        let run = (0..SharedBlob::MAX_RUN).enumerate();
        run.filter(move |(_, n)| self.wanted >> n & 1 == 1).map(move |(at, n)| (at, self.first + n))
    }
}

/// Knowledge of the cluster's secret.
pub(crate) struct Membership([u8; 32]);

impl Membership {
    pub fn new(secret: &str) -> Self {
        Self(blake3::derive_key("ortet peers 1 membership", secret.as_bytes()))
    }

    /// What `caller` shows to `callee`. TLS has proven both ids, so it is of no use to anyone else.
    /// Passes are compared in constant time.
    pub fn pass(&self, caller: EndpointId, callee: EndpointId) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[*caller.as_bytes(), *callee.as_bytes()].concat())
    }
}

/// How a node is reached, written `<endpoint id>@<ip>:<port>`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address {
    pub id: EndpointId,
    pub socket: SocketAddr,
}

impl Address {
    pub fn parse(text: &str) -> Option<Self> {
        let (id, socket) = text.split_once('@').filter(|_| text.len() <= MAX_ADDRESS_BYTES)?;
        let id = EndpointId::from_bytes(&id.parse::<Digest>().ok()?.0).ok()?;
        Some(Self { id, socket: socket.parse().ok()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", Digest(*self.id.as_bytes()), self.socket)
    }
}

impl From<Address> for EndpointAddr {
    fn from(address: Address) -> Self {
        Self::new(address.id).with_ip_addr(address.socket)
    }
}
