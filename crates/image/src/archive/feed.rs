//! Streams what a blocking thread writes to a guest.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use ortet_agent_client::{Body, BoxError};
use tokio::sync::{mpsc, oneshot};

use super::ArchiveError;
use crate::error::{Error, Result};

struct Pipe(mpsc::Sender<Result<Frame<Bytes>, BoxError>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = Frame::data(Bytes::copy_from_slice(bytes));
        self.0.blocking_send(Ok(frame)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Succeeds only if both sides do. When one fails the other does too, and the error is the first's.
pub(crate) async fn feed<Call: Future<Output = ortet_agent_client::Result<()>>>(
    produce: impl FnOnce(&mut dyn Write) -> Result<(), ArchiveError> + Send + 'static,
    consume: impl FnOnce(Body) -> Call,
) -> Result<()> {
    let (sender, mut frames) = mpsc::channel(8);
    let (report, mut produced) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let mut pipe = BufWriter::with_capacity(256 << 10, Pipe(sender));
        let outcome = produce(&mut pipe).and_then(|()| pipe.flush().map_err(ArchiveError::Output));
        let failed = outcome.is_err();
        // Sending fails only when nobody waits any more.
        let _ = report.send(outcome);
        if failed {
            let (Pipe(sender), _) = pipe.into_parts();
            let _ = sender.blocking_send(Err("the archive was refused".into()));
        }
    });
    let body = StreamBody::new(stream::poll_fn(move |context| frames.poll_recv(context)));
    match consume(body.boxed_unsync()).await {
        Ok(()) => Ok(produced.await.map_err(io::Error::other)??),
        Err(refusal) => match produced.try_recv() {
            Ok(Err(cause)) if !matches!(cause, ArchiveError::Output(_)) => Err(cause.into()),
            _ => Err(Error::Agent(refusal)),
        },
    }
}
