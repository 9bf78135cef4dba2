//! The state that a sandbox, or the first of its fork ancestors, was created from. Fresh forks
//! begin there. No rollback changes it, and it outlives its template.

use std::fmt;
use std::sync::Arc;

use ortet_store::{Layers, Stack, StackRecord};

use super::SourceSettings;
use super::snapshot::Snapshot;
use crate::error::Result;

/// What a name in a create request stands for.
#[derive(Clone)]
pub(crate) struct StartingPoint {
    pub template_id: String,
    pub build_id: uuid::Uuid,
    pub name: Option<String>,
    pub snapshot: Arc<Snapshot>,
    /// Those of a sandbox that starts from it.
    pub ancestors: Vec<String>,
    pub source: SourceSettings,
    /// For one of the team's own snapshots: the history that leads to it.
    pub history: Option<ortet_history::Point>,
    pub ceiling: super::Ceiling,
}

impl StartingPoint {
    /// Names its template and build by their ids.
    pub(crate) fn exact_name(&self) -> String {
        format!("{}:{}", self.template_id, self.build_id)
    }
}

/// What a sandbox was created from. It keeps that state's layers alive.
#[derive(Clone)]
pub struct StartingState {
    /// What the create called it.
    pub(crate) name: String,
    /// Its template and build by their ids, unless it was a cold start.
    pub(crate) build: Option<String>,
    /// False for a snapshot that an agent may have changed.
    pub(crate) trusted: bool,
    pub(crate) snapshot: Arc<Snapshot<StackRecord>>,
    /// Empty in one that comes from a record, until [`Self::hold`].
    pub(crate) stacks: Vec<Stack>,
}

impl fmt::Debug for StartingState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "StartingState({:?})", self.name)
    }
}

impl StartingState {
    /// The images of a cold start, the first of which is called `name`.
    pub(crate) fn of_images(name: &str, snapshot: &Snapshot) -> Self {
        Self::new(name, None, true, snapshot)
    }

    /// The template or snapshot that a create has called `name`.
    pub(crate) fn of_build(name: &str, build: &StartingPoint) -> Self {
        // Only a snapshot of one of the team's own sandboxes has ancestors.
        Self::new(name, Some(build.exact_name()), build.ancestors.is_empty(), &build.snapshot)
    }

    /// The files in the capture from which the sandbox `parent` is forked.
    pub(crate) fn of_fork(parent: &str, capture: &Snapshot) -> Self {
        Self::new(parent, None, false, &capture.clone().files_only())
    }

    pub(crate) fn new(name: &str, build: Option<String>, trusted: bool, from: &Snapshot) -> Self {
        let (snapshot, stacks) = (from.map(Stack::record).into(), from.stacks().cloned().collect());
        Self { name: name.into(), build, trusted, snapshot, stacks }
    }

    pub(crate) fn load(&self, layers: &Layers) -> Result<Snapshot> {
        let snapshot = self.snapshot.map(|stack| layers.hold(stack));
        snapshot.check_present(layers).map(|()| snapshot)
    }

    /// Takes handles on the layers of one that comes from a record. If a layer is lost, only fresh
    /// forks fail, and the sandbox goes on.
    pub(crate) fn hold(&mut self, layers: &Layers) {
        self.stacks = self.snapshot.stacks().map(|stack| layers.hold(stack)).collect();
    }

    /// The id of its template, unless it was a cold start.
    pub(crate) fn template_id(&self) -> Option<&str> {
        Some(self.build.as_ref()?.split_once(':')?.0)
    }

    pub(crate) fn stacks(&self) -> &[Stack] {
        &self.stacks
    }

    /// The same, once a caller has said that no agent has changed it.
    pub(crate) fn trusted(self) -> Self {
        Self { trusted: true, ..self }
    }
}
