//! Requests that the node itself posts for a team, with the proxy's trust in servers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use ortet_downloads::BoxError;

use crate::dial::{Connect, Dialer, Pool};
use crate::tls::Roots;

/// A reply's body is read only so that its connection can be used again.
const REPLY_BYTES: usize = 64 << 10;
const REPLY_PATIENCE: Duration = Duration::from_secs(1);

/// Makes [`Poster`]s.
#[derive(Clone)]
pub struct Posters(pub(crate) Arc<Roots>);

impl Posters {
    /// One for `url`. It has no sockets of its own, and gets each connection from `connect`.
    pub fn to(&self, url: Uri, connect: Connect) -> Poster {
        let (is_tls, roots) = (url.scheme_str() == Some("https"), self.0.clone());
        Poster { url, pool: Dialer { connect, is_tls, roots, http2: false }.pool() }
    }
}

/// Posts to one URL, over connections that it keeps. It follows no redirect.
pub struct Poster {
    url: Uri,
    pool: Pool,
}

impl Poster {
    /// Gives the reply's status.
    pub async fn post(
        &self,
        headers: Vec<(&'static str, String)>,
        body: Bytes,
    ) -> Result<StatusCode, BoxError> {
        let mut request = Request::post(&self.url);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request =
            request.body(Full::new(body).map_err(|never| match never {}).boxed_unsync())?;
        let (head, body) = self.pool.request(request).await?.into_parts();
        let _ =
            tokio::time::timeout(REPLY_PATIENCE, Limited::new(body, REPLY_BYTES).collect()).await;
        Ok(head.status)
    }
}
