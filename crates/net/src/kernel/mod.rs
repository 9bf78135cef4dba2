//! The kernel objects behind a sandbox's network. Everything here acts on the network namespace of
//! the calling thread.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) mod filter;
pub(crate) mod links;
pub(crate) mod namespace;
pub(crate) mod nftables;
pub(crate) mod veth;

/// A non-blocking IPv4 socket.
pub(crate) fn ip_socket(kind: SockType, protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket(
        AddressFamily::Inet,
        kind,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        protocol,
    )?)
}

/// Sets a socket option of one `int`, for those that `nix` does not know.
pub(crate) fn set_option(
    socket: &impl AsRawFd,
    level: i32,
    name: i32,
    value: u32,
) -> io::Result<()> {
    // SAFETY: the kernel reads the 4 bytes of `value`, which outlives the call.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Lets a task wait until a non-blocking socket can be read.
pub(crate) fn readable(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for its whole life, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}
