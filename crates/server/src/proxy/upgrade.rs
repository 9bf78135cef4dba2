//! Requests that may turn into a WebSocket or another protocol.

use axum::response::Response;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderValue, Request};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional_with_sizes;
use tokio_util::sync::CancellationToken;

use super::headers;

const SPLICE_BUFFER_BYTES: usize = 32 * 1024;

/// Readies a request for its next hop. If it asks for an upgrade, gives the client's end of that.
pub(crate) fn ready_to_pass<B>(
    request: &mut Request<B>,
    scheme: &'static str,
) -> Option<OnUpgrade> {
    let protocol = headers::upgrade(request.headers());
    let client = protocol.is_some().then(|| hyper::upgrade::on(&mut *request));
    *request.version_mut() = http::Version::HTTP_11;
    let sent = request.headers_mut();
    headers::remove_hop_by_hop(sent);
    if let Some(protocol) = protocol {
        sent.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        sent.insert(UPGRADE, protocol);
    }
    sent.entry("x-forwarded-proto").or_insert(HeaderValue::from_static(scheme));
    client
}

/// Passes on a response that switches protocols, and then all that follows, until `closed`.
/// `guard` is kept for that long.
pub(crate) fn switch(
    client: OnUpgrade,
    mut response: Response<Incoming>,
    closed: &CancellationToken,
    guard: impl Send + 'static,
) -> Response {
    let splice = splice(client, hyper::upgrade::on(&mut response), guard);
    tokio::spawn(closed.clone().run_until_cancelled_owned(splice));
    response.map(|_| axum::body::Body::empty())
}

async fn splice(client: OnUpgrade, guest: OnUpgrade, _guard: impl Send) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        let (mut client, mut guest) = (TokioIo::new(client), TokioIo::new(guest));
        let size = SPLICE_BUFFER_BYTES;
        // However it ends, both sides learn of it by being closed.
        let _ = copy_bidirectional_with_sizes(&mut client, &mut guest, size, size).await;
    }
}
