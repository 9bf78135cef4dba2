//! Logins, and what registries ask of them.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use http::HeaderMap;
use http::header::WWW_AUTHENTICATE;
use reqwest::Url;

use super::RegistryError;
use crate::Credentials;

#[derive(Clone)]
pub(super) enum Login {
    Password(Credentials),
    /// An OAuth refresh token, which Docker calls an identity token.
    Refresh(String),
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
    patience: Duration,
) -> Result<Option<Login>, RegistryError> {
    let failed = |cause| RegistryError::Login { host: host.into(), path: path.into(), cause };
    let text = match tokio::fs::read_to_string(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|error| failed(error.to_string()))?,
    };
    let server = host.to_owned();
    let lookup = tokio::task::spawn_blocking(move || {
        let json = Some(text.trim_start_matches('\u{feff}').trim()).filter(|json| !json.is_empty());
        docker_credential::get_credential_from_reader(json.unwrap_or("{}").as_bytes(), &server)
    });
    let outcome = tokio::time::timeout(patience, lookup).await;
    let outcome = outcome.map_err(|_| failed("its credential helper did not answer".into()))?;
    match outcome.map_err(|error| failed(error.to_string()))? {
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Ok(Some(Login::Password(Credentials { username, password })))
        }
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Login::Refresh(token))),
        Err(Failure::NoCredentialConfigured) => Ok(None),
        // This is how a helper says that it has no login for the host.
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("not found") => Ok(None),
        Err(error) => Err(failed(error.to_string())),
    }
}
