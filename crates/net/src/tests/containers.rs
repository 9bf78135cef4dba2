//! A container's links, with a plain namespace for the container.

use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use nix::sys::socket::{
    MsgFlags, SockProtocol, SockType, SockaddrIn, bind, sendto, setsockopt, sockopt,
};
use ortet_agent_proto::link::{AGENT, USER};

use super::guest::{Nic, echo};
use super::hosts::{ONE, TWO};
use super::isolation::start_connecting;
use super::lab::{Lab, Server, TIMEOUT, eventually, ip};
use super::policy;
use crate::hold::CRIU_MARK;
use crate::kernel::ip_socket;
use crate::kernel::namespace::Namespace;
use crate::{Policy, SandboxNet, hold_packets};

fn plug(server: &Server, guest: &Nic, policy: &Policy) -> Arc<SandboxNet> {
    let (network, policy) = (server.network.clone(), policy.clone());
    let net = server.run(async move { network.create_wired("test", &policy).await.unwrap() });
    net.plug(guest.namespace.descriptor().unwrap().as_fd()).unwrap();
    Arc::new(net)
}

fn assert_reaches_agent(server: &Server, net: &Arc<SandboxNet>, guest: &Nic) {
    let listener = guest.namespace.enter(|| TcpListener::bind((AGENT.guest_ip, 0))).unwrap();
    let (listener, net) = (listener.unwrap(), net.clone());
    let port = listener.local_addr().unwrap().port();
    let _open = server.run(async move { net.connect_agent(port).await.unwrap() });
    assert_eq!(listener.accept().unwrap().1.ip(), AGENT.host_ip);
}

#[test]
fn a_container_has_the_addresses_the_relay_and_the_policy_of_a_vm() {
    let lab = Lab::new();
    let (server, guest) = (lab.server(), Nic::container());
    let net = plug(&server, &guest, &policy(&[], &[TWO]));
    assert_reaches_agent(&server, &net, &guest);
    assert_eq!(guest.look_up("one.test").unwrap(), ONE);
    assert!(guest.says(ONE, 7, &[0; 50_000]) && guest.udp(ONE, 7) && guest.ping(ONE));
    assert!(!guest.tcp(TWO, 7) && !guest.udp(TWO, 7) && !guest.ping(TWO));

    let shown = ip(&guest.namespace, "address show up\nroute show\nneighbour show");
    for expected in [
        "link/ether 02:fc:00:00:00:01",
        "inet 169.254.0.21/30 scope global eth0",
        "inet 169.254.1.1/30 scope global agent0",
        "default via 169.254.0.22 dev eth0",
        "169.254.0.22 dev eth0 lladdr 02:fc:00:00:00:02 PERMANENT",
        "inet6 ::1/128",
    ] {
        assert!(shown.contains(expected), "no {expected} in {shown}");
    }
    assert_eq!(shown.matches("inet6").count(), 1, "{shown}");
}

