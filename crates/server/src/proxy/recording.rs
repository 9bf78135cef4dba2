//! Shows a request to the guest agent, and its reply, to the sandbox's history as they pass.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::response::Response;
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use ortet_history::Exchange;
use parking_lot::Mutex;

/// One exchange that is being recorded. Dropping it records that the exchange is over.
pub(super) struct Recording(Arc<Mutex<Exchange>>);

impl Recording {
    pub fn of(exchange: Exchange, request: &mut Request<ortet_agent_client::Body>) -> Self {
        let exchange = Arc::new(Mutex::new(exchange));
        let body = std::mem::take(request.body_mut());
        *request.body_mut() = Sent { body, exchange: exchange.clone() }.boxed_unsync();
        Self(exchange)
    }

    pub fn through(self, response: Response) -> Response {
        self.0.lock().answered(response.status());
        if response.body().is_end_stream() {
            self.0.lock().end(true);
        }
        response.map(|body| axum::body::Body::new(Received { body, recording: self }))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.lock().end(false);
    }
}

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

struct Sent {
    body: ortet_agent_client::Body,
    exchange: Arc<Mutex<Exchange>>,
}

impl Body for Sent {
    type Data = Bytes;
    type Error = ortet_agent_client::BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Self::Error> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.exchange.lock().sent(data);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Each piece is recorded before it is passed on. So what a client has seen is in the history.
struct Received {
    body: axum::body::Body,
    recording: Recording,
}

impl Body for Received {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Self::Error> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let mut exchange = self.recording.0.lock();
        match &frame {
            Some(Ok(frame)) => {
                frame.data_ref().into_iter().for_each(|data| exchange.received(data))
            }
            Some(Err(_)) => exchange.end(false),
            None => {}
        }
        if frame.is_none() || self.body.is_end_stream() {
            exchange.end(true);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
