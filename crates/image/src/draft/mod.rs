//! A disk under construction, with a VM that boots only when a step is not in the cache.

mod dataset;
mod room;

use std::time::Duration;

use futures_util::FutureExt;
use ortet_agent_client::{Agent, Grow};
use ortet_store::{LayerId, Stack};
use ortet_util::{Digest, KeyGuard};
use serde_json::{Value, json};

use self::room::SPARE;
use crate::config::E2B_USER;
use crate::config::gib;
use crate::error::blocking;
use crate::error::{Error, Result, StepLabel};
use crate::job::Job;
use crate::job::{Slot, Vm};
use crate::{BuildError, Built, Claim, DiskSize, ImageConfig, Level};

/// Raise this whenever the same inputs would give another disk. All older cache entries are then
/// ignored.
const CACHE_VERSION: u32 = 1;

/// A stack this deep is compacted between steps. The format holds 255 layers.
const COMPACT_AT_LAYERS: usize = 224;

/// How often a build looks whether another node has finished a layer.
const CLAIM_POLL: Duration = Duration::from_millis(500);

/// The most characters of an instruction that logs and errors repeat.
const TITLE_CHARS: usize = 200;

pub(crate) struct DraftDisk<'a> {
    pub(crate) job: &'a Job,
    /// The result so far.
    pub(crate) built: Built,
    /// Whether cached steps run again.
    pub(crate) force: bool,
    /// Whether the steps and the image are the operator's own, so that they keep a disk trusted.
    pub(crate) is_from_operator: bool,
    /// Whether layers go into a dataset, and not onto the root of the disk.
    pub(crate) is_dataset: bool,
    /// The step that log lines belong to.
    pub(crate) step: String,
    vm: &'a Slot,
}

/// A step that has to run, and that no other build will run meanwhile.
pub(crate) struct PendingStep {
    pub(crate) agent: Agent,
    key: String,
    _guard: KeyGuard<String>,
}

/// The cache key of something of the given kind.
pub(crate) fn cache_key(kind: &str, inputs: &[u8]) -> String {
    format!("{kind}/{CACHE_VERSION}/{}", Digest::of(inputs))
}

impl<'a> DraftDisk<'a> {
    pub(crate) fn new(job: &'a Job, vm: &'a Slot) -> Self {
        Self {
            job,
            built: Built::default(),
            force: false,
            is_from_operator: false,
            is_dataset: false,
            step: "base".into(),
            vm,
        }
    }

    pub(crate) fn enter_base(&mut self) -> StepLabel {
        self.step = "base".into();
        StepLabel { id: self.step.clone(), title: None }
    }

    pub(crate) fn enter_finalize(&mut self) -> StepLabel {
        self.step = "finalize".into();
        StepLabel { id: self.step.clone(), title: None }
    }

    /// Announces step `number` of `count`.
    pub(crate) fn enter(&mut self, number: usize, count: usize, instruction: &str) -> StepLabel {
        let title = title(instruction);
        self.step = number.to_string();
        self.info(&format!("[{number}/{count}] {title}"));
        StepLabel { id: self.step.clone(), title: Some(title) }
    }

    pub(crate) fn info(&self, message: &str) {
        self.job.log.line(Level::Info, Some(&self.step), message);
    }

    pub(crate) fn warn(&self, message: &str) {
        self.job.log.line(Level::Warn, Some(&self.step), message);
    }

    /// The user that steps run as.
    pub(crate) fn user(&self) -> &str {
        self.built.config.user.as_deref().unwrap_or("root")
    }

    /// The disk's identity. Keys made from it need no invalidation: a step that runs again gives
    /// new layers, and so new keys for all the steps after it.
    pub(crate) fn layer_ids(&self) -> Vec<LayerId> {
        self.built.disk.record().layers
    }

