//! Keeps the two ends of a stream of output, at a cost that does not follow its length.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::Output;
use crate::mask::{MARGIN, Masks};

/// How much is shown of each end.
pub(crate) const END_BYTES: usize = 4096;
const KEPT_BYTES: usize = END_BYTES + MARGIN;
/// Enough base64 for that, in whole groups, even if the last is padded.
const KEPT_LETTERS: usize = (KEPT_BYTES.div_ceil(3) + 1) * 4;

#[derive(Default)]
pub(crate) struct Ends {
    bytes: u64,
    head: Vec<u8>,
    /// The end of the last long piece, still in base64, since the next may well replace it.
    last_long: Vec<u8>,
    /// What follows that or else the head, or at least the last [`KEPT_BYTES`] of it.
    tail: Vec<u8>,
}

/// How many bytes this base64 stands for.
pub(crate) fn decoded_length(base64: &[u8]) -> u64 {
    let padding = base64.iter().rev().take(2).take_while(|letter| **letter == b'=').count();
    ((base64.len() - padding) * 3 / 4) as u64
}

impl Ends {
    /// Takes the next piece, without its first `skipped` bytes. Only what may be shown is decoded.
    pub(crate) fn push(&mut self, base64: &[u8], mut skipped: usize) {
        if self.head.len() == KEPT_BYTES && skipped == 0 && base64.len() > KEPT_LETTERS {
            base64[(base64.len() - KEPT_LETTERS) / 4 * 4..].clone_into(&mut self.last_long);
            self.tail.clear();
            self.bytes += decoded_length(base64);
            return;
        }
        let bytes = BASE64_STANDARD.decode(base64).unwrap_or_default();
        skipped = skipped.min(bytes.len());
        let room = (KEPT_BYTES - self.head.len()).min(bytes.len() - skipped);
        let (head, tail) = bytes[skipped..].split_at(room);
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        if self.tail.len() > 4 * KEPT_BYTES {
            self.tail.drain(..self.tail.len() - 2 * KEPT_BYTES);
        }
        self.bytes += (bytes.len() - skipped) as u64;
    }

    /// Unless the stream `has_ended`, its last line may be half of a value, and is held back. That
    /// is so whatever the line says, or a client could learn a secret by having guesses printed.
    pub(crate) fn output(&self, masks: Masks<'_>, has_ended: bool) -> Option<Output> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let end = |bytes: &[u8]| {
            let unfinished = bytes.iter().rev().take(MARGIN).take_while(|byte| **byte != b'\n');
            bytes.len() - if has_ended || masks.is_empty() { 0 } else { unfinished.count() }
        };
        let Self { bytes, head, last_long, tail } = self;
        if *bytes <= 2 * KEPT_BYTES as u64 {
            let whole = [&head[..], tail].concat();
            let head = text(&masks.covered(&whole)[..end(&whole)]);
            return (*bytes > 0).then_some(Output { bytes: *bytes, head, ..Output::default() });
        }
        let tail = [&BASE64_STANDARD.decode(last_long).unwrap_or_default()[..], tail].concat();
        let tail = &tail[tail.len().saturating_sub(KEPT_BYTES)..];
        Some(Output {
            bytes: *bytes,
            head: text(&masks.covered(head)[..END_BYTES]),
            omitted_bytes: bytes - 2 * END_BYTES as u64,
            tail: text(masks.covered(tail).get(MARGIN..end(tail)).unwrap_or_default()),
        })
    }
}
