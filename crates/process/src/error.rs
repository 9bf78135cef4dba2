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

    pub(crate) fn host(doing: impl Display, cause: impl Display) -> Self {
        Self::Host { doing: doing.to_string(), cause: io::Error::other(cause.to_string()) }
    }
}

/// Says what was being done when the host failed.
pub(crate) trait Doing<T> {
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Host { doing: what.to_string(), cause: cause.into() })
    }
}

/// Runs `work` to its end, even if the caller gives up.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.doing("finish a task")?
}
