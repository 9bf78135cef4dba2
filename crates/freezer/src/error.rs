use std::io;

/// Why a cgroup could not be frozen or thawed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A process in the cgroup is the cause. The text names it and gives the reason.
    #[error("{0}")]
    Refused(String),
    /// The host is the cause.
    #[error("cannot {action}: {source}")]
    Io {
        /// What was tried.
        action: String,
        /// What the kernel answered.
        source: io::Error,
    },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action: action.to_string(), source }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
