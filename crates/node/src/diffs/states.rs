//! From the name of a sandbox, snapshot or template to its disks, and to where it began.

use std::sync::Arc;

use uuid::Uuid;

use super::{DiffRequest, Diffs};
use crate::catalog::{no_template, shortened};
use crate::error::{Error, Result};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;
use crate::model::{Baseline, BaselineKind, DEFAULT_TAG, SandboxInfo};
use crate::random;

/// One of the two states of a diff.
#[derive(Clone, Debug)]
pub struct Side {
    /// What it is.
    pub kind: SideKind,
    /// Its id or name. For a fork, that of the parent.
    pub id: String,
    /// For people. It completes "Changes since".
    pub description: String,
    /// False if it lacks the files that its guest had not synced.
    pub is_whole: bool,
}

/// What a [`Side`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SideKind {
    /// A sandbox as it is now.
    Sandbox,
    /// A snapshot.
    Snapshot,
    /// A template.
    Template,
    /// The state in which the other side was forked.
    Fork,
    /// The state in which the other side was created.
    Create,
    /// An older state, since the one in which the other side began is not kept.
    Nearest,
}

/// Disks that are ready to be read.
pub(super) struct State {
    pub side: Side,
    pub disks: Snapshot,
}

/// What a name stands for.
struct Found {
    kind: SideKind,
    id: String,
    snapshot: Snapshot,
    origin: Origin,
}

enum Origin {
    Sandbox(Arc<SandboxInfo>),
    /// One of the team's own snapshots, with its ancestors.
    Snapshot(Option<Baseline>, Vec<String>),
    Unknown,
}

/// Whether a state's name means a sandbox. A template with such a name needs its tag.
pub fn is_sandbox_id(name: &str) -> bool {
    name.strip_prefix('i').is_some_and(random::is_id)
}

impl State {
    pub(super) fn new(kind: SideKind, id: String, (disks, is_whole): (Snapshot, bool)) -> Self {
        let mut description = match kind {
            SideKind::Sandbox => format!("sandbox {id}"),
            SideKind::Snapshot => format!("snapshot {id}"),
            SideKind::Template => format!("template {id}"),
            SideKind::Fork => format!("the fork from sandbox {id}"),
            SideKind::Create => format!("the create from {id}"),
            SideKind::Nearest => format!("{id}, the nearest earlier state that is kept"),
        };
        if !is_whole {
            description += ", which lacks the files that its guest had not synced, since this node \
                could not flush them from its memory";
        }
        Self { side: Side { kind, id, description, is_whole }, disks }
    }
}

impl Diffs {
    pub(super) async fn state(&self, team: &str, name: &str, why: Operation) -> Result<State> {
        self.flushed(self.find(team, name, why).await?, why).await
    }

    pub(super) async fn both_states(
        &self,
        team: &str,
        DiffRequest { from, loan, to, .. }: &DiffRequest,
    ) -> Result<(State, State)> {
        let why = Operation::Diff;
        let to = self.find(team, to, why).await?;
        let from = match (from, loan) {
            (Some(id), Some(loan)) => {
                return tokio::try_join!(self.borrow(team, id, loan), self.flushed(to, why));
            }
            (Some(name), None) => self.find(team, name, why).await?,
            (None, _) => self.beginning(team, &to).await?,
        };
        tokio::try_join!(self.flushed(from, why), self.flushed(to, why))
    }

    async fn flushed(&self, found: Found, why: Operation) -> Result<State> {
        let snapshot = found.snapshot.files_only();
        snapshot.check_present(&self.layers)?;
        Ok(State::new(found.kind, found.id, self.flusher.flush(snapshot, why).await?))
    }

    /// It builds and pulls nothing, unlike a create.
    async fn find(&self, team: &str, name: &str, why: Operation) -> Result<Found> {
        let id = name.to_owned();
        if is_sandbox_id(name) {
            let (info, snapshot) = self.sandboxes.files(team, name, why).await?;
            return Ok(Found {
                kind: SideKind::Sandbox,
                id,
                snapshot,
                origin: Origin::Sandbox(info),
            });
        }
        let (template, tag) = self.templates.found(team, name).await?;
        let build = template.find(tag.as_deref().unwrap_or(DEFAULT_TAG));
        let build = build.filter(|_| template.head.dataset_name().is_none());
        let build = build.ok_or_else(|| no_template(name))?;
        let unbuilt =
            || Error::Conflict(format!("{:?} has no files until it is built", shortened(name)));
        let snapshot = build.image.clone().ok_or_else(unbuilt)?;
        let (kind, origin) = match build.info.sandbox_id {
            None => (SideKind::Template, Origin::Unknown),
            Some(_) if template.head.team != team => (SideKind::Snapshot, Origin::Unknown),
            Some(_) => {
                let origin = Origin::Snapshot(build.baseline.clone(), build.ancestors.clone());
                (SideKind::Snapshot, origin)
            }
        };
        Ok(Found { kind, id, snapshot, origin })
    }

    /// Where `of` began, or else the nearest of its ancestors that is a stored snapshot.
    async fn beginning(&self, team: &str, of: &Found) -> Result<Found> {
        let (baseline, ancestors) = match &of.origin {
            Origin::Sandbox(info) => (info.baseline(&self.layers), &info.ancestors[..]),
            Origin::Snapshot(baseline, ancestors) => (baseline.clone(), &ancestors[..]),
            Origin::Unknown => (None, &[][..]),
        };
        if let Some(Baseline { kind, state }) = baseline {
            let kind = match kind {
                BaselineKind::Fork => SideKind::Fork,
                BaselineKind::Create => SideKind::Create,
                BaselineKind::Nearest => SideKind::Nearest,
            };
            let snapshot = state.load(&self.layers)?;
            return Ok(Found { kind, id: state.name, snapshot, origin: Origin::Unknown });
        }
        if ancestors.iter().any(|key| Uuid::try_parse(key).is_ok()) {
            self.templates.prepare_list().await?;
            let stored = self.templates.snapshot_members(team);
            let is_stored = |key: &String| stored.iter().find(|member| member.key == *key);
            if let Some(nearest) = ancestors.iter().rev().find_map(is_stored) {
                let found = self.find(team, &nearest.id, Operation::Diff).await?;
                return Ok(Found { kind: SideKind::Nearest, ..found });
            }
        }
        Err(Error::Invalid(format!(
            "{:?} has no earlier state on record; name the state to compare it with",
            shortened(&of.id)
        )))
    }
}
