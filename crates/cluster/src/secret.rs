//! What all components of a cluster know, and nobody else.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;

use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use crate::{Config, ConfigError};

const BYTES: RangeInclusive<usize> = 32..=4096;

/// The cluster's secret. It never crosses the network: each use has a proof of its own.
#[derive(Clone)]
pub struct Secret(hmac::Key);

impl Secret {
    /// Reads `ORTET_CLUSTER_SECRET`, or else `cluster.secret_file`.
    pub fn load(config: &Config) -> Result<Self, ConfigError> {
        let variable = std::env::var("ORTET_CLUSTER_SECRET").ok().filter(|text| !text.is_empty());
        if let Some(text) = variable {
            return Self::new(text.as_bytes());
        }
        let missing = "a cluster needs a secret: set cluster.secret_file or ORTET_CLUSTER_SECRET";
        let path =
            config.secret_file.as_ref().ok_or_else(|| ConfigError::Invalid(missing.into()))?;
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(2 * *BYTES.end() as u64).read_to_end(&mut bytes))
            .map_err(|cause| ConfigError::Unreadable { path: path.clone(), cause })?;
        Self::new(&bytes)
    }

    /// Space around `text` is not part of it.
    pub fn new(text: &[u8]) -> Result<Self, ConfigError> {
        let text = text.trim_ascii();
        if !BYTES.contains(&text.len()) {
            return Err(ConfigError::Invalid(format!(
                "the cluster's secret must have {} to {} bytes; `openssl rand -hex 32` makes one",
                BYTES.start(),
                BYTES.end()
            )));
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, text)))
    }

    /// Shows that a holder of the secret says `claim`.
    pub fn proof(&self, claim: &str) -> String {
        hex::encode(hmac::sign(&self.0, claim.as_bytes()))
    }

    /// Whether `given` is the proof of `claim`.
    pub fn confirms(&self, claim: &str, given: &[u8]) -> bool {
        self.proof(claim).as_bytes().ct_eq(given).into()
    }
}

/// A hash that is the same in every process and release.
pub fn short_hash(bytes: impl AsRef<[u8]>) -> u64 {
    let hash = digest::digest(&digest::SHA256, bytes.as_ref());
    u64::from_le_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}
