//! Reads the logins that `docker login` has stored, in its config file or in a credential helper.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};

/// The name that `docker login` stores Docker Hub's login under.
pub const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// By Docker's convention, a login with this user name has an identity token as its password.
pub const TOKEN_USER: &str = "<token>";

/// Why a login could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The config file could not be read.
    #[error(transparent)]
    File(io::Error),
    /// The config file is not valid.
    #[error(transparent)]
    Config(CredentialRetrievalError),
    /// The credential helper that the config names is missing, or has failed.
    #[error(transparent)]
    Helper(CredentialRetrievalError),
}

/// Where Docker keeps the current user's config.
pub fn config_path() -> Option<PathBuf> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    Some(folder.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

/// The user name and password for `registry`, which is `host[:port]` or [`DOCKER_HUB`].
/// This blocks for as long as a credential helper runs.
pub fn find(config: &Path, registry: &str) -> Result<Option<(String, String)>, Error> {
    use CredentialRetrievalError::{
        HelperCommunicationError, HelperFailure, NoCredentialConfigured,
    };
    let text = match fs::read_to_string(config) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(Error::File)?,
    };
    let json = text.trim_start_matches('\u{feff}').trim().as_bytes();
    if json.is_empty() {
        return Ok(None);
    }
    let mut found = get_credential_from_reader(json, registry);
    if registry == DOCKER_HUB && found == Err(NoCredentialConfigured) {
        found = get_credential_from_reader(json, "docker.io");
    }
    match found {
        Ok(DockerCredential::UsernamePassword(user, _)) if user.is_empty() => Ok(None),
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Some((user, password))),
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some((TOKEN_USER.into(), token))),
        Err(NoCredentialConfigured) => Ok(None),
        // The helpers' protocol has no code for "no such login", only these words on stdout.
        Err(HelperFailure { stdout, .. }) if stdout.contains("not found") => Ok(None),
        Err(error @ (HelperFailure { .. } | HelperCommunicationError)) => Err(Error::Helper(error)),
        Err(error) => Err(Error::Config(error)),
    }
}
