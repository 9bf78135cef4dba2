//! Answers members of the cluster, within limits.

use std::sync::Arc;
use std::time::Duration;

use iroh::endpoint::{Connection, Incoming, RecvStream, SendStream};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Inner;
use super::wire::Request;

/// Connections that have not yet shown a pass. They cannot crowd out those that have.
const MAX_UNAUTHENTICATED: usize = 64;
const MAX_MEMBERS: usize = 512;
/// Requests that are being answered. Each holds one chunk at a time.
const MAX_ANSWERS: usize = 32;
/// How long a caller has for its handshake and first request.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection without a new request is closed after this long.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

struct Server {
    inner: Arc<Inner>,
    members: Semaphore,
    answers: Arc<Semaphore>,
}

/// Serves until the endpoint is closed.
pub(crate) async fn accept(inner: Arc<Inner>) {
    let (members, answers) = (Semaphore::new(MAX_MEMBERS), Semaphore::new(MAX_ANSWERS).into());
    let server = Arc::new(Server { inner, members, answers });
    let unauthenticated = Arc::new(Semaphore::new(MAX_UNAUTHENTICATED));
    while let Some(incoming) = server.inner.endpoint.accept().await {
        if let Ok(permit) = unauthenticated.clone().try_acquire_owned() {
            tokio::spawn(server.clone().serve(incoming, permit));
        } else {
            server.inner.counters.lock().refusals += 1;
            incoming.refuse();
        }
    }
}

impl Server {
    async fn serve(self: Arc<Self>, incoming: Incoming, permit: OwnedSemaphorePermit) {
        let handshake = async {
            let connection = incoming.await.ok()?;
            let (send, receive) = connection.accept_bi().await.ok()?;
            let request = self.receive(&connection, receive).await?;
            Some((connection, send, request))
        };
        let Ok(Some((connection, send, request))) = timeout(HANDSHAKE_TIMEOUT, handshake).await
        else {
            return;
        };
        let Ok(_member) = self.members.try_acquire() else {
            return self.refuse(&connection, "it has too many connections");
        };
        drop(permit);
        let server = self.clone();
        tokio::spawn(timeout(ANSWER_TIMEOUT, async move { server.answer(request, send).await }));
        while let Ok(Ok((send, receive))) = timeout(IDLE_TIMEOUT, connection.accept_bi()).await {
            let (server, connection) = (self.clone(), connection.clone());
            tokio::spawn(timeout(ANSWER_TIMEOUT, async move {
                server.answer(server.receive(&connection, receive).await?, send).await
            }));
        }
    }

    /// The stream's request, if it is a member's.
    async fn receive(&self, connection: &Connection, mut stream: RecvStream) -> Option<Request> {
        let bytes = stream.read_to_end(Request::LEN).await.ok()?;
        let pass = self.inner.membership.pass(connection.remote_id(), self.inner.endpoint.id());
        let request = Request::decode(&bytes).filter(|request| request.pass == pass);
        if request.is_none() {
            self.refuse(connection, "it serves only nodes that have its cluster's secret");
        }
        request
    }

    fn refuse(&self, connection: &Connection, why: &str) {
        self.inner.counters.lock().refusals += 1;
        connection.close(1_u8.into(), why.as_bytes());
    }

    async fn answer(&self, request: Request, mut stream: SendStream) -> Option<()> {
        // Blocking work outlives a timeout, so it holds the turn too.
        let turn = Arc::new(self.answers.clone().acquire_owned().await.ok()?);
        let (inner, held) = (self.inner.clone(), turn.clone());
        let (offer, _) =
            spawn_blocking(move || (inner.provider.offer(request.digest), held)).await.ok()?;
        for (_, chunk) in request.chunks() {
            let (offer, held) = (offer.clone(), turn.clone());
            let prove = move || (offer.and_then(|offer| offer.chunk(chunk)), held);
            let proven = spawn_blocking(prove).await.ok()?.0.unwrap_or_default();
            stream.write_u32(proven.len().try_into().ok()?).await.ok()?;
            self.inner.counters.lock().served_bytes += proven.len() as u64;
            stream.write_all(&proven).await.ok()?;
        }
        stream.finish().ok()
    }
}
