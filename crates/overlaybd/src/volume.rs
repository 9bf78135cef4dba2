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
//!
//! A read allocates nothing, and takes the lock only near what the uppers hold.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::RwLock;
use uuid::Uuid;

use crate::error::{check_range, ensure_intact};
use crate::upper::remove_files;
use crate::written::Written;
use crate::{BLOCK, BLOCK_LEN, Error, Image, Result, Upper, to_usize};

/// An image with writable layers on top. It takes any range of bytes, from many threads.
pub struct Volume {
    size: u64,
    stem: PathBuf,
    state: RwLock<State>,
    /// `None` once it is discarded. This and `written` change only under the lock of `state`.
    base: ArcSwapOption<Image>,
    written: Written,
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
    cut: VecDeque<Arc<Upper>>,
    live: Option<Upper>,
}

/// The start of a read, with its length.
enum Piece {
    Read(usize),
    InBase(usize),
}

impl Volume {
    /// A volume of `size` bytes over `base`, whose uppers are `<stem>-<number>`. This touches no file.
    pub fn new(base: Arc<Image>, size: u64, stem: PathBuf) -> Self {
        let (state, written) = Default::default();
        Self { size, stem, state, base: Some(base).into(), written }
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
        volume.written.set(state.uppers().flat_map(Upper::ranges));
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
        self.base.load_full().unwrap_or_default()
    }

    /// Fills `buf` from `offset`.
    pub fn read(&self, mut offset: u64, mut buf: &mut [u8]) -> Result<()> {
        check_range(offset, buf.len() as u64, 1, self.size)?;
        let end = offset + buf.len() as u64;
        while offset < end && self.written.may_overlap(offset..end) {
            // The lock ends with this line. The base may be slow, and writes need not wait for it.
            let piece = self.state.read().read_first(offset, buf)?;
            let (Piece::Read(len) | Piece::InBase(len)) = piece;
            if matches!(piece, Piece::InBase(_)) {
                self.read_base(offset, &mut buf[..len])?;
            }
            (offset, buf) = (offset + len as u64, &mut buf[len..]);
        }
        self.read_base(offset, buf)
    }

    /// A base that was swapped in since the uppers were looked at has all that the old one had, or
    /// else later writes.
    fn read_base(&self, offset: u64, buf: &mut [u8]) -> Result<()> {
        match &*self.base.load() {
            None => Err(Error::Closed),
            Some(_) if buf.is_empty() => Ok(()),
            Some(base) => base.read(offset, buf),
        }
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
        self.written.add(offset..end);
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
        // Uppers hold whole blocks, so the first piece is all of it.
        if matches!(state.read_first(start, &mut block)?, Piece::InBase(_)) {
            self.read_base(start, &mut block)?;
        }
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
            None if self.base.load().is_none() => Err(Error::Closed),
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
        let _old = self.replace_base(&mut state, base);
        let sealed = state.cut.pop_front();
        state.absorbed += u64::from(sealed.is_some());
        // After the base, so that a read which passes the uppers by finds their data there.
        self.written.set(state.uppers().flat_map(Upper::ranges));
        drop(state);
        sealed.inspect(|upper| upper.remove());
    }

    /// Replaces the base by an image that reads the same.
    pub fn rebase(&self, base: Arc<Image>) {
        // Closing the old layers may free their space, which is too slow to do under the lock.
        let _old = self.replace_base(&mut self.state.write(), base);
    }

    fn replace_base(&self, _locked: &mut State, base: Arc<Image>) -> Option<Arc<Image>> {
        if self.base.load().is_some() { self.base.swap(Some(base)) } else { Some(base) }
    }

    /// Deletes the uppers and lets go of the base. All later reads and writes fail.
    pub fn discard(&self) {
        let mut state = self.state.write();
        let (_base, old) = (self.base.swap(None), std::mem::take(&mut *state));
        drop(state);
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

    /// Finds how much of `buf`, from its start, comes from one place. Reads that if it is an upper.
    fn read_first(&self, offset: u64, buf: &mut [u8]) -> Result<Piece> {
        let mut end = offset + buf.len() as u64;
        for upper in self.uppers() {
            match upper.first_within(offset, end) {
                Some(extent) if extent.start == offset => {
                    let len = to_usize(extent.len);
                    return upper.read(&extent, &mut buf[..len]).map(|()| Piece::Read(len));
                }
                Some(extent) => end = extent.start,
                None => {}
            }
        }
        Ok(Piece::InBase(to_usize(end - offset)))
    }
}

/// A range of the image, as indexes into a buffer that starts at `origin`.
fn relative(range: &Range<u64>, origin: u64) -> Range<usize> {
    to_usize(range.start - origin)..to_usize(range.end - origin)
}
