//! Finds written pages on a host before Linux 6.7, by comparing hashes.
//!
//! Every page written since the VMM started is copied while the guest is stopped. Hashing waits
//! until the capture is read, when the guest runs again. A guest that makes two of its pages collide
//! spoils only its own snapshot.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use super::{Copied, Memory, PAGE, PAGE_BYTES, Runs, Tracker};
use crate::pages::Source;
use crate::{HeadStart, Pages};

/// The hashes of pages, by offset.
type Hashes = HashMap<u64, u128>;

#[derive(Default)]
pub(crate) struct Comparer {
    /// What the committed captures hold. An entry stays true when the guest frees its page.
    stored: Arc<Hashes>,
    /// What the last capture was found to change.
    changed: Arc<Mutex<Hashes>>,
}

impl Tracker for Comparer {
    fn search(&mut self, _: &Memory, _: &mut HeadStart) -> io::Result<()> {
        Ok(())
    }

    fn capture(&mut self, memory: &Memory, _: HeadStart) -> io::Result<Pages> {
        let copied = memory.copy(&memory.anonymous()?)?;
        self.changed = Arc::default();
        Ok(Pages::new(Changed { copied, stored: self.stored.clone(), found: self.changed.clone() }))
    }

    fn commit(&mut self) {
        Arc::make_mut(&mut self.stored).extend(self.changed.lock().drain());
    }
}

/// Those of the copied pages that differ from what is stored.
struct Changed {
    copied: Copied,
    stored: Arc<Hashes>,
    found: Arc<Mutex<Hashes>>,
}

impl Source for Changed {
    fn runs(&self) -> io::Result<Runs> {
        let (mut found, mut runs) = (Hashes::new(), Runs::default());
        for (start, part) in self.copied.parts() {
            for (offset, page) in (start..).step_by(PAGE_BYTES).zip(part.chunks(PAGE_BYTES)) {
                let hash = xxh3_128(page);
                if self.stored.get(&offset) != Some(&hash) {
                    found.insert(offset, hash);
                    runs.push(offset..offset + PAGE);
                }
            }
        }
        *self.found.lock() = found;
        Ok(runs)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.copied.read_at(offset, into)
    }

    fn bytes_read(&self) -> u64 {
        self.copied.bytes_read()
    }
}
