//! Content addresses.

use std::fmt;
use std::io::{self, Write};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use super::ReferenceError;
use crate::archive::ArchiveError;

/// A SHA-256 digest, which is the only kind that registries use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(pub(crate) [u8; 32]);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub(crate) fn check(self, actual: Self) -> Result<(), ArchiveError> {
        if self != actual {
            let (expected, actual) = (self.to_string(), actual.to_string());
            return Err(ArchiveError::Digest { expected, actual });
        }
        Ok(())
    }
}

impl TryFrom<String> for Digest {
    type Error = ReferenceError;

    fn try_from(text: String) -> Result<Self, ReferenceError> {
        let mut bytes = [0; 32];
        match text.strip_prefix("sha256:").map(|digits| hex::decode_to_slice(digits, &mut bytes)) {
            Some(Ok(())) => Ok(Self(bytes)),
            _ => Err(ReferenceError::Digest(text.chars().take(140).collect())),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.hex())
    }
}

/// Hashes what is written through it.
pub(crate) struct Hashing<W> {
    output: W,
    hasher: Sha256,
}

impl<W: Write> Hashing<W> {
    pub(crate) fn new(output: W) -> Self {
        Self { output, hasher: Sha256::new() }
    }

    pub(crate) fn digest(self) -> Digest {
        Digest(self.hasher.finalize().into())
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.output.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
