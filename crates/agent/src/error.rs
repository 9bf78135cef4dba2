//! The agent's one error type. Every failure ends up on the wire as a code and a message.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use http::StatusCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kinds of failure that clients tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    AlreadyExists,
    DeadlineExceeded,
    DiskFull,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
    Unknown,
}

impl Code {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }

    /// Its name in the Connect protocol, and its HTTP status.
    pub fn wire(self) -> (&'static str, StatusCode) {
        match self {
            Self::AlreadyExists => ("already_exists", StatusCode::CONFLICT),
            Self::DeadlineExceeded => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            // Not `resource_exhausted`, which E2B's clients report as a rate limit.
            Self::DiskFull => ("internal", StatusCode::INSUFFICIENT_STORAGE),
            Self::FailedPrecondition => ("failed_precondition", StatusCode::BAD_REQUEST),
            Self::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
            Self::InvalidArgument => ("invalid_argument", StatusCode::BAD_REQUEST),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Self::ResourceExhausted => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
            Self::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
            Self::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            Self::Unimplemented => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
            Self::Unknown => ("unknown", StatusCode::INTERNAL_SERVER_ERROR),
        }
    }

    fn of(error: &io::Error) -> Self {
        match (error.kind(), error.raw_os_error()) {
            (ErrorKind::NotFound, _) => Self::NotFound,
            (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => Self::DiskFull,
            (ErrorKind::WouldBlock | ErrorKind::OutOfMemory, _) | (_, Some(libc::EMFILE)) => {
                Self::ResourceExhausted
            }
            (
                ErrorKind::AlreadyExists
                | ErrorKind::CrossesDevices
                | ErrorKind::DirectoryNotEmpty
                | ErrorKind::ExecutableFileBusy
                | ErrorKind::FileTooLarge
                | ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem
                | ErrorKind::ResourceBusy
                | ErrorKind::TooManyLinks,
                _,
            )
            | (_, Some(libc::ELOOP | libc::EOPNOTSUPP)) => Self::FailedPrecondition,
            (_, Some(libc::EISDIR | libc::ENOTDIR | libc::ENAMETOOLONG | libc::EINVAL))
            | (ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof, None) => {
                Self::InvalidArgument
            }
            _ => Self::Internal,
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    /// Prints an error that no client is waiting for on the console.
    pub fn report(&self) {
        // Unlike `eprintln`, this cannot panic, which would be the end of the guest.
        let _ = writeln!(io::stderr(), "ortet-agent: {self}");
    }
}

/// An error in what the client sent.
pub fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidArgument.error(message)
}

impl<Cause: Into<io::Error>> ortet_util::Wrap<Cause> for Error {
    fn wrap(action: String, cause: Cause) -> Self {
        let cause = cause.into();
        Code::of(&cause).error(format!("cannot {action}: {cause}"))
    }
}

ortet_util::error_helpers!(Error);

/// An action on a file, for [`Context::doing`]. It displays as `<verb> '<path>'`.
pub fn on_file(verb: &str, path: impl AsRef<Path>) -> impl Display {
    fmt::from_fn(move |formatter| write!(formatter, "{verb} '{}'", path.as_ref().display()))
}

/// Turns the return value of a libc call into a result.
pub fn check(returned: impl Into<i64>) -> io::Result<()> {
    if returned.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
