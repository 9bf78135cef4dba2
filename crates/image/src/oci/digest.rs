//! Content addresses, in the form in which registries and manifests write them.

use std::fmt;

use ortet_util::Digest;
use serde::Deserialize;

use crate::error::{ArchiveError, ReferenceError};

/// A [`Digest`] that is written as `sha256:<hex>`. Registries use no other algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct OciDigest(pub(crate) Digest);

impl OciDigest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(Digest::of(bytes))
    }

    /// Fails unless the content, whose digest is `actual`, is what this names.
    pub(crate) fn check(self, actual: Digest) -> Result<(), ArchiveError> {
        if self.0 != actual {
            let (expected, actual) = (self.to_string(), Self(actual).to_string());
            return Err(ArchiveError::Digest { expected, actual });
        }
        Ok(())
    }
}

impl TryFrom<String> for OciDigest {
    type Error = ReferenceError;

    fn try_from(text: String) -> Result<Self, ReferenceError> {
        let digest = text.strip_prefix("sha256:").and_then(|digits| digits.parse().ok());
        digest.map(Self).ok_or_else(|| ReferenceError::Digest(text.chars().take(140).collect()))
    }
}

impl fmt::Display for OciDigest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}
