//! Finds the state in which a fresh fork begins.

use std::sync::Arc;

use super::Launcher;
use crate::RuntimeName;
use crate::error::{Error, Result};
use crate::machine::{Launch, Machine};
use crate::model::snapshot::Snapshot;
use crate::model::{
    DatasetDrive, DatasetMount, DatasetVersion, SandboxInfo, SizeRequest, StartingState,
};

impl Launcher {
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
            (Some(own), Some(name)) if own.name == name => own.clone().trusted(),
            (_, Some(name)) => {
                let mut build = self
                    .builds
                    .starting_point(&parent.team, name, SizeRequest::default(), Some(runtime))
                    .await?;
                let datasets = self.unchanged_datasets(parent, &build.snapshot).await?;
                build.snapshot = build.snapshot.with_datasets(datasets)?;
                StartingState::of_build(name, &build).trusted()
            }
            (Some(own), None) if own.trusted => own.clone(),
            (Some(own), None) => {
                return Err(Error::Invalid(format!(
                    "sandbox {id:?} comes from the snapshot {:?}, which may hold an agent's \
                     changes. If it was taken before any agent ran, give that name as the start. \
                     Otherwise give the template or snapshot that the episode began with",
                    own.name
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

    /// The datasets that `parent` started with and that `other` lacks, without the changes that the
    /// parent's snapshot may hold.
    async fn unchanged_datasets(
        &self,
        parent: &SandboxInfo,
        other: &Snapshot,
    ) -> Result<Vec<DatasetDrive>> {
        let Some(start) = &parent.start else { return Ok(Vec::new()) };
        // A caller's word does not cover a disk that a VM may have written block by block. The
        // host's kernel would mount it along with the disks of `other`.
        let is_sound = start.trusted && start.snapshot.layout.trusted;
        let mut drives = Vec::new();
        let datasets = Vec::from_iter(start.snapshot.map(|it| self.layers.hold(it)).datasets());
        for (mount, disk) in datasets.into_iter().filter(|(it, _)| !other.has_drive_at(&it.path)) {
            drives.push(match &mount.dataset {
                Some(DatasetVersion { name, version, .. }) if !is_sound => {
                    let (reference, writable) = (format!("{name}:{version}"), !mount.read_only);
                    let wanted = DatasetMount { reference, path: mount.path, writable };
                    self.templates.dataset_drive(&parent.team, &wanted).await?
                }
                _ => (mount, disk),
            });
        }
        Ok(drives)
    }

    /// Starts a machine from `start`, whose snapshot is `from`, or takes one from the pool. If that
    /// is a template's RAM snapshot and fails, its replacement is tried. Also gives the state that
    /// the machine began in.
    pub(super) async fn start_machine(
        &self,
        team: &str,
        start: StartingState,
        from: Arc<Snapshot>,
        launch: &mut Launch,
    ) -> Result<(StartingState, Machine)> {
        if let Some(template_id) = start.template_id() {
            launch.template_id = template_id.into();
        }
        let pooled = self.pool.take(launch, &from);
        let error = match self.pool.start(pooled, &from, launch).await {
            Ok(machine) => return Ok((start, machine)),
            Err(error) => error,
        };
        let Some(build) = start.build else { return Err(error) };
        let from = self.builds.replace_failed(team, &build, &from, error).await?;
        let machine = Machine::start(&self.machines, &from, launch).await?;
        Ok((StartingState::new(&start.name, Some(build), start.trusted, &from), machine))
    }

    /// If the state's RAM was made by another runtime or kind of node, its build is booted again.
    async fn restorable(
        &self,
        team: &str,
        start: StartingState,
        runtime: RuntimeName,
    ) -> Result<StartingState> {
        let mut snapshot = start.load(&self.layers)?;
        let is_own_runtime = snapshot.layout.runtime == runtime;
        snapshot.layout.runtime = runtime;
        let fits = match &snapshot.memory {
            None => snapshot.layout.check_mountable(),
            Some(memory) if is_own_runtime => self.machines.check_can_restore(memory),
            Some(_) => Err(Error::Invalid(format!(
                "the starting state {:?} has memory that the {runtime} runtime cannot restore, and \
                 its template is gone; give a template as the start",
                start.name
            ))),
        };
        let (Err(unfit), Some(build)) = (fits, &start.build) else {
            let StartingState { name, build, trusted, .. } = &start;
            return Ok(StartingState::new(name, build.clone(), *trusted, &snapshot));
        };
        let layout = &snapshot.layout;
        let (vcpus, memory_mib) = (Some(layout.size.vcpus), Some(layout.size.memory_mib));
        match self
            .builds
            .starting_point(team, build, SizeRequest { vcpus, memory_mib }, Some(runtime))
            .await
        {
            Ok(mut build) => {
                build.snapshot = build.snapshot.with_missing_datasets(snapshot.datasets())?;
                Ok(StartingState::of_build(&start.name, &build).trusted())
            }
            Err(Error::NotFound(_)) => Err(unfit),
            Err(error) => Err(error),
        }
    }
}
