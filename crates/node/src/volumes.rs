//! Requests about volumes. The crate `ortet_volumes` keeps them, and machines mount them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ortet_volumes::{Options, Store, Volume};
use tokio::sync::Mutex;

use crate::VolumesConfig;
use crate::capacity::{Capacity, Charge, KeepsLayers, StorageQuota};
use crate::cluster::Membership;
use crate::error::{Error, Result};
use crate::model::volume::{VolumeMount, VolumeRequest, check_requests};

const REMOVAL_RETRY: Duration = Duration::from_secs(5);

/// Teams' volumes.
pub struct Volumes {
    pub(crate) store: Arc<Store>,
    /// Whether the operator has named a folder, which other nodes can then have too.
    has_dir: bool,
    cluster: Membership,
    quota: Arc<StorageQuota>,
    /// Keeps a burst of deletions from taking all of the store's threads.
    removing: Mutex<()>,
}

pub(crate) fn open_store(
    config: &VolumesConfig,
    data_dir: &Path,
    capacity: &Capacity,
) -> Result<Arc<Store>> {
    if config.dir.as_ref().is_some_and(|dir| !dir.is_absolute()) {
        return Err(Error::Invalid("volumes.dir must be an absolute path".into()));
    }
    Ok(Store::new(Options {
        dir: config.dir.clone().unwrap_or_else(|| data_dir.join("volumes")),
        is_configured: config.dir.is_some(),
        reserve_bytes: capacity.disk.reserve_bytes,
    }))
}

impl KeepsLayers for Store {
    fn charge(&self, team: &str) -> Charge {
        Charge { unsealed_bytes: self.bytes_of(team), ..Charge::default() }
    }
}

impl Volumes {
    pub(crate) fn new(
        config: &VolumesConfig,
        store: Arc<Store>,
        quota: &Arc<StorageQuota>,
        cluster: &Membership,
    ) -> Arc<Self> {
        // The quota holds the store, to count it.
        let weak = Arc::downgrade(quota);
        store.limit_by(Box::new(move |team| {
            let quota = weak.upgrade().filter(|quota| quota.limits(team))?;
            Some(quota.bytes_left(team).unwrap_or(0))
        }));
        Arc::new(Self {
            store,
            has_dir: config.dir.is_some(),
            cluster: cluster.clone(),
            quota: quota.clone(),
            removing: Mutex::new(()),
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        team: &str,
        work: impl FnOnce(&Arc<Store>, &str) -> ortet_volumes::Result<T> + Send + 'static,
    ) -> Result<T> {
        if !self.has_dir && self.cluster.get().is_some() {
            let why = "in a cluster, volumes need a folder that all nodes share; set volumes.dir on \
                       every node";
            return Err(Error::Invalid(why.into()));
        }
        let team = team.to_owned();
        Ok(self.store.run(move |store| work(store, &team)).await?)
    }

    /// Makes an empty volume.
    pub async fn create(&self, team: &str, name: String) -> Result<Volume> {
        // Even an empty one takes a few blocks.
        self.quota.check(team)?;
        self.run(team, move |store, team| store.create(team, &name)).await
    }

    /// The name and the id of each of the team's volumes, by name.
    pub async fn list(&self, team: &str) -> Result<Vec<(String, String)>> {
        self.run(team, |store, team| store.list(team)).await
    }

    /// One of the team's volumes.
    pub async fn get(&self, team: &str, id: String) -> Result<Volume> {
        self.run(team, move |store, team| store.get(team, &id)).await
    }

    /// The volume whose token this is. Without a valid one, nothing is said about the volume.
    pub async fn unlock(&self, id: String, token: String) -> Result<Option<Arc<Volume>>> {
        let unlock = move |store: &Arc<Store>, _: &str| match store.open(&id) {
            Ok(volume) if volume.accepts(&token) => {
                volume.check_live().map(|()| Some(volume.into()))
            }
            Ok(_) | Err(ortet_volumes::Error::NotFound(_)) => Ok(None),
            Err(error) => Err(error),
        };
        self.run("", unlock).await
    }

    /// Deletes a volume, even if sandboxes have it mounted. Its files are removed in the background.
    pub async fn delete(self: &Arc<Self>, team: &str, id: String) -> Result<()> {
        self.run(team, move |store, team| store.delete(team, &id)).await?;
        tokio::spawn(self.clone().finish_deleting());
        Ok(())
    }

    /// It tries until it succeeds. A container that still writes in a folder can make a try fail, and
    /// no quota counts a deleted volume.
    pub(crate) async fn finish_deleting(self: Arc<Self>) {
        let _turn = self.removing.lock().await;
        while let Err(error) = self.store.run(|store| store.finish_deleting()).await {
            tracing::warn!(%error);
            tokio::time::sleep(REMOVAL_RETRY).await;
        }
    }

    /// Finds the volumes that a create names.
    pub(crate) async fn mounts(
        &self,
        team: &str,
        requests: Option<Vec<VolumeRequest>>,
    ) -> Result<Vec<VolumeMount>> {
        let Some(requests) = requests.filter(|it| !it.is_empty()) else { return Ok(Vec::new()) };
        check_requests(&requests)?;
        let find_all = move |store: &Arc<Store>, team: &str| {
            let find = |VolumeRequest { name, path }| match store.id_of(team, &name)? {
                Some(id) => Ok(VolumeMount { id, name, path }),
                // The SDKs would take a 404 for a missing template.
                None => Err(ortet_volumes::Error::Invalid(format!(
                    "volume \"{name:.128}\" was not found; create it first"
                ))),
            };
            requests.into_iter().map(find).collect()
        };
        self.run(team, find_all).await
    }
}
