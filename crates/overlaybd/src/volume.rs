//! A writable disk.
//!
//! ```text
//!   live upper     takes all writes; made by the first of them
//!       │ cut()                       instant
//!   cut uppers     no longer change; oldest first
//!       │ Upper::seal(), absorb()     while the disk is in use
//!   base image     sealed layers
//! ```
//!
//! A change has been handed to the operating system, index and all, by the time it returns. So
//! another process can [reopen](Volume::reopen) the volume if this one dies.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use uuid::Uuid;

use crate::error::{check_range, ensure_intact};
use crate::upper::remove_files;
use crate::{BLOCK, BLOCK_LEN, Error, Image, Result, Upper, to_usize};

/// An image with writable layers on top. It takes any range of bytes, from many threads.
pub struct Volume {
    size: u64,
    stem: PathBuf,
    state: RwLock<State>,
}

/// How many of a volume's uppers, which are numbered from 0, have been cut and absorbed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Uppers that no longer change, the absorbed ones included.
    pub cut: u64,
    /// Uppers that are part of the base.
    pub absorbed: u64,
}

#[derive(Default)]
struct State {
    absorbed: u64,
    base: Arc<Image>,
    cut: VecDeque<Arc<Upper>>,
    live: Option<Upper>,
    closed: bool,
}

impl Volume {
    /// A volume of `size` bytes over `base`, whose uppers are `<stem>-<number>`. This touches no file.
    pub fn new(base: Arc<Image>, size: u64, stem: PathBuf) -> Self {
        Self { size, stem, state: RwLock::new(State { base, ..State::default() }) }
    }

    /// Takes up the uppers of a volume that had come at least as far as `progress`, which `base`
    /// must match. This reads all their data.
    pub fn reopen(base: Arc<Image>, size: u64, stem: PathBuf, progress: Progress) -> Result<Self> {
        let Progress { cut, absorbed } = progress;
        let volume = Self::new(base, size, stem);
        let mut state = volume.state.write();
        state.absorbed = absorbed;
        absorbed.checked_sub(1).inspect(|&last| remove_files(&volume.upper_path(last)));
        for number in absorbed.. {
            let Some(upper) = Upper::open_if_made(&volume.upper_path(number))? else {
                ensure_intact!(number >= cut, "upper {number} is missing");
                break;
            };
            let earlier = state.live.replace(upper);
            state.cut.extend(earlier.map(Arc::new));
            if number < cut {
                state.cut_live();
            }
        }
        drop(state);
        Ok(volume)
    }

    fn upper_path(&self, number: u64) -> PathBuf {
        let mut path = self.stem.clone().into_os_string();
        path.push(format!("-{number}"));
        path.into()
    }

    /// What [`Volume::reopen`] needs to know.
    pub fn progress(&self) -> Progress {
        self.state.read().progress()
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The size of the blocks that its uppers store.
    pub fn unsealed_bytes(&self) -> u64 {
        self.state.read().uppers().map(Upper::stored_bytes).sum()
    }

    /// The sealed layers.
    pub fn base(&self) -> Arc<Image> {
        self.state.read().base.clone()
    }

    /// Fills `buf` from `offset`.
    pub fn read(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        check_range(offset, buf.len() as u64, 1, self.size)?;
        let state = self.state.read();
        let gaps = state.read_uppers(offset, buf)?;
        let base = state.base.clone();
        // The base may be slow, and writes need not wait for it.
        drop(state);
        read_gaps(&base, gaps, offset, buf)
    }

    /// Writes `data` at `offset`. A failure affects that range alone.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.change(offset, data.len() as u64, Some(data))
    }

    /// Makes a range read as zeros, and frees the space that it took in the live upper.
    pub fn zero(&self, offset: u64, len: u64) -> Result<()> {
        self.change(offset, len, None)
    }

    fn change(&self, offset: u64, len: u64, data: Option<&[u8]>) -> Result<()> {
        check_range(offset, len, 1, self.size)?;
        let end = offset + len;
        let first = offset.next_multiple_of(BLOCK).min(end);
        let last = (end - end % BLOCK).max(first);
        for partial in [offset..first, last..end].into_iter().filter(|range| !range.is_empty()) {
            // Copying up must not wait for a network under the lock.
            let start = partial.start - partial.start % BLOCK;
            let base = self.base();
            if base.is_remote() {
                base.prefetch(std::slice::from_ref(&(start..start + BLOCK)));
            }
        }
        let mut state = self.state.write();
        for range in [offset..first, first..last, last..end] {
            if range.is_empty() {
                continue;
            }
            let len = range.end - range.start;
            let part = data.map(|data| &data[relative(&range, offset)]);
            match part {
                _ if len < BLOCK => self.patch(&mut state, range, part)?,
                Some(blocks) => self.live(&mut state)?.write(range.start, blocks)?,
                None => self.live(&mut state)?.zero(range.start, len),
            }
        }
        state.live.as_mut().map_or(Ok(()), Upper::flush)
    }

