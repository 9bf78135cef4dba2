//! Copies the layers that snapshots and pauses read from a registry, so that they outlive the image.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ortet_store::{Layer, LayerId};
use parking_lot::Mutex;

use crate::Node;
use crate::error::{Doing, Result, blocking};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(300);

/// When and why the last attempt at each layer failed.
pub(crate) type FailedCopies = Mutex<HashMap<LayerId, (Instant, String)>>;

impl Node {
    pub(crate) async fn copy_registry_layers(self) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let due = self.layers_only_in_a_registry();
            let failed = &self.0.failed_copies;
            failed.lock().retain(|id, _| due.contains_key(id));
            for (id, layer) in due {
                if failed.lock().get(&id).is_some_and(|(time, _)| time.elapsed() < RETRY_INTERVAL) {
                    continue;
                }
                if let Err(error) = self.copy_layer(layer).await {
                    let problem = format!(
                        "layer {id} of a snapshot or pause is still only in its registry: {error}"
                    );
                    tracing::error!("{problem}");
                    failed.lock().insert(id, (Instant::now(), problem));
                }
            }
        }
    }

    fn layers_only_in_a_registry(&self) -> HashMap<LayerId, Layer> {
        if !self.0.host.layers.uses_a_registry() {
            return HashMap::new();
        }
        let stacks = [self.snapshot_stacks(), self.sandbox_stacks(true)].concat();
        let layers = stacks.into_iter().flat_map(|stack| stack.layers);
        layers.filter(Layer::is_only_in_a_registry).map(|layer| (layer.id(), layer)).collect()
    }

    async fn copy_layer(&self, layer: Layer) -> Result<()> {
        self.0.host.disk.check_room(layer.stored_bytes())?;
        let layers = self.0.host.layers.clone();
        match self.sharing() {
            Some(sharing) => {
                sharing.call(move |to| layers.copy_from_registry(&layer, Some(to))).await
            }
            None => {
                blocking(move || layers.copy_from_registry(&layer, None).doing("keep it")).await
            }
        }
    }
}
