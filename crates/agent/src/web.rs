//! HTTP bodies, and the bridges between them and code that blocks.

use std::io::{self, BufWriter, Read, Write};
use std::pin::Pin;
use std::task::{Context as TaskContext, Poll};

use bytes::{Buf, Bytes};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Frame, Incoming, SizeHint};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::error::{Code, Error, Result, invalid};

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<Body>;

/// Feeds a streaming [`Body`]. An error breaks off the connection.
pub type Sender = mpsc::Sender<Result<Bytes>>;

/// The largest JSON message.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// The unit in which files are streamed.
pub const CHUNK_BYTES: usize = 128 << 10;

pub enum Body {
    Whole(Bytes),
    Stream(mpsc::Receiver<Result<Bytes>>),
}

impl Body {
    pub fn channel() -> (Sender, Self) {
        let (sender, receiver) = mpsc::channel(2);
        (sender, Self::Stream(receiver))
    }

    /// A body that `produce` writes on a thread of the pool.
    pub fn written_by(
        produce: impl FnOnce(&mut (dyn Write + Send)) -> Result<()> + Send + 'static,
    ) -> Self {
        let (sender, body) = Self::channel();
        tokio::task::spawn_blocking(move || {
            let mut writer = BufWriter::with_capacity(CHUNK_BYTES, BodyWriter(&sender));
            // Flushing and sending fail only when the client has gone, and then nobody is left to tell.
            match produce(&mut writer) {
                Ok(()) => drop(writer.flush()),
                Err(error) => drop(sender.blocking_send(Err(error))),
            }
        });
        body
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut TaskContext<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(receiver) => receiver.poll_recv(context).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(_) => SizeHint::default(),
        }
    }
}

struct BodyWriter<'a>(&'a Sender);

impl Write for BodyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A request's body, for a thread that may block.
pub struct BodyReader {
    body: Option<Incoming>,
    chunk: Bytes,
    runtime: Handle,
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self { body: Some(body), chunk: Bytes::new(), runtime: Handle::current() }
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let (true, Some(body)) = (self.chunk.is_empty(), &mut self.body) {
            match self.runtime.block_on(body.frame()) {
                Some(frame) => {
                    self.chunk = frame.map_err(io::Error::other)?.into_data().unwrap_or_default()
                }
                None => self.body = None,
            }
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

impl Drop for BodyReader {
    /// Discards the rest. Closing on unread data would reset the connection, and the client would
    /// never learn why its upload was refused.
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take() {
            self.runtime.spawn(async move { while let Some(Ok(_)) = body.frame().await {} });
        }
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| invalid(format!("invalid request: {error}")))
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    match Limited::new(body, MAX_MESSAGE_BYTES).collect().await {
        Ok(body) => parse(&body.to_bytes()),
        Err(error) => Err(invalid(format!(
            "cannot read a request of at most {MAX_MESSAGE_BYTES} bytes: {error}"
        ))),
    }
}

pub fn append_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(buffer, value)
        .expect("replies have only strings as keys, and a Vec takes any write");
}

pub fn reply(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json_status(status: StatusCode, value: &impl Serialize) -> Response {
    let mut bytes = Vec::new();
    append_json(&mut bytes, value);
    reply(status, "application/json", Body::Whole(bytes.into()))
}

pub fn json(value: &impl Serialize) -> Response {
    json_status(StatusCode::OK, value)
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::Whole(Bytes::new()));
    *response.status_mut() = status;
    response
}

/// The reply to a failed request that is not a Connect call.
pub fn failure(error: Error) -> Response {
    let (_, status) = error.code.wire();
    json_status(status, &serde_json::json!({"code": status.as_u16(), "message": error.message}))
}

pub fn no_route(request: &Request) -> Error {
    Code::NotFound.error(format!("no route for {} {}", request.method(), request.uri().path()))
}

/// A header's value, if it is there and is text.
pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}
