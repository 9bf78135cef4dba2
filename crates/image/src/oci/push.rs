//! Writes blobs and manifests to a registry.

use std::time::Duration;

use http::Method;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Body, RequestBuilder, Response, StatusCode, Url};

use super::session::header;
use super::transport::failure;
use super::{OciDigest, RegistryError, Session};

/// An upload is given up if it is slower than this many bytes a second.
const SLOWEST_UPLOAD: u64 = 64 << 10;

impl Session {
    /// Uploads a blob of `size` bytes, unless the repository has it.
    pub(crate) async fn push_blob(
        &self,
        digest: OciDigest,
        size: u64,
        body: Body,
    ) -> Result<(), RegistryError> {
        match self.send(Method::HEAD, &format!("blobs/{digest}"), |request| request).await {
            Err(RegistryError::Status { status: StatusCode::NOT_FOUND, .. }) => {}
            found => return found.map(drop),
        }
        let begun = self
            .send(Method::POST, "blobs/uploads/", |request| request.header(CONTENT_LENGTH, 0))
            .await?;
        let target = header(&begun, LOCATION).and_then(|location| begun.url().join(location).ok());
        let mut target = self.check_target(
            target.ok_or_else(|| self.protocol_error("names no place to upload to"))?,
        )?;
        target.query_pairs_mut().append_pair("digest", &digest.to_string());

        let own = target.origin() == self.root.origin();
        let request = self.transport.client(&target)?.put(target);
        let request =
            request.header(CONTENT_TYPE, "application/octet-stream").header(CONTENT_LENGTH, size);
        let limit = 10 * self.transport.stall + Duration::from_secs(size / SLOWEST_UPLOAD);
        let sent = self.authorize(request, own).body(body).timeout(limit).send().await;
        self.accepted(sent.map_err(|error| failure(self.host(), error))?).await.map(drop)
    }

    pub(crate) async fn push_manifest(
        &self,
        tag: &str,
        kind: &str,
        json: &str,
    ) -> Result<(), RegistryError> {
        let fill =
            |request: RequestBuilder| request.header(CONTENT_TYPE, kind).body(json.to_owned());
        self.send(Method::PUT, &format!("manifests/{tag}"), fill).await.map(drop)
    }

    /// A small request, which is sent again after a login if the registry asks for one.
    async fn send(
        &self,
        method: Method,
        path: &str,
        fill: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, RegistryError> {
        let mut url: Url = self.root.clone();
        url.set_path(&format!("/v2/{}/{path}", self.repository));
        let client = self.transport.client(&url)?;
        let attempt = || {
            self.with_stall_timeout(
                self.authorize(fill(client.request(method.clone(), url.clone())), true).send(),
            )
        };
        let mut response = attempt().await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.log_in(response).await?;
            response = attempt().await?;
        }
        // A registry that keeps its blobs elsewhere says that it has one by pointing there.
        if method == Method::HEAD && response.status().is_redirection() {
            return Ok(response);
        }
        self.accepted(response).await
    }

    async fn accepted(&self, response: Response) -> Result<Response, RegistryError> {
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.refusal(response).await)
        }
    }
}
