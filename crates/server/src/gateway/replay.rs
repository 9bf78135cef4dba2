//! A request's body that can be sent to a second node, if the first turns out not to have the sandbox.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use ortet_agent_client::BoxError;
use parking_lot::Mutex;

use crate::cluster::RequestBody;

/// More than any command, and than a node lets in before it refuses.
const KEPT_BYTES: usize = 4 << 20;

pub(super) struct Replay(Arc<Mutex<BodyBuffer>>);

struct BodyBuffer {
    rest: RequestBody,
    ended: bool,
    /// All that has been read, until that is too much or no longer wanted.
    /// It is copied, since each small part would hold on to a large buffer.
    kept: Option<Vec<u8>>,
    limit: usize,
    /// How many bodies have been made. Only the last may read.
    plays: u32,
    /// How many of the kept bytes the last has given.
    position: usize,
}

struct Playback(Arc<Mutex<BodyBuffer>>, u32);

impl Replay {
    pub fn new(rest: RequestBody) -> Self {
        let (ended, kept) = (rest.is_end_stream(), Some(Vec::new()));
        Self(Arc::new(Mutex::new(BodyBuffer {
            rest,
            ended,
            kept,
            limit: KEPT_BYTES,
            plays: 0,
            position: 0,
        })))
    }

    /// The body from its start, unless too much of it has passed.
    pub fn play(&self) -> Option<RequestBody> {
        let mut buffer = self.0.lock();
        buffer.kept.as_ref()?;
        (buffer.plays, buffer.position) = (buffer.plays + 1, 0);
        Some(Playback(self.0.clone(), buffer.plays).boxed_unsync())
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        self.0.lock().limit = 0;
    }
}

impl BodyBuffer {
    fn next_kept(&self) -> Option<&[u8]> {
        self.kept.as_ref()?.get(self.position..).filter(|rest| !rest.is_empty())
    }
}

impl Body for Playback {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let buffer = &mut *self.0.lock();
        if buffer.plays != self.1 {
            return Poll::Ready(Some(Err("the request has gone to another node".into())));
        }
        if let Some(data) = buffer.next_kept().map(Bytes::copy_from_slice) {
            buffer.position += data.len();
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let frame =
            if buffer.ended { None } else { ready!(Pin::new(&mut buffer.rest).poll_frame(cx)) };
        let data = frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref));
        match (data, &mut buffer.kept) {
            (None, _) => buffer.ended = true,
            (Some(Some(data)), Some(kept)) if kept.len() + data.len() < buffer.limit => {
                kept.extend_from_slice(data);
                buffer.position = kept.len();
            }
            _ => buffer.kept = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let buffer = self.0.lock();
        buffer.plays == self.1 && buffer.ended && buffer.next_kept().is_none()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::StreamBody;

    use super::*;

    fn replay(parts: Vec<Vec<u8>>) -> Replay {
        let frames = parts.into_iter().map(|part| Ok(Frame::data(part.into())));
        Replay::new(StreamBody::new(futures_util::stream::iter(frames)).boxed_unsync())
    }

    #[tokio::test]
    async fn a_second_node_gets_the_whole_body_and_the_first_no_more_of_it() {
        let replay = replay(vec![b"one ".into(), b"two ".into(), b"three".into()]);
        let mut first = replay.play().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.play().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        drop(replay);
        assert_eq!(second.collect().await.unwrap().to_bytes(), "one two three");
    }

    #[tokio::test]
    async fn a_long_body_passes_whole_but_only_once() {
        let replay = replay(vec![vec![7; KEPT_BYTES / 2]; 3]);
        let passed = replay.play().unwrap().collect().await.unwrap().to_bytes();
        assert_eq!(passed.len(), KEPT_BYTES / 2 * 3);
        assert!(replay.play().is_none());
    }
}
