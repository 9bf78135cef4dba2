//! What the agent does differently while it runs in a container.

mod dumpable;
mod pids;
mod steps;
mod usage;

use std::path::Path;

use ortet_agent_proto::container::{IDS, Size};
use rustix::fs::{Mode, OFlags};

pub use self::dumpable::DumpableGuard;
pub use self::pids::Pids;
pub use self::steps::Steps;
pub use self::usage::Usage;
use crate::error::{Result, invalid};
use crate::users::Owner;

/// Holds the container's [`Size`] in JSON, and so tells the agent that it is in one.
pub const SIZE_VARIABLE: &str = "ORTET_CONTAINER";

pub struct Container {
    pub usage: Usage,
    pub steps: Steps,
    pub pids: Pids,
}

/// The size of the container that this is, if it is one.
pub fn size() -> Option<Size> {
    serde_json::from_str(&std::env::var(SIZE_VARIABLE).ok()?).ok()
}

/// Removes Rust's handlers for a stack overflow, which a container's root can set off with `kill`.
/// They run on a stack so small that a few signals at once overflow it, and that ends the agent.
/// Without a handler, the kernel drops a signal that is sent to PID 1.
pub fn drop_fault_handlers() {
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Refuses an owner for `path` that a container does not have.
pub fn check_owner(owner: Owner, path: &Path) -> Result<()> {
    let id = owner.uid.max(owner.gid);
    if id < IDS || size().is_none() {
        return Ok(());
    }
    Err(invalid(format!(
        "'{}' belongs to the id {id}, and the process runtime has ids only up to {}; use the vm runtime",
        path.display(),
        IDS - 1
    )))
}

/// Readies a new child of the agent's to run a command. It neither allocates nor locks.
pub fn become_command(step: Option<u64>) -> bool {
    // The OOM killer should pick any command before the agent. A failure is ignored, since the
    // child may have no free descriptor.
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let _ = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty())
        .and_then(|score| rustix::io::write(score, b"1000"));
    step.is_none_or(steps::join)
}
