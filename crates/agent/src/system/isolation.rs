//! What differs, for running commands, between a VM and a container.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::OFlags;

use super::cgroup::{self, Cgroups};
use super::container::Container;
use super::mounts;
use crate::error::{Context, Result, on_file};
use crate::place::{Limits, Place};

#[derive(Clone)]
pub enum Isolation {
    /// The agent has a kernel to itself, and keeps users in cgroups.
    Machine(Arc<Cgroups>),
    /// The host limits the agent and the users together.
    Container(Arc<Container>),
}

/// A command and all that it starts, which are killed when it ends.
pub enum Step {
    Cgroup(cgroup::Step),
    Numbered(u64),
}

/// Where a new process goes.
#[derive(Clone, Copy)]
pub enum Placement<'a> {
    Cgroup(BorrowedFd<'a>),
    /// A cgroup in the place that the calling thread has entered.
    Entered(BorrowedFd<'a>, Option<&'a Limits>),
    /// A cgroup, as the first process of new namespaces.
    Init(BorrowedFd<'a>),
    Container {
        step: Option<u64>,
    },
}

impl Isolation {
    pub fn begin_step(&self) -> Result<Step> {
        match self {
            Self::Machine(cgroups) => cgroups.begin_step().map(Step::Cgroup),
            Self::Container(container) => Ok(Step::Numbered(container.steps.begin())),
        }
    }

    /// Calls `start` with the placement of a new process, and from inside `place` if there is one.
    /// This blocks.
    pub fn place<T>(
        &self,
        step: Option<&Step>,
        place: Option<&Place>,
        start: impl FnOnce(Placement<'_>) -> Result<T>,
    ) -> Result<T> {
        let (cgroups, step) = match (self, step) {
            (Self::Machine(cgroups), Some(Step::Cgroup(step))) => {
                (cgroups, Some(step.cgroup.as_fd()))
            }
            (Self::Machine(cgroups), _) => (cgroups, None),
            (_, Some(Step::Numbered(step))) => {
                return start(Placement::Container { step: Some(*step) });
            }
            (Self::Container(_), _) => return start(Placement::Container { step: None }),
        };
        let Some(place) = place else {
            return start(Placement::Cgroup(step.unwrap_or(cgroups.commands.as_fd())));
        };
        let path = place.cgroup()?;
        let own = cgroups.sandbox.open(&path, OFlags::DIRECTORY).doing(on_file("open", &path))?;
        let _inside = place.enter()?;
        start(Placement::Entered(step.unwrap_or(own.as_fd()), place.limits.as_ref()))
    }

    /// Kills all that is left of a step, and waits until it is gone.
    pub async fn end_step(&self, step: Step) -> Result<()> {
        match (self, step) {
            (Self::Machine(cgroups), Step::Cgroup(step)) => cgroups.end_step(step).await,
            (Self::Container(container), Step::Numbered(step)) => container.steps.end(step).await,
            _ => unreachable!("a step ends where it began"),
        }
    }

    /// Counts the `bytes` of memory that the agent holds for users against their limit. In a
    /// container, the agent and the users share one limit anyway.
    pub fn charge(&self, bytes: u64) -> Result<()> {
        match self {
            Self::Machine(cgroups) => cgroups.charge(bytes),
            Self::Container(_) => Ok(()),
        }
    }

    /// Mounts again what an archive has replaced.
    pub fn restore_mounts(&self) -> Result<()> {
        match self {
            Self::Machine(_) => mounts::ensure(),
            Self::Container(_) => {
                mounts::ensure_etc();
                Ok(())
            }
        }
    }
}
