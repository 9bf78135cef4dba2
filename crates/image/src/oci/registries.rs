//! Which hosts may be asked for an image, in which order, and how they are reached.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use ortet_net::ClosedRanges;
use ortet_util::docker_login;
use reqwest::Url;

use super::auth::{Login, stored_login};
use super::reference::{DOCKER_HUB, canonical};
use super::transport::{Transport, is_loopback};
use super::{Image, Reference, Session};
use crate::error::{Error, RegistryError, Result};
use crate::{Config, Credentials};

/// The only team that may use the logins of the node's own Docker config, or name any private address.
const ADMIN_TEAM: &str = "admin";

pub(crate) struct Registries {
    allowed: Option<Vec<String>>,
    insecure: Vec<String>,
    private: Vec<String>,
    mirrors: BTreeMap<String, Vec<Url>>,
    mirror_fallback: bool,
    docker_config: Option<PathBuf>,
    transport: Arc<Transport>,
    /// For a registry that a team has named, and the operator has not.
    guarded: Arc<Transport>,
    /// Whether sandboxes can reach anything outside.
    egress: bool,
}

impl Registries {
    pub(crate) fn new(config: &Config) -> Result<Self, RegistryError> {
        let names = |list: &Vec<String>| list.iter().map(|name| canonical(name)).collect();
        let stall = Duration::from_secs(config.stall_timeout_seconds);
        let boundary = ClosedRanges::new(&config.network);
        let boundary = boundary.map_err(|error| RegistryError::Client(error.to_string()))?;
        let mut registries = Self {
            allowed: config.allowed_registries.as_ref().map(names),
            insecure: names(&config.insecure_registries),
            private: names(&config.private_registries),
            mirrors: BTreeMap::new(),
            mirror_fallback: config.mirror_fallback,
            docker_config: config.docker_config.clone().or_else(docker_login::config_path),
            transport: Transport::new(stall, None),
            guarded: Transport::new(stall, Some(boundary)),
            egress: config.network.egress,
        };
        for (registry, mirrors) in &config.mirrors {
            let urls = mirrors.iter().map(|mirror| registries.url(mirror));
            let urls = urls.collect::<Result<_, _>>()?;
            registries.mirrors.insert(canonical(registry), urls);
        }
        Ok(registries)
    }

    /// Asks the image's mirrors and then its registry. `warn` hears of each that is passed over.
    pub(crate) async fn resolve(
        &self,
        reference: &Reference,
        credentials: Option<&Credentials>,
        team: &str,
        warn: impl Fn(&str),
    ) -> Result<Image> {
        let registry = &reference.registry;
        self.check_allowed(registry)?;
        let ask = |session| async move { Arc::<Session>::new(session).resolve(reference).await };
        let mirrors = self.mirrors.get(registry).map_or(&[][..], Vec::as_slice);
        for (index, mirror) in mirrors.iter().enumerate() {
            // The request's login is for the registry, and no mirror is to see it.
            let session = self.session(mirror, mirror.authority(), reference, None, team);
            match session.and_then(ask).await {
                Err(error) if self.mirror_fallback || index + 1 < mirrors.len() => {
                    warn(&format!("Passing over a mirror: {error}"));
                }
                outcome => return outcome,
            }
        }
        let (host, login_key) = host_and_login_key(registry);
        let url = self.url(host)?;
        let mut session = self.session(&url, login_key, reference, credentials, team).await?;
        let mut listed =
            self.private.iter().chain(&self.insecure).chain(self.allowed.iter().flatten());
        if team != ADMIN_TEAM && !listed.any(|listed| listed == registry) {
            session.transport = self.guarded.clone();
        }
        ask(session).await
    }

    /// A session that may write to the image's own registry.
    pub(crate) async fn for_push(
        &self,
        reference: &Reference,
        credentials: Option<&Credentials>,
        team: &str,
    ) -> Result<Session> {
        self.check_allowed(&reference.registry)?;
        let (host, login_key) = host_and_login_key(&reference.registry);
        let mut session =
            self.session(&self.url(host)?, login_key, reference, credentials, team).await?;
        session.actions = "pull,push";
        Ok(session)
    }