    /// Starts a step that depends on the disk, the commands' defaults and `inputs`. If it is in the
    /// cache the draft takes its result, and there is no work.
    pub(crate) async fn begin(&mut self, inputs: Value) -> Result<Option<PendingStep>> {
        self.built.trusted &= self.is_from_operator || self.job.workshop.has_containers();
        self.begin_trusted(inputs).await
    }

    /// Like [`Self::begin`], for a step that only grows the disk and makes folders, and so leaves
    /// the disk trusted.
    async fn begin_trusted(&mut self, inputs: Value) -> Result<Option<PendingStep>> {
        let key = self.key(&inputs);
        let guard = self.lock(&key).await;
        if !self.force
            && let Some(found) = self.cached(&key).await?
        {
            self.info("CACHED");
            self.take_disk(&found);
            self.built.config.env = found.config.env;
            self.built.config.workdir = found.config.workdir;
            return Ok(None);
        }
        Ok(Some(PendingStep { agent: self.agent_with_room(SPARE).await?, key, _guard: guard }))
    }

    /// Goes on from a disk that the cache had.
    pub(crate) fn take_disk(&mut self, found: &Built) {
        self.built.disk = found.disk.clone();
        self.built.trusted &= found.trusted;
    }

    /// Seals a step that succeeded, and caches it.
    pub(crate) async fn finish(&mut self, work: PendingStep) -> Result<()> {
        self.seal(&work.agent).await?;
        self.remember(&work.key).await
    }

    fn key(&self, inputs: &Value) -> String {
        let ImageConfig { env, user, workdir, .. } = &self.built.config;
        let mut all = json!([self.layer_ids(), env, user, workdir, inputs]);
        if let Some(recording) = self.job.workshop.recording() {
            all = json!([all, recording]);
        }
        cache_key("step", all.to_string().as_bytes())
    }

    /// Waits until no other build of the team works on `key`.
    pub(crate) async fn lock(&self, key: &str) -> KeyGuard<String> {
        let (locks, key) = (&self.job.node.locks, format!("{key} {}", self.job.team));
        if let Some(guard) = locks.try_lock(key.clone()) {
            return guard;
        }
        self.job.stop_vms().await;
        self.job.queue(locks.lock(key)).await
    }

    /// Like [`Self::lock`], and also waits until no other node works on `key`.
    pub(crate) async fn claim(&self, key: &str) -> Result<Claim> {
        let guard = self.lock(key).await;
        while self.cached(key).await?.is_none() {
            if let Some(claim) = self.job.workshop.claim(key).await.map_err(Error::Workshop)? {
                return Ok(Box::new((claim, guard)));
            }
            self.job.stop_vms().await;
            tokio::time::sleep(CLAIM_POLL).await;
        }
        Ok(Box::new(guard))
    }

    /// What the cache has under `key`. An untrusted entry is ignored if running the step again
    /// would give a trusted disk and the node wants one.
    pub(crate) async fn cached(&self, key: &str) -> Result<Option<Built>> {
        let found = self.job.workshop.cached(key).await.map_err(Error::Workshop)?;
        let must_be_trusted = self.built.trusted && self.job.workshop.wants_trusted_disks();
        Ok(found.filter(|found| found.trusted || !must_be_trusted))
    }

    pub(crate) async fn remember(&self, key: &str) -> Result<()> {
        self.job.workshop.remember(key, &self.built).await.map_err(Error::Workshop)
    }

    /// The agent of a VM on the present disk.
    pub(crate) async fn agent(&self) -> Result<Agent> {
        let (at, trusted, workshop) = (self.layer_ids(), self.built.trusted, &self.job.workshop);
        let size = match workshop.has_containers() {
            true => self.built.disk.size,
            false => gib(self.job.node.config.max_disk_gb).max(self.built.disk.size),
        };
        let mut slot = self.vm.lock().await;
        let fits = |vm: &&mut Vm| vm.at == at && vm.size == size && (vm.trusted || !trusted);
        if let Some(vm) = slot.as_mut().filter(fits) {
            vm.trusted = trusted;
            return Ok(vm.machine.agent().clone());
        }
        if let Some(stale) = slot.take() {
            stale.machine.stop().await;
        }
        let device = Stack { layers: self.built.disk.layers.clone(), size };
        let machine =
            self.job.queue(workshop.start(&device, trusted)).await.map_err(Error::Workshop)?;
        Ok(slot.insert(Vm { machine, at, size, trusted }).machine.agent().clone())
    }

