//! Accepts connections on the two HTTP ports, and hands their requests on.

use std::convert::Infallible;
use std::net;
use std::rc::Rc;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

use crate::connections::{ACCEPT_BACKOFF, Peer};
use crate::control;
use crate::envd::{self, Envd};
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::system::network::is_from_host;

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
    let control = TcpListener::from_std(control).doing("listen")?;
    let envd = TcpListener::from_std(envd).doing("listen")?;
    let state = Rc::new(Envd::new(guest.clone()));
    loop {
        let (accepted, service) = tokio::select! {
            biased;
            accepted = control.accept() => (accepted, Service::Control),
            accepted = envd.accept() => (accepted, Service::Envd),
        };
        let admitted = accepted.and_then(|(stream, peer)| match is_from_host(peer) {
            true => guest.connections.spawn(stream, |peer, stream| {
                serve_connection(guest.clone(), state.clone(), peer, stream, service)
            }),
            false => Ok(()),
        });
        if let Err(error) = admitted.doing("accept") {
            error.report();
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    }
}

async fn serve_connection(
    guest: Rc<Guest>,
    envd: Rc<Envd>,
    peer: Rc<Peer>,
    stream: TcpStream,
    service: Service,
) {
    let handler = service_fn(|request| async {
        Ok::<_, Infallible>(match service {
            Service::Control => control::handle(&guest, &peer, request).await,
            Service::Envd => envd::handle(&envd, request).await,
        })
    });
    // A failed connection needs no report: the client sees it close.
    let _ = http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), handler)
        .with_upgrades()
        .await;
    if let Some((upgrade, mut inner)) = peer.tunnel.take()
        && let Ok(outer) = upgrade.await
    {
        peer.is_tunnel.set(true);
        let size = 64 << 10;
        let _ = tokio::io::copy_bidirectional_with_sizes(
            &mut TokioIo::new(outer),
            &mut inner,
            size,
            size,
        )
        .await;
    }
}
