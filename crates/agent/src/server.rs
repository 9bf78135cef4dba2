//! Accepts connections on the two HTTP ports, and keeps track of them so that a clone can end them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::net;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};

use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::system::network::is_the_host;
use crate::{control, envd};

/// How long to leave a listener alone after the kernel had no memory or descriptor for a connection.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// One connection from the host.
pub struct Peer {
    id: u64,
    socket: OwnedFd,
    /// Set by a tunnel request: the two ends to join once HTTP is done with the connection.
    pub tunnel: Cell<Option<(OnUpgrade, TcpStream)>>,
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
    /// Resets every connection. In a restored guest they lead nowhere, and would swallow output that
    /// the next reader should get. None does anything more once this is called.
    pub async fn drop_all(&self) {
        let all = self.open.take();
        for Connection { peer, task } in all.values() {
            // This cannot fail on a socket.
            let _ = sockopt::set_socket_linger(&peer.socket, Some(Duration::ZERO));
            task.abort();
        }
        for Connection { task, .. } in all.into_values() {
            // Its only result is that it was aborted.
            let _ = task.await;
        }
    }
}

#[derive(Clone, Copy)]
enum Service {
    Control,
    Envd,
}

pub async fn serve(
    guest: &Rc<Guest>,
    control: net::TcpListener,
    envd: net::TcpListener,
) -> Result<()> {
    let control = TcpListener::from_std(control).context("cannot listen")?;
    let envd = TcpListener::from_std(envd).context("cannot listen")?;
    loop {
        let (accepted, service) = tokio::select! {
            biased;
            accepted = control.accept() => (accepted, Service::Control),
            accepted = envd.accept() => (accepted, Service::Envd),
        };
        let admitted = accepted.and_then(|(stream, peer)| match is_the_host(peer) {
            true => admit(guest, stream, service),
            false => Ok(()),
        });
        if let Err(error) = admitted.context("cannot accept") {
            error.report();
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    }
}

fn admit(guest: &Rc<Guest>, stream: TcpStream, service: Service) -> std::io::Result<()> {
    let id = guest.connections.last_id.get() + 1;
    guest.connections.last_id.set(id);
    let peer = Rc::new(Peer {
        id,
        socket: rustix::io::fcntl_dupfd_cloexec(&stream, 0)?,
        tunnel: Cell::new(None),
    });
    let task = spawn_local(converse(guest.clone(), peer.clone(), stream, service));
    guest.connections.open.borrow_mut().insert(id, Connection { peer, task });
    Ok(())
}

async fn converse(guest: Rc<Guest>, peer: Rc<Peer>, stream: TcpStream, service: Service) {
    let handler = service_fn(|request| async {
        Ok::<_, Infallible>(match service {
            Service::Control => control::handle(&guest, &peer, request).await,
            Service::Envd => envd::handle(&guest, request).await,
        })
    });
    // A connection that fails is simply over; whoever was on it has been told by its end.
    let _ = http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), handler)
        .with_upgrades()
        .await;
    if let Some((upgrade, mut inner)) = peer.tunnel.take()
        && let Ok(outer) = upgrade.await
    {
        let size = 64 << 10;
        let _ = tokio::io::copy_bidirectional_with_sizes(
            &mut TokioIo::new(outer),
            &mut inner,
            size,
            size,
        )
        .await;
    }
    guest.connections.open.borrow_mut().remove(&peer.id);
}