    pub(super) fn transport_for_files(&self, team: &str) -> Result<&Transport> {
        match team {
            ADMIN_TEAM => Ok(&self.transport),
            _ if self.egress => Ok(&self.guarded),
            _ => Err(Error::Invalid(
                "builds cannot fetch URLs here (the node's network.egress)".into(),
            )),
        }
    }

    fn check_allowed(&self, registry: &String) -> Result<(), RegistryError> {
        match &self.allowed {
            Some(allowed) if !allowed.contains(registry) => {
                Err(RegistryError::NotAllowed(registry.clone()))
            }
            _ => Ok(()),
        }
    }

    async fn session(
        &self,
        root: &Url,
        login_key: &str,
        reference: &Reference,
        credentials: Option<&Credentials>,
        team: &str,
    ) -> Result<Session> {
        let login = match (credentials, &self.docker_config) {
            (Some(credentials), _) => Some(Login::from(credentials.clone())),
            (None, Some(path)) if team == ADMIN_TEAM => {
                stored_login(path, login_key, self.transport.stall).await?
            }
            (None, _) => None,
        };
        Ok(Session::new(self.transport.clone(), root, &reference.repository, login))
    }

    fn url(&self, place: &str) -> Result<Url, RegistryError> {
        let parse = |text: &str| {
            let url = Url::parse(text).ok().filter(|url| url.username().is_empty());
            let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| RegistryError::Mirror(place.into()))
        };
        if place.contains("://") {
            return parse(place);
        }
        let plain = parse(&format!("http://{place}"))?;
        let host = canonical(place.split('/').next().unwrap_or_default());
        if is_loopback(&plain) || self.insecure.contains(&host) {
            return Ok(plain);
        }
        parse(&format!("https://{place}"))
    }
}

fn host_and_login_key(registry: &str) -> (&str, &str) {
    match registry {
        DOCKER_HUB => ("registry-1.docker.io", docker_login::DOCKER_HUB),
        other => (other, other),
    }
}

/// Whether the registry at `root` may send the node to `target`, by a redirect or as its token
/// service. Plain HTTP is refused so that a registry can neither expose a login nor make the node
/// call a private service. Only one that the operator listed as insecure is trusted with it.
pub(super) fn may_follow(root: &Url, target: &Url) -> bool {
    match (root.scheme(), target.scheme()) {
        (_, "https") => true,
        ("http", "http") => !is_loopback(root) || is_loopback(target),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_for_loopback_and_listed_registries() {
        let config =
            Config { insecure_registries: vec!["lab.test:80".into()], ..Config::default() };
        let registries = Registries::new(&config).unwrap();
        let scheme = |host| registries.url(host).unwrap().scheme().to_owned();
        for host in ["localhost:5000", "127.0.0.2", "[::1]:5000", "lab.test:80"] {
            assert_eq!(scheme(host), "http", "{host}");
        }
        for host in ["lab.test", "localhost.test", "127.0.0.1.test:5000"] {
            assert_eq!(scheme(host), "https", "{host}");
        }
    }

    #[test]
    fn a_registry_cannot_send_the_node_to_plain_http_elsewhere() {
        let follows =
            |root: &str, to: &str| may_follow(&root.parse().unwrap(), &to.parse().unwrap());
        assert!(follows("https://registry.test", "https://cdn.test"));
        assert!(follows("http://localhost:1", "http://127.0.0.1:2"));
        assert!(follows("http://listed.test", "http://store.test"));
        assert!(!follows("https://registry.test", "http://localhost:2"));
        assert!(!follows("https://registry.test", "http://cdn.test"));
        assert!(!follows("http://localhost:1", "http://cdn.test"));
        assert!(!follows("http://listed.test", "file:///x"));
    }
}
