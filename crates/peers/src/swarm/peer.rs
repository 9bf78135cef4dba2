//! Reads from one peer, and leaves it alone for a while when it fails.

use std::error::Error;
use std::time::{Duration, Instant};

use bytes::Bytes;
use iroh::endpoint::{Connection, RecvStream};
use ortet_store::SharedBlob;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Inner;
use super::serve::IDLE_TIMEOUT;
use super::wire::{ALPN, Address, Request, STREAMS};

/// A back-off doubles with each failure in a row. A wrong answer earns the longest at once.
const SHORTEST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

pub(crate) struct Peer {
    address: Address,
    streams: Semaphore,
    /// With the time of its last use.
    connection: tokio::sync::Mutex<Option<(Connection, Instant)>>,
    /// When its latest back-off began, and how long that is.
    backoff: Mutex<Option<(Instant, Duration)>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("did not answer in time")]
    TimedOut,
    #[error("sent bytes that are not the layer's")]
    WrongBytes,
    #[error("failed: {0}")]
    Broken(String),
}

impl ReadError {
    fn broken(error: impl Error) -> Self {
        Self::Broken(ortet_util::root_cause(&error).to_string())
    }
}

async fn with_timeout<T>(
    time: Duration,
    work: impl Future<Output = Result<T, ReadError>>,
) -> Result<T, ReadError> {
    timeout(time, work).await.unwrap_or(Err(ReadError::TimedOut))
}

impl Peer {
    pub fn new(address: Address) -> Self {
        let (connection, backoff) = Default::default();
        Self { address, streams: Semaphore::new(STREAMS.into()), connection, backoff }
    }

    pub fn is_backed_off(&self) -> bool {
        self.backoff.lock().is_some_and(|(since, length)| since.elapsed() < length)
    }

    /// Fills what gaps it can in `found`, which are the chunks from `first`.
    /// What has come before a failure is verified, and stays.
    pub async fn read(
        &self,
        node: &Inner,
        blob: SharedBlob,
        first: u64,
        found: &mut [Option<Bytes>],
    ) -> Result<(), ReadError> {
        let _stream = self.streams.acquire().await;
        if self.is_backed_off() {
            // It failed while this read waited behind the others.
            return Err(ReadError::TimedOut);
        }
        node.counters.lock().requests += 1;
        let pass = node.membership.pass(node.endpoint.id(), self.address.id);
        let wanted = found.iter().rfold(0, |bits, chunk| bits << 1 | u16::from(chunk.is_none()));
        let request = Request { pass, digest: blob.digest, first, wanted };
        let exchange = async {
            let mut reply = with_timeout(node.timeout, self.send(node, request)).await?;
            for (at, chunk) in request.chunks() {
                found[at] = with_timeout(node.timeout, receive(&mut reply, blob, chunk)).await?;
            }
            Ok(())
        };
        let outcome = with_timeout(3 * node.timeout, exchange).await;
        match &outcome {
            Ok(()) => {
                self.backoff.lock().take_if(|(since, length)| since.elapsed() >= *length);
            }
            Err(failure) => self.fail(node, failure),
        }
        outcome
    }

    async fn send(&self, node: &Inner, request: Request) -> Result<RecvStream, ReadError> {
        let mut kept = self.connection.lock().await;
        let usable = |(connection, used): &(Connection, Instant)| {
            connection.close_reason().is_none() && used.elapsed() < IDLE_TIMEOUT / 2
        };
        let connection = match kept.take().filter(usable) {
            Some((connection, _)) => connection,
            None => node.endpoint.connect(self.address, ALPN).await.map_err(ReadError::broken)?,
        };
        *kept = Some((connection.clone(), Instant::now()));
        drop(kept);
        let (mut stream, reply) = connection.open_bi().await.map_err(ReadError::broken)?;
        stream.write_all(&request.encode()).await.map_err(ReadError::broken)?;
        stream.finish().map_err(ReadError::broken)?;
        Ok(reply)
    }

    fn fail(&self, node: &Inner, failure: &ReadError) {
        let wrong = matches!(failure, ReadError::WrongBytes);
        let mut counters = node.counters.lock();
        counters.failures += 1;
        counters.wrong_answers += u64::from(wrong);
        drop(counters);
        if let Ok(mut kept) = self.connection.try_lock() {
            *kept = None;
        }
        let mut backoff = self.backoff.lock();
        let length = match *backoff {
            _ if wrong => LONGEST_BACKOFF,
            // Requests that were under way together fail together, and count once.
            Some((since, length)) if since.elapsed() < length => return,
            Some((_, length)) => LONGEST_BACKOFF.min(2 * length),
            None => SHORTEST_BACKOFF,
        };
        *backoff = Some((Instant::now(), length));
        let (peer, seconds) = (self.address.socket, length.as_secs());
        tracing::warn!("the peer {peer} is not asked for {seconds} s, since it {failure}");
    }
}

async fn receive(
    reply: &mut RecvStream,
    blob: SharedBlob,
    chunk: u64,
) -> Result<Option<Bytes>, ReadError> {
    let len = reply.read_u32().await.map_err(ReadError::broken)?;
    if len == 0 {
        return Ok(None);
    }
    if u64::from(len) > SharedBlob::MAX_PROVEN_BYTES {
        return Err(ReadError::WrongBytes);
    }
    let mut proven = vec![0; len as usize];
    reply.read_exact(&mut proven).await.map_err(ReadError::broken)?;
    blob.verify(chunk, &proven).map(Some).ok_or(ReadError::WrongBytes)
}
