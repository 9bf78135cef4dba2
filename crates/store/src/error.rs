use std::io;
use std::path::{Path, PathBuf};

use crate::LayerId;

/// What can go wrong in the store.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or folder could not be used.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A layer could not be read or written.
    #[error("layer {id}: {cause}")]
    Layer {
        /// The layer.
        id: LayerId,
        /// What went wrong.
        cause: ortet_overlaybd::Error,
    },
    /// A record names a layer that has no file.
    #[error("layer {0} is missing from this node")]
    Missing(LayerId),
    /// The repository failed, or holds something that it should not.
    #[error("cannot {action} in the repository {place}: {cause}")]
    Repository {
        /// What was tried.
        action: String,
        /// The repository's folder or bucket.
        place: String,
        /// What went wrong.
        cause: io::Error,
    },
    /// A setting cannot work.
    #[error("{0}")]
    Config(String),
}

/// The result of an operation on the store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn file<E: Into<io::Error>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause: cause.into() }
    }

    pub(crate) fn layer<E: Into<ortet_overlaybd::Error>>(id: LayerId) -> impl FnOnce(E) -> Self {
        move |cause| match cause.into() {
            ortet_overlaybd::Error::Io(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Self::Missing(id)
            }
            cause => Self::Layer { id, cause },
        }
    }
}

/// Keeps the kind of the underlying failure, so that a full disk can still be told apart.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::File { cause, .. }
            | Error::Layer { cause: ortet_overlaybd::Error::Io(cause), .. } => cause.kind(),
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
