//! Keeps stacks shallow, by merging runs of layers in the background.
//!
//! Depth does not slow reads, since the index is merged. It costs open files and overwritten
//! data, and the format ends at 255. So merging is lazy and size-tiered: a run is worth merging
//! only when no single layer dominates it, which bounds how often any byte is copied.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;

use ortet_overlaybd::MAX_LAYERS;
use parking_lot::{Condvar, Mutex};

use crate::layers::Handle;
use crate::{Error, Layer, LayerId, Layers, Result, Stack};

/// With fewer unshared layers than this, nothing is merged.
const DEEP: usize = 24;
/// The fewest layers that a merge takes.
const SHORTEST_RUN: usize = 8;
/// A run must be this many times larger than its largest layer.
const GROWTH: u64 = 4;
/// From this depth, the cheapest run is merged even if it is lopsided or shared.
const VERY_DEEP: usize = 192;
/// From this depth, the caller waits for the merge.
const NEARLY_FULL: usize = MAX_LAYERS - 15;
/// How many merges run at once. Stacks that find no turn ask again at their next snapshot.
const MAX_RUNNING: usize = 2;

#[derive(Default)]
pub(crate) struct Compactor {
    /// The inputs of each running merge.
    running: Mutex<Vec<HashSet<LayerId>>>,
    finished: Condvar,
}

/// A layer that can stand in for `inputs`.
pub(crate) struct Merged {
    inputs: Vec<LayerId>,
    output: Weak<Handle>,
    /// Keeps the output until a stack takes it. From then on it lives only as long as it is used.
    unclaimed: Option<Layer>,
}

/// The right to merge a run of layers.
struct Turn {
    layers: Layers,
    inputs: Vec<Layer>,
}

impl Layers {
    /// An equal stack, with the merges that have finished put in. If it is deep, this starts
    /// another merge, and waits for that only when the stack is about to reach the format's limit.
    pub fn compacted(&self, stack: &Stack) -> Stack {
        loop {
            // Taken first, so that no merge can finish unseen between here and the wait.
            let mut running = self.compactor.running.lock();
            let stack = with_merges(stack);
            let urgent = stack.layers.len() >= NEARLY_FULL;
            let Some(run) = choose_run(&stack.layers, self.dir()) else { return stack };
            let inputs = stack.layers[run].to_vec();
            let ids: HashSet<_> = inputs.iter().map(Layer::id).collect();
            if running.iter().any(|other| !other.is_disjoint(&ids)) {
                if !urgent {
                    return stack;
                }
                self.compactor.finished.wait(&mut running);
                continue;
            }
            if !urgent && running.len() >= MAX_RUNNING {
                return stack;
            }
            running.push(ids);
            drop(running);

            let turn = Turn { layers: self.clone(), inputs };
            if urgent {
                turn.run();
                return with_merges(&stack);
            }
            if let Err(error) =
                thread::Builder::new().name("layer-merge".into()).spawn(|| turn.run())
            {
                tracing::warn!("cannot start a thread to merge layers: {error}");
            }
            return stack;
        }
    }

    /// One new layer that can stand in for `inputs`.
    pub fn merge(&self, inputs: &[LayerId]) -> Result<Layer> {
        let image = self.images.open(inputs)?;
        let (draft, out) = self.draft()?;
        let id = draft.layer.id();
        draft.finish(image.merge(out, id.0).map_err(Error::layer(id))?.get_ref())
    }
}

impl Turn {
    fn run(self) {
        let inputs: Vec<_> = self.inputs.iter().map(Layer::id).collect();
        // Synced here, so that the next pause does not have to wait for it.
        let merged = self.layers.merge(&inputs).and_then(|layer| {
            self.layers.sync(&Stack::default().with(layer.clone())).map(|()| layer)
        });
        match (merged, self.inputs.last()) {
            (Ok(layer), Some(top)) => {
                let output = Arc::downgrade(&layer.0);
                top.0.merges.lock().push(Merged { inputs, output, unclaimed: Some(layer) });
            }
            (Ok(_), None) => {}
            (Err(error), _) => tracing::warn!("cannot merge {} layers: {error}", inputs.len()),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let compactor = &self.layers.compactor;
        let mine = |ids: &HashSet<_>| self.inputs.iter().any(|layer| ids.contains(&layer.id()));
        compactor.running.lock().retain(|ids| !mine(ids));
        compactor.finished.notify_all();
    }
}

fn with_merges(stack: &Stack) -> Stack {
    let mut layers: Vec<Layer> = Vec::with_capacity(stack.layers.len());
    for layer in &stack.layers {
        layers.push(layer.clone());
        while let Some((replaced, output)) = claim_merge_of_top(&layers) {
            layers.truncate(layers.len() - replaced);
            layers.push(output);
        }
    }
    Stack { layers, size: stack.size }
}

/// A finished merge of the topmost of `layers`, and how many of them it replaces.
fn claim_merge_of_top(layers: &[Layer]) -> Option<(usize, Layer)> {
    let mut merges = layers.last()?.0.merges.lock();
    merges.retain(|merge| merge.output.strong_count() > 0);
    let merge = merges.iter_mut().find(|merge| {
        let top = layers.iter().rev().take(merge.inputs.len()).map(Layer::id);
        top.eq(merge.inputs.iter().rev().copied())
    })?;
    let output = Layer(merge.output.upgrade()?);
    merge.unclaimed = None;
    Some((merge.inputs.len(), output))
}

fn choose_run(layers: &[Layer], dir: &Path) -> Option<Range<usize>> {
    let sizes: Vec<_> = layers.iter().map(Layer::stored_bytes).collect();
    // Merging a layer that is only in the repository would fetch all of it.
    let spared = |layer: &Layer| {
        layer.0.shared.load(Relaxed)
            || layer.0.mappers.load(Relaxed) > 1
            || layer.pointer().is_some() && !layer.id().path_in(dir).exists()
    };
    let shared = layers.iter().rposition(spared).map_or(0, |i| i + 1);
    plan(&sizes, shared)
}

/// Picks the run to merge among layers of these sizes, of which the lowest `shared` are shared.
pub(crate) fn plan(sizes: &[u64], shared: usize) -> Option<Range<usize>> {
    let mut longest = 0..0;
    if sizes.len() - shared >= DEEP {
        for start in shared..sizes.len() {
            let (mut total, mut largest) = (0, 0);
            for (end, &size) in (start + 1..).zip(&sizes[start..]) {
                (total, largest) = (total + size, size.max(largest));
                if total >= GROWTH * largest && end - start > longest.len() {
                    longest = start..end;
                }
            }
        }
    }
    if longest.len() >= SHORTEST_RUN {
        return Some(longest);
    }
    if sizes.len() < VERY_DEEP {
        return None;
    }
    let runs = (0..=sizes.len() - DEEP).map(|start| start..start + DEEP);
    runs.min_by_key(|run| sizes[run.clone()].iter().sum::<u64>())
}
