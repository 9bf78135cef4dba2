//! A sandbox's own SOCKS5 proxy, through which all its TCP connections leave.

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use crate::policy::normal_name;
use crate::uplink::Uplink;
use crate::{BoxStream, Outbound, PolicyError};

/// RFC 1929 gives each of the two a byte for its length.
const MAX_LOGIN_BYTES: usize = 255;
const MAX_CA_BYTES: usize = 8192;

static HOST_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
});

/// E2B's `network.egressProxy`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct SocksProxy {
    /// `host:port`. A name is resolved for each connection.
    pub address: String,
    /// The login's user.
    pub username: Option<String>,
    /// The login's password.
    pub password: Option<String>,
    /// Present if the proxy is reached over TLS.
    pub tls: Option<SocksTls>,
}

/// How a SOCKS proxy's certificate is verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SocksTls {
    /// The name that it must have, if that is not the address's host.
    pub server_name: Option<String>,
    /// The roots to trust in place of the host's, in PEM.
    pub ca_cert: Option<String>,
}

impl fmt::Debug for SocksProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocksProxy").field("address", &self.address).finish_non_exhaustive()
    }
}

fn invalid(field: &'static str, why: impl Into<String>) -> PolicyError {
    PolicyError::Field { field, why: why.into() }
}

impl SocksProxy {
    pub(crate) fn validate(&self) -> Result<(), PolicyError> {
        self.host_and_port()?;
        let length = |part: &Option<String>| part.as_ref().map_or(0, String::len);
        if length(&self.username).max(length(&self.password)) > MAX_LOGIN_BYTES {
            let why = format!("a username or password has at most {MAX_LOGIN_BYTES} bytes");
            return Err(invalid("network.egressProxy", why));
        }
        if (length(&self.username) == 0) != (length(&self.password) == 0) {
            return Err(invalid(
                "network.egressProxy",
                "a SOCKS5 login needs a username and a password",
            ));
        }
        let Some(tls) = &self.tls else { return Ok(()) };
        self.server_name(tls)?;
        tls.ca_cert.as_deref().map(parse_roots).transpose().map(drop)
    }

    fn host_and_port(&self) -> Result<(String, u16), PolicyError> {
        let parsed = self.address.rsplit_once(':').and_then(|(host, port)| {
            Some((normal_name(host)?, port.parse().ok().filter(|port| *port != 0)?))
        });
        parsed.ok_or_else(|| {
            invalid(
                "network.egressProxy.address",
                "write a name or an IPv4 address, a colon and a port",
            )
        })
    }

    fn server_name(&self, tls: &SocksTls) -> Result<ServerName<'static>, PolicyError> {
        let name = tls.server_name.clone().unwrap_or(self.host_and_port()?.0);
        name.try_into()
            .map_err(|_| invalid("network.egressProxy.tls.serverName", "it is not a host's name"))
    }

    /// The proxy's addresses of this moment that guests may reach. There is at least one.
    pub(crate) async fn addresses(&self, uplink: &Uplink) -> Result<Vec<SocketAddr>, PolicyError> {
        let (host, port) = self.host_and_port()?;
        let field = "network.egressProxy.address";
        crate::resolve::open_addresses(uplink, &host, port).await.map_err(|why| match why {
            crate::Unreachable::Closed(entry) => PolicyError::Closed { field, entry },
            why => invalid(field, why.to_string()),
        })
    }

    /// Has the proxy connect to `to`, or to `name` on that port.
    pub(crate) async fn connect(
        &self,
        to_proxy: Outbound,
        to: SocketAddrV4,
        name: Option<String>,
    ) -> io::Result<BoxStream> {
        let mut stream: BoxStream = Box::new(to_proxy);
        if let Some(tls) = &self.tls {
            let server_name = self.server_name(tls).map_err(io::Error::other)?;
            stream = Box::new(connector(tls)?.connect(server_name, stream).await?);
        }
        let to = name
            .map_or(TargetAddr::Ip(to.into()), |name| TargetAddr::Domain(name.into(), to.port()));
        let connected = match (self.username.as_deref(), self.password.as_deref()) {
            (Some(user), Some(password)) if !user.is_empty() => {
                Socks5Stream::connect_with_password_and_socket(stream, to, user, password).await
            }
            _ => Socks5Stream::connect_with_socket(stream, to).await,
        };
        Ok(connected.map_err(io::Error::other)?.into_inner())
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is far quicker to build")]
fn connector(tls: &SocksTls) -> io::Result<TlsConnector> {
    let roots = match &tls.ca_cert {
        Some(pem) => parse_roots(pem).map_err(io::Error::other)?.into(),
        None => HOST_ROOTS.clone(),
    };
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
    Ok(Arc::new(config).into())
}

fn parse_roots(pem: &str) -> Result<RootCertStore, PolicyError> {
    let refuse = |why: String| invalid("network.egressProxy.tls.caCert", why);
    if pem.len() > MAX_CA_BYTES {
        return Err(refuse(format!("it has {} bytes, and the limit is {MAX_CA_BYTES}", pem.len())));
    }
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        let certificate = certificate.map_err(|error| refuse(error.to_string()))?;
        roots.add(certificate).map_err(|error| refuse(error.to_string()))?;
    }
    if roots.is_empty() { Err(refuse("it holds no PEM certificate".into())) } else { Ok(roots) }
}
