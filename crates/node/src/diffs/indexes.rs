//! The indexes of disks that others were made from. They are kept in memory, and hold no layer.

use std::collections::VecDeque;
use std::sync::Arc;

use ortet_diskreader::{Error as ReadError, Index, Tree};
use ortet_store::{Layer, LayerId, Stack};
use ortet_util::WeakCache;
use parking_lot::Mutex;

use super::Diffs;
use crate::disk_reader::{SealedDisk, of_reader};
use crate::error::Result;
use crate::meters::Stopwatch;

const MOST_BYTES: usize = 256 << 20;
const MOST_INDEXES: usize = 1024;
/// An older disk's index is used in place of a new one while the layers since then are this small.
const MOST_BYTES_SINCE: u64 = 4 << 20;

/// A disk that is damaged or too large has none, and what was made from it is walked whole.
type MaybeIndex = Arc<Option<Index>>;

#[derive(Default)]
pub(crate) struct Indexes {
    by_layers: WeakCache<Vec<LayerId>, Option<Index>>,
    /// Keeps them alive, each with its size. The last one was used last.
    recent: Mutex<VecDeque<(MaybeIndex, usize)>>,
}

impl Indexes {
    /// The index of nearly all of `layers`, and how many of them it is of.
    fn near(&self, layers: &[Layer], ids: &[LayerId]) -> Option<(usize, MaybeIndex)> {
        let mut since = 0;
        for count in (1..=layers.len()).rev() {
            if let Some(index) = self.by_layers.peek(&ids[..count]) {
                return Some((count, index));
            }
            since += layers[count - 1].stored_bytes();
            if since > MOST_BYTES_SINCE {
                break;
            }
        }
        None
    }

    fn note_use(&self, index: &MaybeIndex) {
        let mut recent = self.recent.lock();
        let known = recent.iter().position(|(other, _)| Arc::ptr_eq(other, index));
        let known = known.and_then(|at| recent.remove(at));
        let size = || Option::as_ref(index).map_or(0, Index::bytes);
        recent.push_back(known.unwrap_or_else(|| (index.clone(), size())));
        let mut bytes: usize = recent.iter().map(|(_, bytes)| bytes).sum();
        while recent.len() > MOST_INDEXES || bytes > MOST_BYTES && recent.len() > 1 {
            bytes -= recent.pop_front().map_or(0, |(_, bytes)| bytes);
        }
    }
}

impl Diffs {
    /// A number of lowest layers that two disks share, and the index of those. This blocks.
    pub(super) fn index_below(
        &self,
        old: &Stack,
        new: &Stack,
        stopwatch: &mut Stopwatch,
    ) -> Result<(usize, MaybeIndex)> {
        let pairs = old.layers.iter().zip(&new.layers);
        let layers = pairs.take_while(|(old, new)| old.id() == new.id()).map(|it| it.0.clone());
        let common = Stack { layers: layers.collect(), size: old.size.max(new.size) };
        let ids = common.record().layers;
        let make = || {
            let disk = SealedDisk::open(&self.layers, &common)?;
            let index = Tree::open((self.readers.program)(), &disk).and_then(Index::of);
            stopwatch.lap("index");
            match index {
                Err(ReadError::Disk(_)) => Ok(None),
                index => index.map(Some).map_err(of_reader),
            }
        };
        let (count, index) = match self.indexes.near(&common.layers, &ids) {
            Some(near) => near,
            None if ids.is_empty() => return Ok((0, Arc::default())),
            None => (ids.len(), self.indexes.by_layers.get_or_make(ids, make)?),
        };
        self.indexes.note_use(&index);
        Ok((count, index))
    }
}
