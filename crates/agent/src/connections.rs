//! The open connections from the host, listed so that a restored guest can end them all.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, spawn_local};

/// How long to leave a listener alone after the kernel had no memory or descriptor for a connection.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// One connection from the host.
pub struct Peer {
    socket: OwnedFd,
    /// Set by a tunnel request: the two ends to join once HTTP is done with the connection.
    pub tunnel: Cell<Option<(OnUpgrade, TcpStream)>>,
    /// Whether those two ends are joined.
    pub is_tunnel: Cell<bool>,
}

struct Connection {
    peer: Rc<Peer>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct Connections {
    open: RefCell<HashMap<u64, Connection>>,
    last_id: Cell<u64>,
}

impl Connections {
    /// Serves `stream` on a task of its own, and lists the connection until `serve` has ended.
    pub fn spawn<F: Future<Output = ()> + 'static>(
        self: &Rc<Self>,
        stream: TcpStream,
        serve: impl FnOnce(Rc<Peer>, TcpStream) -> F,
    ) -> io::Result<()> {
        self.last_id.update(|id| id + 1);
        let (id, socket) = (self.last_id.get(), rustix::io::fcntl_dupfd_cloexec(&stream, 0)?);
        let peer = Rc::new(Peer { socket, tunnel: Cell::new(None), is_tunnel: Cell::new(false) });
        let (connections, serving) = (self.clone(), Box::pin(serve(peer.clone(), stream)));
        let task = spawn_local(async move {
            serving.await;
            connections.open.borrow_mut().remove(&id);
        });
        self.open.borrow_mut().insert(id, Connection { peer, task });
        Ok(())
    }

    /// Whether the host has a connection to a user's port.
    pub fn has_tunnels(&self) -> bool {
        self.open.borrow().values().any(|connection| connection.peer.is_tunnel.get())
    }

    /// Resets every connection. In a restored guest the old connections have no other end, and
    /// would swallow output that the next reader should get. No connection's task runs again after
    /// this is called.
    pub async fn drop_all(&self) {
        let all = self.open.take();
        for Connection { peer, task } in all.values() {
            // This cannot fail on a socket.
            let _ = sockopt::set_socket_linger(&peer.socket, Some(Duration::ZERO));
            task.abort();
        }
        for Connection { task, .. } in all.into_values() {
            // The task was aborted, so its result says nothing.
            let _ = task.await;
        }
    }
}