#[test]
fn nothing_that_a_container_sends_on_the_agents_link_reaches_the_relay() {
    let lab = Lab::new();
    let (server, guest) = (lab.server(), Nic::container());
    let net = plug(&server, &guest, &Policy::default());
    let host = Namespace::from(net.netns().unwrap());
    let witness = host.enter(|| UdpSocket::bind("0.0.0.0:9")).unwrap().unwrap();
    witness.set_nonblocking(true).unwrap();

    // Root with CAP_NET_RAW can send as much, without changing a route.
    ip(&guest.namespace, &format!("route replace default via {}", AGENT.host_ip));
    ip(&guest.namespace, &format!("route add {} via {}", USER.host_ip, AGENT.host_ip));
    for from in [AGENT.guest_ip, USER.guest_ip] {
        let socket = guest.namespace.enter(|| UdpSocket::bind((from, 0))).unwrap().unwrap();
        for to in [ONE.parse().unwrap(), USER.host_ip, AGENT.host_ip] {
            for port in [7, 9, 53] {
                socket.send_to(b"forged", (to, port)).unwrap();
            }
        }
    }
    let forged = guest.namespace.enter(|| ip_socket(SockType::Stream, SockProtocol::Tcp));
    let forged = forged.unwrap().unwrap();
    let address = |ip: Ipv4Addr, port| SockaddrIn::from(SocketAddrV4::new(ip, port));
    bind(forged.as_raw_fd(), &address(USER.guest_ip, 0)).unwrap();
    let sent = nix::sys::socket::connect(forged.as_raw_fd(), &address(ONE.parse().unwrap(), 7));
    assert_eq!(sent, Err(nix::errno::Errno::EINPROGRESS));
    for (to, port) in [(ONE, 7), ("169.254.0.22", 53), ("169.254.1.2", 1)] {
        assert!(!guest.tcp(to, port), "{to}");
    }

    assert_reaches_agent(&server, &net, &guest);
    assert_eq!(witness.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(*lab.hosts.visits.lock(), []);
    assert!(lab.hosts.queries.lock().is_empty());
}

#[test]
fn a_new_server_plugs_in_a_container_whether_or_not_its_old_links_are_gone() {
    let lab = Lab::new();
    let guest = Nic::container();
    for old_links_linger in [true, false] {
        let server = lab.server();
        let net = plug(&server, &guest, &Policy::default());
        let mut open = guest.connect(ONE, 7).unwrap();
        echo(&mut open, b"\0before").unwrap();
        let _old_namespace = old_links_linger.then(|| net.netns().unwrap());
        net.detach();
        drop((net, server));
        assert_eq!(open.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        let _waiting = if old_links_linger {
            Some(start_connecting(&guest.namespace, &format!("{TWO}:7")))
        } else {
            eventually("the links are gone", || !ip(&guest.namespace, "link show").contains("eth"));
            None
        };

        let server = lab.server();
        let net = plug(&server, &guest, &policy(&[], &[TWO]));
        assert_eq!(net.connections_cut_by_restart(), 1);
        assert_reaches_agent(&server, &net, &guest);
        assert!(guest.tcp(ONE, 7) && !guest.tcp(TWO, 7));
    }
    assert!(lab.hosts.visits.lock().iter().all(|visit| visit.ip().to_string() == ONE));
}

#[test]
fn a_connection_of_an_earlier_relay_is_reset_when_it_is_used() {
    let lab = Lab::new();
    let (server, guest) = (lab.server(), Nic::container());
    let _old = plug(&server, &guest, &Policy::default());
    let mut open = guest.connect(ONE, 7).unwrap();
    echo(&mut open, b"\0before").unwrap();
    let _new = plug(&server, &guest, &Policy::default());
    assert_eq!(echo(&mut open, b"after").unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_network_serves_a_second_container_in_place_of_the_first() {
    let lab = Lab::new();
    let (server, first, second) = (lab.server(), Nic::container(), Nic::container());
    let net = plug(&server, &first, &Policy::default());
    net.plug(second.namespace.descriptor().unwrap().as_fd()).unwrap();
    assert!(second.tcp(ONE, 7));
    assert_eq!(first.connect(ONE, 7).unwrap_err().kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn only_crius_packets_arrive_during_a_hold_and_connections_go_on_after_it() {
    let lab = Lab::new();
    let (server, guest) = (lab.server(), Nic::container());
    let _net = plug(&server, &guest, &Policy::default());
    let mut outward: TcpStream = guest.connect(ONE, 7).unwrap();
    let receiver = guest.namespace.enter(|| UdpSocket::bind("[::]:9")).unwrap().unwrap();
    receiver.set_read_timeout(Some(TIMEOUT)).unwrap();
    let next = || {
        let mut bytes = [0; 16];
        receiver.recv(&mut bytes).map(|length| bytes[..length].to_vec()).unwrap()
    };
    let sender = guest.namespace.enter(|| UdpSocket::bind("[::]:0")).unwrap().unwrap();
    let marked = guest.namespace.enter(|| ip_socket(SockType::Datagram, SockProtocol::Udp));
    let marked = marked.unwrap().unwrap();
    setsockopt(&marked, sockopt::Mark, &CRIU_MARK).unwrap();

    for _ in 0..2 {
        let hold = hold_packets(guest.namespace.descriptor().unwrap().as_fd()).unwrap();
        for to in ["[::1]:9", "[::ffff:127.0.0.1]:9"] {
            sender.send_to(b"held", to).unwrap();
        }
        let to = SockaddrIn::new(127, 0, 0, 1, 9);
        sendto(marked.as_raw_fd(), b"marked", &to, MsgFlags::empty()).unwrap();
        assert_eq!(next(), b"marked");
        drop(hold);
        sender.send_to(b"released", "[::1]:9").unwrap();
        assert_eq!(next(), b"released");
        echo(&mut outward, b"\0after").unwrap();
    }
}
