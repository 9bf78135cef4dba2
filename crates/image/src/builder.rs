//! The entry point: from a recipe to a disk.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ortet_agent_client::Grow;
use ortet_store::{Layers, Stack};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::archive::{Allowance, ArchiveError, Blob, feed};
use crate::error::{Error, Place, Result};
use crate::gates::Gates;
use crate::oci::{Reference, Registries};
use crate::site::{Site, Slot};
use crate::{BuildError, Built, Config, DiskSize, Level, Log, Recipe, Source, Workshop};
use crate::{base, dockerfile, steps};

/// Makes disks. Clones share their connections, and do each piece of work once between them.
#[derive(Clone)]
pub struct Builder(pub(crate) Arc<Shared>);

/// What all the builds of a node have in common.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) layers: Layers,
    pub(crate) scratch: PathBuf,
    pub(crate) registries: Registries,
    pub(crate) gates: Gates,
}

/// One build.
pub(crate) struct Job {
    pub(crate) node: Arc<Shared>,
    pub(crate) team: String,
    pub(crate) size: DiskSize,
    pub(crate) workshop: Arc<dyn Workshop>,
    pub(crate) log: Arc<dyn Log>,
    /// One for the disk being built, and one for a stage that it copies from.
    pub(crate) slots: [Slot; 2],
    /// Whether it is waiting for other builds.
    queued: watch::Sender<bool>,
}

impl Builder {
    /// Checks `config`. `scratch` is a folder that may be emptied whenever no build runs.
    pub fn new(config: Config, layers: Layers, scratch: PathBuf) -> Result<Self, BuildError> {
        fs::create_dir_all(&scratch).map_err(Error::from)?;
        layers.images().set_registry(Arc::new(crate::BlobReader::default()));
        let registries = Registries::new(&config).map_err(Error::from)?;
        Ok(Self(Arc::new(Shared { config, layers, scratch, registries, gates: Gates::default() })))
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
        let job = self.job(team, size, workshop, log)?;
        let mut site = Site::new(&job, &job.slots[0]);
        // Boxed, or every caller's future would be as large as the largest build's.
        let outcome = follow(&mut site, recipe).boxed().await;
        site.conclude(outcome).await
    }

    /// The digest that the tag in an image's name stands for now. `None` for a name that needs no
    /// lookup: one with a digest, or E2B's default image.
    pub async fn digest(&self, team: &str, name: &str) -> Result<Option<String>, BuildError> {
        let reference: Reference = name.parse().map_err(Error::from)?;
        if reference.digest.is_some() || reference.is_e2b_base() {
            return Ok(None);
        }
        let image = self.0.registries.resolve(&reference, None, team, |_| {}).await;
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
        let job = self.job("", size, workshop, Arc::new(Unheard))?;
        let mut site = Site::new(&job, &job.slots[0]);
        site.built = built.clone();
        site.conclude(Ok(())).await
    }

    /// Makes a new disk of at least `bytes` that holds the files of `tar`, a plain OCI layer, and
    /// nothing else. It is not cached.
    pub async fn disk_of_files(
        &self,
        team: &str,
        tar: File,
        bytes: u64,
        workshop: Arc<dyn Workshop>,
    ) -> Result<Stack, BuildError> {
        let job = self.job(team, DiskSize::default(), workshop, Arc::new(Unheard))?;
        let mut site = Site::new(&job, &job.slots[0]);
        let place = site.enter_base();
        let fill = async {
            site.start_empty().await?;
            let grows_by_itself = !job.workshop.has_containers();
            if !grows_by_itself {
                site.built.disk.size = site.built.disk.size.max(bytes);
            }
            let agent = loop {
                let (agent, mut tar) = (site.agent().await?, Blob::whole(tar.try_clone()?)?);
                let copy = move |to: &mut dyn io::Write| {
                    io::copy(&mut tar, to).map(drop).map_err(ArchiveError::Output)
                };
                match feed(copy, |tar| agent.apply_layer(tar)).await {
                    Err(error) if site.make_room_after(&error) => {}
                    outcome => break outcome.map(|()| agent)?,
                }
            };
            if grows_by_itself {
                agent.grow_disk(Grow::To(bytes)).await?;
            }
            site.seal(&agent).await
        };
        let outcome = job.step(place, fill.boxed()).await;
        job.stop_vms().await;
        outcome.map(|()| site.built.disk)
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
            size,
            workshop,
            log,
            slots: Default::default(),
            queued: watch::Sender::default(),
        })
    }
}

async fn follow(site: &mut Site<'_>, recipe: Recipe) -> Result<(), BuildError> {
    let job = site.job;
    match recipe {
        Recipe::Pull(Source::Base) => job.step(site.enter_base(), base::make(site).boxed()).await,
        Recipe::Pull(source) => {
            if job.step(site.enter_base(), site.start_from(&source).boxed()).await?.is_image() {
                site.take_dockers_defaults();
            }
            Ok(())
        }
        Recipe::Steps { from, steps, force } => steps::build(site, from, &steps, force).await,
        Recipe::Dockerfile { text, context, args, target, force } => {
            site.force = force;
            dockerfile::build(site, &text, &context, &args, target.as_deref()).await
        }
    }
}

impl Job {
    /// Bounds `work` in time, and blames `place` if it fails.
    pub(crate) async fn step<T>(
        &self,
        place: Place,
        work: BoxFuture<'_, Result<T>>,
    ) -> Result<T, BuildError> {
        let seconds = self.node.config.step_timeout_seconds;
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            () = spend(Duration::from_secs(seconds), &self.queued) => Err(Error::Timeout(seconds)),
        };
        outcome.map_err(|cause| place.blame(cause))
    }

    /// Waits for something that other builds hold up, with the step's clock stopped.
    pub(crate) async fn queue<T>(&self, wait: impl Future<Output = T>) -> T {
        self.queued.send_replace(true);
        let outcome = wait.await;
        self.queued.send_replace(false);
        outcome
    }

    /// A file without a name, which is gone once it is closed, even if the node is killed.
    pub(crate) fn scratch_file(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.node.scratch)
    }

    /// What one image or upload may unpack to.
    pub(crate) fn allowance(&self) -> Allowance {
        Allowance::new(gib(self.node.config.max_unpacked_gb))
    }
}

/// Ends once `left` has passed while `queued` was false.
async fn spend(mut left: Duration, queued: &watch::Sender<bool>) {
    let mut queued = queued.subscribe();
    while queued.wait_for(|queued| !queued).await.is_ok() {
        let since = Instant::now();
        if timeout(left, queued.wait_for(|queued| *queued)).await.is_err() {
            return;
        }
        left = left.saturating_sub(since.elapsed());
    }
}

pub(crate) fn gib(count: u64) -> u64 {
    count.saturating_mul(1 << 30)
}

/// Runs `work` off the async threads.
pub(crate) async fn blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?.map_err(Into::into)
}

struct Unheard;

impl Log for Unheard {
    fn line(&self, _: Level, _: Option<&str>, _: &str) {}

    fn progress(&self, _: &str, _: u64, _: Option<u64>) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn time_in_a_queue_is_not_spent() {
        let (allowed, queued) = (Duration::from_millis(10), watch::Sender::new(true));
        let mut spent = spend(allowed, &queued).boxed();
        assert!(timeout(5 * allowed, &mut spent).await.is_err());
        queued.send_replace(false);
        timeout(Duration::from_secs(60), spent).await.unwrap();
    }
}
