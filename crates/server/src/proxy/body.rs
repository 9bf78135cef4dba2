//! A guest's response, on its way to the client.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::response::Response;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use ortet_agent_client::BoxError;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{Unreachable, headers};

/// Streams `response` until `closed`, when whatever sends it has gone.
pub(super) fn relay<B>(
    response: Response<B>,
    closed: &CancellationToken,
) -> Result<Response, Unreachable>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
{
    let (mut head, body) = response.into_parts();
    if head.status.is_informational() {
        return Err(Unreachable::broken("it switched protocols without being asked to"));
    }
    // How the guest framed its answer is no concern of the client's connection.
    head.version = http::Version::HTTP_11;
    if head.headers.remove(TRANSFER_ENCODING).is_some() {
        head.headers.remove(CONTENT_LENGTH);
    }
    headers::remove_hop_by_hop(&mut head.headers);
    let closed = Box::pin(closed.clone().cancelled_owned());
    Ok(Response::from_parts(head, axum::body::Body::new(WhileRunning { body, closed })))
}

/// The same body, which keeps `guard` until it is dropped.
pub(super) fn carrying(body: axum::body::Body, guard: impl Send + 'static) -> axum::body::Body {
    axum::body::Body::new(body.map_err(move |error| {
        let _kept = &guard;
        error
    }))
}

/// Fails when the VM stops, which aborts the client's connection. A clean end would pass for a
/// whole file, and only an abort makes every version of the SDKs ask what became of the sandbox.
struct WhileRunning<B> {
    body: B,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for WhileRunning<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx).map_err(Into::into);
        let arrived = matches!(frame, Poll::Ready(Some(_))) || self.body.is_end_stream();
        if !arrived && self.closed.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Some(Err(Unreachable::Gone.into())));
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
