//! The state that a sandbox, or the first of its fork ancestors, was created from. Fresh forks
//! begin there (see [`super::fresh`]). No rollback changes it, and it outlives its template.

use std::fmt;
use std::sync::Arc;

use ortet_store::{Layers, Stack};

use crate::error::{Error, Result};
use crate::records::{Record, StartRecord};
use crate::snapshot::Snapshot;
use crate::templates::Startable;
use crate::{Node, RuntimeName, SandboxInfo, SizeRequest};

/// What a sandbox was created from. It keeps that state's layers alive.
#[derive(Clone)]
pub struct StartingState {
    record: Arc<StartRecord>,
    /// Empty in one that comes from a record, until [`Self::hold`].
    stacks: Vec<Stack>,
}

impl Record for StartRecord {
    type Value = StartingState;

    fn of(value: &StartingState) -> Self {
        Self::clone(&value.record)
    }

    fn value(&self) -> StartingState {
        StartingState { record: Arc::new(self.clone()), stacks: Vec::new() }
    }
}

impl fmt::Debug for StartingState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "StartingState({:?})", self.record.name)
    }
}

impl StartingState {
    /// The images of a cold start, the first of which is called `name`.
    pub(super) fn of_images(name: &str, snapshot: &Snapshot) -> Self {
        Self::new(name, None, true, snapshot)
    }

    /// The template or snapshot that a create has called `name`.
    pub(super) fn of_build(name: &str, build: &Startable) -> Self {
        let exact = format!("{}:{}", build.template_id, build.build_id);
        // Only a snapshot of one of the team's own sandboxes has ancestors.
        Self::new(name, Some(exact), build.ancestors.is_empty(), &build.snapshot)
    }

    fn new(name: &str, build: Option<String>, trusted: bool, snapshot: &Snapshot) -> Self {
        let record = StartRecord { name: name.into(), build, trusted, snapshot: snapshot.record() };
        Self { record: Arc::new(record), stacks: snapshot.stacks().cloned().collect() }
    }

    pub(super) fn name(&self) -> &str {
        &self.record.name
    }

    pub(super) fn load(&self, layers: &Layers) -> Result<Snapshot> {
        self.record.snapshot.load(layers)
    }

    /// Takes handles on the layers of one that comes from a record. If a layer is lost, only fresh
    /// forks fail, and the sandbox goes on.
    pub(super) fn hold(&mut self, layers: &Layers) {
        self.stacks = self.record.snapshot.hold(layers).stacks().cloned().collect();
    }

    /// Its template and build by their ids, unless it was a cold start.
    pub(super) fn build(&self) -> Option<&str> {
        self.record.build.as_deref()
    }

    pub(super) fn stacks(&self) -> &[Stack] {
        &self.stacks
    }

    /// The same, once a caller has said that no agent had a hand in it.
    fn trusted(mut self) -> Self {
        Arc::make_mut(&mut self.record).trusted = true;
        self
    }
}

impl SandboxInfo {
    /// For one that comes from a record: keeps the layers of its starting state from now on.
    pub(super) fn holding_start(mut self, layers: &Layers) -> Self {
        self.start.iter_mut().for_each(|start| start.hold(layers));
        self
    }

    pub(super) fn start_stacks(&self) -> impl Iterator<Item = &Stack> {
        self.start.iter().flat_map(StartingState::stacks)
    }

    /// Those that have all their layers. The others must not keep a pause from being published.
    pub(super) fn whole_start_stacks(&self, layers: &Layers) -> impl Iterator<Item = &Stack> {
        self.start_stacks().filter(|stack| layers.check_present(stack).is_ok())
    }
}

impl Node {
    /// Where a fresh fork of `parent` begins. The name that it was created by still means what it
    /// meant then.
    pub(super) async fn starting_state(
        &self,
        parent: &SandboxInfo,
        named: Option<&str>,
        runtime: RuntimeName,
    ) -> Result<StartingState> {
        let id = &parent.id;
        let own = match (&parent.start, named) {
            (Some(own), Some(name)) if own.name() == name => own.clone().trusted(),
            (_, Some(name)) => {
                let build = self
                    .startable(&parent.team, name, SizeRequest::default(), Some(runtime))
                    .await?;
                StartingState::of_build(name, &build).trusted()
            }
            (Some(own), None) if own.record.trusted => own.clone(),
            (Some(own), None) => {
                return Err(Error::Invalid(format!(
                    "sandbox {id:?} comes from the snapshot {:?}, which may hold an agent's \
                     changes. If it was taken before any agent ran, give that name as the start. \
                     Otherwise give the template or snapshot that the episode began with",
                    own.name()
                )));
            }
            (None, None) => {
                return Err(Error::Invalid(format!(
                    "sandbox {id:?} comes from a version of ortet that did not record starting \
                     states; give the template or snapshot that it began with as the start"
                )));
            }
        };
        self.restorable(&parent.team, own, runtime).await
    }

    /// If the state's RAM was made by another runtime or kind of node, its build is booted again.
    async fn restorable(
        &self,
        team: &str,
        start: StartingState,
        runtime: RuntimeName,
    ) -> Result<StartingState> {
        let mut snapshot = start.load(&self.0.host.layers)?;
        let is_own_runtime = snapshot.layout.runtime == runtime;
        snapshot.layout.runtime = runtime;
        let fits = match &snapshot.memory {
            None => snapshot.layout.check_mountable(),
            Some(memory) if is_own_runtime => self.0.host.check_can_restore(memory),
            Some(_) => Err(Error::Invalid(format!(
                "the starting state {:?} has memory that the {runtime} runtime cannot restore, and \
                 its template is gone; give a template as the start",
                start.name()
            ))),
        };
        let (Err(unfit), Some(build)) = (fits, &start.record.build) else {
            let StartRecord { name, build, trusted, .. } = &*start.record;
            return Ok(StartingState::new(name, build.clone(), *trusted, &snapshot));
        };
        let layout = snapshot.layout;
        let (vcpus, memory_mib) = (Some(layout.size.vcpus), Some(layout.size.memory_mib));
        match self.startable(team, build, SizeRequest { vcpus, memory_mib }, Some(runtime)).await {
            Ok(build) => Ok(StartingState::of_build(start.name(), &build).trusted()),
            Err(Error::NotFound(_)) => Err(unfit),
            Err(error) => Err(error),
        }
    }
}
