//! What can go wrong in a call to the agent.

use std::io;

use rustix::io::Errno;

/// The result of a call to the agent.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call to the agent failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No connection could be made.
    #[error("cannot reach the guest agent: {0}")]
    Dial(io::Error),
    /// The connection broke, or the request's own body failed.
    #[error("the exchange with the guest agent broke off: {0}")]
    Transport(String),
    /// The agent could not do what was asked, and says why.
    #[error("{0}")]
    Refused(String),
    /// The guest's disk has no room.
    #[error("{0}")]
    DiskFull(String),
    /// A path does not exist in the guest.
    #[error("{0}")]
    NotFound(String),
    /// The guest has no such user or group.
    #[error("{0}")]
    UnknownUser(String),
    /// The reply makes no sense, or is too large.
    #[error("bad reply from the guest agent: {0}")]
    Reply(String),
    /// The request cannot be put on the wire.
    #[error("bad request for the guest agent: {0}")]
    Request(String),
    /// The agent speaks another version of the protocol than the one that it was booted with.
    #[error("the guest agent speaks protocol version {found}, and should speak {expected}")]
    Version {
        /// What it says.
        found: u32,
        /// What the client was made for.
        expected: u32,
    },
    /// Nothing listens on the port.
    #[error("port {0} is not open in the guest")]
    PortClosed(u16),
    /// The host has no randomness to give.
    #[error("cannot read random bytes for the guest: {0}")]
    Entropy(getrandom::Error),
}

impl Error {
    /// Whether the host is at fault, for lack of descriptors, memory or randomness.
    pub fn is_the_hosts(&self) -> bool {
        let lacking = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];
        match self {
            Self::Dial(error) => {
                Errno::from_io_error(error).is_some_and(|it| lacking.contains(&it))
            }
            Self::Entropy(_) => true,
            _ => false,
        }
    }

    /// A transport error with all its causes, since hyper's own text leaves them out.
    pub(crate) fn transport(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Transport(ortet_util::error_chain(error))
    }
}

impl From<hyper::Error> for Error {
    fn from(error: hyper::Error) -> Self {
        Self::transport(&error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::transport(&error)
    }
}

impl From<http::Error> for Error {
    fn from(error: http::Error) -> Self {
        Self::Request(error.to_string())
    }
}
