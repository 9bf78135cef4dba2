//! A look at the threads just before the freeze wakes them.

use std::collections::HashMap;
use std::fmt;

use crate::error::Result;
use crate::group::Group;
use crate::procfs::{self, Status};
use crate::sleep::Sleeper;

#[derive(Default)]
pub struct Survey {
    /// The threads that sleep in a call with a relative timeout.
    pub sleepers: HashMap<i32, Sleeper>,
    /// A thread whose call the freeze would break in a way that cannot be fixed up.
    pub obstacle: Option<Obstacle>,
}

impl Survey {
    pub fn take(group: Group) -> Result<Self> {
        let mut survey = Self::default();
        // Frozen threads sleep in the freezer, and that time does not count against their timeouts.
        if group.is_frozen()? {
            return Ok(survey);
        }
        for thread in group.threads()? {
            let Some(status) = Status::of(thread)? else { continue };
            if status.traced {
                survey.obstacle = Some(Obstacle::new(&status, Reason::Traced));
            } else if thread == status.process && procfs::is_inner_shell(thread) {
                survey.obstacle = Some(Obstacle::new(&status, Reason::InnerShell));
            } else if status.state == 'S'
                && let Some((call, stack)) = procfs::blocked_in(thread)
            {
                let is_low = |address: u64| address >> 32 == 0;
                if is_low(stack) && procfs::stack_start(thread).is_some_and(is_low) {
                    survey.obstacle = Some(Obstacle::new(&status, Reason::Is32Bit));
                } else if let Some(sleeper) = Sleeper::note(thread, call) {
                    survey.sleepers.insert(thread, sleeper);
                }
            }
        }
        Ok(survey)
    }
}

/// A process that keeps the cgroup from being captured.
pub struct Obstacle {
    name: String,
    process: i32,
    pub reason: Reason,
}

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error("is being traced, as by a debugger or strace")]
    Traced,
    #[error("is waiting for a child of vfork to call exec")]
    InVfork,
    #[error("is busy in the kernel and does not stop")]
    DoesNotStop,
    #[error("is a shell inside another program's terminal, and would lose its job control")]
    InnerShell,
    #[error("is a 32-bit program")]
    Is32Bit,
    #[error("has resumed a timed wait after a stop, and Linux does not tell which")]
    UnknownCall,
    #[error("had a transfer cut short, and cannot map the memory to finish it: {0}")]
    NoStub(std::io::Error),
    #[error("is in a call that cannot be made again: {0}")]
    Unmendable(crate::Error),
}

impl Reason {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Traced | Self::InVfork | Self::UnknownCall)
    }
}

impl Obstacle {
    pub fn new(status: &Status, reason: Reason) -> Self {
        let name = procfs::read(status.process, "comm").unwrap_or_default();
        Self { name, process: status.inner_process, reason }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.trim_end().escape_debug();
        write!(f, "process {} ({name}) {}", self.process, self.reason)
    }
}
