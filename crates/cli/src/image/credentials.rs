//! The user's credentials for a registry, from Docker's config and its credential helpers.

use std::path::Path;

use anyhow::{Context, Result};
use ortet_api::{RegistryImage, Secret};
use ortet_util::docker_login::{self, DOCKER_HUB};

use crate::output::note;

/// `image`, with the credentials that `docker pull` would use for it.
pub fn for_image(image: String) -> Result<RegistryImage> {
    let login = match docker_login::config_path() {
        Some(config) => find(&config, registry(&image))?,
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

fn find(config: &Path, registry: &str) -> Result<Option<(String, String)>> {
    match docker_login::find(config, registry) {
        Err(docker_login::Error::Helper(error)) => {
            note(&format!("Going on without credentials for {registry}. {error}"));
            Ok(None)
        }
        found => found.with_context(|| format!("cannot use {}", config.display())),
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
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let login = |image| {
            find(file.path(), registry(image))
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
