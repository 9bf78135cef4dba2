//! Layers from other nodes of a cluster, over iroh.
//!
//! A [`Swarm`] serves the chunks that its node holds to other members, and asks those that a
//! [`PeerDirectory`] names for chunks that it lacks. It gives out only what it has verified against
//! the repository's hash of the layer, and leaves the rest to the repository.
//!
//! iroh takes a large share of the build, so it is behind the feature `iroh`. Without that feature
//! the crate has the same interface, and [`Swarm::join`] fails.

#[cfg(any(test, not(feature = "iroh")))]
#[cfg_attr(feature = "iroh", allow(dead_code, reason = "tests compile it so that it cannot rot"))]
mod no_swarm;
#[cfg(feature = "iroh")]
mod swarm;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

#[cfg(not(feature = "iroh"))]
pub use self::no_swarm::Swarm;
#[cfg(feature = "iroh")]
pub use self::swarm::Swarm;

/// Why a node cannot join its peers.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The feature `iroh` is off.
    #[error(
        "peers.enabled is set, but this ortet was built without peers; install a package, or \
         build it with `make run FEATURES=peers` or `cargo build --release`"
    )]
    NotBuilt,
    /// The endpoint could not be opened.
    #[error("cannot listen on UDP {address}: {cause}")]
    Listen {
        /// Where it was to listen.
        address: SocketAddr,
        /// What iroh said.
        cause: String,
    },
}

/// Fails if this build has no peers, so that a config which asks for them is refused at the start.
pub fn check_built() -> Result<(), Error> {
    if cfg!(feature = "iroh") { Ok(()) } else { Err(Error::NotBuilt) }
}

/// A node, as other nodes reach it, and layers that it can serve in whole or in part.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    /// At most 256 bytes, which mean something only to peers.
    pub address: String,
    /// The first 8 bytes of each layer's digest.
    pub layers: Vec<u64>,
}

/// Knows which nodes hold which layers.
#[async_trait::async_trait]
pub trait PeerDirectory: Send + Sync {
    /// Other nodes that hold any of these layers. After a failure there are none.
    async fn holders(&self, layers: &[u64]) -> Vec<Holder>;
}

/// How a node takes part.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// What members have in common. It is never sent.
    pub secret: &'a str,
    /// Where to listen. With an unspecified address, that is at `ip` if the host has it.
    pub listen: SocketAddr,
    /// Where other nodes reach this one.
    pub ip: IpAddr,
    /// How long a peer may take to connect, and for each chunk. A whole read gets three times that.
    pub timeout: Duration,
}

/// What a node has done with its peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Requests sent.
    pub requests: u64,
    /// Those of them that failed, for any reason.
    pub failures: u64,
    /// Those that failed because the answer was wrong.
    pub wrong_answers: u64,
    /// Chunks sent to peers, with their proofs.
    pub served_bytes: u64,
    /// Callers that were turned away.
    pub refusals: u64,
}
