//! An NFSv3 server (RFC 1813) for one VM, with the volumes that the VM was given.
//!
//! It keeps nothing about its client. A file handle names its file by itself, so a guest goes on
//! after a restore, a restart of the server or a move, as soon as it has connected again.
//!
//! The crate `nfs3_types` has the protocol's messages. Its companion, `nfs3_server`, is not used:
//! that has no hard links, does not say which user is calling, and lets a client take any amount
//! of memory.

mod attributes;
mod call;
mod caller;
mod files;
mod folders;
mod handles;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nfs3_types::rpc::fragment_header;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};

use self::call::Exports;
pub use self::handles::check_servable;
use crate::Store;

/// The most that one read or write carries.
const MAX_DATA_BYTES: u32 = 1 << 20;
const MAX_CALL_BYTES: usize = MAX_DATA_BYTES as usize + 8192;

/// How many of one guest's calls are worked on at once.
const CALLS_AT_ONCE: u32 = 8;

/// Linux uses one for all its mounts, and another while it makes a mount.
const MAX_CONNECTIONS: usize = 4;

/// How many calls of a connection are remembered, so that a repeat is not carried out again.
const REMEMBERED_CALLS: usize = 1024;

/// How long a capture waits for the calls under way.
const HOLD_PATIENCE: Duration = Duration::from_secs(5);

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What a guest may reach.
pub struct Grant {
    /// The ids of its volumes.
    pub volumes: Vec<String>,
    /// Whether it may change them.
    pub is_writable: bool,
}

/// Serves one guest until it is dropped.
pub struct Server {
    task: AbortHandle,
    turns: Arc<Semaphore>,
    held: Option<OwnedSemaphorePermit>,
}

impl Server {
    /// Only the one guest must be able to reach `listener`.
    pub fn start(listener: TcpListener, store: Arc<Store>, grant: Grant) -> Self {
        let turns = Arc::new(Semaphore::new(CALLS_AT_ONCE as usize));
        let task = tokio::spawn(accept(listener, store, Arc::new(grant), turns.clone()));
        Self { task: task.abort_handle(), turns, held: None }
    }

    /// Answers the calls under way, and begins no other until [`Self::release`].
    ///
    /// A restored guest repeats each call that it has no answer to. A rename or a removal that had
    /// been carried out already would then fail, so a capture must not fall between the two.
    pub async fn hold(&mut self) {
        if self.held.is_none() {
            let all = self.turns.clone().acquire_many_owned(CALLS_AT_ONCE);
            self.held = tokio::time::timeout(HOLD_PATIENCE, all).await.ok().and_then(Result::ok);
        }
    }

    /// Undoes [`Self::hold`].
    pub fn release(&mut self) {
        self.held = None;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A call that waits for its turn must not get the one that a hold gives back.
        self.turns.close();
        self.task.abort();
    }
}

async fn accept(
    listener: TcpListener,
    store: Arc<Store>,
    grant: Arc<Grant>,
    turns: Arc<Semaphore>,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => {
                    connections.spawn(serve(stream, store.clone(), grant.clone(), turns.clone()));
                }
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

async fn serve(stream: TcpStream, store: Arc<Store>, grant: Arc<Grant>, turns: Arc<Semaphore>) {
    let exports = match store.run(move |store| Exports::open(store, &grant)).await {
        Ok(exports) => Arc::new(exports),
        // The guest's programs wait, and its kernel tries again.
        Err(error) => return tracing::warn!(%error, "cannot serve a guest its volumes"),
    };
    // Without this, replies are only slower.
    let _ = stream.set_nodelay(true);
    let (reader, writer) = stream.into_split();
    let (mut reader, writer) = (BufReader::new(reader), Arc::new(Mutex::new(writer)));
    let (mut calls, mut seen) = (JoinSet::new(), VecDeque::new());
    while let Ok(call) = read_call(&mut reader).await {
        // A client repeats a call that takes long. The first answer reaches it on this connection.
        let Some(&id) = call.first_chunk::<4>().filter(|id| !seen.contains(*id)) else { continue };
        seen.truncate(REMEMBERED_CALLS);
        seen.push_front(id);
        let Ok(turn) = turns.clone().acquire_owned().await else { break };
        while calls.try_join_next().is_some() {}
        let (store, exports, writer) = (store.clone(), exports.clone(), writer.clone());
        calls.spawn(async move {
            let _turn = turn;
            if let Ok(Some(reply)) = store.run(move |_| Ok(exports.answer(&call))).await {
                // If the connection has broken, the next read ends it.
                let _ = writer.lock().await.write_all(&reply).await;
            }
        });
    }
    while calls.join_next().await.is_some() {}
}

/// Reads one record, which may come in several fragments (RFC 5531, section 11).
async fn read_call(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut call = Vec::new();
    loop {
        let header = fragment_header { header: from.read_u32().await? };
        let (start, end) = (call.len(), call.len() + header.fragment_length() as usize);
        if end > MAX_CALL_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        call.resize(end, 0);
        from.read_exact(&mut call[start..]).await?;
        if header.eof() {
            return Ok(call);
        }
    }
}