    /// Makes what `agent`'s VM has written the present disk.
    pub(crate) async fn seal(&mut self, agent: &Agent) -> Result<()> {
        let size = match self.job.workshop.has_containers() {
            true => self.built.disk.size,
            false => agent.grow_disk(Grow::To(0)).await?,
        };
        let mut slot = self.vm.lock().await;
        let Some(vm) = &mut *slot else { unreachable!("an agent comes with a VM") };
        let sealed = vm.machine.seal().await.map_err(Error::Workshop)?;
        vm.at = sealed.record().layers;
        // A RUN step can make the guest report any size, so the host's own size is the limit.
        self.built.disk = Stack { size: size.min(sealed.size), layers: sealed.layers };
        if self.built.disk.layers.len() >= COMPACT_AT_LAYERS {
            let (layers, deep) = (self.job.node.layers.clone(), self.built.disk.clone());
            self.built.disk = blocking(move || Ok::<_, Error>(layers.compacted(&deep))).await?;
        }
        Ok(())
    }

    /// Makes sure that the account `name` exists.
    pub(crate) async fn ensure_user(&mut self, name: &str) -> Result<()> {
        if let Some(work) = self.begin(json!(["account", name])).await? {
            work.agent.ensure_user(name, name == E2B_USER).await?;
            self.finish(work).await?;
        }
        Ok(())
    }

    /// How far to grow the disk before a command runs on it.
    pub(crate) fn room(&self) -> Grow {
        let DiskSize { total, min_free } = self.job.size;
        total.map_or(Grow::Free(min_free.max(DiskSize::default().min_free)), Grow::To)
    }

    /// Finalizes the disk if all went well, and stops the VMs either way.
    pub(crate) async fn finish_build(
        mut self,
        mut outcome: Result<(), BuildError>,
    ) -> Result<Built, BuildError> {
        if outcome.is_ok() {
            outcome = self.job.step(self.enter_finalize(), self.finalize().boxed()).await;
        }
        self.job.stop_vms().await;
        outcome.map(|()| self.built)
    }

    /// Grows the disk, and makes the folders that Docker would make when it starts a container.
    async fn finalize(&mut self) -> Result<()> {
        if self.is_dataset {
            return self.finish_dataset().await;
        }
        let DiskSize { total, min_free } = self.job.size;
        let actual = self.built.disk.size;
        if let Some(asked) = total.filter(|&asked| asked < actual) {
            return Err(Error::DiskTooSmall { asked: asked >> 20, actual: actual >> 20 });
        }
        let ImageConfig { workdir, volumes, .. } = self.built.config.clone();
        let grow = total.map_or(Grow::Free(min_free), Grow::To);
        let inputs = json!(["finalize", grow, volumes]);
        self.force = false;
        self.info("Sizing the disk");
        let Some(mut work) = self.begin_trusted(inputs.clone()).await? else { return Ok(()) };
        for folder in workdir.iter().chain(&volumes) {
            let made = work.agent.make_workdir(folder, "0").await;
            made.map_err(|error| Error::from(error).about(format_args!("cannot make {folder}")))?;
        }
        self.grow(&mut work, grow).await?;
        self.finish(work).await?;
        // Doing it again would change nothing, so a build that adds nothing needs no VM.
        self.remember(&self.key(&inputs)).await
    }
}

/// The start of an instruction, on one line.
pub(crate) fn title(instruction: &str) -> String {
    let line = instruction.trim().lines().next().unwrap_or_default();
    let start: String = line.chars().take(TITLE_CHARS).collect();
    if start.len() < instruction.trim().len() { start + " ..." } else { start }
}
