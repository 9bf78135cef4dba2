//! The connections to the server that one connection of a guest leads to.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use ortet_downloads::{Body, BoxError};
use ortet_net::{BoxStream, Flow};
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use crate::tls::{HTTP2, Roots};

pub(crate) const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
/// How many HTTP/2 streams a guest's connection may have.
pub(crate) const MAX_STREAMS: u32 = 100;
/// The most that is read ahead on an HTTP/1 connection, and so the longest head of a message.
pub(crate) const BUFFER_BYTES: usize = 128 << 10;
/// The most that an HTTP/2 server may send ahead on one stream.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_HEADERS: usize = 256;
const IDLE_CONNECTIONS: usize = 8;
const IDLE_PATIENCE: Duration = Duration::from_secs(60);

/// Keeps its connections for the next request, and shares them with no other connection of a guest.
pub(crate) type Pool = Client<Dialer, Body>;

/// A guest that speaks HTTP/1 gets a server that does, so that it can upgrade the connection.
pub(crate) fn pool(flow: Arc<dyn Flow>, roots: Arc<Roots>, http2: bool) -> Pool {
    let is_tls = flow.is_tls();
    let connect: Connect = Arc::new(move || {
        let flow = flow.clone();
        Box::pin(async move { flow.connect().await })
    });
    Dialer { connect, is_tls, roots, http2 }.pool()
}

/// Opens a connection to a server.
pub type Connect = Arc<dyn Fn() -> BoxFuture<'static, io::Result<BoxStream>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Dialer {
    pub connect: Connect,
    pub is_tls: bool,
    pub roots: Arc<Roots>,
    pub http2: bool,
}

impl Dialer {
    pub(crate) fn pool(self) -> Pool {
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_PATIENCE)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .http1_max_buf_size(BUFFER_BYTES)
            .http1_max_headers(MAX_HEADERS)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            // So that streams which the guest does not read hold up no other.
            .http2_initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
            .http2_max_header_list_size(64 << 10)
            .http2_max_send_buf_size(BUFFER_BYTES)
            .build(self)
    }

    async fn dial(self, url: Uri) -> Result<ServerStream, BoxError> {
        let stream = (self.connect)().await?;
        if !self.is_tls {
            return Ok(ServerStream { stream: TokioIo::new(stream), is_http2: false });
        }
        let name = ServerName::try_from(url.host().unwrap_or_default().to_owned())?;
        let connector = TlsConnector::from(Arc::new(self.roots.towards_server(self.http2).await?));
        let handshake = tokio::time::timeout(HANDSHAKE_PATIENCE, connector.connect(name, stream));
        let stream =
            handshake.await.map_err(|_| "it did not finish the TLS handshake in time")??;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok(ServerStream { stream: TokioIo::new(Box::new(stream)), is_http2 })
    }
}

impl tower_service::Service<Uri> for Dialer {
    type Response = ServerStream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<ServerStream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().dial(url))
    }
}

pub(crate) struct ServerStream {
    stream: TokioIo<BoxStream>,
    is_http2: bool,
}

impl Connection for ServerStream {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl Read for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl Write for ServerStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
