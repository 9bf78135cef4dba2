//! What an operator asks of storage: how much, whether it is sound, and to make room.

use std::collections::HashSet;

use ortet_store::{Checked, Collected, Repository, Space};

use crate::Node;
use crate::error::{Result, blocking, to_completion};

/// Where space goes.
#[derive(Clone, Debug)]
pub struct StorageUse {
    /// In the data directory.
    pub node: Vec<Space>,
    /// In the repository, if there is one.
    pub repository: Vec<Space>,
}

impl Node {
    /// Where the node's and the repository's space goes.
    pub async fn storage_use(&self) -> Result<StorageUse> {
        let (layers, dir) = (self.0.host.layers.clone(), self.0.data_dir.clone());
        let node = blocking(move || {
            let folders = [
                ("writes of running sandboxes", "blockd/uppers"),
                ("cache of remote blocks", "cache"),
                ("uploads", "uploads"),
            ];
            let folders = folders.map(|(what, name)| Space::of_folder(what, &dir.join(name)));
            Ok([&layers.space()[..], &folders].concat())
        });
        let repository = match self.sharing() {
            Some(sharing) => sharing.call(Repository::space).await?,
            None => Vec::new(),
        };
        Ok(StorageUse { node: node.await?, repository })
    }

    /// Reads all layers of the node and of the repository, and says what is wrong with them.
    pub async fn check_layers(&self) -> Result<Checked> {
        let layers = self.0.host.layers.clone();
        let mut checked = blocking(move || Ok(layers.check())).await?;
        if let Some(sharing) = self.sharing() {
            let Checked { records, layers, problems } = sharing.call(Repository::check).await?;
            (checked.records, checked.layers) = (records, checked.layers + layers);
            checked.problems.extend(problems);
        }
        Ok(checked)
    }

    /// Deletes the layers that no template, snapshot or sandbox needs, with the cached build steps
    /// that they belong to.
    pub async fn collect_garbage(&self, dry_run: bool) -> Result<Collected> {
        let node = self.clone();
        to_completion(async move {
            node.prune_pool().await;
            if let Some(sharing) = node.sharing() {
                node.settle(sharing).await?;
                return sharing.call(move |repository| repository.collect(dry_run, true)).await;
            }
            // Without a repository a layer goes with its last user, so only the cache has garbage.
            let mut stacks = node.0.templates.stacks(|_, _| true);
            stacks.extend(node.0.sandboxes.read().values().flat_map(|sandbox| sandbox.stacks()));
            let used: HashSet<_> = stacks.iter().flat_map(|stack| stack.record().layers).collect();
            node.0.templates.cache.forget_all_but(&used, dry_run).await
        })
        .await
    }
}
