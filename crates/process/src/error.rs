//! What can go wrong with a container.

use std::fmt::Display;
use std::io;

use crate::Exit;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The container does something that cannot be captured. It has lost nothing.
    #[error("{0}")]
    Refused(String),
    /// Either the host or what is in the container may be the cause.
    #[error("{0}")]
    Unclear(String),
    /// The container has ended.
    #[error("{}", .0.detail)]
    Ended(Exit),
    /// The host has no CRIU that works.
    #[error("this node has no CRIU, which captures and restores processes; run `ortet setup`")]
    NoCriu,
    /// A dump was made on a host too unlike this one.
    #[error("{0}")]
    Unfit(String),
    /// The host failed.
    #[error("cannot {doing}: {cause}")]
    Host {
        /// What was being done.
        doing: String,
        /// Why it failed.
        cause: io::Error,
    },
}

impl From<ortet_freezer::Error> for Error {
    fn from(error: ortet_freezer::Error) -> Self {
        match error {
            ortet_freezer::Error::Refused(why) => Self::Refused(why),
            other => Self::host("freeze or thaw the sandbox", other),
        }
    }
}

impl Error {
    /// For `map_err`.
    pub(crate) fn unclear(doing: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Unclear(format!("cannot {doing}: {cause}"))
    }

    pub(crate) fn host(
        doing: impl Display,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Host { doing: doing.to_string(), cause: io::Error::other(cause) }
    }
}

impl<Cause: Into<io::Error>> ortet_util::Wrap<Cause> for Error {
    fn wrap(action: String, cause: Cause) -> Self {
        Self::Host { doing: action, cause: cause.into() }
    }
}

ortet_util::error_helpers!(Error);
