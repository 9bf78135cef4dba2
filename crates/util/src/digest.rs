//! SHA-256 digests.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::io::{self, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

/// A SHA-256 or another hash of that size, written as 64 hex digits.
///
/// `==` takes constant time, so the digests of secrets can be compared with it.
#[derive(Clone, Copy, Debug, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of these bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Its first 8 bytes, by which nodes tell each other what they hold.
    pub fn prefix(&self) -> u64 {
        self.0[..8].iter().fold(0, |prefix, &byte| prefix << 8 | u64::from(byte))
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Digest {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// A writer that hashes and counts what passes through it.
pub struct Hashing<W> {
    out: W,
    hash: Sha256,
    len: u64,
}

impl<W> Hashing<W> {
    /// Passes everything on to `out`.
    pub fn new(out: W) -> Self {
        Self { out, hash: Sha256::new(), len: 0 }
    }

    /// The digest and the number of the bytes that were written.
    pub fn finish(self) -> (Digest, u64) {
        (Digest(self.hash.finalize().into()), self.len)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let taken = self.out.write(data)?;
        self.hash.update(&data[..taken]);
        self.len += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn a_digest_is_stored_as_64_hex_digits() {
        let json = serde_json::to_string(&Digest::of("abc")).unwrap();
        assert_eq!(json, format!("\"{ABC}\""));
        assert_eq!(serde_json::from_str::<Digest>(&json).unwrap(), Digest::of("abc"));
        assert_ne!(Digest::of("abc"), Digest::of("abd"));
        assert_eq!(Digest::of("abc").prefix(), 0xba78_16bf_8f01_cfea);
        assert!(ABC[2..].parse::<Digest>().is_err());
    }

    #[test]
    fn only_the_bytes_that_were_taken_are_hashed() {
        let mut room = [0; 3];
        let mut hashing = Hashing::new(&mut room[..]);
        assert_eq!(hashing.write(b"abcdef").unwrap(), 3);
        assert_eq!(hashing.finish(), (ABC.parse().unwrap(), 3));
    }
}
