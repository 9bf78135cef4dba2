//! Whose doing it is when a VMM fails or ends.

use ortet_vmm::Exit;

use crate::error::Error;
use crate::events::{Blame, Event, EventKind};

/// The platform is blamed only for a signal that no guest can raise: a kill from outside, or a
/// RAM image that could not be read. Any other crash may be a hostile guest's work, or a fault
/// in the VMM. The console decides nothing, since the guest writes it.
pub(super) fn of_exit(exit: &Exit) -> Event {
    let (kind, blame) = match (exit.code, exit.signal) {
        (Some(0), _) => (EventKind::GuestPanic, Blame::Guest),
        (_, Some(libc::SIGKILL | libc::SIGBUS)) => (EventKind::VmmExit, Blame::Platform),
        _ => (EventKind::VmmExit, Blame::Unknown),
    };
    Event::now(kind, blame, exit.to_string())
}

/// For `map_err`. `what` completes the sentence "cannot ...".
pub(super) fn of_vmm(what: &str) -> impl FnOnce(ortet_vmm::Error) -> Error {
    move |error| {
        let blame = match &error {
            ortet_vmm::Error::Exited(exit) if of_exit(exit).blame != Blame::Platform => {
                Blame::Unknown
            }
            _ => Blame::Platform,
        };
        let message = format!("cannot {what}: {error}");
        Error::Machine { kind: EventKind::VmmError, blame, message }
    }
}

/// A guest can leave its devices in a state that a VMM refuses to load.
pub(super) fn of_restore(error: ortet_vmm::Error) -> Error {
    let is_refusal = matches!(error, ortet_vmm::Error::Refused { .. });
    match of_vmm("restore the VM")(error) {
        Error::Machine { kind, message, .. } if is_refusal => {
            Error::Machine { kind, blame: Blame::Unknown, message }
        }
        error => error,
    }
}
