//! Covers known values with `*`, byte for byte.
//!
//! A text is cut only after it has been masked with [`MARGIN`] bytes beyond the cut. Long values are
//! searched for in pieces no longer than that, so a cut never leaves a part of one showing.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use memchr::memmem;
use parking_lot::RwLock;

use crate::Entry;

pub(crate) const MARGIN: usize = 128;

/// A shorter value, such as `1` or `true`, would be found all over a history.
const SHORTEST_VARIABLE: usize = 6;
/// The same for one line of a value, which a program may print by itself.
const SHORTEST_LINE: usize = 16;
/// More than a sandbox's variables and a command's can have. Beyond it the oldest values make way.
const MAX_BYTES: usize = 4 << 20;

/// Variables that never hold a secret, and whose values are in ordinary paths and output.
const PUBLIC: &[&str] = &[
    "COLORTERM",
    "DEBIAN_FRONTEND",
    "HOME",
    "HOSTNAME",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LOGNAME",
    "OLDPWD",
    "PATH",
    "PWD",
    "PYTHONPATH",
    "SHELL",
    "TERM",
    "TMPDIR",
    "TZ",
    "USER",
    "VIRTUAL_ENV",
];

/// Values to keep out of a history.
#[derive(Clone, Default)]
pub struct Mask {
    /// Oldest first.
    pieces: VecDeque<Arc<[u8]>>,
    known: HashSet<Arc<[u8]>>,
    bytes: usize,
}

/// A mask that gets more values while it is in use.
pub type SharedMask = Arc<RwLock<Mask>>;

impl Mask {
    /// Adds a value, however short.
    pub fn add(&mut self, value: &str) {
        let lines = value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        for text in [value].into_iter().chain(lines).map(str::as_bytes) {
            let last = &text[text.len().saturating_sub(MARGIN)..];
            for piece in text.as_chunks::<MARGIN>().0.iter().map(|it| &it[..]).chain([last]) {
                if !piece.is_empty() && !self.known.contains(piece) {
                    let piece = Arc::<[u8]>::from(piece);
                    self.bytes += piece.len() + MARGIN;
                    self.known.insert(piece.clone());
                    self.pieces.push_back(piece);
                }
            }
        }
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.pieces.pop_front()
        {
            self.bytes -= oldest.len() + MARGIN;
            self.known.remove(&oldest);
        }
    }

    /// Adds the values of those variables that could be secret.
    pub fn add_variables<'a>(&mut self, all: impl IntoIterator<Item = (&'a String, &'a String)>) {
        for (name, value) in all {
            if value.len() >= SHORTEST_VARIABLE && !PUBLIC.contains(&name.as_str()) {
                self.add(value);
            }
        }
    }

    /// Covers the values in an entry's texts.
    pub fn cover_entry(&self, entry: &mut Entry) {
        Masks(&[self]).cover_entry(entry);
    }
}

/// Several masks, used as one.
#[derive(Clone, Copy)]
pub(crate) struct Masks<'a>(pub &'a [&'a Mask]);

impl Masks<'_> {
    pub(crate) fn is_empty(self) -> bool {
        self.0.iter().all(|mask| mask.pieces.is_empty())
    }

    pub(crate) fn covered(self, text: &[u8]) -> Vec<u8> {
        let mut covered = text.to_vec();
        let pieces = self.0.iter().flat_map(|mask| &mask.pieces);
        for piece in pieces.filter(|piece| piece.len() <= text.len()) {
            // The search is in the original, and goes on at the next byte, since values may overlap.
            let (finder, mut from) = (memmem::Finder::new(&piece[..]), 0);
            while let Some(at) = finder.find(&text[from..]).map(|at| from + at) {
                covered[at..at + piece.len()].fill(b'*');
                from = at + 1;
            }
        }
        covered
    }

    /// The first `bytes` of a text, and an ellipsis if it has more.
    pub(crate) fn clipped(self, text: &str, bytes: usize) -> String {
        let mut covered = self.covered(&text.as_bytes()[..text.len().min(bytes + MARGIN)]);
        covered.truncate(text.floor_char_boundary(bytes));
        String::from_utf8_lossy(&covered).into_owned() + if text.len() > bytes { "…" } else { "" }
    }

    /// The same for arguments, which together may have `bytes`.
    pub(crate) fn clipped_all(self, texts: &[String], mut bytes: usize) -> Vec<String> {
        let mut kept = Vec::new();
        for text in texts {
            kept.push(self.clipped(text, bytes));
            // An empty argument takes room too.
            match bytes.checked_sub(text.len() + 3) {
                Some(left) => bytes = left,
                None if text.len() <= bytes && kept.len() < texts.len() => {
                    kept.push("…".into());
                    break;
                }
                None => break,
            }
        }
        kept
    }

    pub(crate) fn cover_entry(self, entry: &mut Entry) {
        if !self.is_empty() {
            entry.texts().into_iter().for_each(|text| *text = self.clipped(text, text.len()));
        }
    }
}
