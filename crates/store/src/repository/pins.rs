//! Keeps collectors away from the layers that this node uses.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Repository, now};
use crate::bucket::{If, LAYERS};
use crate::pointer::{FORMAT, Pointer, Publication};
use crate::{Digest, Layer, Result};

pub(super) const NODES: &str = "nodes";
pub(super) const COLLECTING: &str = "collecting";

/// How often pins that have not changed are written again, as a sign of life.
const RENEWAL_SECONDS: u64 = 3600;
/// After this long an announcement is void. Its collector stops deleting well before.
pub(super) const ANNOUNCEMENT_SECONDS: u64 = 1800;

/// The pins of a node, or the announcement of a collector.
#[derive(Serialize, Deserialize)]
pub(super) struct DigestList {
    version: u32,
    pub written_at: u64,
    pub digests: BTreeSet<Digest>,
}

impl DigestList {
    pub fn new(digests: BTreeSet<Digest>) -> Self {
        Self { version: FORMAT, written_at: now(), digests }
    }

    pub fn age(&self) -> u64 {
        now().saturating_sub(self.written_at)
    }
}

/// The pins that the repository is known to hold.
#[derive(Default)]
pub(super) struct Written {
    pins: Option<DigestList>,
    /// Whether they have been there without a gap since the pointers were checked.
    trusted: bool,
    /// The node is stopping, and its pins are final.
    left: bool,
}

fn pin_of(layer: &Layer) -> Option<Digest> {
    match &*layer.0.publication.lock() {
        Publication::Intended(digest) => Some(*digest),
        Publication::Published(pointer) => Some(pointer.name()),
        Publication::Local => None,
    }
}

impl Repository {
    /// Brings this node's pins in line with the layers that it holds. Call it regularly.
    pub fn refresh(&self) -> Result<()> {
        self.update_pins(|pins, held| pins.digests == *held)
    }

    /// Removes the pins of a node that is stopping, and needs no layer that records do not keep.
    pub fn leave(&self) -> Result<()> {
        let mut written = self.pins.lock();
        written.left = true;
        self.remove(&format!("{NODES}/{}", self.node))
    }

    /// Makes sure that all layers with a pointer or an intention are pinned, and the pointers true.
    /// Callers that come while it writes share the next write.
    pub(super) fn pin(&self) -> Result<()> {
        self.update_pins(|pins, held| held.is_subset(&pins.digests))
    }

    fn update_pins(&self, suffice: impl Fn(&DigestList, &BTreeSet<Digest>) -> bool) -> Result<()> {
        let mut written = self.pins.lock();
        if written.left {
            return Err(self.error("pin layers", io::Error::other("the node is stopping")));
        }
        self.id()?;
        let live = self.layers.live();
        live.iter().try_for_each(|layer| self.unpublish_if_only_resident(layer))?;
        let held = live.iter().filter_map(pin_of).collect();
        drop(live);

        let age = written.pins.as_ref().map_or(0, DigestList::age);
        written.trusted &= age < self.config.node_timeout_hours * 3600 / 2;
        if age >= RENEWAL_SECONDS || !written.pins.as_ref().is_some_and(|pins| suffice(pins, &held))
        {
            self.check_still_there()?;
            // If the write fails, the repository may hold either list, so only what both have is sure.
            if let Some(pins) = &mut written.pins {
                pins.digests.retain(|digest| held.contains(digest));
            }
            let pins = DigestList::new(held);
            self.write(&format!("{NODES}/{}", self.node), &pins, If::Always)?;
            written.pins = Some(pins);
        }
        if let (false, Some(pins)) = (written.trusted, &written.pins) {
            self.check_pointers(&pins.digests)?;
            written.trusted = true;
        }
        Ok(())
    }

    fn unpublish_if_only_resident(&self, layer: &Layer) -> Result<()> {
        // A publisher takes its handle before it looks at this, so it is counted here.
        let mut publication = layer.0.publication.lock();
        let only_resident = layer.0.resident.load(Relaxed) && Arc::strong_count(&layer.0) <= 2;
        if only_resident
            && !matches!(*publication, Publication::Local)
            && self.layers.images.has_file(layer.id())
        {
            Pointer::remove(self.layers.dir(), layer.id())?;
            *publication = Publication::Local;
        }
        Ok(())
    }

    /// While the node was away, blobs may have been collected, or the repository exchanged.
    fn check_pointers(&self, pinned: &BTreeSet<Digest>) -> Result<()> {
        if let Some(_idle) = self.collecting.try_lock() {
            // This node's last server may have died while it collected.
            self.remove(&format!("{COLLECTING}/{}", self.node))?;
        }
        self.wait_for_collectors(pinned)?;
        let present: HashSet<_> = self.entries(LAYERS)?.into_iter().map(|blob| blob.name).collect();
        self.check_still_there()?;
        for layer in self.layers.live() {
            let Some(Pointer { digest, registry: None, .. }) = layer.pointer() else { continue };
            if pinned.contains(&digest) && !present.contains(&digest.to_string()) {
                *layer.0.publication.lock() = Publication::Local;
                // A pointer without a file stays, in case the config names the wrong repository.
                if self.layers.images.has_file(layer.id()) {
                    Pointer::remove(self.layers.dir(), layer.id())?;
                }
            }
        }
        Ok(())
    }

    /// Returns once no collection has announced any of these digests, which must be pinned.
    pub(super) fn wait_for_collectors(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        self.wait_for("keep layers", || {
            let announced = self.read_all::<DigestList>(COLLECTING)?;
            let mut current =
                announced.iter().filter(|(_, list, _)| list.age() < ANNOUNCEMENT_SECONDS);
            let clash = current.find(|(_, list, _)| !list.digests.is_disjoint(digests));
            Ok(clash
                .map_or(Ok(()), |(node, ..)| Err(format!("node {node} is still collecting them"))))
        })
    }
}
