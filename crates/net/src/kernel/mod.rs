//! The kernel objects behind a sandbox's network. Everything here acts on the network namespace of
//! the calling thread.

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) mod filter;
pub(crate) mod links;
pub(crate) mod namespace;
mod netlink;

/// A non-blocking IPv4 socket.
pub(crate) fn ip_socket(kind: SockType, protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket(
        AddressFamily::Inet,
        kind,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        protocol,
    )?)
}

/// Lets a task wait until a non-blocking socket can be read.
pub(crate) fn readable(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for its whole life, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}
