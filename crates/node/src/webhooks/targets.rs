//! Where a team's webhooks may lead: wherever its sandboxes could, and nowhere else.
//!
//! Each connection is made to the very addresses that were just checked, so a name cannot change its
//! answer in between. No redirect is followed, and no proxy is used.

use std::io;
use std::sync::Arc;

use hyper::Uri;
use ortet_egress::{Poster, Posters};
use ortet_net::{BoxStream, Network, Owner, SERVICE_SUFFIX, Services, Unreachable};
use tokio::net::TcpStream;
use url::{Host, Url};

use crate::error::{Error, Result};
use crate::services::NamedServices;

const URL_BYTES: usize = 2048;

#[derive(Clone)]
pub(crate) struct Targets {
    pub network: Network,
    pub services: Arc<NamedServices>,
    pub posters: Posters,
}

#[derive(Clone, Debug)]
pub(super) struct Target {
    pub uri: Uri,
    /// A name or an IPv4 address.
    pub host: String,
    pub port: u16,
}

impl Target {
    /// No message repeats the URL, which may hold a token.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::Invalid(format!("invalid url: {why}"));
        if text.len() > URL_BYTES {
            return Err(invalid(&format!("it has {} bytes; the limit is {URL_BYTES}", text.len())));
        }
        let url = Url::parse(text).map_err(|error| invalid(&error))?;
        let (Some(port), "http" | "https") = (url.port_or_known_default(), url.scheme()) else {
            return Err(invalid(&"it must begin with http:// or https://"));
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid(&"it cannot hold a login; have the receiver check the signature"));
        }
        let is_name = |name: &str| {
            name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len()))
        };
        let host = match url.host() {
            Some(Host::Ipv4(address)) => address.to_string(),
            Some(Host::Domain(name)) => name.strip_suffix('.').unwrap_or(name).into(),
            _ => String::new(),
        };
        if !is_name(&host) {
            return Err(invalid(&"its host must be a name or an IPv4 address"));
        }
        // A name server need not know these names.
        let is_local = host.rsplit('.').next() == Some("localhost");
        let host = if is_local { "127.0.0.1".into() } else { host };
        Ok(Self { uri: url.as_str().parse().map_err(|error| invalid(&error))?, host, port })
    }

    fn service(&self) -> Option<&str> {
        self.host.strip_suffix(SERVICE_SUFFIX)
    }
}

impl Targets {
    /// Refuses a URL that is closed to the team. A name without an address may get one later.
    pub(super) async fn check(&self, team: &str, url: &str) -> Result<()> {
        let target = Target::parse(url)?;
        if let Some(name) = target.service() {
            return self.services.check_grants(team, &[name.into()]).await;
        }
        match self.network.open_addresses(&target.host, target.port).await {
            Ok(_) | Err(Unreachable::NoAddress(_)) => Ok(()),
            Err(why) => Err(Error::Invalid(format!(
                "a webhook cannot reach this url: {why}. For a receiver on your own machine, use a \
                 named service, as in http://NAME{SERVICE_SUFFIX}"
            ))),
        }
    }

    pub(super) fn poster(&self, team: &str, url: &str) -> Result<Poster> {
        let (targets, team, target) = (self.clone(), team.to_owned(), Target::parse(url)?);
        let uri = target.uri.clone();
        Ok(self.posters.to(
            uri,
            Arc::new(move || Box::pin(targets.clone().connect(team.clone(), target.clone()))),
        ))
    }

    async fn connect(self, team: String, target: Target) -> io::Result<BoxStream> {
        if let Some(name) = target.service() {
            let owner = Owner { team, ..Owner::default() };
            return self.services.connect(&owner, name, target.port).await;
        }
        let addresses = self.network.open_addresses(&target.host, target.port).await;
        let socket = TcpStream::connect(&addresses.map_err(io::Error::other)?[..]).await?;
        socket.set_nodelay(true)?;
        Ok(Box::new(socket))
    }
}
