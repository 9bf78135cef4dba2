//! New sandboxes: from a template, from images, or from another sandbox.
//!
//! This finds or captures what they start from, and [`Sandboxes`] then starts and records them.

mod fork;
mod fresh;
mod spread;
mod starting;

use std::sync::Arc;

use ortet_net::Policy;
use ortet_store::Layers;

use crate::builds::Builds;
use crate::capacity::{Capacity, StorageQuota};
use crate::cluster::Membership;
use crate::disk_reader::DiskReaders;
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::lifetime::Lifetime;
use crate::machine::Machines;
use crate::meters::Meters;
use crate::model::snapshot::Snapshot;
use crate::model::{
    ColdStart, Create, Provenance, SandboxInfo, Settings, StartingPoint, StartingState, mounts,
};
use crate::policy_check::PolicyCheck;
use crate::pool::Pool;
use crate::repository::RepositoryClient;
use crate::sandbox::{NewSandboxes, Sandboxes};
use crate::templates::Templates;
use crate::volumes::Volumes;

/// Creates and forks sandboxes.
pub struct Launcher {
    pub(crate) node_id: String,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) policies: Arc<PolicyCheck>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) disk_readers: Arc<DiskReaders>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) layers: Layers,
    pub(crate) meters: Meters,
    pub(crate) lifetime: Lifetime,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) storage_quota: Arc<StorageQuota>,
    pub(crate) journal: Journal,
    pub(crate) history: Arc<crate::history::HistoryLogs>,
    pub(crate) cluster: Membership,
    /// The way by which a fork's capture reaches other nodes.
    pub(crate) repository: Option<RepositoryClient>,
}

impl Launcher {
    /// Starts a sandbox from a template, a snapshot or an image name, and returns once its agent
    /// answers. Waits for a template that is still building.
    pub async fn create(
        &self,
        team: &str,
        template: &str,
        mut request: Create,
    ) -> Result<Arc<SandboxInfo>> {
        self.check_new(team, &request.settings)?;
        request.settings.volumes = self.volumes.mounts(team, request.volumes.clone()).await?;
        let template = &self.builds.reference_for(template, &request.settings.metadata)?;
        let datasets = self.templates.dataset_drives(team, &request.datasets).await?;
        let mut start =
            self.builds.starting_point(team, template, request.size, request.runtime).await?;
        start.snapshot = start.snapshot.with_datasets(datasets)?;
        start.source.pass_on_to(&mut request);
        request.settings.ceiling = start.ceiling;
        // A grant from a snapshot stands even if its forward is not running now.
        let services = request.egress.services.clone().unwrap_or_default();
        self.policies.check(team, &Policy { services, ..request.settings.egress.clone() }).await?;
        let launch = |start: &StartingPoint| {
            let provenance = Provenance {
                start: Some(StartingState::of_build(template, start)),
                team: team.to_owned(),
                template_id: start.template_id.clone(),
                alias: start.name.clone(),
                parent: None,
                ancestors: start.ancestors.clone(),
                history: start.history.clone(),
            };
            self.sandboxes.launch(NewSandboxes {
                provenance,
                from: start.snapshot.clone(),
                settings: request.settings.clone(),
                timeout: request.timeout,
                idempotency_key: request.idempotency_key.clone(),
            })
        };
        let error = match launch(&start).await {
            Ok(sandbox) => return Ok(sandbox),
            Err(error) => error,
        };
        let (build, failed) = (start.exact_name(), &start.snapshot);
        let snapshot = self.builds.replace_failed(team, &build, failed, error).await?;
        launch(&StartingPoint { snapshot, ..start }).await
    }

    /// Boots a sandbox straight from images, leaving no template behind.
    pub async fn create_cold(
        &self,
        team: &str,
        images: ColdStart,
        mut request: Create,
    ) -> Result<Arc<SandboxInfo>> {
        self.check_new(team, &request.settings)?;
        self.policies.check(team, &request.settings.egress).await?;
        request.settings.volumes = self.volumes.mounts(team, request.volumes.clone()).await?;
        let size = self.capacity.size(request.size, self.capacity.default_size())?;
        let mounts = mounts(&images.drives)?;
        let datasets = self.templates.dataset_drives(team, &request.datasets).await?;
        let root_size = self.builds.disk_size(images.disk_mib, None)?;
        let runtime = match request.runtime {
            None => self.templates.default_runtime(team, &images.image).await,
            chosen => chosen,
        };
        let runtime = self.capacity.runtimes.choose(team, runtime)?;
        let root =
            self.builds.pull(team, &images.image, images.credentials, root_size, runtime).await?;
        let mut snapshot = Snapshot::of_disk(root, size, runtime);
        snapshot.layout.mounts = mounts;
        for drive in images.drives {
            let disk_size = self.builds.disk_size(None, drive.read_only.then_some(0))?;
            let built =
                self.builds.pull(team, &drive.image, drive.credentials, disk_size, runtime).await?;
            snapshot.layout.trusted &= built.trusted;
            snapshot.disks.push(built.disk);
        }
        let snapshot = Arc::new(snapshot).with_datasets(datasets)?;
        let (team, template_id) = (team.to_owned(), images.image);
        let start = Some(StartingState::of_images(&template_id, &snapshot));
        let provenance = Provenance {
            team,
            template_id,
            alias: None,
            parent: None,
            ancestors: Vec::new(),
            history: None,
            start,
        };
        let Create { settings, timeout, idempotency_key, .. } = request;
        self.sandboxes
            .launch(NewSandboxes { provenance, from: snapshot, settings, timeout, idempotency_key })
            .await
    }

    fn check_new(&self, team: &str, settings: &Settings) -> Result<()> {
        settings.egress.validate().map_err(|error| Error::Invalid(error.to_string()))?;
        if settings.auto_resume && settings.auto_pause_disk_only {
            return Err(Error::Invalid(
                "auto-resume needs the sandbox's memory, so it cannot go with a disk-only auto-pause"
                    .into(),
            ));
        }
        self.storage_quota.check(team)
    }
}
