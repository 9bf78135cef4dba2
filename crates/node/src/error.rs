//! What can go wrong, and the one table of what each error means: see [`Error::meaning`].

use std::fmt::Display;

use hyper::StatusCode;
use ortet_store::Fault;
use ortet_util::Wrap;

use crate::RuntimeName;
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
        runtime: RuntimeName,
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
        /// The [class](crate::Monitor::class) of the node that made it.
        class: String,
    },
    /// The rest of the cluster cannot be reached. Trying again later can succeed.
    #[error("{0}")]
    Unavailable(String),
    /// The repository does not answer. Trying again later can succeed.
    #[error("{0}")]
    RepositoryAway(String),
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

/// What an error means for the client, for a gateway, and for the sandbox's events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meaning {
    /// The status of the answer.
    pub status: StatusCode,
    /// What failed and whose doing that was. A request that was only refused has no cause.
    pub cause: Option<(EventKind, Blame)>,
    /// Present if another node might do what this one has refused.
    pub elsewhere: Option<Elsewhere>,
    /// Whether the same request may work with `memory: false`, because the guest did not answer.
    pub guest_unresponsive: bool,
}

/// What another node needs in order to do what this one has refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Elsewhere {
    /// Room for a sandbox.
    Room,
    /// This class.
    Class(String),
    /// Permission for the team to use this runtime.
    Runtime(RuntimeName),
}

impl Error {
    /// The status, the blame and the advice to a gateway all come from here.
    pub fn meaning(&self) -> Meaning {
        use Blame::*;
        use EventKind::*;
        use StatusCode as Status;
        let (status, cause, elsewhere) = match self {
            Self::Invalid(_) => (Status::BAD_REQUEST, None, None),
            Self::NotFound(_) => (Status::NOT_FOUND, None, None),
            Self::Forbidden(_) => (Status::FORBIDDEN, None, None),
            Self::NotAllowed { runtime, .. } => {
                (Status::FORBIDDEN, None, Some(Elsewhere::Runtime(*runtime)))
            }
            Self::Conflict(_) => (Status::CONFLICT, None, None),
            Self::Unfit { class, .. } => {
                (Status::CONFLICT, None, Some(Elsewhere::Class(class.clone())))
            }
            Self::TooLarge(_) => (Status::PAYLOAD_TOO_LARGE, None, None),
            Self::Exhausted(_) => (Status::TOO_MANY_REQUESTS, None, None),
            Self::NoRoom(_) => (Status::TOO_MANY_REQUESTS, None, Some(Elsewhere::Room)),
            Self::NotPaused(_) | Self::Unavailable(_) => (Status::SERVICE_UNAVAILABLE, None, None),
            Self::ShuttingDown | Self::Draining => {
                (Status::SERVICE_UNAVAILABLE, None, Some(Elsewhere::Room))
            }
            Self::GuestUnresponsive(_) => (Status::CONFLICT, Some((GuestError, Guest)), None),
            Self::NotCapturable { blame: Guest, .. } => {
                (Status::CONFLICT, Some((CaptureRefused, Guest)), None)
            }
            Self::NotCapturable { blame, .. } => {
                (Status::INTERNAL_SERVER_ERROR, Some((VmmError, *blame)), None)
            }
            Self::RepositoryAway(_) => {
                (Status::SERVICE_UNAVAILABLE, Some((StorageError, Platform)), None)
            }
            Self::Platform(_) => {
                (Status::INTERNAL_SERVER_ERROR, Some((StorageError, Platform)), None)
            }
            Self::Machine { kind, blame, .. } => {
                (Status::INTERNAL_SERVER_ERROR, Some((*kind, *blame)), None)
            }
        };
        let guest_unresponsive = matches!(self, Self::GuestUnresponsive(_) | Self::NotPaused(_));
        Meaning { status, cause, elsewhere, guest_unresponsive }
    }

    /// Whether another node might start what this one has refused to. A node that is shutting
    /// down hands nothing over by itself.
    pub(crate) fn is_about_this_node(&self) -> bool {
        self.meaning().elsewhere.is_some() && !matches!(self, Self::ShuttingDown)
    }

    /// Whether a start that failed so might work from another snapshot: the VMM refused this one,
    /// its guest died or hung, or its layers are damaged.
    pub(crate) fn may_be_the_snapshots(&self) -> bool {
        let is_outage = matches!(self, Self::RepositoryAway(_));
        !is_outage && self.cause().is_some_and(|(kind, _)| kind != EventKind::NetworkError)
    }

    /// See [`Meaning::cause`].
    pub(crate) fn cause(&self) -> Option<(EventKind, Blame)> {
        self.meaning().cause
    }

    /// A failure of storage with this message. It is an outage if `cause` is one.
    pub(crate) fn of_storage(cause: &(dyn std::error::Error + 'static), message: String) -> Self {
        let is_outage = |cause: &(dyn std::error::Error + 'static)| {
            matches!(cause.downcast_ref(), Some(Self::RepositoryAway(_)))
                || cause.downcast_ref().map(ortet_store::Error::fault)
                    == Some(Fault::RepositoryAway)
                || cause.downcast_ref().map(ortet_blockd::Error::fault)
                    == Some(Fault::RepositoryAway)
        };
        match std::iter::successors(Some(cause), |cause| cause.source()).any(is_outage) {
            true => Self::RepositoryAway(message),
            false => Self::Platform(message),
        }
    }

    /// Says that `team` has `limit` of `what` running already.
    pub fn at_quota(team: &str, what: &str, limit: u64) -> Self {
        Self::Exhausted(format!(
            "team {team:?} has reached its maximum number of concurrent {what} ({limit}); pause or \
             delete a sandbox first"
        ))
    }

    pub(crate) fn not_capturable(blame: Blame, why: &dyn Display) -> Self {
        let message = format!(
            "cannot capture the sandbox's memory: {why}. With memory set to false, its disks are \
             captured alone"
        );
        Self::NotCapturable { blame, message }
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

ortet_util::error_helpers!(Error);

impl<Cause: Into<Box<dyn std::error::Error>>> Wrap<Cause> for Error {
    fn wrap(action: String, cause: Cause) -> Self {
        let cause = cause.into();
        Self::of_storage(&*cause, format!("cannot {action}: {cause}"))
    }
}

impl From<ortet_store::Error> for Error {
    fn from(cause: ortet_store::Error) -> Self {
        Self::of_storage(&cause, cause.to_string())
    }
}

impl From<ortet_volumes::Error> for Error {
    fn from(cause: ortet_volumes::Error) -> Self {
        use ortet_volumes::Error::*;
        let kind = match cause {
            Invalid(_) => Self::Invalid,
            NotFound(_) => Self::NotFound,
            Exists(_) => Self::Conflict,
            Full(_) => Self::Exhausted,
            Away(_) => Self::Unavailable,
            Host { .. } => Self::Platform,
        };
        kind(cause.to_string())
    }
}

/// Runs `work` to its end even if the caller stops waiting, so that nothing is left half-way.
pub(crate) async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.doing("finish a background task")?
}
