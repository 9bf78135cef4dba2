//! The user's credentials for a registry, from Docker's config and its credential helpers.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use ortet_api::{RegistryImage, Secret};

use crate::output::note;

/// The name that `docker login` files Docker Hub under.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// `image`, with the credentials that `docker pull` would use for it.
pub fn for_image(image: String) -> Result<RegistryImage> {
    let home = || Some(Path::new(&env::var_os("HOME")?).join(".docker"));
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(home);
    let login = match folder.map(|folder| folder.join("config.json")).filter(|path| path.exists()) {
        Some(path) => fs::read_to_string(&path)
            .map_err(Into::into)
            .and_then(|config| find(&config, registry(&image)))
            .with_context(|| format!("cannot use {}", path.display()))?,
        None => None,
    };
    let (username, password) =
        login.map(|(username, password)| (username, Secret(password))).unzip();
    Ok(RegistryImage { image, username, password })
}

fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io" | "registry-1.docker.io", _)) | None => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        Some(_) => DOCKER_HUB,
    }
}

fn find(config: &str, registry: &str) -> Result<Option<(String, String)>> {
    let config = config.trim_start_matches('\u{feff}');
    if config.trim().is_empty() {
        return Ok(None);
    }
    let mut found = get_credential_from_reader(config.as_bytes(), registry);
    if registry == DOCKER_HUB && found == Err(CredentialRetrievalError::NoCredentialConfigured) {
        found = get_credential_from_reader(config.as_bytes(), "docker.io");
    }
    match found {
        Ok(DockerCredential::UsernamePassword(username, _)) if username.is_empty() => Ok(None),
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Ok(Some((username, password)))
        }
        // Docker's own convention for a token that stands in for a name and password.
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some(("<token>".into(), token))),
        Err(CredentialRetrievalError::NoCredentialConfigured) => Ok(None),
        Err(CredentialRetrievalError::HelperFailure { stdout, .. })
            if stdout.contains("not found") =>
        {
            Ok(None)
        }
        Err(
            error @ (CredentialRetrievalError::HelperFailure { .. }
            | CredentialRetrievalError::HelperCommunicationError),
        ) => {
            note(&format!("Going on without credentials for {registry}. {error}"));
            Ok(None)
        }
        Err(error) => bail!(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_only_to_their_own_registry() {
        let config = "\u{feff}{\"auths\": {\r\n\
            \"https://index.docker.io/v1/\": {\"auth\": \"aHViOmE6Yg==\"},\r\n\
            \"localhost:5000\": {\"username\": \"me\", \"password\": \"pw\"}}}";
        let login = |image| {
            find(config, registry(image))
                .unwrap()
                .map(|(user, password)| format!("{user} {password}"))
        };
        for hub in ["ubuntu:24.04", "library/ubuntu", "docker.io/library/ubuntu"] {
            assert_eq!(login(hub).as_deref(), Some("hub a:b"));
        }
        assert_eq!(login("localhost:5000/app").as_deref(), Some("me pw"));
        assert_eq!(login("localhost:5001/app"), None);
    }
}
