//! A port for a server that cannot choose its own. The scheduler's tests include this file too.

use std::fmt;

use tokio::net::TcpSocket;

/// A port on loopback that the kernel gives to nobody else while this lives. A server that sets
/// `SO_REUSEADDR`, as Go's do, can listen on it, and again after a restart.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.number().fmt(f)
    }
}
