//! Carrying an open TCP connection between the guest and a host.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, timeout_at};

use super::greeting::{self, ParseResult};
use super::permit::Permit;
use crate::kernel::set_option;

const CHUNK: usize = 64 << 10;
/// How long the rest of a greeting may take on the web's ports, and elsewhere, where what looks like
/// the start of one may be a whole message of some other protocol.
const WEB_GREETING_TIMEOUT: Duration = Duration::from_secs(30);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
/// After a peer has stopped reading, how long its remaining data may take to be forwarded.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Chooses how the connection ends if the socket is closed, by us or by our death. Anything short of
/// both sides finishing must be a reset, or a download that was cut off would look complete.
pub(super) fn reset_on_close(socket: &impl AsFd, reset: bool) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::Linger, &libc::linger { l_onoff: reset.into(), l_linger: 0 })?)
}

/// Keeps a guest from parking megabytes in the host's send buffer for a peer that does not read.
fn limit_unsent(socket: &TcpStream) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, 128 << 10)
}

/// Copies both ways until both sides have finished or either fails.
pub(super) async fn carry(guest: TcpStream, host: TcpStream, permit: &Permit) {
    let forwarder = Forwarder { permit, broken: AtomicBool::new(false) };
    if let Err(error) = forwarder.run(guest, host).await {
        tracing::trace!(%error, "reset a guest's connection");
    }
}

struct Forwarder<'a> {
    permit: &'a Permit,
    /// Set when a write fails, after which an end of file no longer means that all was sent.
    broken: AtomicBool,
}

impl Forwarder<'_> {
    async fn run(&self, mut guest: TcpStream, mut host: TcpStream) -> io::Result<()> {
        reset_on_close(&host, true)?;
        limit_unsent(&host)?;
        let (from_guest, mut to_guest) = guest.split();
        let (from_host, mut to_host) = host.split();
        let outward = async {
            self.pass(&self.read_greeting(&from_guest).await?, &mut to_host).await?;
            self.copy(&from_guest, &mut to_host).await
        };
        tokio::select! {
            biased;
            both = async { tokio::try_join!(outward, self.copy(&from_host, &mut to_guest)) } => both?,
            _ = from_guest.ready(Interest::ERROR) => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        reset_on_close(&guest, false)?;
        reset_on_close(&host, false)
    }

    /// Reads the guest's first bytes and notes what they say. They are held back until that is known
    /// if a name matters now; otherwise the note serves only a later policy.
    async fn read_greeting(&self, guest: &ReadHalf<'_>) -> io::Result<Vec<u8>> {
        let mut bytes = read(guest).await?;
        if bytes.is_empty() {
            return Ok(bytes);
        }
        let time_limit = if self.permit.target.lock().is_web_port() {
            WEB_GREETING_TIMEOUT
        } else {
            GREETING_TIMEOUT
        };
        let deadline = Instant::now() + time_limit;
        let mut reads = 1;
        let greeting = loop {
            let so_far = match greeting::read(&bytes) {
                ParseResult::Done(greeting) => break greeting,
                ParseResult::Partial(greeting) => greeting,
            };
            // Each read parses everything again, so their number is bounded as well as the size.
            if !self.permit.asks_name() || bytes.len() >= CHUNK || reads == 64 {
                break so_far;
            }
            match timeout_at(deadline, read(guest)).await.unwrap_or(Ok(vec![]))? {
                more if more.is_empty() => break so_far,
                more => bytes.extend(more),
            }
            reads += 1;
        };
        self.permit.target.lock().greeting = greeting;
        Ok(bytes)
    }

    async fn copy(&self, from: &ReadHalf<'_>, to: &mut WriteHalf<'_>) -> io::Result<()> {
        loop {
            match read(from).await? {
                chunk if !chunk.is_empty() => self.pass(&chunk, to).await?,
                _ if self.broken.load(Ordering::Relaxed) => {
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                _ => return to.shutdown().await,
            }
        }
    }

    async fn pass(&self, bytes: &[u8], to: &mut WriteHalf<'_>) -> io::Result<()> {
        if !self.permit.holds() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let result = to.write_all(bytes).await;
        if result.is_err() {
            // The peer may have said why it hung up, as with an upload that is too large. The other
            // direction passes that on, and then ends the connection.
            self.broken.store(true, Ordering::Relaxed);
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        }
        result
    }
}

/// The next bytes, or none at the end. An idle connection holds no buffer.
async fn read(from: &ReadHalf<'_>) -> io::Result<Vec<u8>> {
    loop {
        from.readable().await?;
        let mut chunk = Vec::with_capacity(CHUNK);
        match from.try_read_buf(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result.map(|_| chunk),
        }
    }
}
