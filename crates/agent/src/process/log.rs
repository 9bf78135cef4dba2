//! What a process has printed, on all its streams, in the order in which it was read.
//!
//! A byte's offset counts from the process's start and never changes. Old bytes are forgotten once
//! the log is full, but not those that an attached reader has yet to take. The process waits for its
//! fastest reader, the leader, as it would for a pipe. For slower ones the log only grows, until the
//! guest needs the memory back.

use std::collections::VecDeque;

/// The most that one event carries.
pub const MAX_CHUNK_BYTES: usize = 32 << 10;

/// What a chunk costs apart from its bytes.
const CHUNK_OVERHEAD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
    Pty,
}

struct Chunk {
    stream: Stream,
    start: u64,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn cost(&self) -> u64 {
        self.bytes.len() as u64 + CHUNK_OVERHEAD
    }
}

/// Consecutive bytes of one stream.
pub struct Piece<'a> {
    pub stream: Stream,
    pub offset: u64,
    pub bytes: &'a [u8],
    /// How many bytes just before these were forgotten before the reader got them.
    pub lost: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReaderId(u64);

struct Reader {
    id: ReaderId,
    position: u64,
}

#[derive(Default)]
pub struct Log {
    chunks: VecDeque<Chunk>,
    end: u64,
    cost: u64,
    /// The furthest that any reader has come.
    delivered: u64,
    readers: Vec<Reader>,
    last_reader: u64,
}

