//! The `[server]` table.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use http::uri::Authority;
use serde::Deserialize;

/// Where the server listens, what it calls itself, and how much it takes from a client.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address of both the API and the proxy. A gateway defaults to port 8080.
    pub listen: SocketAddr,
    /// The domain in sandboxes' host names, `PORT-ID.DOMAIN`. Include the port unless it is the
    /// scheme's default.
    ///
    /// If it is unset, a client that connects through a loopback name gets `localhost:<port>`, and
    /// other clients use their own `E2B_DOMAIN`.
    pub domain: Option<String>,
    /// The start of the upload URLs that clients are given. Set it behind a proxy that terminates
    /// TLS.
    ///
    /// Default: from the request's `Host` header.
    pub public_url: Option<String>,
    /// A PEM certificate chain. Set it together with `tls_key` to turn TLS on.
    pub tls_certificate: Option<PathBuf>,
    /// The certificate's private key, in PEM.
    pub tls_key: Option<PathBuf>,
    /// Whether the server may listen beyond loopback without TLS.
    pub allow_plain_http: bool,
    /// The most client connections that may be open. Further ones are closed at once.
    pub max_connections: NonZeroU32,
    /// The largest JSON body of an API request, in KiB.
    pub max_body_kib: NonZeroUsize,
    /// How long the server waits for a slow client.
    ///
    /// It limits a TLS handshake, a request's headers, a JSON body, a silence during an upload, and
    /// the time for which a client may stop reading an API response.
    pub stall_timeout_seconds: NonZeroU64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8000).into(),
            domain: None,
            public_url: None,
            tls_certificate: None,
            tls_key: None,
            allow_plain_http: false,
            max_connections: const { NonZeroU32::new(32_768).unwrap() },
            max_body_kib: const { NonZeroUsize::new(4096).unwrap() },
            stall_timeout_seconds: const { NonZeroU64::new(15).unwrap() },
        }
    }
}

/// A `[server]` table that cannot work.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// `domain` is not a bare host name.
    #[error("server.domain is {0:?}; give a host name such as \"sandboxes.example.com:8443\"")]
    Domain(String),
    /// `public_url` is not an absolute HTTP URL.
    #[error("server.public_url is {0:?}; give a URL such as \"https://api.example.com\"")]
    PublicUrl(String),
    /// Only one of the two TLS files is named.
    #[error("server.tls_certificate and server.tls_key must be set together")]
    HalfTls,
}

impl Config {
    /// Checks what the types cannot.
    pub fn validate(&self) -> Result<(), ConfigError> {
        if let Some(domain) = &self.domain
            && (domain.contains(['*', '@']) || domain.parse::<Authority>().is_err())
        {
            return Err(ConfigError::Domain(domain.clone()));
        }
        if let Some(url) = &self.public_url
            && !url.parse::<Uri>().is_ok_and(|uri| {
                matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
            })
        {
            return Err(ConfigError::PublicUrl(url.clone()));
        }
        if self.tls_certificate.is_some() != self.tls_key.is_some() {
            return Err(ConfigError::HalfTls);
        }
        Ok(())
    }

    /// `https` or `http`.
    pub fn scheme(&self) -> &'static str {
        if self.tls_key.is_some() { "https" } else { "http" }
    }

    pub(crate) fn stall_timeout(&self) -> Duration {
        Duration::from_secs(self.stall_timeout_seconds.get())
    }

    pub(crate) fn max_body_bytes(&self) -> usize {
        self.max_body_kib.get().saturating_mul(1024)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(config: serde_json::Value) -> Option<String> {
        let config: Config = serde_json::from_value(config).unwrap();
        config.validate().err().map(|error| error.to_string())
    }

    #[test]
    fn a_setting_that_cannot_work_is_refused_by_name() {
        for (key, value) in [
            ("domain", "https://example.test"),
            ("domain", "*.example.test"),
            ("public_url", "example.test"),
            ("tls_key", "key.pem"),
        ] {
            assert!(refusal(serde_json::json!({ key: value })).unwrap().contains(key));
        }
        let good = serde_json::json!({"domain": "a.test:8443", "public_url": "https://a.test/x"});
        assert_eq!(refusal(good), None);
    }
}
