//! Logins, and what registries ask of them.

use std::path::Path;
use std::time::Duration;

use http::HeaderMap;
use http::header::WWW_AUTHENTICATE;
use ortet_util::docker_login::{self, TOKEN_USER};
use reqwest::Url;

use super::RegistryError;
use crate::Credentials;

#[derive(Clone)]
pub(super) enum Login {
    Password(Credentials),
    /// An OAuth refresh token, which Docker calls an identity token.
    Refresh(String),
}

impl From<Credentials> for Login {
    fn from(credentials: Credentials) -> Self {
        match credentials.username.as_str() {
            TOKEN_USER => Self::Refresh(credentials.password),
            _ => Self::Password(credentials),
        }
    }
}

/// What a registry wants after a 401.
pub(super) enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

impl Challenge {
    pub(super) fn find(headers: &HeaderMap) -> Option<Self> {
        let values = headers.get_all(WWW_AUTHENTICATE).iter();
        let lists =
            values.filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok());
        lists.flatten().find_map(|challenge| {
            let parameter = |name| {
                let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.to_unescaped())
            };
            match challenge.scheme.to_ascii_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => {
                    let realm = parameter("realm")?.parse().ok()?;
                    Some(Self::Bearer { realm, service: parameter("service") })
                }
                _ => None,
            }
        })
    }
}

/// The login for `host` in Docker's config at `path`, or in the helper that it names.
pub(super) async fn stored_login(
    path: &Path,
    host: &str,
    limit: Duration,
) -> Result<Option<Login>, RegistryError> {
    let failed = |cause| RegistryError::Login { host: host.into(), path: path.into(), cause };
    let (config, registry) = (path.to_owned(), host.to_owned());
    let lookup = ortet_util::blocking(move || docker_login::find(&config, &registry));
    let outcome = tokio::time::timeout(limit, lookup).await;
    let outcome = outcome.map_err(|_| failed("its credential helper did not answer".into()))?;
    let found = outcome.map_err(|error| failed(error.to_string()))?;
    let found = found.map_err(|error| failed(error.to_string()))?;
    Ok(found.map(|(username, password)| Credentials { username, password }.into()))
}
