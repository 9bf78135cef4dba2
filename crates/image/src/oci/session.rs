//! Requests to one repository of one registry: tokens, redirects, retries and resumed downloads.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::{ACCEPT, CONTENT_RANGE, HeaderName, LOCATION, RANGE, RETRY_AFTER};
use ortet_util::Hashing;
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::watch;

use super::auth::{Challenge, Login};
use super::manifest::{MAX_DOCUMENT_BYTES, Origin, parse, resolve};
use super::registries::may_follow;
use super::retry::Retries;
use super::transport::{Transport, failure};
use super::{Image, ManifestError, OciDigest, Reference, RegistryError, Stored};
use crate::Credentials;
use crate::archive::DownloadProgress;
use crate::error::blocking;
use crate::error::{Error, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*;q=0.1";

const MAX_REDIRECTS: usize = 10;

/// The largest token or error reply.
const MAX_REPLY_BYTES: u64 = 256 << 10;

pub(crate) struct Session {
    pub(super) transport: Arc<Transport>,
    pub(super) root: Url,
    pub(super) repository: String,
    pub(super) login: Option<Login>,
    /// What its tokens are asked to allow.
    pub(super) actions: &'static str,
    authorization: Mutex<Option<Authorization>>,
}

/// The credentials or token that answered the registry's last challenge.
enum Authorization {
    Basic(Credentials),
    Bearer(String),
}

impl Session {
    pub(super) fn new(
        transport: Arc<Transport>,
        root: &Url,
        repository: &str,
        login: Option<Login>,
    ) -> Self {
        let repository = format!("{}/{repository}", root.path().trim_end_matches('/'));
        let repository = repository.trim_start_matches('/').into();
        Self {
            transport,
            root: root.clone(),
            repository,
            login,
            actions: "pull",
            authorization: Mutex::new(None),
        }
    }

    pub(super) async fn resolve(self: Arc<Self>, reference: &Reference) -> Result<Image> {
        let manifest = self.fetch("manifests", &reference.version()).await?;
        let digest = OciDigest::of(&manifest);
        if let Some(expected) = reference.digest {
            expected.check(digest.0)?;
        }
        let image = resolve(&self, reference.to_string(), parse("manifest", &manifest)?).await?;
        Ok(Image { digest: Some(digest), ..image })
    }

    /// Writes a blob to `file`, telling `download_progress` as it goes, and verifies it.
    pub(crate) async fn download(
        &self,
        digest: OciDigest,
        size: u64,
        file: Arc<File>,
        download_progress: watch::Sender<DownloadProgress>,
    ) -> Result<()> {
        let mut download =
            Download { size, file, download_progress, hashing: Hashing::new(io::sink()) };
        let mut retries = Retries::new();
        loop {
            let before = download.bytes();
            match self.resume(digest, &mut download).await {
                Ok(()) => break,
                Err(Error::Registry(error)) => {
                    if download.bytes() > before {
                        retries = Retries::new();
                    }
                    retries.wait(error).await?;
                }
                Err(error) => return Err(error),
            }
        }
        digest.check(download.hashing.finish().0)?;
        download
            .download_progress
            .send_modify(|download_progress| download_progress.verified = true);
        Ok(())
    }

    async fn resume(&self, digest: OciDigest, download: &mut Download) -> Result<()> {
        let have = download.bytes();
        if have == download.size {
            return Ok(());
        }
        let mut response =
            self.get("blobs", &digest.to_string(), (have > 0).then(|| format!("{have}-"))).await?;
        // A server that does not know ranges starts over.
        let mut position = 0;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header(&response, CONTENT_RANGE).unwrap_or_default();
            if !range.starts_with(&format!("bytes {have}-")) {
                return Err(self.protocol_error("sent another range than was asked for").into());
            }
            position = have;
        }
        while let Some(chunk) = self.with_stall_timeout(response.chunk()).await? {
            let known = usize::try_from(have.saturating_sub(position)).unwrap_or(usize::MAX);
            position += chunk.len() as u64;
            if position > download.size {
                let problem = format!("sent more than the {} bytes of {digest}", download.size);
                return Err(self
                    .protocol_error(&format!("{problem}: wrong digest or size"))
                    .into());
            }
            if known < chunk.len() {
                download.append(chunk.slice(known..)).await?;
            }
        }
        if position < download.size {
            let cause = format!("{digest} ended after {position} of {} bytes", download.size);
            return Err(RegistryError::Unreachable { host: self.host(), cause }.into());
        }
        Ok(())
    }

    /// A whole index, manifest or config.
    async fn fetch(&self, kind: &str, version: &str) -> Result<Vec<u8>> {
        let mut retries = Retries::new();
        loop {
            let attempt =
                async { self.read(self.get(kind, version, None).await?, MAX_DOCUMENT_BYTES).await };
            match attempt.await {
                Ok(bytes) => {
                    return Ok(
                        bytes.ok_or(ManifestError::TooLarge { most_bytes: MAX_DOCUMENT_BYTES })?
                    );
                }
                Err(error) => retries.wait(error).await?,
            }
        }
    }

    /// A successful response. A token that has expired is renewed on the way.
    pub(super) async fn get(
        &self,
        kind: &str,
        version: &str,
        range: Option<String>,
    ) -> Result<Response, RegistryError> {
        let mut url = self.root.clone();
        url.set_path(&format!("/v2/{}/{kind}/{version}", self.repository));
        let mut answered = false;
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.transport.client(&url)?.get(url.clone());
            if kind == "manifests" {
                request = request.header(ACCEPT, MANIFEST_TYPES);
            }
            if let Some(range) = &range {
                request = request.header(RANGE, format!("bytes={range}"));
            }
            let own = url.origin() == self.root.origin();
            let response = self.with_stall_timeout(self.authorize(request, own).send()).await?;
            match (response.status(), header(&response, LOCATION)) {
                (status, _) if status.is_success() => return Ok(response),
                (status, Some(location)) if status.is_redirection() => {
                    let target = url.join(location);
                    url = self.check_target(
                        target.map_err(|_| self.protocol_error("redirects to no URL"))?,
                    )?;
                }
                (StatusCode::UNAUTHORIZED, _) if own && !answered => {
                    answered = true;
                    self.log_in(response).await?;
                }
                _ => return Err(self.refusal(response).await),
            }
        }
        Err(self.protocol_error("redirects without end"))
    }

    /// Answers the challenge of a 401, for the requests that follow.
    pub(super) async fn log_in(&self, response: Response) -> Result<(), RegistryError> {
        let Some(authorization) = self.answer(Challenge::find(response.headers())).await? else {
            return Err(self.refusal(response).await);
        };
        *self.authorization.lock() = Some(authorization);
        Ok(())
    }

    /// Adds the `Authorization` header, but only for the registry itself, and not for a host that
    /// it redirects to.
    pub(super) fn authorize(&self, request: RequestBuilder, own: bool) -> RequestBuilder {
        match self.authorization.lock().as_ref().filter(|_| own) {
            Some(Authorization::Basic(login)) => {
                request.basic_auth(&login.username, Some(&login.password))
            }
            Some(Authorization::Bearer(token)) => request.bearer_auth(token),
            None => request,
        }
    }

    async fn answer(
        &self,
        challenge: Option<Challenge>,
    ) -> Result<Option<Authorization>, RegistryError> {
        let (realm, service) = match (challenge, &self.login) {
            (Some(Challenge::Bearer { realm, service }), _) => (self.check_target(realm)?, service),
            (Some(Challenge::Basic), Some(Login::Password(login))) => {
                return Ok(Some(Authorization::Basic(login.clone())));
            }
            _ => return Ok(None),
        };
        let scope = format!("repository:{}:{}", self.repository, self.actions);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let client = self.transport.client(&realm)?;
        let request = match &self.login {
            None => client.get(realm).query(&fields),
            Some(Login::Password(Credentials { username, password })) => {
                client.get(realm).query(&fields).basic_auth(username, Some(password))
            }
            Some(Login::Refresh(token)) => {
                let grant = [("grant_type", "refresh_token"), ("client_id", "ortet")];
                fields.extend(grant.into_iter().chain([("refresh_token", token.as_str())]));
                client.post(realm).form(&fields)
            }
        };
        let response = self.with_stall_timeout(request.send()).await?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let reply = self.json(response).await;
        let token = reply["token"].as_str().or(reply["access_token"].as_str());
        let token =
            token.ok_or_else(|| self.protocol_error("has a token service that gave no token"))?;
        Ok(Some(Authorization::Bearer(token.into())))
    }

    pub(super) fn check_target(&self, target: Url) -> Result<Url, RegistryError> {
        if may_follow(&self.root, &target) {
            return Ok(target);
        }
        let place = format!("{}://{}", target.scheme(), target.host_str().unwrap_or_default());
        Err(self.protocol_error(&format!("sent the node to {place:.256}, which is not HTTPS")))
    }

    /// The error for a failed response. Only a message in the registry's own error format is
    /// repeated, since the server may not be a registry at all.
    pub(super) async fn refusal(&self, response: Response) -> RegistryError {
        let status = response.status();
        let retry_after = header(&response, RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let reply = self.json(response).await;
        let detail = reply["errors"][0]["message"].as_str().map(|text| format!(" ({text:.200})"));
        RegistryError::Status {
            host: self.host(),
            status,
            detail: detail.unwrap_or_default().replace(char::is_control, " "),
            retry_after: retry_after.map(Duration::from_secs),
        }
    }

    /// The body, or null if it is not a small JSON document.
    async fn json(&self, response: Response) -> Value {
        let body = self.read(response, MAX_REPLY_BYTES).await.ok().flatten();
        body.and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or_default()
    }

    /// The body, unless it is longer than `most`.
    pub(super) async fn read(
        &self,
        mut response: Response,
        most: u64,
    ) -> Result<Option<Vec<u8>>, RegistryError> {
        let mut body = Vec::new();
        while let Some(chunk) = self.with_stall_timeout(response.chunk()).await? {
            body.extend_from_slice(&chunk);
            if body.len() as u64 > most {
                return Ok(None);
            }
        }
        Ok(Some(body))
    }

    pub(super) async fn with_stall_timeout<T>(
        &self,
        exchange: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T, RegistryError> {
        let stall = self.transport.stall;
        match tokio::time::timeout(stall, exchange).await {
            Ok(outcome) => outcome.map_err(|error| failure(self.host(), error)),
            Err(_) => Err(RegistryError::Stalled { host: self.host(), seconds: stall.as_secs() }),
        }
    }

    pub(super) fn host(&self) -> String {
        self.root.authority().into()
    }

    pub(super) fn protocol_error(&self, problem: &str) -> RegistryError {
        RegistryError::Protocol { host: self.host(), problem: problem.into() }
    }
}

#[async_trait]
impl Origin for Arc<Session> {
    async fn document(&self, kind: &str, digest: OciDigest) -> Result<Vec<u8>> {
        self.fetch(kind, &digest.to_string()).await
    }

    fn layer(&self, digest: OciDigest, size: u64) -> Result<Stored> {
        Ok(Stored::Remote { session: self.clone(), digest, size })
    }
}

pub(super) fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

struct Download {
    size: u64,
    file: Arc<File>,
    hashing: Hashing<io::Sink>,
    download_progress: watch::Sender<DownloadProgress>,
}

impl Download {
    fn bytes(&self) -> u64 {
        self.download_progress.borrow().bytes
    }

    async fn append(&mut self, chunk: bytes::Bytes) -> Result<()> {
        let (file, offset, count) = (self.file.clone(), self.bytes(), chunk.len() as u64);
        self.hashing.write_all(&chunk)?;
        blocking(move || file.write_all_at(&chunk, offset)).await?;
        self.download_progress.send_modify(|download_progress| download_progress.bytes += count);
        Ok(())
    }
}
