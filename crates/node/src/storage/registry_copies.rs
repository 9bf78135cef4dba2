//! Copies the layers that snapshots and pauses read from a registry, so that they outlive the image.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use ortet_store::{Layer, LayerId};
use parking_lot::Mutex;

use super::Storage;
use crate::error::{Context, Result, blocking};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const COPIES_AT_ONCE: usize = 4;
const RETRY_INTERVAL: Duration = Duration::from_secs(300);

/// When and why the last attempt at each layer failed.
pub(crate) type FailedCopies = Mutex<HashMap<LayerId, (Instant, String)>>;

impl Storage {
    pub(crate) async fn copy_registry_layers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let due = self.layers_only_in_a_registry();
            let failed = &self.failed_copies;
            failed.lock().retain(|id, _| due.contains_key(id));
            let is_due = |id: &LayerId| {
                failed.lock().get(id).is_none_or(|(time, _)| time.elapsed() >= RETRY_INTERVAL)
            };
            let due: Vec<_> = due.into_values().filter(|layer| is_due(&layer.id())).collect();
            let copy = |layer: Layer| async {
                let id = layer.id();
                if let Err(error) = self.copy_layer(layer).await {
                    tracing::error!(%id, %error, "cannot copy a layer from its registry");
                    failed.lock().insert(id, (Instant::now(), error.to_string()));
                }
            };
            stream::iter(due).for_each_concurrent(COPIES_AT_ONCE, copy).await;
        }
    }

    /// Names each layer that would be lost with its image: this node's, and `published` ones.
    pub(crate) fn missing_registry_copies(&self, published: Vec<LayerId>) -> Vec<String> {
        let own = self.layers_only_in_a_registry().into_keys();
        let layers: BTreeSet<_> = own.chain(published).collect();
        let failed = self.failed_copies.lock();
        let describe = |id| {
            let why = failed.get(&id).map_or("its copy is not done yet", |(_, why)| why);
            format!("layer {id} of a snapshot or pause is still only in its registry: {why}")
        };
        layers.into_iter().map(describe).collect()
    }

    fn layers_only_in_a_registry(&self) -> HashMap<LayerId, Layer> {
        if !self.layers.uses_a_registry() {
            return HashMap::new();
        }
        let stacks = [self.catalog.snapshot_stacks(), self.sandboxes.stacks(true)].concat();
        let layers = stacks.into_iter().flat_map(|stack| stack.layers);
        layers.filter(Layer::is_only_in_a_registry).map(|layer| (layer.id(), layer)).collect()
    }

    async fn copy_layer(&self, layer: Layer) -> Result<()> {
        self.capacity.disk.check_room(layer.stored_bytes())?;
        let layers = self.layers.clone();
        match &self.replication {
            Some(replication) => {
                replication
                    .repository
                    .call_bulk(move |to| layers.copy_from_registry(&layer, Some(to)))
                    .await
            }
            None => {
                blocking(move || layers.copy_from_registry(&layer, None).doing("keep it")).await
            }
        }
    }
}
