//! The listener's certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// A certificate or key that cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// The chain is missing or is not PEM.
    #[error("cannot read a PEM certificate from {0} (server.tls_certificate): {1}")]
    Certificate(PathBuf, pem::Error),
    /// The key is missing or is not PEM. The parser's own message could quote the key.
    #[error("cannot read an unencrypted PEM private key from {0} (server.tls_key): {1}")]
    Key(PathBuf, String),
    /// The two do not belong together, or use an unsupported algorithm.
    #[error("server.tls_certificate and server.tls_key cannot be used together: {0}")]
    Pair(#[from] rustls::Error),
}

/// One certificate answers for every name; whether a wildcard covers it is the client's to judge.
pub(super) fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, TlsError> {
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| TlsError::Certificate(chain.to_owned(), error))?;
    let private_key = PrivateKeyDer::from_pem_file(key).map_err(|error| {
        let cause = match error {
            pem::Error::Io(error) => error.to_string(),
            _ => "the file holds none".to_owned(),
        };
        TlsError::Key(key.to_owned(), cause)
    })?;
    let provider = Arc::new(crate::secret::tls_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, private_key)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
