//! One remote blob, read in chunks through the cache.
//!
//! A missing chunk is claimed by the first reader that wants it, and others wait for that fetch.
//! Neighbouring chunks go in one request, which grows while reads are sequential.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use ortet_overlaybd::{Error, ReadAt, to_usize};
use parking_lot::Mutex;

use super::Remote;
use super::open_chunks::Key;
use crate::bucket::retry;
use crate::error::{Fault, FetchError};
use crate::pointer::Pointer;
use crate::{Digest, parallel};

pub(super) const CHUNK: u64 = 256 << 10;
/// The most chunks in one request.
pub(super) const MAX_RUN: u64 = 16;
/// How many sequential readers are told apart.
const STREAMS: usize = 8;
/// The most chunks in one request for the tail. Every read waits for all of it, and several short
/// requests end sooner than a long one.
const MAX_TAIL_RUN: u64 = 4;
const PREFETCHES_AT_ONCE: usize = 16;
/// How long a guest waits for a store that is away, before it gets an I/O error.
const PATIENCE: Duration = Duration::from_secs(600);

pub(super) struct Blob {
    remote: Arc<Remote>,
    pointer: Pointer,
    /// What its chunks are cached under.
    name: Digest,
    /// Where the copy of a registry's blob may appear.
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fetching: HashMap<u64, Arc<Fetch>>,
    /// The chunks of the latest fetches that a read asked for.
    recent: VecDeque<Range<u64>>,
}

/// One request, for a run of chunks.
struct Fetch {
    chunks: Range<u64>,
    outcome: OnceLock<Result<Bytes, FetchError>>,
}

impl Blob {
    pub fn new(remote: Arc<Remote>, pointer: Pointer, path: PathBuf) -> Self {
        Self { remote, name: pointer.name(), pointer, path, state: Mutex::default() }
    }

    /// One attempt at reading a range.
    fn fetch(&self, range: Range<u64>) -> io::Result<Bytes> {
        match self.pointer.registry.as_ref().and_then(|_| File::open(&self.path).ok()) {
            Some(copy) => {
                let mut bytes = vec![0; to_usize(range.end - range.start)];
                copy.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
            }
            None => self.remote.fetch(&self.pointer, range),
        }
    }

    /// Fetches the header, and the tail with the indexes, in one round trip.
    pub fn prefetch_ends(&self) {
        let tail = (CHUNK / 2 + self.pointer.tail_len()).min(2 * MAX_RUN * CHUNK);
        let ends = [0..1, self.size().saturating_sub(tail)..self.size()];
        self.prefetch_in_runs(&ends, MAX_TAIL_RUN);
    }

    fn prefetch_in_runs(&self, ranges: &[Range<u64>], max_run: u64) {
        let room = to_usize(self.remote.cache.capacity() / CHUNK / 2);
        let wanted: BTreeSet<_> = ranges.iter().flat_map(|range| self.chunks(range)).collect();
        let mut runs: Vec<Range<u64>> = Vec::new();
        for chunk in wanted
            .into_iter()
            .filter(|&chunk| !self.remote.cache.contains(self.key(chunk)))
            .take(room)
        {
            match runs.last_mut() {
                Some(run) if run.end == chunk && chunk - run.start < max_run => run.end += 1,
                _ => runs.push(chunk..chunk + 1),
            }
        }
        // Each run is claimed only when its turn comes, so that a guest never waits behind the queue.
        let _ = parallel::try_map(&runs, PREFETCHES_AT_ONCE, |run| {
            run.clone().try_for_each(|chunk| {
                let Some(fetch) = self.claim(&mut self.state.lock(), chunk, run.end) else {
                    return Ok(());
                };
                self.run(&fetch);
                fetch.outcome.wait().as_ref().map(drop).map_err(drop)
            })
        });
    }

    fn key(&self, chunk: u64) -> Key {
        (self.name, chunk)
    }

    fn chunks(&self, range: &Range<u64>) -> Range<u64> {
        range.start / CHUNK..range.end.min(self.size()).div_ceil(CHUNK)
    }

    /// Claims the missing chunks from `first`, up to `end` at most. `None` if `first` is not missing.
    fn claim(&self, state: &mut State, first: u64, end: u64) -> Option<Arc<Fetch>> {
        let end = end.min(first + MAX_RUN).min(self.size().div_ceil(CHUNK));
        let missing = |chunk: &u64| {
            !state.fetching.contains_key(chunk) && !self.remote.cache.contains(self.key(*chunk))
        };
        let chunks = first..(first..end).take_while(missing).last()? + 1;
        let fetch = Arc::new(Fetch { chunks: chunks.clone(), outcome: OnceLock::new() });
        state.fetching.extend(chunks.map(|chunk| (chunk, fetch.clone())));
        Some(fetch)
    }

