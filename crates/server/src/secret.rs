//! Making, comparing and protecting secrets.

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

/// Bytes from the kernel's generator.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always gives random bytes");
    bytes
}

/// Whether two secrets are equal, in a time that depends on their lengths alone.
pub(crate) fn same(left: impl AsRef<[u8]>, right: impl AsRef<[u8]>) -> bool {
    left.as_ref().ct_eq(right.as_ref()).into()
}

/// A SHA-256 hash that compares in constant time.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, bytes.as_ref()).as_ref());
        Self(hash)
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        same(self.0, other.0)
    }
}

impl std::hash::Hash for Digest {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// The cryptography of every TLS connection.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
pub(crate) fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
