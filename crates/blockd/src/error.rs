use std::io;
use std::path::{Path, PathBuf};

use ortet_store::Fault;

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
        /// What kind of failure it was. A refusal of the protocol version has none, and neither has
        /// any error of a daemon before version 4.
        fault: Option<Fault>,
        /// The cause.
        message: String,
    },
    /// The daemon ended before it took a request.
    #[error("the storage daemon did not start: {0}")]
    NotStarted(String),
}

/// The result of an operation on the storage daemon.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What kind of failure this is, on either side of the daemon's socket.
    pub fn fault(&self) -> Fault {
        match self {
            Self::File { cause, .. } => match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Fault::DiskFull,
                _ => Fault::Other,
            },
            Self::Store(error) => error.fault(),
            Self::Daemon { fault, .. } => fault.unwrap_or(Fault::Other),
            Self::BadRequest(_) | Self::NotStarted(_) => Fault::Other,
        }
    }

    pub(crate) fn file<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause: cause.into() }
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
