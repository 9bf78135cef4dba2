//! What an operator asks of storage: how much, whether it is sound, and to make room.

mod disk_guard;
mod registry_copies;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use ortet_store::{Checked, Collected, LayerId, Layers, Repository, Space};

use self::registry_copies::FailedCopies;
use crate::builds::DiskCache;
use crate::capacity::Capacity;
use crate::catalog::Catalog;
use crate::downloads::{CACHE_FOLDER, Recordings};
use crate::error::{Result, blocking, to_completion};
use crate::machine::Machines;
use crate::model::layer_sizes;
use crate::pool::Pool;
use crate::replication::Replication;
use crate::sandbox::SandboxTable;

/// Where space goes.
#[derive(Clone, Debug)]
pub struct StorageUse {
    /// In the data directory.
    pub node: Vec<Space>,
    /// In the repository, if there is one.
    pub repository: Vec<Space>,
    /// What deleting each kind of thing would free, with the command that does it.
    pub reclaimable: Vec<Space>,
}

/// Looks after the layers of a node and of its repository.
pub struct Storage {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) sandboxes: Arc<SandboxTable>,
    pub(crate) build_cache: Arc<DiskCache>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) layers: Layers,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) replication: Option<Replication>,
    pub(crate) downloads: ortet_downloads::Downloads,
    pub(crate) recordings: Recordings,
    pub(crate) data_dir: PathBuf,
    pub(crate) failed_copies: FailedCopies,
}

impl Storage {
    /// Where the node's and the repository's space goes.
    pub async fn usage(self: &Arc<Self>) -> Result<StorageUse> {
        let (layers, dir) = (self.layers.clone(), self.data_dir.clone());
        let node = blocking(move || {
            let folders = [
                ("writes of running sandboxes", "blockd/uppers"),
                ("cache of remote blocks", "cache"),
                ("cache of downloads", CACHE_FOLDER),
                ("uploads", "uploads"),
                ("histories", "history"),
            ];
            let folders = folders.map(|(what, name)| Space::of_folder(what, &dir.join(name)));
            Ok([&layers.space()[..], &folders].concat())
        });
        let mut repository = match &self.replication {
            Some(replication) => {
                replication.templates.complete_outlines().await?;
                replication.repository.call_bulk(Repository::space).await?
            }
            None => Vec::new(),
        };
        let (mut reclaimable, garbage) = (self.held_alone(), self.collect_garbage(true).await?);
        let what = "build cache and garbage: ortet gc";
        reclaimable.push(Space { what, files: garbage.layers, bytes: garbage.bytes });
        let (mut node, recordings) =
            (node.await?, self.recordings.call_bulk(|it| it.space()).await?);
        if self.replication.is_some() { &mut repository } else { &mut node }.push(recordings);
        Ok(StorageUse { node, repository, reclaimable })
    }

    /// For each kind of thing that can be deleted, the layers that no other kind needs.
    fn held_alone(&self) -> Vec<Space> {
        let kinds = [
            (
                "paused sandboxes: ortet rm --state paused",
                layer_sizes(&self.sandboxes.stacks(true)),
            ),
            ("snapshots: ortet snapshot rm", self.catalog.snapshot_layers()),
            ("templates: ortet template rm", self.catalog.template_layers()),
        ];
        let mut in_use = layer_sizes(&self.sandboxes.stacks(false));
        in_use.extend(layer_sizes(&self.machines.own_stacks()));
        let is_alone = |id: &LayerId| {
            !in_use.contains_key(id) && kinds.iter().filter(|it| it.1.contains_key(id)).count() == 1
        };
        let space = |(what, layers): &(&'static str, HashMap<_, _>)| {
            Space::of(what, layers.iter().filter(|(id, _)| is_alone(id)).map(|(_, bytes)| *bytes))
        };
        kinds.iter().map(space).collect()
    }

    /// Reads all layers of the node and of the repository, and says what is wrong with them.
    pub async fn check_layers(&self) -> Result<Checked> {
        let layers = self.layers.clone();
        let mut checked = blocking(move || Ok(layers.check())).await?;
        let mut uncopied = Vec::new();
        if let Some(replication) = &self.replication {
            uncopied = replication.templates.uncopied_layers().await?;
            let Checked { records, layers, problems } =
                replication.repository.call_bulk(Repository::check).await?;
            (checked.records, checked.layers) = (records, checked.layers + layers);
            checked.problems.extend(problems);
        }
        let recordings = self.recordings.call_bulk(|it| it.check()).await?;
        checked.records += recordings.records;
        checked.problems.extend(recordings.problems);
        checked.problems.extend(self.missing_registry_copies(uncopied));
        Ok(checked)
    }

    /// Deletes the layers that no template, snapshot or sandbox needs, with the cached build steps
    /// that they belong to.
    pub async fn collect_garbage(self: &Arc<Self>, dry_run: bool) -> Result<Collected> {
        let storage = self.clone();
        to_completion(async move {
            storage.pool.prune().await;
            if !dry_run {
                storage.machines.kernels.forget_all();
            }
            if let Some(replication) = &storage.replication {
                replication.settle().await?;
                return replication
                    .repository
                    .call_bulk(move |repository| repository.collect(dry_run, true))
                    .await;
            }
            // Without a repository a layer goes with its last user, so only the cache has garbage.
            let mut stacks = storage.catalog.stacks();
            stacks.extend(storage.sandboxes.handles().iter().flat_map(|sandbox| sandbox.stacks()));
            let used: HashSet<_> = stacks.iter().flat_map(|stack| stack.record().layers).collect();
            let mut collected = storage.build_cache.forget_all_but(&used, dry_run).await?;
            collected.bytes += storage.recordings.call_bulk(move |it| it.collect(dry_run)).await?;
            Ok(collected)
        })
        .await
    }
}
