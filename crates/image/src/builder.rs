//! The entry point: from a recipe to a disk.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use ortet_agent_client::Grow;
use ortet_store::{Layers, Stack};
use ortet_util::KeyedLock;
use tokio::sync::watch;

use crate::archive::Blob;
use crate::config::gib;
use crate::draft::DraftDisk;
use crate::error::ArchiveError;
use crate::error::{Error, Result};
use crate::job::{Job, NodeResources};
use crate::oci::{Reference, Registries};
use crate::{BuildError, Built, Config, DiskSize, Log, Logins, NoLog, Recipe, Source, Workshop};
use crate::{base, compose, dockerfile, steps};

/// Makes disks. Clones share their connections, and do each piece of work once between them.
#[derive(Clone)]
pub struct Builder(pub(crate) Arc<NodeResources>);

impl Builder {
    /// Checks `config`. `scratch` is a folder that may be emptied whenever no build runs.
    pub fn new(config: Config, layers: Layers, scratch: PathBuf) -> Result<Self, BuildError> {
        fs::create_dir_all(&scratch).map_err(Error::from)?;
        let registries = Registries::new(&config).map_err(Error::from)?;
        registries.share_settings(layers.dir()).map_err(Error::from)?;
        layers.images().set_registry(Arc::new(crate::BlobReader::new(layers.dir())));
        Ok(Self(Arc::new(NodeResources {
            config,
            layers,
            scratch,
            registries,
            locks: KeyedLock::default(),
        })))
    }

    /// Makes the disk that `recipe` describes. Dropping the future cancels the build; the layers
    /// and steps that were finished stay in the cache.
    pub async fn build(
        &self,
        team: &str,
        recipe: Recipe,
        size: DiskSize,
        workshop: Arc<dyn Workshop>,
        log: Arc<dyn Log>,
    ) -> Result<Built, BuildError> {
        let mut job = self.job(team, size, workshop, log)?;
        if let Recipe::Dockerfile { logins, .. } | Recipe::Compose { logins, .. } = &recipe {
            job.logins = logins.clone();
        }
        let mut draft = DraftDisk::new(&job, &job.slots[0]);
        // Boxed, or every caller's future would be as large as the largest build's.
        let outcome = follow(&mut draft, recipe).boxed().await;
        draft.finish_build(outcome).await
    }

    /// The digest that the tag in an image's name stands for now. `None` for a name that needs no
    /// lookup: one with a digest, or E2B's default image.
    pub async fn digest(&self, team: &str, name: &str) -> Result<Option<String>, BuildError> {
        let reference: Reference = name.parse().map_err(Error::from)?;
        if reference.digest.is_some() || reference.is_e2b_base() {
            return Ok(None);
        }
        let image = self.0.registries.resolve(&reference, &Logins::default(), team, |_| {}).await;
        let image = image.map_err(|error| error.about(&reference))?;
        Ok(image.digest.map(|digest| digest.to_string()))
    }

    /// The size of the largest disk that it makes.
    pub fn most_disk_bytes(&self) -> u64 {
        gib(self.0.config.max_disk_gb)
    }

    /// Grows a finished disk.
    pub async fn resize(
        &self,
        built: &Built,
        size: DiskSize,
        workshop: Arc<dyn Workshop>,
    ) -> Result<Built, BuildError> {
        let job = self.job("", size, workshop, Arc::new(NoLog))?;
        let mut draft = DraftDisk::new(&job, &job.slots[0]);
        draft.built = built.clone();
        draft.finish_build(Ok(())).await
    }

    /// Makes a new disk of at least `bytes` that holds the files of `tar`, a plain OCI layer, and
    /// nothing else. Unless it `is_dataset`, it also gets the folders that a boot needs. It is not cached.
    pub async fn disk_of_files(
        &self,
        team: &str,
        tar: File,
        bytes: u64,
        is_dataset: bool,
        workshop: Arc<dyn Workshop>,
    ) -> Result<Stack, BuildError> {
        let job = self.job(team, DiskSize::default(), workshop, Arc::new(NoLog))?;
        let mut draft = DraftDisk::new(&job, &job.slots[0]);
        draft.is_dataset = is_dataset;
        let place = draft.enter_base();
        let fill = async {
            draft.start_empty().await?;
            let grows_by_itself = !job.workshop.has_containers();
            if !grows_by_itself {
                draft.built.disk.size = draft.built.disk.size.max(bytes);
            }
            let agent = loop {
                let (agent, mut tar) = (draft.agent().await?, Blob::whole(tar.try_clone()?)?);
                let copy = move |to: &mut dyn io::Write| {
                    io::copy(&mut tar, to).map(drop).map_err(ArchiveError::Output)
                };
                match draft.feed_layer(&agent, copy).await {
                    Err(error) if draft.make_room_after(&error) => {}
                    outcome => break outcome.map(|()| agent)?,
                }
            };
            if grows_by_itself {
                agent.grow_disk(Grow::To(bytes)).await?;
            }
            if is_dataset {
                agent.finish_dataset().await?;
            }
            draft.seal(&agent).await
        };
        let outcome = job.step(place, fill.boxed()).await;
        job.stop_vms().await;
        outcome.map(|()| draft.built.disk)
    }

    fn job(
        &self,
        team: &str,
        size: DiskSize,
        workshop: Arc<dyn Workshop>,
        log: Arc<dyn Log>,
    ) -> Result<Job> {
        let (asked, most) = (size.total.unwrap_or(size.min_free), self.0.config.max_disk_gb);
        if asked > gib(most) {
            return Err(Error::DiskTooLarge { asked: asked >> 20, most });
        }
        Ok(Job {
            node: self.0.clone(),
            team: team.into(),
            logins: Logins::default(),
            size,
            workshop,
            log,
            slots: Default::default(),
            queued: watch::Sender::default(),
        })
    }
}

async fn follow(draft: &mut DraftDisk<'_>, recipe: Recipe) -> Result<(), BuildError> {
    let job = draft.job;
    match recipe {
        Recipe::Pull(Source::Base) => job.step(draft.enter_base(), base::make(draft).boxed()).await,
        Recipe::Pull(source) => {
            let start = job.step(draft.enter_base(), draft.start_from(&source).boxed()).await?;
            if !matches!(source, Source::Template(_)) {
                draft.take_dockers_defaults(start);
            }
            Ok(())
        }
        Recipe::Steps { from, steps, force } => steps::build(draft, from, &steps, force).await,
        Recipe::Dockerfile { file, context, force, .. } => {
            draft.force = force;
            dockerfile::build(draft, &file, job.open_context(&context).await?, &Default::default())
                .await
        }
        Recipe::Dataset(source) => {
            job.step(draft.enter_base(), draft.fill_dataset(&source).boxed()).await
        }
        Recipe::Docker => job.step(draft.enter_base(), base::make_docker(draft).boxed()).await,
        Recipe::Interpreter => {
            job.step(draft.enter_base(), base::interpreter::make(draft).boxed()).await
        }
        Recipe::Compose { project, context, force, .. } => {
            draft.force = force;
            compose::build(draft, &project, job.open_context(&context).await?).await
        }
    }
}
