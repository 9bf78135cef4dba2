//! Turns an image's OCI layers into block layers.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use ortet_agent_client::{Agent, DatasetTar};
use ortet_util::Hashing;
use tokio::sync::watch;

use crate::archive::{Blob, DownloadProgress, UnpackBudget, feed, unpack};
use crate::config::BASE_TEMPLATE;
use crate::draft::{DraftDisk, cache_key};
use crate::error::ArchiveError;
use crate::error::blocking;
use crate::error::{Error, Result};
use crate::oci::{Image, Layer, OciDigest, Reference, Stored, read_archive};
use crate::{Built, Claim, Credentials, Source, host};

/// As many as Docker runs.
const PARALLEL_DOWNLOADS: usize = 3;

/// A first guess at how many times its own size a layer takes on a disk.
const LIKELY_RATIO: u64 = 2;

const FOREIGN_BLOCKS: &str = "it is an overlaybd image, whose filesystem was made elsewhere, and the \
    process runtime mounts only filesystems that ortet made; use a plain OCI image, or the vm runtime";

/// What a build turned out to start from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    Template,
    Image,
}

/// A layer that this build is to convert.
struct Pending {
    title: String,
    key: String,
    diff_id: OciDigest,
    blob: Blob,
    /// The digest of `blob`, if no download checks it.
    unchecked: Option<OciDigest>,
    _claim: Claim,
}

impl DraftDisk<'_> {
    /// Makes `source` the present disk.
    pub(crate) async fn start_from(&mut self, source: &Source) -> Result<Start> {
        match source {
            Source::Base => self.use_template(BASE_TEMPLATE).await,
            Source::Template(name) => self.use_template(name).await,
            Source::Image { reference, credentials } => {
                if reference.parse::<Reference>()?.is_e2b_base() {
                    return self.use_template(BASE_TEMPLATE).await;
                }
                self.pull(reference, credentials.as_ref()).await
            }
            Source::Archive { path, tag } => {
                let image = async {
                    let archive = self.job.open_tar(path).await?;
                    read_archive(&archive, tag.as_deref()).await
                };
                let image = image.await.map_err(|error| error.about("the uploaded image"))?;
                self.convert(image).await
            }
        }
    }

    pub(crate) fn take_dockers_defaults(&mut self, start: Start) {
        // The image that `base` stands for runs as root.
        let user = self.built.config.user.take().filter(|_| start == Start::Image);
        self.built.config.user = user.or_else(|| Some("root".into()));
        self.built.config.workdir.get_or_insert_with(|| "/".into());
    }

    async fn use_template(&mut self, name: &str) -> Result<Start> {
        self.info(&format!("Starting from template {name}"));
        self.job.stop_vms().await;
        let found =
            self.job.queue(self.job.workshop.template(name)).await.map_err(Error::Workshop)?;
        self.built = found.ok_or_else(|| Error::NoTemplate(name.into()))?;
        Ok(Start::Template)
    }

    pub(crate) async fn pull(&mut self, name: &str, login: Option<&Credentials>) -> Result<Start> {
        let (reference, job): (Reference, _) = (name.parse()?, self.job);
        self.info(&format!("Pulling {reference}"));
        let logins = job.logins.with(&reference, login);
        let image =
            job.node.registries.resolve(&reference, &logins, &job.team, |why| self.warn(why));
        let image = image.await.map_err(|error| error.about(&reference))?;
        self.convert(image).await
    }

    /// Makes `image` the present disk, converting the layers that no earlier build has.
    pub(crate) async fn convert(&mut self, image: Image) -> Result<Start> {
        let Image { name, config, is_block, layers, .. } = image;
        // The author of an overlaybd image controls each of its blocks, so the disk is untrusted.
        self.built = Built { trusted: !is_block, ..Built::default() };
        if is_block && self.is_dataset {
            let why = "it is an overlaybd image, and a dataset is made only from a plain OCI image";
            return Err(Error::Invalid(why.into()).about(name));
        }
        if is_block && self.job.workshop.has_containers() {
            return Err(Error::Invalid(FOREIGN_BLOCKS.into()).about(name));
        }
        let stacked = if is_block { self.link(layers).await } else { self.stack(layers).await };
        stacked.map_err(|error| error.about(name))?;
        self.built.config = config;
        Ok(Start::Image)
    }

    async fn stack(&mut self, layers: Vec<Layer>) -> Result<()> {
        let keys = chain_keys(if self.is_dataset { "dataset-layer" } else { "layer" }, &layers);
        if let Some(top) = keys.last()
            && let Some(whole) = self.cached(top).await?
        {
            self.info("All layers are converted already");
            self.take_disk(&whole);
            return Ok(());
        }
        self.start_empty().await?;
        // Every build locks its chain from the bottom up, so none waits for another in a circle.
        // Holding all that is missing means that a second build downloads none of it either.
        let mut passes = Vec::new();
        for key in &keys {
            passes.push(self.claim(key).await?);
            if let Some(found) = self.cached(key).await? {
                self.take_disk(&found);
                passes.clear();
            }
        }
        let (count, done) = (keys.len(), keys.len() - passes.len());
        if done > 0 {
            self.info(&format!("{done} of {count} layers are converted already"));
        }

        let (mut pending, mut downloads) = (VecDeque::new(), Vec::new());
        let packed = self.job.budget();
        let missing = layers.into_iter().zip(keys).enumerate().skip(done);
        for ((index, (Layer { diff_id, stored }, key)), _claim) in missing.zip(passes) {
            let title = format!("layer {}/{count}", index + 1);
            let (blob, unchecked) = match stored {
                Stored::Local { blob, digest } => (blob, digest),
                Stored::Remote { session, digest, size } => {
                    let file = Arc::new(self.job.scratch_file()?);
                    let (sender, download_progress) = watch::channel(DownloadProgress::default());
                    let blob = Blob::arriving(file.clone(), size, download_progress);
                    let title = title.clone();
                    let download = async move {
                        let outcome = session.download(digest, size, file, sender).await;
                        outcome.map_err(|error| error.about(title))
                    };
                    downloads.push(download.boxed());
                    (blob, None)
                }
            };
            packed.spend(blob.len())?;
            pending.push_back(Pending { title, key, diff_id, blob, unchecked, _claim });
        }
        // Start the VM before downloading, because the node limits how many build VMs run.
        // Otherwise any number of queued builds could fill the scratch folder with their layers.
        if !downloads.is_empty() {
            self.agent().await?;
        }
        // Downloads come first, so that their failure is reported and not what it leads to.
        tokio::try_join!(biased; download_all(downloads), self.apply_all(pending)).map(drop)
    }

    /// Takes the empty filesystem that every chain starts from.
    pub(crate) async fn start_empty(&mut self) -> Result<()> {
        let key = cache_key("empty", &[]);
        let _claim = self.claim(&key).await?;
        // Only the host's own `mke2fs` has ever written this entry, in any release.
        self.built.trusted = true;
        if let Some(empty) = self.job.workshop.cached(&key).await.map_err(Error::Workshop)? {
            self.built.disk = empty.disk;
            return Ok(());
        }
        let image = tempfile::NamedTempFile::new_in(&self.job.node.scratch)?;
        host::make_filesystem(image.path(), None).await?;
        let layers = self.job.node.layers.clone();
        self.built.disk = blocking(move || layers.import(image.path())).await?;
        self.remember(&key).await
    }

    /// Has `agent` apply the layer that `produce` writes.
    pub(crate) async fn feed_layer(
        &self,
        agent: &Agent,
        produce: impl FnOnce(&mut dyn io::Write) -> Result<(), ArchiveError> + Send + 'static,
    ) -> Result<()> {
        match self.is_dataset {
            true => feed(produce, |tar| agent.add_to_dataset(tar, DatasetTar::Layer)).await,
            false => feed(produce, |tar| agent.apply_layer(tar)).await,
        }
    }

    async fn apply_all(&mut self, pending: VecDeque<Pending>) -> Result<()> {
        let mut budget = self.job.budget();
        let total = pending.iter().map(|layer| layer.blob.len()).sum();
        let mut before = 0;
        for mut layer in pending {
            let size = layer.blob.len();
            self.info(&format!("Converting {} ({} KiB)", layer.title, size.div_ceil(1024)));
            let log = self.job.log.clone();
            let progress = move |read| log.progress("layers", before + read, Some(total));
            let agent = loop {
                let agent = self.agent_with_room(size.saturating_mul(LIKELY_RATIO)).await?;
                let unspent = budget.copy();
                let produce = layer.producer(budget.clone(), progress.clone());
                match self.feed_layer(&agent, produce).await {
                    Ok(()) => break agent,
                    Err(error) if self.make_room_after(&error) => budget = unspent,
                    Err(error) => {
                        // A wrong digest is reported first, since wrong bytes explain any other
                        // failure.
                        layer.blob.settled().await;
                        return Err(error.about(layer.title));
                    }
                }
            };
            self.seal(&agent).await?;
            self.remember(&layer.key).await?;
            before += size;
        }
        Ok(())
    }
}

