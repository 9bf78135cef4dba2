//! Making, comparing and protecting secrets.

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

/// The cryptography of every TLS connection.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
pub(crate) fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
