//! The host's client for the guest agent.
//!
//! A guest is not trusted, so every reply that is held in memory is bounded in size. No call is
//! bounded in time: a guest can stop answering at any moment, and the caller knows how long to wait.

mod build;
mod command;
mod control;
mod error;
mod hold;
mod pool;
mod replace;
mod socket;
mod version_1;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use ortet_agent_proto::ENVD_PORT;
use tokio::net::TcpStream;

pub use command::{Command, Exit, Running, Stream};
pub use error::{Error, Result};
pub use hold::Freeze;
pub use ortet_agent_proto::control::{
    CopyIn, DatasetTar, Grow, Identity, Idle, Incidents, Metrics, Mount, MountSource, Reclaim,
    StepMount, System, TrustedAuthority, VolumeMount,
};
pub use replace::Disks;

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A streaming HTTP body.
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// A byte stream to a port in the guest.
pub type Tunnel = hyper_util::rt::TokioIo<hyper::upgrade::Upgraded>;

/// A body that is all in memory.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// Opens connections to one guest's agent.
#[async_trait]
pub trait Dial: Send + Sync {
    /// Connects to `port` on the agent's address.
    async fn dial(&self, port: u16) -> io::Result<TcpStream>;
}

/// One guest's agent. Clones share a pool of connections, and dropping the last one has the effect
/// of [`Agent::disconnect`].
#[derive(Clone)]
pub struct Agent {
    pool: Arc<pool::Pool>,
    version: u32,
}

impl Agent {
    /// Makes a client, without connecting yet. `version` is that of the protocol which the guest's
    /// agent speaks: [`VERSION`](ortet_agent_proto::VERSION) at the time when the guest booted.
    pub fn new(dial: Arc<dyn Dial>, version: u32) -> Self {
        Self { pool: Arc::new(pool::Pool::new(dial)), version }
    }

    /// Breaks off every connection: calls and streaming bodies fail, and tunnels end. Call it when
    /// the VM is gone, because a dead guest closes nothing and its streams would wait forever.
    pub fn disconnect(&self) {
        self.pool.disconnect();
    }

    /// How many bytes the agent has sent, on all connections. While this grows, the guest lives.
    pub fn bytes_received(&self) -> usize {
        self.pool.received.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Opens a connection for the next call of [`Agent::envd`].
    pub async fn connect_ahead(&self) -> Result<()> {
        self.pool.connect(ENVD_PORT).await.map(|connection| self.pool.keep(connection))
    }

    /// Sends a request to the guest's envd service. Both bodies stream. The URI should be only a
    /// path and query.
    pub async fn envd(&self, request: http::Request<Body>) -> Result<http::Response<Body>> {
        let (response, connection) = self.pool.send(ENVD_PORT, request).await?;
        self.pool.keep(connection);
        Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Agent").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
