//! Reads parts of blobs, for layers that stay in their registry.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_RANGE;
use ortet_net::ClosedRanges;
use parking_lot::Mutex;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::auth::Login;
use super::session::header;
use super::transport::Transport;
use super::{OciDigest, RegistryError, Session};
use crate::Credentials;

const STALL: Duration = Duration::from_secs(20);
const MAX_SESSIONS: usize = 1024;

/// All that it takes to open a session again, in another process or on another node.
#[derive(Serialize, Deserialize)]
struct SessionRecord {
    origin: String,
    repository: String,
    /// A name and a password, or a refresh token alone.
    login: Option<(Option<String>, String)>,
    /// Whether only public addresses may be reached.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    guarded: bool,
}

impl Session {
    /// What [`BlobReader`] needs to reach this repository. It holds the login.
    pub(crate) fn place(&self) -> String {
        let login = self.login.clone().map(|login| match login {
            Login::Password(Credentials { username, password }) => (Some(username), password),
            Login::Refresh(token) => (None, token),
        });
        let origin = self.root.origin().ascii_serialization();
        let (repository, guarded) = (self.repository.clone(), self.transport.boundary.is_some());
        serde_json::json!(SessionRecord { origin, repository, login, guarded }).to_string()
    }

    /// A part of a blob, or `None` from a registry that only sends whole ones.
    pub(crate) async fn read_range(
        &self,
        digest: OciDigest,
        range: Range<u64>,
    ) -> Result<Option<Vec<u8>>, RegistryError> {
        let wanted = format!("{}-{}", range.start, range.end.saturating_sub(1));
        let response = self.get("blobs", &digest.to_string(), Some(wanted.clone())).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(None);
        }
        let wrong = || self.protocol_error("sent another range than was asked for");
        if !header(&response, CONTENT_RANGE)
            .is_some_and(|sent| sent.starts_with(&format!("bytes {wanted}/")))
        {
            return Err(wrong());
        }
        self.read(response, range.end - range.start).await?.ok_or_else(wrong).map(Some)
    }
}

/// Lets the store read layers from registries, from any thread that may block.
#[derive(Default)]
pub struct BlobReader {
    /// Started at the first read, since most processes never need it.
    network: OnceLock<io::Result<(Handle, Transports)>>,
    sessions: Mutex<HashMap<String, Arc<Session>>>,
}

/// One that reaches any address, and a guarded one.
type Transports = [Arc<Transport>; 2];

fn start_network() -> io::Result<(Handle, Transports)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let drive = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("registry".into()).spawn(drive)?;
    let boundary = ClosedRanges::new(&ortet_net::Config::default()).map_err(io::Error::other)?;
    Ok((handle, [None, Some(boundary)].map(|boundary| Transport::new(STALL, boundary))))
}

impl BlobReader {
    fn session(&self, transports: &Transports, place: &str) -> Option<Arc<Session>> {
        let mut sessions = self.sessions.lock();
        if let Some(session) = sessions.get(place) {
            return Some(session.clone());
        }
        let SessionRecord { origin, repository, login, guarded } =
            serde_json::from_str(place).ok()?;
        let login = login.map(|login| match login {
            (Some(username), password) => Login::Password(Credentials { username, password }),
            (None, token) => Login::Refresh(token),
        });
        let transport = transports[usize::from(guarded)].clone();
        let session = Arc::new(Session::new(transport, &origin.parse().ok()?, &repository, login));
        if sessions.len() >= MAX_SESSIONS {
            sessions.clear();
        }
        sessions.insert(place.into(), session.clone());
        Some(session)
    }
}

impl ortet_store::Registry for BlobReader {
    fn read(
        &self,
        place: &str,
        digest: ortet_store::Digest,
        range: Range<u64>,
    ) -> io::Result<Bytes> {
        let network = self.network.get_or_init(start_network).as_ref();
        let (runtime, transports) = network.map_err(|error| io::Error::other(error.to_string()))?;
        let session = self.session(transports, place);
        let session = session.ok_or_else(|| {
            io::Error::new(ErrorKind::InvalidData, "its registry is not named properly")
        })?;
        match runtime.block_on(session.read_range(OciDigest(ortet_util::Digest(digest.0)), range)) {
            Ok(Some(bytes)) => Ok(bytes.into()),
            Ok(None) => Err(io::Error::other(session.protocol_error("did not send a range"))),
            Err(error) => {
                let kind = match &error {
                    RegistryError::Status { status, .. } => match status.as_u16() {
                        401 | 403 => ErrorKind::PermissionDenied,
                        404 | 416 => ErrorKind::NotFound,
                        _ => ErrorKind::Other,
                    },
                    _ => ErrorKind::Other,
                };
                Err(io::Error::new(kind, error))
            }
        }
    }
}
