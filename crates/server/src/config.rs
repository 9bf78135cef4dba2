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
    /// The one address that serves both the API and the proxy.
    pub listen: SocketAddr,
    /// What follows `PORT-ID.` in a sandbox's host names, with a port unless it is the default.
    pub domain: Option<String>,
    /// The URL that clients reach this server at, if their `Host` header does not say.
    pub public_url: Option<String>,
    /// A PEM certificate chain. With `tls_key`, it turns TLS on.
    pub tls_certificate: Option<PathBuf>,
    /// The certificate's PEM private key.
    pub tls_key: Option<PathBuf>,
    /// Whether it may listen beyond loopback without TLS.
    pub allow_plain_http: bool,
    /// Open client connections; further ones are closed at once.
    pub max_connections: NonZeroU32,
    /// The size of an API request's JSON body.
    pub max_body_kib: NonZeroUsize,
    /// How long a client may take over a handshake, a request's head or a JSON body, and how long
    /// an upload may fall silent.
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