impl Pending {
    /// Writes the layer's tar, and fails at its end unless it is the one that the image names.
    fn producer<P: FnMut(u64) + Send + 'static>(
        &self,
        budget: UnpackBudget,
        progress: P,
    ) -> impl FnOnce(&mut dyn io::Write) -> Result<(), ArchiveError> + Send + use<P> {
        let (blob, unchecked, diff_id) = (self.blob.clone(), self.unchecked, self.diff_id);
        move |output| {
            if let Some(digest) = unchecked {
                let mut hashing = Hashing::new(io::sink());
                let mut input = io::BufReader::with_capacity(256 << 10, blob.clone());
                io::copy(&mut input, &mut hashing).map_err(ArchiveError::Damaged)?;
                digest.check(hashing.finish().0)?;
            }
            let mut hashing = Hashing::new(output);
            unpack(&blob, &budget, &mut hashing, progress)?;
            diff_id.check(hashing.finish().0)
        }
    }
}

async fn download_all(downloads: Vec<BoxFuture<'static, Result<()>>>) -> Result<()> {
    stream::iter(downloads).buffer_unordered(PARALLEL_DOWNLOADS).try_collect().await
}

/// For each layer, the cache key of it and all below it.
fn chain_keys(kind: &str, layers: &[Layer]) -> Vec<String> {
    let mut below = String::new();
    let next = |layer: &Layer| {
        below = cache_key(kind, format!("{below} {}", layer.diff_id).as_bytes());
        below.clone()
    };
    layers.iter().map(next).collect()
}
