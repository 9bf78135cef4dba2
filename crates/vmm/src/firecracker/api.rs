//! A client for Firecracker's HTTP API.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use crate::error::Context;
use crate::process::{Handle, Process, printable};
use crate::{Error, Result};

const MAX_REPLY_BYTES: usize = 64 << 10;
/// When to try the socket again if Firecracker prints nothing.
const QUIET: Duration = Duration::from_millis(200);

/// Waits until a Firecracker that has just started listens.
///
/// It cannot be handed a socket, but it prints a line once it has bound its own. That is a better
/// event than inotify's, which comes before `listen`.
pub(super) async fn listening(vmm: &Process) -> Result<()> {
    let mut output = vmm.output();
    loop {
        output.mark_unchanged();
        match vmm.handle().connect().await {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                if let Ok(changed) = tokio::time::timeout(QUIET, output.changed()).await {
                    changed.map_err(|_| error).doing("connect to Firecracker")?;
                }
            }
            other => return other.map(drop).doing("connect to Firecracker"),
        }
    }
}

/// Makes one request, on a connection of its own, so that a cancelled one leaves nothing behind.
pub(super) async fn call(
    vmm: &Handle,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<()> {
    call_over(vmm.connect(), method, path, body).await
}

pub(crate) async fn call_over(
    connect: impl Future<Output = io::Result<tokio::net::UnixStream>>,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<()> {
    let name = format!("{method} {path}");
    let body = Full::new(body.map_or_else(Bytes::new, |body| body.to_string().into()));
    let exchange = async {
        let request = Request::builder().method(method).uri(path).body(body)?;
        let stream = TokioIo::new(connect.await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let reply = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok((head.status, Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes()))
        };
        // The connection ends when `sender` is dropped, and its errors reach the reply.
        let reply: Result<_, Box<dyn std::error::Error + Send + Sync>> =
            tokio::join!(reply, connection).0;
        reply
    };
    let reply = exchange.await.map_err(io::Error::other);
    let (status, body) = reply.doing(format_args!("send {name} to Firecracker"))?;
    if status.is_success() {
        return Ok(());
    }
    let fault: Value = serde_json::from_slice(&body).unwrap_or_default();
    let reason = printable(fault["fault_message"].as_str().unwrap_or(status.as_str()));
    Err(Error::Refused { request: name, reason })
}
