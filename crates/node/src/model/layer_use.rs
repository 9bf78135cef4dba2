//! Which layers a thing uses and how large they are, for counting storage.

use std::collections::HashMap;

use ortet_store::{LayerId, Stack};

use super::{Build, Template};

/// The stored bytes of each of some layers.
pub(crate) type LayerSizes = HashMap<LayerId, u64>;

pub(crate) fn layer_sizes(stacks: &[Stack]) -> LayerSizes {
    let layers = stacks.iter().flat_map(|stack| &stack.layers);
    layers.map(|layer| (layer.id(), layer.stored_bytes())).collect()
}

/// A layer of a build.
#[derive(Clone, Copy)]
pub(crate) struct LayerUse {
    pub id: LayerId,
    pub bytes: u64,
    /// Whether it counts toward the storage quota of the build's owner.
    pub is_charged: bool,
}

impl LayerUse {
    pub(crate) fn sizes(all: impl Iterator<Item = Self>) -> LayerSizes {
        all.map(|layer| (layer.id, layer.bytes)).collect()
    }

    fn of<'a>(
        stacks: impl Iterator<Item = &'a Stack>,
        is_charged: bool,
    ) -> impl Iterator<Item = Self> {
        let layers = stacks.flat_map(|stack| &stack.layers);
        layers.map(move |layer| Self { id: layer.id(), bytes: layer.stored_bytes(), is_charged })
    }
}

impl Build {
    /// All its layers, whether or not this node holds them.
    pub(crate) fn layers(&self) -> impl Iterator<Item = LayerUse> {
        let image = self.image.iter().flat_map(|image| LayerUse::of(image.stacks(), true));
        let baseline = LayerUse::of(self.baseline_stacks(), true);
        let warm =
            self.warm.iter().flat_map(|it| LayerUse::of(it.snapshot.stacks(), !it.for_others));
        image.chain(baseline).chain(warm).chain(self.layers_elsewhere.iter().copied())
    }
}

impl Template {
    pub(crate) fn layers(&self) -> impl Iterator<Item = LayerUse> {
        self.builds.iter().flat_map(Build::layers)
    }
}