    /// Changes part of one block, by copying the rest of it up.
    fn patch(&self, state: &mut State, range: Range<u64>, data: Option<&[u8]>) -> Result<()> {
        let start = range.start - range.start % BLOCK;
        let mut block = [0; BLOCK_LEN];
        let gaps = state.read_uppers(start, &mut block)?;
        read_gaps(&state.base, gaps, start, &mut block)?;
        let part = &mut block[relative(&range, start)];
        match data {
            Some(data) => part.copy_from_slice(data),
            None => part.fill(0),
        }
        self.live(state)?.write(start, &block)
    }

    fn live<'a>(&self, state: &'a mut State) -> Result<&'a mut Upper> {
        let number = state.progress().cut;
        match &mut state.live {
            Some(upper) => Ok(upper),
            None if state.closed => Err(Error::Closed),
            none => {
                let path = self.upper_path(number);
                Ok(none.insert(Upper::create(&path, Uuid::new_v4(), self.size)?))
            }
        }
    }

    /// Sends later writes to a fresh upper. It does no I/O, and nothing if nothing was written.
    pub fn cut(&self) {
        self.state.write().cut_live();
    }

    /// The oldest upper that was cut, which is the next to seal.
    pub fn oldest_cut(&self) -> Option<Arc<Upper>> {
        self.state.read().cut.front().cloned()
    }

    /// Replaces the base and the oldest cut upper by an image that reads as the two did,
    /// and deletes what is left of that upper's files.
    pub fn absorb(&self, base: Arc<Image>) {
        let mut state = self.state.write();
        let _old = std::mem::replace(&mut state.base, base);
        let sealed = state.cut.pop_front();
        state.absorbed += u64::from(sealed.is_some());
        drop(state);
        sealed.inspect(|upper| upper.remove());
    }

    /// Replaces the base by an image that reads the same.
    pub fn rebase(&self, base: Arc<Image>) {
        // Closing the old layers may free their space, which is too slow to do under the lock.
        let _old = std::mem::replace(&mut self.state.write().base, base);
    }

    /// Deletes the uppers and lets go of the base. All later reads and writes fail.
    pub fn discard(&self) {
        let closed = State { closed: true, ..State::default() };
        let old = std::mem::replace(&mut *self.state.write(), closed);
        old.uppers().for_each(Upper::remove);
    }
}

impl State {
    fn progress(&self) -> Progress {
        Progress { cut: self.absorbed + self.cut.len() as u64, absorbed: self.absorbed }
    }

    fn cut_live(&mut self) {
        let written = self.live.take_if(|upper| !upper.is_empty());
        self.cut.extend(written.map(Arc::new));
    }

    /// Newest first.
    fn uppers(&self) -> impl Iterator<Item = &Upper> {
        self.live.iter().chain(self.cut.iter().rev().map(Arc::as_ref))
    }

    /// Reads what the uppers hold, and gives the ranges that are left for the base.
    fn read_uppers(&self, offset: u64, buf: &mut [u8]) -> Result<Vec<Range<u64>>> {
        if self.closed {
            return Err(Error::Closed);
        }
        let whole = offset..offset + buf.len() as u64;
        let mut gaps = vec![whole];
        for upper in self.uppers() {
            for gap in std::mem::take(&mut gaps) {
                upper.read(gap.start, &mut buf[relative(&gap, offset)], &mut gaps)?;
            }
        }
        Ok(gaps)
    }
}

fn read_gaps(base: &Image, gaps: Vec<Range<u64>>, offset: u64, buf: &mut [u8]) -> Result<()> {
    gaps.iter().try_for_each(|gap| base.read(gap.start, &mut buf[relative(gap, offset)]))
}

/// A range of the image, as indexes into a buffer that starts at `origin`.
fn relative(range: &Range<u64>, origin: u64) -> Range<usize> {
    to_usize(range.start - origin)..to_usize(range.end - origin)
}
