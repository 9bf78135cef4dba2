//! The connections to one agent.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use http::header::{HOST, HeaderValue};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use crate::socket::{self, Socket};
use crate::{Body, Dial, Error, Result};

/// Idle connections kept for each port.
const MAX_IDLE: usize = 4;

pub(crate) struct Connection {
    port: u16,
    sender: SendRequest<Body>,
    stream: Weak<TcpStream>,
}

impl Connection {
    pub(crate) async fn send(&mut self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.ready().await?;
        Ok(self.sender.send_request(request).await?)
    }

    /// Waits until the last exchange is over.
    pub(crate) async fn ready(&mut self) -> Result<()> {
        Ok(self.sender.ready().await?)
    }

    /// Runs `action` on the socket, unless it is closed.
    pub(crate) fn with_stream(&self, action: impl FnOnce(&TcpStream)) {
        if let Some(stream) = self.stream.upgrade() {
            action(&stream);
        }
    }
}

pub(crate) struct Pool {
    dial: Arc<dyn Dial>,
    /// Connections that are idle, or will be once their response has been read.
    kept: Mutex<Vec<Connection>>,
    /// The connection to the hold port, between two orders.
    pub(crate) hold: Mutex<Option<Socket>>,
    /// Whether that connection was opened for a rehearsal.
    pub(crate) is_rehearsing: AtomicBool,
    streams: Mutex<Vec<Weak<TcpStream>>>,
    pub(crate) received: Arc<AtomicUsize>,
}

impl Pool {
    pub(crate) fn new(dial: Arc<dyn Dial>) -> Self {
        Self {
            dial,
            kept: Mutex::default(),
            hold: Mutex::default(),
            is_rehearsing: AtomicBool::default(),
            streams: Mutex::default(),
            received: Arc::default(),
        }
    }

    /// Opens a socket that [`Self::disconnect`] can break off.
    pub(crate) async fn open(&self, port: u16) -> Result<Socket> {
        let stream = Arc::new(self.dial.dial(port).await.map_err(Error::Dial)?);
        socket::reset_on_close(&stream, true);
        let mut streams = self.streams.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        Ok(Socket(stream, self.received.clone()))
    }

    pub(crate) async fn connect(&self, port: u16) -> Result<Connection> {
        let socket = self.open(port).await?;
        let weak = Arc::downgrade(&socket.0);
        let (sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
        // Its errors reach the caller through the response or its body.
        tokio::spawn(driver.with_upgrades());
        Ok(Connection { port, sender, stream: weak })
    }

    /// Sends `request` on an idle connection, or else on a new one.
    pub(crate) async fn send(
        &self,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Connection)> {
        *request.version_mut() = http::Version::HTTP_11;
        request.headers_mut().entry(HOST).or_insert(HeaderValue::from_static("agent"));
        while let Some(mut connection) = self.take_idle(port) {
            match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, connection)),
                Err(mut error) => match error.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(error.into_error().into()),
                },
            }
        }
        let mut connection = self.connect(port).await?;
        Ok((connection.send(request).await?, connection))
    }

    fn take_idle(&self, port: u16) -> Option<Connection> {
        let mut kept = self.kept.lock();
        let index = kept.iter().rposition(|kept| kept.port == port && kept.sender.is_ready())?;
        Some(kept.remove(index))
    }

    /// Offers `connection` for reuse.
    pub(crate) fn keep(&self, connection: Connection) {
        let mut kept = self.kept.lock();
        let mut idle = 0;
        kept.retain(|kept| {
            let counts = kept.port == connection.port && kept.sender.is_ready();
            idle += usize::from(counts);
            !(kept.sender.is_closed() || counts && idle >= MAX_IDLE)
        });
        kept.push(connection);
    }

    /// A rehearsal's connection to the hold port, if no other has been opened since.
    pub(crate) fn take_lone_hold(&self) -> Option<Socket> {
        let is_alone = self.is_rehearsing.swap(false, Relaxed) && self.streams.lock().len() == 1;
        self.hold.lock().take_if(|_| is_alone)
    }

    pub(crate) fn disconnect(&self) {
        self.kept.lock().clear();
        self.hold.lock().take();
        let streams = std::mem::take(&mut *self.streams.lock());
        for stream in streams.iter().filter_map(Weak::upgrade) {
            socket::break_off(&stream);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.disconnect();
    }
}