    /// Gets a run of chunks from peers, and each gap that they leave from the blob's own source.
    fn download(&self, chunks: Range<u64>) -> io::Result<Bytes> {
        let mut found = self.remote.ask_peers(&self.pointer, chunks.clone()).into_iter();
        let mut parts: Vec<(Range<u64>, Option<Bytes>)> = Vec::new();
        for chunk in chunks {
            match (found.next().flatten(), parts.last_mut()) {
                (None, Some((gap, None))) => gap.end += 1,
                (content, _) => parts.push((chunk..chunk + 1, content)),
            }
        }
        let gaps = parts.iter().filter(|(_, content)| content.is_none()).count();
        let parts = parallel::try_map(&parts, gaps, |(chunks, content)| {
            let range = chunks.start * CHUNK..(chunks.end * CHUNK).min(self.size());
            let fetch = || retry(PATIENCE, || self.fetch(range.clone()));
            content.clone().map_or_else(fetch, Ok)
        })?;
        Ok(if let [whole] = &parts[..] { whole.clone() } else { parts.concat().into() })
    }

    fn run(&self, fetch: &Fetch) {
        let outcome = self.download(fetch.chunks.clone());
        if let Ok(bytes) = &outcome {
            for (chunk, content) in fetch.chunks.clone().zip(bytes.chunks(to_usize(CHUNK))) {
                self.remote.cache.put(self.key(chunk), content);
            }
        }
        self.state.lock().fetching.retain(|chunk, _| !fetch.chunks.contains(chunk));
        let digest = self.pointer.digest;
        fetch.outcome.get_or_init(|| {
            outcome.map_err(|error| FetchError {
                fault: Fault::of_request(error.kind()),
                message: format!("cannot fetch blob {digest}: {error}"),
            })
        });
    }

    /// The fetch that brings `chunk`, for a read that ends before chunk `end`.
    /// `None` if the chunk has reached the cache meanwhile.
    fn demand(&self, chunk: u64, end: u64) -> Option<Arc<Fetch>> {
        let mut state = self.state.lock();
        if let Some(fetch) = state.fetching.get(&chunk) {
            return Some(fetch.clone());
        }
        let stream = state.recent.iter().position(|earlier| earlier.end == chunk);
        let ahead = stream
            .and_then(|index| state.recent.remove(index))
            .map_or(0, |run| 2 * (run.end - run.start));
        // What is read ahead must still be in the cache when it is wanted.
        let ahead = ahead.min(self.remote.cache.capacity() / CHUNK / 8);
        let fetch = self.claim(&mut state, chunk, end.max(chunk + ahead))?;
        state.recent.push_front(fetch.chunks.clone());
        state.recent.truncate(STREAMS);
        drop(state);
        self.run(&fetch);
        Some(fetch)
    }
}

impl ReadAt for Blob {
    fn size(&self) -> u64 {
        self.pointer.size
    }

    fn read_at(&self, mut offset: u64, mut buf: &mut [u8]) -> Result<(), Error> {
        let end = offset.saturating_add(buf.len() as u64);
        if end > self.size() {
            return Err(Error::Corrupt(format!("offset {end} is past its {} bytes", self.size())));
        }
        while offset < end {
            let chunk = offset / CHUNK;
            let mut len = to_usize(end.min((chunk + 1) * CHUNK) - offset);
            let hit = self.remote.cache.read(self.key(chunk), offset % CHUNK, &mut buf[..len]);
            if hit {
                self.remote.hits.fetch_add(1, Relaxed);
            } else {
                self.remote.reads.lock().misses += 1;
                let Some(fetch) = self.demand(chunk, end.div_ceil(CHUNK)) else { continue };
                let bytes = fetch.outcome.wait().clone().map_err(io::Error::other)?;
                let useful = &bytes[to_usize(offset - fetch.chunks.start * CHUNK)..];
                len = useful.len().min(buf.len());
                buf[..len].copy_from_slice(&useful[..len]);
            }
            (offset, buf) = (offset + len as u64, &mut buf[len..]);
        }
        Ok(())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.prefetch_in_runs(ranges, MAX_RUN);
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        tracing::warn!(
            "blob {} is damaged in {range:?}, which is fetched again",
            self.pointer.digest
        );
        self.remote.cache.forget(self.name, self.chunks(&range));
        true
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.remote.cache.close(self.name);
    }
}
