use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What can go wrong in the storage daemon, or on the way to it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file, socket or mount could not be used.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A layer could not be opened or sealed.
    #[error(transparent)]
    Store(#[from] ortet_store::Error),
    /// The request makes no sense in the daemon's present state.
    #[error("{0}")]
    BadRequest(String),
    /// The daemon answered with an error.
    #[error("the storage daemon: {message}")]
    Daemon {
        /// The kind that the error had inside the daemon.
        kind: ErrorKind,
        /// The cause.
        message: String,
    },
    /// The daemon ended before it took a request.
    #[error("the storage daemon did not start: {0}")]
    NotStarted(String),
}

/// What a caller can tell apart about an [`Error`], on either side of the daemon's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The request makes no sense in the daemon's present state.
    BadRequest,
    /// A layer is not on this node, neither as a file nor as a pointer.
    MissingLayer,
    /// A layer is truncated or corrupt, or is of a format that cannot be read.
    BadLayer,
    /// The host's disk has no room.
    DiskFull,
    /// A request to the repository failed.
    Repository,
    /// No daemon runs, and none could be started.
    NotStarted,
    /// Any other failure. A daemon older than protocol version 4 gives no other kind.
    #[serde(other)]
    Other,
}

/// The result of an operation on the storage daemon.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::File { cause, .. } => ErrorKind::of_io(cause),
            Self::Store(error) => ErrorKind::of_store(error),
            Self::BadRequest(_) => ErrorKind::BadRequest,
            Self::Daemon { kind, .. } => *kind,
            Self::NotStarted(_) => ErrorKind::NotStarted,
        }
    }

    pub(crate) fn file<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause: cause.into() }
    }
}

impl ErrorKind {
    fn of_store(error: &ortet_store::Error) -> Self {
        use ortet_overlaybd::Error as Format;
        use ortet_store::Error as Store;
        match error {
            Store::Missing(_) => Self::MissingLayer,
            Store::Repository { .. } => Self::Repository,
            Store::Layer { cause: Format::Corrupt(_) | Format::Unsupported(_), .. } => {
                Self::BadLayer
            }
            Store::File { cause, .. } | Store::Layer { cause: Format::Io(cause), .. } => {
                Self::of_io(cause)
            }
            _ => Self::Other,
        }
    }

    fn of_io(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => {
                error.get_ref().and_then(|it| it.downcast_ref()).map_or(Self::Other, Self::of_store)
            }
        }
    }
}

/// The error number that a guest is told for a failed read or write.
pub(crate) fn guest_errno(error: &ortet_overlaybd::Error) -> i32 {
    use rustix::io::Errno;
    let errno = match error {
        ortet_overlaybd::Error::BadRange { .. } => Errno::FBIG,
        _ => Errno::IO,
    };
    errno.raw_os_error()
}
