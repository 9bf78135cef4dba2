//! What can go wrong, sorted by what the caller should do about it.

use std::fmt::Display;

use crate::events::{Blame, Event, EventKind};

/// The result of a node operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a node operation failed. The messages are written for the user who asked.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request can never succeed as it is.
    #[error("{0}")]
    Invalid(String),
    /// The sandbox, template, build or tag does not exist, or belongs to another team.
    #[error("{0}")]
    NotFound(String),
    /// The caller may see the thing but not change it.
    #[error("{0}")]
    Forbidden(String),
    /// The operator does not allow the team this runtime here. Another node might.
    #[error("{message}")]
    NotAllowed {
        /// What the operator would have to set.
        message: String,
        /// The runtime that the request needs.
        runtime: crate::RuntimeName,
    },
    /// The thing is in a state that does not allow the request.
    #[error("{0}")]
    Conflict(String),
    /// The guest did not answer or did not freeze, so its memory could not be captured safely.
    #[error("{0}")]
    GuestUnresponsive(String),
    /// The guest's memory cannot be captured as it is now. It runs on, and its disks can be.
    #[error("{message}")]
    NotCapturable {
        /// The guest's if one of its processes holds what cannot be saved.
        blame: Blame,
        /// The cause.
        message: String,
    },
    /// A pause found no guest to store, or none that answered. It is no conflict, since E2B's
    /// clients take that for a pause that has happened already.
    #[error("{0}")]
    NotPaused(String),
    /// A quota is used up. Trying again later can succeed.
    #[error("{0}")]
    Exhausted(String),
    /// The node's capacity is used up. Trying again later, or on another node, can succeed.
    #[error("{0}")]
    NoRoom(String),
    /// The snapshot's RAM was made by another kind of node.
    #[error("{message}")]
    Unfit {
        /// What differs.
        message: String,
        /// The [class](crate::Node::class) of the node that made it.
        class: String,
    },
    /// The rest of the cluster cannot be reached. Trying again later can succeed.
    #[error("{0}")]
    Unavailable(String),
    /// An upload is over its limit.
    #[error("{0}")]
    TooLarge(String),
    /// The node is stopping.
    #[error("the node is shutting down")]
    ShuttingDown,
    /// The node has been drained.
    #[error("the node is drained, and starts no sandbox until `ortet drain --undo` or a restart")]
    Draining,
    /// The platform's storage or records failed. Neither the caller nor the guest is at fault.
    #[error("{0}")]
    Platform(String),
    /// A runtime or a sandbox's network failed, and the guest is not known to be at fault.
    #[error("{message}")]
    Machine {
        /// What failed.
        kind: EventKind,
        /// Whose doing it was.
        blame: Blame,
        /// The cause.
        message: String,
    },
}

impl Error {
    pub(crate) fn not_capturable(blame: Blame, why: &dyn Display) -> Self {
        let message = format!(
            "cannot capture the sandbox's memory: {why}. With memory set to false, its disks are \
             captured alone"
        );
        Self::NotCapturable { blame, message }
    }

    /// Whether another node might start what this one has refused to.
    pub(crate) fn is_about_this_node(&self) -> bool {
        matches!(
            self,
            Self::NoRoom(_) | Self::Draining | Self::Unfit { .. } | Self::NotAllowed { .. }
        )
    }

    /// What failed and whose doing that was, unless the request was only refused.
    pub(crate) fn cause(&self) -> Option<(EventKind, Blame)> {
        match self {
            Self::GuestUnresponsive(_) => Some((EventKind::GuestError, Blame::Guest)),
            Self::NotCapturable { blame: Blame::Guest, .. } => {
                Some((EventKind::CaptureRefused, Blame::Guest))
            }
            Self::NotCapturable { blame, .. } => Some((EventKind::VmmError, *blame)),
            Self::Platform(_) => Some((EventKind::StorageError, Blame::Platform)),
            Self::Machine { kind, blame, .. } => Some((*kind, *blame)),
            _ => None,
        }
    }

    /// The error of work that the end of a machine has cut short.
    pub(crate) fn of_end(end: &Event, message: &str) -> Self {
        match end.blame {
            Blame::Guest => Self::GuestUnresponsive(message.into()),
            blame => Self::Machine { kind: end.kind, blame, message: message.into() },
        }
    }

    /// For `map_err`. `what` completes the sentence "cannot ...".
    pub(crate) fn of_network<E: Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::Machine {
            kind: EventKind::NetworkError,
            blame: Blame::Platform,
            message: format!("cannot {what}: {error}"),
        }
    }

    pub(crate) fn no_sandbox(id: &str) -> Self {
        Self::NotFound(format!("sandbox {id:?} was not found"))
    }
}

/// Turns a lower layer's error into [`Error::Platform`].
pub(crate) trait Doing<T> {
    /// `what` completes the sentence "cannot ...".
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| Error::Platform(format!("cannot {what}: {error}")))
    }
}

/// Runs blocking work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.doing("finish a background task")?
}

/// Runs `work` to its end even if the caller stops waiting, so that nothing is left half-way.
pub(crate) async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.doing("finish a background task")?
}
