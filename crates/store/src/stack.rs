//! Names of layers, and stacks of them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Layer;

/// The name of a layer. It is random, and always stands for the same content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LayerId(pub Uuid);

impl LayerId {
    /// The layer's file, in the layer folder `dir`.
    pub fn path_in(self, dir: &Path) -> PathBuf {
        dir.join(self.to_string())
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for LayerId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

/// A disk or a RAM image. Holding it keeps its layers on disk.
#[derive(Clone, Debug, Default)]
pub struct Stack {
    /// Bottom first. With none, the image is all zeros.
    pub layers: Vec<Layer>,
    /// The image's size in bytes, whatever the layers say. What no layer covers is zero.
    pub size: u64,
}

impl Stack {
    /// The form that is stored and sent.
    pub fn record(&self) -> StackRecord {
        StackRecord { layers: self.layers.iter().map(Layer::id).collect(), size: self.size }
    }

    /// This stack with one more layer on top.
    #[must_use]
    pub fn with(&self, layer: Layer) -> Self {
        let mut stack = self.clone();
        stack.layers.push(layer);
        stack
    }

    /// The size of its layers' files together, shared or not.
    pub fn stored_bytes(&self) -> u64 {
        self.layers.iter().map(Layer::stored_bytes).sum()
    }

    /// Says that many stacks will grow from this one, as from a template. Compaction then leaves
    /// its layers alone, where it would have made each of those stacks a copy of its own.
    pub fn mark_shared(&self) {
        self.layers.iter().for_each(Layer::mark_shared);
    }

    /// Says that this is memory, which is read in long runs. Its layers are then published in larger
    /// compressed blocks than a disk's.
    pub fn mark_memory(&self) {
        self.layers.iter().for_each(|layer| layer.0.is_memory.store(true, Relaxed));
    }

    /// Says that this very stack is held for as long as the node runs. Its files are then never
    /// evicted, and holding it keeps nothing in the repository.
    pub fn mark_resident(&self) {
        self.layers.iter().for_each(Layer::mark_resident);
    }
}

/// The RAM image that a guest runs on. Compaction leaves a layer alone while several guests run on
/// it, since they share its pages in the host's memory, and would not share a merged copy.
#[derive(Debug)]
pub struct MappedStack(Stack);

impl From<Stack> for MappedStack {
    fn from(stack: Stack) -> Self {
        for layer in &stack.layers {
            layer.0.mappers.fetch_add(1, Relaxed);
        }
        Self(stack)
    }
}

impl Drop for MappedStack {
    fn drop(&mut self) {
        for layer in &self.0.layers {
            layer.0.mappers.fetch_sub(1, Relaxed);
        }
    }
}

/// A stack by name only. It keeps nothing alive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StackRecord {
    /// Bottom first.
    pub layers: Vec<LayerId>,
    /// The image's size in bytes.
    pub size: u64,
}
