//! The Connect protocol with its JSON codec, which is all that E2B's clients use.

use std::future::pending;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc::Permit;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Code, Error, Result, invalid};
use crate::web::{self, Body, MAX_MESSAGE_BYTES, Request, Response, Sender};

const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// `{}`
#[derive(Serialize, Deserialize)]
pub struct Empty {}

/// A 64-bit number, which protobuf's JSON allows as a string too.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Int64 {
    Number(u64),
    Text(String),
}

impl Int64 {
    pub fn value(self) -> Result<u64> {
        match self {
            Self::Number(number) => Ok(number),
            Self::Text(text) => {
                text.parse().map_err(|_| invalid(format!("{text:.40} is not a whole number")))
            }
        }
    }
}

fn describe(error: &Error) -> serde_json::Value {
    json!({"code": error.code.wire().0, "message": error.message})
}

/// The reply to a unary call that failed.
pub fn failure(error: Error) -> Response {
    web::json_status(error.code.wire().1, &describe(&error))
}

fn check_codec(request: &Request, expected: &str) -> Result<()> {
    let content_type = web::header(request, "content-type").unwrap_or_default();
    let mut encodings = ["content-encoding", "connect-content-encoding"]
        .into_iter()
        .filter_map(|name| web::header(request, name));
    if content_type.starts_with(expected) && encodings.all(|encoding| encoding == "identity") {
        Ok(())
    } else {
        Err(Code::Unimplemented.error(format!("this method takes only uncompressed {expected}")))
    }
}

/// Reads the message of a unary call.
pub async fn unary<T: DeserializeOwned>(request: Request) -> Result<T> {
    check_codec(&request, "application/json")?;
    web::read_json(request.into_body()).await
}

/// Wraps what `write` appends in the header of a streamed message.
pub fn envelope(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = vec![0; 5];
    write(&mut bytes);
    let length = u32::try_from(bytes.len() - 5).unwrap_or(u32::MAX);
    bytes[1..5].copy_from_slice(&length.to_be_bytes());
    bytes
}

/// A streaming call, in either direction.
pub struct Call {
    body: Incoming,
    buffer: BytesMut,
    sender: Sender,
    /// Dropped when the first message has arrived.
    awaiting_first_message: Option<oneshot::Sender<()>>,
    keepalive: Duration,
    /// The client's `Connect-Timeout-Ms`.
    pub timeout: Option<Duration>,
    /// When the stream fails with `deadline_exceeded`; at first, after `timeout`.
    pub deadline: Option<Instant>,
}

/// Runs `serve` on its own task, so that a client's disconnect cannot cancel it halfway. The
/// response begins only after the first message has arrived, because the Python SDK stops sending
/// once it sees a response.
pub async fn stream(
    request: Request,
    serve: impl AsyncFnOnce(&mut Call) -> Result<()> + 'static,
) -> Result<Response> {
    check_codec(&request, STREAM_TYPE)?;
    let number = |name| match web::header(&request, name).map(str::parse::<u64>).transpose() {
        Ok(number) => Ok(number.filter(|number| *number > 0)),
        Err(_) => Err(invalid(format!("the {name} header is not a whole number"))),
    };
    let timeout = number("connect-timeout-ms")?.map(Duration::from_millis);
    let keepalive =
        number("keepalive-ping-interval")?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let (sender, body) = Body::channel();
    let (awaiting_first_message, heard) = oneshot::channel();
    let mut call = Call {
        body: request.into_body(),
        buffer: BytesMut::new(),
        sender,
        awaiting_first_message: Some(awaiting_first_message),
        keepalive,
        timeout,
        deadline,
    };
    tokio::task::spawn_local(async move {
        let end = match serve(&mut call).await {
            Ok(()) => json!({}),
            Err(error) => json!({"error": describe(&error)}),
        };
        let mut bytes = envelope(|bytes| web::append_json(bytes, &end));
        bytes[0] = END_OF_STREAM;
        // This fails only if the client has gone.
        let _ = call.sender.send(Ok(bytes.into())).await;
    });
    let _ = heard.await;
    Ok(web::reply(StatusCode::OK, STREAM_TYPE, body))
}

fn gone() -> Error {
    Code::Unavailable.error("the client has gone")
}

impl Call {
    /// The client's next message, or none at the end of its stream.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(mut length) = self.buffer.get(1..5) {
                let length = length.get_u32() as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(invalid(format!(
                        "a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}"
                    )));
                }
                if self.buffer.len() >= 5 + length {
                    self.awaiting_first_message = None;
                    return web::parse(&self.buffer.split_to(5 + length)[5..]).map(Some);
                }
            }
            match self.body.frame().await {
                Some(frame) => self
                    .buffer
                    .extend_from_slice(&frame.map_err(|_| gone())?.into_data().unwrap_or_default()),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(invalid("the request ends in the middle of a message")),
            }
        }
    }

    /// The message of a call that streams only its reply.
    pub async fn only_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let message =
            self.receive().await?.ok_or_else(|| invalid("the request holds no message"))?;
        // hyper notices a client's leaving only once the request has been read to its end.
        match self.receive::<serde::de::IgnoredAny>().await? {
            None => Ok(message),
            Some(_) => Err(invalid("the request holds more than one message")),
        }
    }

    /// Waits until the client can take a message.
    pub async fn reserve(&self) -> Result<Permit<'_, Result<Bytes>>> {
        self.sender.reserve().await.map_err(|_| gone())
    }

    pub async fn send(&self, message: &impl Serialize) -> Result<()> {
        self.reserve().await?.send(Ok(envelope(|bytes| web::append_json(bytes, message)).into()));
        Ok(())
    }

    /// Waits for `event`, sending `keepalive` after each long silence. Fails at the deadline, or
    /// when the client goes.
    pub async fn wait_for<T>(
        &self,
        event: impl Future<Output = T>,
        keepalive: &impl Serialize,
    ) -> Result<T> {
        let expiry = async {
            match self.deadline {
                Some(deadline) if deadline <= Instant::now() => {}
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        };
        tokio::pin!(event, expiry);
        loop {
            tokio::select! {
                biased;
                () = &mut expiry => return Err(Code::DeadlineExceeded.error("the stream's timeout has passed")),
                outcome = &mut event => return Ok(outcome),
                () = self.sender.closed() => return Err(gone()),
                () = sleep(self.keepalive) => self.send(keepalive).await?,
            }
        }
    }
}
