//! A stand-in for a VM: a namespace for each of its NICs, and a thread that moves frames as a VMM does.

use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{SockProtocol, SockType, setsockopt, sockopt};
use ortet_agent_proto::link::{AGENT, Link, USER};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};

use super::lab::{TIMEOUT, ip, namespace};
use crate::SandboxNet;
use crate::kernel::ip_socket;
use crate::kernel::links::open_tap;
use crate::kernel::namespace::Namespace;
use crate::relay::packet::{echo_reply, echo_request};

pub struct Guest {
    pub user: Nic,
    pub agent: Nic,
}

/// A namespace whose default route is one of the guest's links.
pub struct Nic {
    pub namespace: Namespace,
    _unplug: Option<PipeWriter>,
}

impl Guest {
    pub fn plug_into(net: &SandboxNet) -> Self {
        let host = Namespace::from(net.netns().unwrap());
        Self { user: Nic::new(&host, &USER), agent: Nic::new(&host, &AGENT) }
    }
}

impl std::ops::Deref for Guest {
    type Target = Nic;

    fn deref(&self) -> &Nic {
        &self.user
    }
}

impl Nic {
    fn new(host: &Namespace, link: &Link) -> Self {
        let namespace = namespace();
        let taps = [host.enter(|| open_tap(link.tap)), namespace.enter(|| open_tap("eth0"))]
            .map(|tap| tap.unwrap().unwrap());
        let (unplugged, unplug) = io::pipe().unwrap();
        std::thread::spawn(move || move_frames(&taps, &unplugged));
        let mac = |bytes: [u8; 6]| bytes.map(|byte| format!("{byte:02x}")).join(":");
        let Link { guest_ip, host_ip, prefix, .. } = link;
        let lines = [
            "link set lo up".into(),
            format!("link set eth0 address {} up", mac(link.guest_mac)),
            format!("address add {guest_ip}/{prefix} dev eth0"),
            format!("neighbour add {host_ip} lladdr {} dev eth0 nud permanent", mac(link.host_mac)),
            format!("route add default via {host_ip}"),
        ];
        ip(&namespace, &lines.join("\n"));
        super::lab::eventually("the tap is up", || {
            ip(host, &format!("link show {}", link.tap)).contains("state UP")
        });
        Self { namespace, _unplug: Some(unplug) }
    }

    /// A container's namespace, which has no link until it is plugged in.
    pub fn container() -> Self {
        Self { namespace: namespace(), _unplug: None }
    }

    pub fn connect(&self, address: &str, port: u16) -> io::Result<TcpStream> {
        let to = SocketAddr::new(address.parse().unwrap(), port);
        let stream = self.namespace.enter(|| TcpStream::connect_timeout(&to, TIMEOUT))??;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub fn udp_socket(&self, address: &str, port: u16) -> UdpSocket {
        let socket = self.namespace.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
        socket.connect((address, port)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    }

    /// Whether `connect` succeeds.
    pub fn tcp(&self, address: &str, port: u16) -> bool {
        passed(self.connect(address, port))
    }

    /// Whether a connection that starts with these bytes gets them echoed.
    pub fn says(&self, address: &str, port: u16, bytes: &[u8]) -> bool {
        passed(self.connect(address, port).and_then(|mut stream| echo(&mut stream, bytes)))
    }

    /// Whether a datagram is echoed.
    pub fn udp(&self, address: &str, port: u16) -> bool {
        passed(
            exchange(&self.udp_socket(address, port), b"hello")
                .map(|reply| assert_eq!(reply, b"hello")),
        )
    }

    pub fn ping(&self, address: &str) -> bool {
        let socket =
            self.namespace.enter(|| ip_socket(SockType::Raw, SockProtocol::Icmp)).unwrap().unwrap();
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true).unwrap();
        let socket = UdpSocket::from(socket);
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.connect((address, 0)).unwrap();
        let reply = exchange(&socket, &echo_request(7, b"\0\x01odd"));
        passed(reply.map(|reply| assert_eq!(echo_reply(&reply, 7), Some(&b"\0\x01odd"[..]))))
    }

    /// The reply of the guest's DNS server to a message.
    pub fn ask(&self, query: &[u8]) -> Vec<u8> {
        exchange(&self.udp_socket(&USER.host_ip.to_string(), 53), query).unwrap()
    }

    pub fn look_up(&self, name: &str) -> Option<String> {
        address_in(&self.ask(&query(name, TYPE::A).build_bytes_vec().unwrap()))
    }
}

fn move_frames(taps: &[File; 2], unplugged: &impl AsFd) {
    let mut frame = [0; 2048];
    loop {
        let mut ready = [taps[0].as_fd(), taps[1].as_fd(), unplugged.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut ready, PollTimeout::NONE).is_err() {
            continue;
        }
        if ready[2].any() == Some(true) {
            return;
        }
        for side in (0..2).filter(|side| {
            ready[*side].revents().is_some_and(|events| events.contains(PollFlags::POLLIN))
        }) {
            let length = (&taps[side]).read(&mut frame).unwrap();
            drop((&taps[1 - side]).write(&frame[..length]));
        }
    }
}

/// Tells success from refusal. A wait that runs out is neither, because refusals must be prompt.
pub fn passed<T>(result: io::Result<T>) -> bool {
    match result.map_err(|error| error.kind()) {
        Ok(_) => true,
        Err(
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::HostUnreachable,
        ) => false,
        Err(kind) => panic!("neither passed nor refused: {kind}"),
    }
}

pub fn echo(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes)?;
    let mut echoed = vec![0; bytes.len()];
    stream.read_exact(&mut echoed).map(|()| assert_eq!(echoed, bytes))
}

pub fn exchange(socket: &UdpSocket, body: &[u8]) -> io::Result<Vec<u8>> {
    socket.send(body)?;
    let mut reply = vec![0; 1 << 16];
    socket.recv(&mut reply).map(|length| reply[..length].to_vec())
}

pub fn query(name: &str, kind: TYPE) -> Packet<'_> {
    let mut query = Packet::new_query(0x1234);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    query
}

/// The address in a reply to `query`, or `None` if the reply is "no such name".
pub fn address_in(reply: &[u8]) -> Option<String> {
    let reply = Packet::parse(reply).unwrap();
    assert_eq!(reply.id(), 0x1234);
    let address = reply.answers.iter().find_map(|record| match &record.rdata {
        RData::A(record) => Some(Ipv4Addr::from(record.address).to_string()),
        _ => None,
    });
    assert_eq!(reply.rcode(), if address.is_some() { RCODE::NoError } else { RCODE::NameError });
    address
}

pub fn http(host: &str) -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").into()
}

/// A real ClientHello. For an address it has no server name.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, and this handshake is never finished"
)]
pub fn tls(server: &str) -> Vec<u8> {
    let config = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(rustls::RootCertStore::empty())
    .with_no_client_auth();
    let mut client =
        rustls::ClientConnection::new(Arc::new(config), server.to_owned().try_into().unwrap())
            .unwrap();
    let mut hello = vec![];
    client.write_tls(&mut hello).unwrap();
    hello
}
