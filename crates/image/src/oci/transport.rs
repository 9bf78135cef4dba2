//! The HTTP clients that reach registries, and the addresses that they may connect to.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ortet_net::ClosedRanges;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, Url};

use super::RegistryError;

const PROXY_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

/// HTTP clients, made on first use because loading the system's certificates is slow.
pub(super) struct Transport {
    pub(super) stall: Duration,
    /// With one, only public addresses are reached.
    pub(super) boundary: Option<Arc<ClosedRanges>>,
    clients: [OnceLock<Result<Client, String>>; 2],
}

impl Transport {
    pub(super) fn new(stall: Duration, boundary: Option<ClosedRanges>) -> Arc<Self> {
        Arc::new(Self { stall, boundary: boundary.map(Arc::new), clients: Default::default() })
    }

    pub(super) fn client(&self, url: &Url) -> Result<&Client, RegistryError> {
        if let (Some(boundary), Some(address)) = (&self.boundary, address_in(url))
            && !boundary.is_public(address)
        {
            return Err(RegistryError::Closed(address.to_string()));
        }
        let local = url.scheme() == "http" && is_loopback(url);
        let client = self.clients[usize::from(local)].get_or_init(|| {
            // It fails only if the process has a provider already.
            #[expect(
                deprecated,
                reason = "ring has no post-quantum key exchange, but needs no CMake"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let agent = concat!("ortet/", env!("CARGO_PKG_VERSION"));
            let mut builder = Client::builder().user_agent(agent);
            if local {
                builder = builder.no_proxy().tls_certs_only([]);
            }
            if let Some(boundary) = &self.boundary {
                builder = builder.dns_resolver(PublicNames(boundary.clone()));
            }
            builder.redirect(reqwest::redirect::Policy::none()).build().map_err(causes)
        });
        client.as_ref().map_err(|cause| RegistryError::Client(cause.clone()))
    }
}

/// Checks the very addresses that are connected to, so a name cannot change its answer afterwards.
struct PublicNames(Arc<ClosedRanges>);

impl Resolve for PublicNames {
    fn resolve(&self, name: Name) -> Resolving {
        let (boundary, name) = (self.0.clone(), name.as_str().to_owned());
        Box::pin(async move {
            let mut found: Vec<_> = tokio::net::lookup_host((&*name, 0)).await?.collect();
            if !is_proxy(&name) {
                found.retain(|address| boundary.is_public(address.ip()));
            }
            if found.is_empty() {
                return Err(RegistryError::Closed(name).into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// The operator's proxy is likely to have a private address.
fn is_proxy(name: &str) -> bool {
    let mut proxies = PROXY_VARIABLES.iter().filter_map(|variable| std::env::var(variable).ok());
    let host = |proxy: &str| proxy.parse::<http::Uri>().ok()?.host().map(str::to_owned);
    name != "localhost" && proxies.any(|proxy| host(&proxy).is_some_and(|host| host == name))
}

fn address_in(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

pub(super) fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || address_in(url).is_some_and(|it| it.is_loopback())
}

/// Why a request to `host` got no answer.
pub(super) fn failure(host: String, error: reqwest::Error) -> RegistryError {
    let mut sources = std::iter::successors(std::error::Error::source(&error), |it| it.source());
    match sources.find_map(|source| source.downcast_ref()) {
        Some(RegistryError::Closed(name)) => RegistryError::Closed(name.clone()),
        _ => RegistryError::Unreachable { host, cause: causes(error) },
    }
}

/// An error's causes, without its URL, which may be signed.
fn causes(error: reqwest::Error) -> String {
    ortet_util::error_chain(&error.without_url())
}
