//! Whose fault a failed build is, which decides what a caller that needed the build is told.

use ortet_image::{BuildError, Fault};

use crate::error::Error;
use crate::{Blame, Failure};

/// Why a build failed although nothing was wrong with its recipe or its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PlatformCause {
    /// The node could not take the work. Another node might.
    NoRoom,
    /// A registry, the repository or the rest of the cluster was away.
    Unavailable,
    Platform,
}

impl PlatformCause {
    fn of(error: &Error) -> Option<Self> {
        match error {
            Error::NoRoom(_) | Error::Exhausted(_) | Error::Draining | Error::ShuttingDown => {
                Some(Self::NoRoom)
            }
            Error::Unavailable(_) | Error::RepositoryAway(_) => Some(Self::Unavailable),
            Error::Platform(_) | Error::Machine { .. } | Error::Unfit { .. } => {
                Some(Self::Platform)
            }
            _ => None,
        }
    }
}

impl Failure {
    pub(crate) fn of(error: &Error, step: Option<&str>) -> Self {
        Self {
            message: error.to_string(),
            step: step.map(Into::into),
            platform_cause: PlatformCause::of(error),
        }
    }

    /// Whose fault it is.
    pub fn blame(&self) -> Blame {
        if self.platform_cause.is_some() { Blame::Platform } else { Blame::Client }
    }

    /// The answer to a request that had this build of `name` made, and would make it again.
    pub(crate) fn error(&self, name: &str) -> Error {
        let message = format!("{name:?} failed to build: {}", self.message);
        match self.platform_cause {
            None => Error::Invalid(message),
            Some(PlatformCause::NoRoom) => Error::NoRoom(message),
            Some(PlatformCause::Unavailable) => Error::Unavailable(message),
            Some(PlatformCause::Platform) => Error::Platform(message),
        }
    }

    /// The answer to a request for a template that only its owner can build again. Repeating that
    /// request cannot help, so it is never a refusal that clients retry.
    pub(crate) fn lasting_error(&self, name: &str) -> Error {
        match self.error(name) {
            error if self.platform_cause.is_none() => error,
            error => {
                Error::Platform(format!("{error}; its recipe is not at fault, so build it again"))
            }
        }
    }
}

impl From<BuildError> for Error {
    fn from(error: BuildError) -> Self {
        let message = error.to_string();
        match error.fault() {
            Fault::Request => Self::Invalid(message),
            Fault::Registry => Self::Unavailable(message),
            Fault::Host => Self::Platform(message),
            Fault::Workshop(cause) => match cause.downcast_ref::<Self>() {
                Some(cause) if PlatformCause::of(cause).is_some() => cause.clone(),
                Some(_) => Self::Invalid(message),
                None => Self::Platform(message),
            },
        }
    }
}
