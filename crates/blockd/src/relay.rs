//! The worker's way to other nodes, which leads through the server.
//!
//! The server alone knows the cluster and its secret, and verifies what peers send. While it is
//! away, or has peers off, nothing listens here and the worker reads from the repository.
//!
//! A request is a line of JSON on a connection of its own. The reply has a byte for each chunk,
//! which says whether the chunk follows it.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ortet_store::{Peers, SharedBlob};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::options::DaemonDir;
use crate::protocol::{MAX_REQUEST_BYTES, encode};
use crate::{Error, Result};

/// A server that is silent for this long has hung, and is left alone for ten times as long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct ChunkRequest {
    blob: SharedBlob,
    chunks: Range<u64>,
}

/// The worker's end.
pub(crate) struct Relay {
    socket: PathBuf,
    hung: Mutex<Option<Instant>>,
}

impl Relay {
    pub fn new(home: &DaemonDir) -> Self {
        Self { socket: home.relay_socket(), hung: Mutex::default() }
    }

    fn ask(&self, wanted: ChunkRequest, found: &mut Vec<Option<Bytes>>) -> io::Result<()> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(&encode(&wanted)?)?;
        for chunk in wanted.chunks {
            let mut follows = [0];
            stream.read_exact(&mut follows)?;
            let mut content = (follows == [1]).then(|| vec![0; wanted.blob.chunk_len(chunk)]);
            content.as_mut().map_or(Ok(()), |content| stream.read_exact(content))?;
            found.push(content.map(Bytes::from));
        }
        Ok(())
    }
}

impl Peers for Relay {
    fn read(&self, blob: SharedBlob, chunks: Range<u64>) -> Vec<Option<Bytes>> {
        let mut found = Vec::new();
        let resting = self.hung.lock().is_some_and(|since| since.elapsed() < 10 * TIMEOUT);
        if !resting
            && let Err(error) = self.ask(ChunkRequest { blob, chunks }, &mut found)
            && error.kind() == io::ErrorKind::WouldBlock
        {
            tracing::warn!("the server does not answer, so peers are not asked for a while");
            *self.hung.lock() = Some(Instant::now());
        }
        found
    }
}

/// The server's end, which answers for as long as the future runs.
pub(crate) fn listen<R, F>(
    home: &DaemonDir,
    read: R,
) -> Result<impl Future<Output = ()> + use<R, F>>
where
    R: Fn(SharedBlob, Range<u64>) -> F + Clone + Send + 'static,
    F: Future<Output = Vec<Option<Bytes>>> + Send + 'static,
{
    let _ = std::fs::remove_file(home.relay_socket());
    let listener = tokio::net::UnixListener::bind(home.relay_socket())
        .map_err(Error::file("listen in", home.path()))?;
    Ok(async move {
        loop {
            match listener.accept().await {
                // If an answer fails, the worker reads from the repository.
                Ok((stream, _)) => drop(tokio::spawn(answer(stream, read.clone()))),
                Err(error) => {
                    tracing::warn!("cannot take a request of the storage daemon: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    })
}

async fn answer<F: Future<Output = Vec<Option<Bytes>>>>(
    mut stream: tokio::net::UnixStream,
    read: impl FnOnce(SharedBlob, Range<u64>) -> F,
) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    let ChunkRequest { blob, chunks } = serde_json::from_str(&line)?;
    for content in tokio::time::timeout(TIMEOUT * 9 / 10, read(blob, chunks)).await? {
        stream.write_u8(content.is_some().into()).await?;
        stream.write_all(&content.unwrap_or_default()).await?;
    }
    Ok(())
}
