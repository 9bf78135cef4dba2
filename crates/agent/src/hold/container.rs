//! The hold port of a container. The host freezes a container from outside, and a container uses
//! the host's clock and random generator. So the only order that it takes is to wake up with a new
//! identity.

use std::io::{self, ErrorKind};
use std::net;

use ortet_agent_proto::hold::{Answer, Order};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::error::Code;
use crate::guest::Guest;
use crate::system::container::Container;
use crate::system::network::is_from_host;
use crate::web;

pub async fn serve(
    guest: &Guest,
    container: &Container,
    listener: net::TcpListener,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let next = async || loop {
        match listener.accept().await {
            Ok((connection, peer)) if is_from_host(peer) => return connection,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(crate::connections::ACCEPT_BACKOFF).await,
        }
    };
    let mut connection = next().await;
    loop {
        // A new connection replaces the last one.
        connection = tokio::select! {
            newer = next() => newer,
            _ = serve_connection(guest, container, connection) => next().await,
        };
    }
}

async fn serve_connection(
    guest: &Guest,
    container: &Container,
    mut connection: TcpStream,
) -> io::Result<()> {
    let mut inbox = Vec::with_capacity(4096);
    while connection.read_buf(&mut inbox).await? > 0 {
        let outcome = match Order::decode(&inbox).or(Err(ErrorKind::InvalidData))? {
            None => continue,
            Some(Order::Wake(wake)) => {
                // A restored container has new cgroups, whose counts begin again.
                guest.system.incident_watcher.look();
                container.pids.continue_numbering();
                async { super::take_identity(guest, web::parse(wake.identity)?).await }.await
            }
            Some(_) => Err(Code::Unimplemented.error("a container is held from outside")),
        };
        inbox.clear();
        if let Err(error) = outcome {
            let answer = [&[Answer::Failed as u8], error.message.as_bytes()].concat();
            return connection.write_all(&answer).await;
        }
        connection.write_all(&[Answer::Done as u8]).await?;
    }
    Ok(())
}
