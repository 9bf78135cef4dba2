//! What can go wrong with a VMM.

use std::io;

use crate::Exit;

/// The result of a VMM operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed VMM operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// This host cannot do what the config asks for.
    #[error("{0}")]
    Unavailable(String),
    /// The machine that was asked for is outside the limits.
    #[error("invalid machine: {0}")]
    InvalidSpec(String),
    /// The VMM answered with an error, and still runs.
    #[error("the VMM refused {request}: {reason}")]
    Refused {
        /// What it was asked.
        request: String,
        /// What it said.
        reason: String,
    },
    /// The VMM's process has ended.
    #[error("{0}")]
    Exited(Exit),
    /// The VMM to adopt no longer runs.
    #[error("the VMM with pid {0} is gone")]
    Gone(u32),
    /// Firecracker's release could not be fetched.
    #[error("cannot fetch {url}: {reason}")]
    Download {
        /// What was being fetched.
        url: String,
        /// Why it failed.
        reason: String,
    },
}

impl<Cause: Into<io::Error>> ortet_util::Wrap<Cause> for Error {
    fn wrap(action: String, cause: Cause) -> Self {
        Self::Io { action, cause: cause.into() }
    }
}

ortet_util::error_helpers!(Error);