impl Log {
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Roughly the memory in use.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub fn append(&mut self, stream: Stream, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some(last)
                if last.stream == stream && last.bytes.len() + bytes.len() <= MAX_CHUNK_BYTES =>
            {
                last.bytes.extend(bytes)
            }
            last => {
                if let Some(last) = last {
                    last.bytes.shrink_to_fit();
                }
                self.chunks.push_back(Chunk { stream, start: self.end, bytes: bytes.into() });
                self.cost += CHUNK_OVERHEAD;
            }
        }
        self.end += bytes.len() as u64;
        self.cost += bytes.len() as u64;
    }

    /// Adds a reader at `offset`, or else where the readers before it stopped.
    pub fn attach(&mut self, offset: Option<u64>) -> ReaderId {
        self.last_reader += 1;
        let id = ReaderId(self.last_reader);
        self.readers.push(Reader { id, position: offset.unwrap_or(self.delivered) });
        id
    }

    pub fn detach(&mut self, id: ReaderId) {
        self.readers.retain(|reader| reader.id != id);
    }

    /// Whether there is output for a reader.
    pub fn has_more(&self, id: ReaderId) -> bool {
        self.readers.iter().any(|reader| reader.id == id && reader.position < self.end)
    }

    /// Moves a reader past its next piece, which is empty if all that it missed is forgotten.
    pub fn take(&mut self, id: ReaderId) -> Option<Piece<'_>> {
        let reader =
            self.readers.iter_mut().find(|reader| reader.id == id && reader.position < self.end)?;
        let from = reader.position;
        let piece = match self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= from))
        {
            Some(chunk) => {
                let offset = from.max(chunk.start);
                let bytes = &chunk.bytes[usize::try_from(offset - chunk.start).ok()?..];
                Piece { stream: chunk.stream, offset, bytes, lost: offset - from }
            }
            None => Piece {
                stream: Stream::Stdout,
                offset: self.end,
                bytes: &[],
                lost: self.end - from,
            },
        };
        reader.position = piece.offset + piece.bytes.len() as u64;
        self.delivered = self.delivered.max(reader.position);
        Some(piece)
    }

    fn positions(&self) -> impl Iterator<Item = u64> {
        self.readers.iter().map(|reader| reader.position)
    }

    /// Whether the leader is `window` bytes behind or more.
    pub fn must_wait(&self, window: u64) -> bool {
        self.positions().max().is_some_and(|leader| self.end - leader >= window)
    }

    /// Forgets old output down to a cost of `keep`, but none that a reader has yet to take.
    pub fn trim(&mut self, keep: u64) {
        self.forget(keep, self.positions().fold(self.end, u64::min));
    }

    /// Like [`Self::trim`], but keeps only the output that the fastest reader has yet to take.
    pub fn trim_to_fastest_reader(&mut self, keep: u64) {
        self.forget(keep, self.positions().max().unwrap_or(self.end));
    }

    /// Forgets, down to a cost of `keep`, output that has been delivered and that no reader awaits.
    pub fn forget_delivered(&mut self, keep: u64) {
        self.forget(keep, self.positions().fold(self.delivered, u64::min));
    }

    fn forget(&mut self, keep: u64, before: u64) {
        while let Some(chunk) = self
            .chunks
            .pop_front_if(|chunk| chunk.end() <= before && self.cost - chunk.cost() >= keep)
        {
            self.cost -= chunk.cost();
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CHUNK: u64 = MAX_CHUNK_BYTES as u64;

    fn fill(log: &mut Log, chunks: usize) {
        for _ in 0..chunks {
            log.append(Stream::Stdout, &[0; MAX_CHUNK_BYTES]);
        }
    }

    #[test]
    fn a_reader_without_an_offset_starts_where_the_last_one_stopped() {
        let mut log = Log::default();
        let first = log.attach(None);
        log.append(Stream::Stdout, b"seen");
        log.take(first);
        log.detach(first);
        log.append(Stream::Stdout, b"missed");
        let (second, replay) = (log.attach(None), log.attach(Some(2)));
        assert_eq!(log.take(second).unwrap().bytes, b"missed");
        assert_eq!(log.take(replay).unwrap().bytes, b"enmissed");
    }

    #[test]
    fn a_process_waits_for_its_reader_for_as_long_as_that_is_attached() {
        let mut log = Log::default();
        let reader = log.attach(None);
        fill(&mut log, 4);
        log.trim_to_fastest_reader(CHUNK);
        assert!(log.must_wait(CHUNK));
        assert_eq!(log.take(reader).unwrap().lost, 0);

        log.detach(reader);
        assert!(!log.must_wait(CHUNK));
    }

    #[test]
    fn a_slow_reader_holds_nobody_back_and_loses_output_only_when_memory_is_short() {
        let mut log = Log::default();
        let (slow, fast) = (log.attach(None), log.attach(None));
        fill(&mut log, 4);
        while log.take(fast).is_some() {}
        assert!(!log.must_wait(CHUNK));
        log.trim(CHUNK);
        assert_eq!(log.take(slow).unwrap().lost, 0);
        log.trim_to_fastest_reader(CHUNK);
        assert_eq!(log.take(slow).unwrap().lost, 2 * CHUNK);
    }

    #[test]
    fn output_that_nobody_has_had_outlasts_delivered_output() {
        let mut log = Log::default();
        fill(&mut log, 3);
        let reader = log.attach(None);
        log.take(reader);
        log.detach(reader);
        log.forget_delivered(0);
        let replay = log.attach(Some(0));
        assert_eq!(log.take(replay).unwrap().lost, CHUNK);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_byte_is_delivered_once_or_counted_as_lost(
            writes in prop::collection::vec((any::<bool>(), 1..20_000usize, any::<bool>()), 0..20),
            keep in 0..100_000u64,
        ) {
            let (mut log, mut printed, mut position) = (Log::default(), Vec::new(), 0);
            let last = writes.len();
            for (index, (to_stderr, length, read)) in (1u8..).zip(writes) {
                let stream = if to_stderr { Stream::Stderr } else { Stream::Stdout };
                log.append(stream, &vec![index; length]);
                printed.extend(std::iter::repeat_n((stream, index), length));
                log.trim(keep);
                if read || usize::from(index) == last {
                    let reader = log.attach(None);
                    while let Some(piece) = log.take(reader) {
                        prop_assert_eq!(piece.offset, position + piece.lost);
                        let expected = printed[usize::try_from(piece.offset).unwrap()..].iter().copied();
                        prop_assert!(piece.bytes.iter().map(|byte| (piece.stream, *byte)).eq(expected.take(piece.bytes.len())));
                        position = piece.offset + piece.bytes.len() as u64;
                    }
                    log.detach(reader);
                }
            }
            prop_assert_eq!(position, printed.len() as u64);
        }
    }
}
