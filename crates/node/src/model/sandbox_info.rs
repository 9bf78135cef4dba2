//! A sandbox as its owner sees it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_store::{Layers, Stack};

use super::{Settings, Size, StartingState};
use crate::RuntimeName;
use crate::error::{Error, Result};

/// A sandbox as its owner sees it.
#[derive(Clone, Debug)]
pub struct SandboxInfo {
    /// `i` and 20 characters of `[a-z0-9]`.
    pub id: String,
    /// The owner.
    pub team: String,
    /// The template that it, or its first ancestor, started from.
    pub template_id: String,
    /// That template's name, if it has one.
    pub alias: Option<String>,
    /// The sandbox that it was forked from.
    pub parent: Option<String>,
    /// The sandboxes and snapshots that it comes from, the first of them first.
    pub ancestors: Vec<String>,
    /// Its CPUs and RAM.
    pub size: Size,
    /// Its root disk's size in MiB.
    pub disk_mib: u64,
    /// What it runs on, for all of its life.
    pub runtime: RuntimeName,
    /// When it was created or last resumed.
    pub started_at: Timestamp,
    /// Its deadline; once paused, when it paused.
    pub end_at: Timestamp,
    /// What opens its envd port.
    pub access_token: Option<String>,
    /// What opens its other ports.
    pub traffic_token: Option<String>,
    /// How it behaves.
    pub settings: Settings,
    /// Whether it pauses at its deadline, with the node's default applied.
    pub pauses_at_deadline: bool,
    /// Present while it is paused.
    pub paused: Option<Paused>,
    /// Whether it is frozen where it is, because it could not be paused at its deadline. It keeps
    /// its memory and its place in quotas, and a resume thaws it.
    pub frozen: bool,
    /// How often another node has taken it over.
    pub moves: u32,
    /// What it, or the first of its fork ancestors, was created from. Sandboxes of the first
    /// release have none.
    pub start: Option<StartingState>,
    /// The state in which it was forked, named after its parent. Forks of earlier releases have none.
    pub fork_point: Option<StartingState>,
}

impl SandboxInfo {
    /// Whether it is paused or frozen, so that it answers only after a resume.
    pub fn is_at_rest(&self) -> bool {
        self.paused.is_some() || self.frozen
    }

    /// Why it no longer runs and where to read more, if it was paused for a failure.
    pub fn failure(&self) -> Option<String> {
        let (id, paused) = (&self.id, self.paused?);
        let what = match paused {
            Paused { crashed: true, .. } => "its VM ended, and only its disk is kept",
            Paused { unresponsive: true, .. } => "its guest did not answer, and it is paused",
            _ => return None,
        };
        Some(format!("{what}; `ortet events {id}` says why"))
    }

    /// Refuses to treat a crashed sandbox as a paused one. Its processes are gone, and so are the
    /// files that they had not synced, so only a request for its disk alone can be met.
    pub(crate) fn check_not_crashed(&self) -> Result<()> {
        match self.failure().filter(|_| self.paused.is_some_and(|paused| paused.crashed)) {
            Some(failure) => Err(Error::Conflict(format!(
                "sandbox {:?} has crashed: {failure}. To get at its files, resume or fork it with \
                 memory set to false",
                self.id
            ))),
            None => Ok(()),
        }
    }

    /// For one that comes from a record: keeps the layers of its starting state and its fork point.
    pub(crate) fn holding_start(mut self, layers: &Layers) -> Self {
        self.start.iter_mut().chain(&mut self.fork_point).for_each(|start| start.hold(layers));
        self
    }

    pub(crate) fn start_stacks(&self) -> impl Iterator<Item = &Stack> {
        self.start.iter().chain(&self.fork_point).flat_map(StartingState::stacks)
    }

    /// Those that have all their layers. The others must not keep a pause from being published.
    pub(crate) fn whole_start_stacks(&self, layers: &Layers) -> impl Iterator<Item = &Stack> {
        self.start_stacks().filter(|stack| layers.check_present(stack).is_ok())
    }

    /// The time until its deadline; once paused, what that was when it paused.
    pub(crate) fn time_left(&self) -> Duration {
        let running =
            || self.end_at.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        self.paused.map_or_else(running, |paused| paused.time_left)
    }
}

/// A child of a fork.
#[derive(Clone, Debug)]
pub struct Child {
    /// The sandbox.
    pub info: Arc<SandboxInfo>,
    /// The id of the node that runs it.
    pub node: String,
}

/// The facts of a pause.
#[derive(Clone, Copy, Debug)]
pub struct Paused {
    /// Whether only the disk was kept.
    pub disk_only: bool,
    /// Whether the guest was captured without having answered.
    pub unresponsive: bool,
    /// Whether its VM ended by itself, and left only the disk.
    pub crashed: bool,
    /// When it will be deleted.
    pub expires_at: Option<Timestamp>,
    /// How far off its deadline was.
    pub time_left: Duration,
}

/// Where a new sandbox comes from.
#[derive(Clone)]
pub(crate) struct Provenance {
    pub team: String,
    pub template_id: String,
    pub alias: Option<String>,
    pub parent: Option<String>,
    pub ancestors: Vec<String>,
    pub start: Option<StartingState>,
    /// The history that its own continues.
    pub history: Option<ortet_history::Point>,
}
