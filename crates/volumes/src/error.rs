//! What can go wrong with a volume.

use std::io;

use rustix::io::Errno;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request can never succeed as it is.
    #[error("{0}")]
    Invalid(String),
    /// The volume or the path does not exist.
    #[error("{0}")]
    NotFound(String),
    /// Something is at the path already.
    #[error("{0}")]
    Exists(String),
    /// The team's quota or the disk has no room.
    #[error("{0}")]
    Full(String),
    /// The store's folder is not there, or lacks a volume that a sandbox has mounted.
    #[error("{0}")]
    Away(String),
    /// The host failed.
    #[error("cannot {doing}: {cause}")]
    Host {
        /// What was being done.
        doing: String,
        /// Why it failed.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn no_volume(which: &str) -> Self {
        Self::NotFound(format!("volume \"{which:.128}\" was not found"))
    }

    /// What the kernel's answer about a client's `path` means for that client.
    pub(crate) fn at(path: &str, cause: io::Error) -> Self {
        let say = |what| format!("{path:?} {what}");
        match Errno::from_io_error(&cause) {
            Some(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => {
                Self::NotFound(say("was not found in the volume"))
            }
            Some(Errno::EXIST) => Self::Exists(say("exists already")),
            Some(Errno::NOTEMPTY) => Self::Exists(say("is being written to, and is not empty yet")),
            Some(Errno::ISDIR) => Self::Exists(say("is a folder")),
            Some(Errno::XDEV) => Self::Invalid(say("has a link that leads out of the volume")),
            Some(Errno::LOOP) => Self::Invalid(say("has too many links")),
            Some(Errno::NAMETOOLONG) => Self::Invalid(say("has a name of over 255 bytes")),
            Some(Errno::NXIO) => Self::Invalid(say("is not a regular file")),
            Some(Errno::DQUOT) => Self::Full(say("does not fit in the team's storage quota")),
            Some(Errno::NOSPC) => Self::Full(say("does not fit on the disk that holds volumes")),
            _ => Self::Host { doing: format!("use {path:?} in the volume"), cause },
        }
    }
}

impl<Cause: Into<io::Error>> ortet_util::Wrap<Cause> for Error {
    fn wrap(action: String, cause: Cause) -> Self {
        Self::Host { doing: action, cause: cause.into() }
    }
}

ortet_util::error_helpers!(Error);
