//! Running totals over a node's layers, so that no call to the repository has to visit them all.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::layers::Handle;
use crate::{Digest, Layer};

#[derive(Default)]
pub(crate) struct Ledger {
    needs: Mutex<Needs>,
    copies: Mutex<Copies>,
    resident: Mutex<Vec<Weak<Handle>>>,
}

#[derive(Default)]
struct Needs {
    counts: HashMap<Digest, usize>,
    changed: HashSet<Digest>,
}

/// The files of published layers, by the address of each layer's handle. The key is not the layer's
/// id, since a new handle on a layer can be made while the old one is being dropped.
#[derive(Default)]
struct Copies {
    by_handle: HashMap<usize, (Weak<Handle>, u64)>,
    bytes: u64,
}

/// Says, until it is dropped, that the node needs a blob to stay in the repository.
pub(crate) struct Need {
    ledger: Arc<Ledger>,
    digest: Digest,
}

impl Ledger {
    pub fn need(self: &Arc<Self>, digest: Digest) -> Need {
        let mut needs = self.needs.lock();
        let count = needs.counts.entry(digest).or_default();
        *count += 1;
        if *count == 1 {
            needs.changed.insert(digest);
        }
        Need { ledger: self.clone(), digest }
    }

    pub fn is_needed(&self, digest: Digest) -> bool {
        self.needs.lock().counts.contains_key(&digest)
    }

    /// The blobs that have begun or ceased to be needed since the last call.
    pub fn take_changes(&self) -> HashSet<Digest> {
        std::mem::take(&mut self.needs.lock().changed)
    }

    /// Notes that a published layer has a file on this node.
    pub fn add_copy(&self, layer: &Layer) {
        let (mut copies, bytes) = (self.copies.lock(), layer.stored_bytes());
        let entry = (Arc::downgrade(&layer.0), bytes);
        let earlier = copies.by_handle.insert(Arc::as_ptr(&layer.0).addr(), entry);
        copies.bytes = copies.bytes + bytes - earlier.map_or(0, |(_, bytes)| bytes);
    }

    pub fn remove_copy(&self, handle: &Handle) {
        let mut copies = self.copies.lock();
        if let Some((_, bytes)) = copies.by_handle.remove(&std::ptr::from_ref(handle).addr()) {
            copies.bytes -= bytes;
        }
    }

    pub fn bytes_of_copies(&self) -> u64 {
        self.copies.lock().bytes
    }

    /// The published layers that have a file on this node.
    pub fn copies(&self) -> Vec<Layer> {
        let copies = self.copies.lock();
        copies.by_handle.values().filter_map(|(handle, _)| handle.upgrade()).map(Layer).collect()
    }

    pub fn add_resident(&self, layer: &Layer) {
        self.resident.lock().push(Arc::downgrade(&layer.0));
    }

    /// The layers that the node holds for as long as it runs.
    pub fn resident(&self) -> Vec<Layer> {
        self.resident.lock().iter().filter_map(Weak::upgrade).map(Layer).collect()
    }
}

impl Drop for Need {
    fn drop(&mut self) {
        let mut needs = self.ledger.needs.lock();
        if let Entry::Occupied(mut count) = needs.counts.entry(self.digest) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
                needs.changed.insert(self.digest);
            }
        }
    }
}
