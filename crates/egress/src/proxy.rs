//! Takes a guest's connection from the relay, ends its TLS, and speaks HTTP on it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use async_trait::async_trait;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use ortet_downloads::BoxError;
use ortet_net::{BoxStream, Flow, Owner, WebProxy};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::dial::{self, BUFFER_BYTES, HANDSHAKE_PATIENCE, MAX_STREAMS};
use crate::exchange::{Exchanges, MAX_REQUESTS};
use crate::target::Origin;
use crate::tls::{self, HTTP2, Roots, RootsError};
use crate::{ProxyServices, Report};

// A guest is next door, so small windows cost it no speed.
const STREAM_WINDOW: u32 = 128 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;

/// A node's egress proxy.
pub struct Proxy {
    services: Arc<ProxyServices>,
    roots: Arc<Roots>,
    /// For each sandbox that has a connection here, its turns to make requests.
    turns: Mutex<HashMap<String, Weak<Semaphore>>>,
}

#[async_trait]
impl WebProxy for Proxy {
    async fn serve(&self, guest: BoxStream, flow: Arc<dyn Flow>) {
        if let Err(error) = self.serve_to_end(guest, &flow).await {
            let (sandbox, name) = (&flow.owner().sandbox, flow.name());
            tracing::debug!(sandbox, name, %error, "a connection to the proxy failed");
        }
    }
}

impl Proxy {
    /// Servers are verified against the host's authorities, and those in `upstream_ca_file`.
    pub fn new(
        services: ProxyServices,
        upstream_ca_file: Option<&Path>,
    ) -> Result<Self, RootsError> {
        let roots = Arc::new(Roots::new(upstream_ca_file)?);
        Ok(Self { services: Arc::new(services), roots, turns: Mutex::default() })
    }

    /// For requests of the node's own, whose servers are verified in the same way.
    pub fn posters(&self) -> crate::Posters {
        crate::Posters(self.roots.clone())
    }

    async fn serve_to_end(&self, guest: BoxStream, flow: &Arc<dyn Flow>) -> Result<(), BoxError> {
        let origin = Origin::new(flow.name(), flow.to(), flow.is_tls());
        let (guest, is_http2) = if origin.is_tls {
            let accepted = self.accept_tls(guest, flow.owner(), &origin.name).await;
            accepted.inspect_err(|_| _ = self.services.meters.failed_handshakes.inc())?
        } else {
            (guest, false)
        };
        let exchanges = Arc::new(Exchanges {
            services: self.services.clone(),
            flow: flow.clone(),
            origin,
            pool: dial::pool(flow.clone(), self.roots.clone(), is_http2),
            is_http2,
            turns: self.turns_of(&flow.owner().sandbox),
            websocket: Mutex::default(),
        });
        speak_http(guest, exchanges).await
    }

    /// Also gives whether the guest chose HTTP/2.
    async fn accept_tls(
        &self,
        guest: BoxStream,
        owner: &Owner,
        name: &str,
    ) -> Result<(BoxStream, bool), BoxError> {
        let authority =
            self.services.authorities.authority(&owner.team).await.inspect_err(|why| {
                let text = format!("the node cannot read its certificate authority: {why}");
                self.services.reports.report(owner, Report::Unavailable(text));
            })?;
        let config = tls::towards_guest(authority.leaf(name, SystemTime::now())?)?;
        let handshake = TlsAcceptor::from(Arc::new(config)).accept(guest);
        let guest = tokio::time::timeout(HANDSHAKE_PATIENCE, handshake).await??;
        let is_http2 = guest.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok((Box::new(guest), is_http2))
    }

    fn turns_of(&self, sandbox: &str) -> Arc<Semaphore> {
        let mut all = self.turns.lock();
        all.get(sandbox).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(MAX_REQUESTS));
            all.retain(|_, turns| turns.strong_count() > 0);
            all.insert(sandbox.into(), Arc::downgrade(&turns));
            turns
        })
    }
}

async fn speak_http(guest: BoxStream, exchanges: Arc<Exchanges>) -> Result<(), BoxError> {
    let (guest, shared) = (TokioIo::new(guest), exchanges.clone());
    let service = service_fn(move |request| {
        let exchanges = shared.clone();
        async move { Ok::<_, Infallible>(exchanges.answer(request).await) }
    });
    if exchanges.is_http2 {
        let ended = CancellationToken::new();
        let _end_streams = ended.clone().drop_guard();
        let connection = http2::Builder::new(StreamTasks(ended))
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(64 << 10)
            .max_send_buf_size(BUFFER_BYTES)
            .serve_connection(guest, service);
        return Ok(connection.await?);
    }
    let connection = http1::Builder::new()
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true)
        .serve_connection(guest, service);
    connection.with_upgrades().await?;
    let websocket = exchanges.websocket.lock().take();
    match websocket {
        Some(websocket) => websocket.carry().await,
        None => Ok(()),
    }
}

/// Runs the streams of an HTTP/2 connection, and ends them with it.
#[derive(Clone)]
struct StreamTasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for StreamTasks {
    fn execute(&self, stream: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(stream));
    }
}
