//! A client's socket, watched for stalls and closed politely.
//!
//! hyper has one timer for both an idle connection and a half-sent request. The first is normal and
//! may last minutes; the second must end quickly. This wrapper tells them apart: a byte that arrives
//! while no request is being served starts a head, and the head has a deadline. So has a
//! client that stops reading a response, unless that is marked [`Unhurried`].

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Response, StatusCode};
use hyper::body::{Body, Frame, SizeHint};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};
use tokio_rustls::server::TlsStream;

/// Closing a socket with unread input resets it, and the client loses the refusal that it was sent.
/// So input is discarded for this long first.
const LINGER: Duration = Duration::from_secs(5);

/// Marks a response that its client may read as slowly as it likes, as it would a pipe.
#[derive(Clone)]
pub(crate) struct Unhurried;

/// What a connection's requests tell its socket.
#[derive(Default)]
pub(super) struct Activity {
    /// Counts the starts and ends of requests: odd while one is being served.
    turn: AtomicU64,
    /// Whether a response failed after it had begun.
    broken: AtomicBool,
    /// Whether the latest response is [`Unhurried`].
    unhurried: AtomicBool,
}

impl Activity {
    pub fn begin(self: &Arc<Self>) -> Busy {
        self.turn.fetch_add(1, Relaxed);
        Busy(Some(Arc::clone(self)))
    }

    fn idle_turn(&self) -> Option<u64> {
        Some(self.turn.load(Relaxed)).filter(|turn| turn.is_multiple_of(2))
    }
}

/// Marks a request as being served, until dropped.
pub(super) struct Busy(Option<Arc<Activity>>);

impl Busy {
    pub fn until_sent<B>(mut self, response: Response<B>) -> Response<Tracked<B>> {
        if let Some(activity) = &self.0 {
            activity.unhurried.store(response.extensions().get::<Unhurried>().is_some(), Relaxed);
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            // What follows an upgrade is not HTTP, so this request never ends.
            self.0 = None;
        }
        response.map(|body| Tracked { body, busy: self })
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some(activity) = &self.0 {
            activity.turn.fetch_add(1, Relaxed);
        }
    }
}

/// A response body that keeps its connection busy.
pub(super) struct Tracked<B> {
    body: B,
    busy: Busy,
}

impl<B: Body + Unpin> Body for Tracked<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        if let (Poll::Ready(Some(Err(_))), Some(activity)) = (&frame, &self.busy.0) {
            activity.broken.store(true, Relaxed);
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

/// A client's stream, in TLS or not.
pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    fn socket(&self) -> &TcpStream;
}

impl Stream for TcpStream {
    fn socket(&self) -> &TcpStream {
        self
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> &TcpStream {
        self.get_ref().0
    }
}

pub(super) struct Watched<S: Stream> {
    stream: S,
    activity: Arc<Activity>,
    stall_timeout: Duration,
    /// The idle turn in which the latest head began, and when it must be complete.
    head: (u64, Instant),
    timer: Pin<Box<Sleep>>,
    /// Runs while the client takes no output.
    blocked: Option<Pin<Box<Sleep>>>,
    lingering: bool,
    /// Held here because an upgraded socket outlives its connection's task.
    _slot: OwnedSemaphorePermit,
}

impl<S: Stream> Watched<S> {
    pub fn new(
        stream: S,
        activity: Arc<Activity>,
        stall_timeout: Duration,
        slot: OwnedSemaphorePermit,
    ) -> Self {
        let timer = Box::pin(sleep(stall_timeout));
        Self {
            stream,
            activity,
            stall_timeout,
            head: (0, timer.deadline()),
            timer,
            blocked: None,
            lingering: false,
            _slot: slot,
        }
    }

    /// Runs `write`, and fails once the client has kept it waiting for too long.
    fn poll_output<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = write(Pin::new(&mut self.stream), cx);
        if written.is_ready() || self.activity.unhurried.load(Relaxed) {
            self.blocked = None;
            return written;
        }
        ready!(self.poll_stalled(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let blocked = self.blocked.get_or_insert_with(|| Box::pin(sleep(self.stall_timeout)));
        // The reset also frees what the kernel holds for the client.
        blocked.as_mut().poll(cx).map(|()| self.activity.broken.store(true, Relaxed))
    }
}

impl<S: Stream> Drop for Watched<S> {
    fn drop(&mut self) {
        // A broken response ends in a reset. Some SDKs take an orderly close in the middle of a body
        // for a protocol error, and then never ask what became of the sandbox.
        if self.activity.broken.load(Relaxed) {
            let _ = SockRef::from(self.stream.socket()).set_linger(Some(Duration::ZERO));
        }
    }
}

impl<S: Stream> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buf);
        let Some(turn) = self.activity.idle_turn() else {
            return read;
        };
        let (head_turn, deadline) = self.head;
        if read.is_ready() {
            if turn != head_turn {
                self.head = (turn, Instant::now() + self.stall_timeout);
            }
            return read;
        }
        // The timer is touched only when a head arrives in pieces, which is rare.
        if turn == head_turn {
            if self.timer.deadline() != deadline {
                self.timer.as_mut().reset(deadline);
            }
            ready!(self.timer.as_mut().poll(cx));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        Poll::Pending
    }
}

impl<S: Stream> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_output(cx, |stream, cx| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_output(cx, |stream, cx| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_output(cx, S::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.lingering {
            ready!(self.poll_output(cx, S::poll_shutdown))?;
            // On an upgraded connection this is a half-close, and the input is still wanted.
            if self.activity.idle_turn().is_none() {
                return Poll::Ready(Ok(()));
            }
            self.lingering = true;
            self.timer.as_mut().reset(Instant::now() + LINGER);
        }
        let mut scratch = [0; 16 * 1024];
        while self.timer.as_mut().poll(cx).is_pending() {
            let mut discarded = ReadBuf::new(&mut scratch);
            let read = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut discarded));
            if read.is_err() || discarded.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
