//! The nftables rules that hand a guest's packets to the relay. They are the same for every sandbox
//! and hold no policy: the namespace has no way out, so they decide only who hears a packet.
//!
//! ```text
//! iif lo, tcp        tproxy to the listener   a SYN that the relay has admitted and sent on
//! agent0, not tcp    drop                     only for a container, whose root can send on it
//! iif not tap0       accept
//! tcp, SYN           log, drop                the relay hears it, and first tries the real host
//! tcp                accept                   an admitted connection, or else a reset
//! udp                tproxy to the UDP socket
//! anything else      log, drop                pings; and UDP while the server is away
//! ```

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use ortet_agent_proto::link::USER;
use ortet_util::netlink::{self, ACK, Attributes, Netlink, Request};

use super::links::{Attachment, LOOPBACK};
use super::nftables::{ACCEPT, DROP, IPV4, Rule, Table, header};
use super::veth;
use crate::uplink::DNS_PORT;

/// Where admitted connections arrive, whatever address they were for.
pub(crate) const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
/// Where datagrams arrive. It is the guest's DNS server, so look-ups get an answer even without rules.
pub(crate) const RESOLVER: SocketAddrV4 = SocketAddrV4::new(USER.host_ip, DNS_PORT);

/// The rules outlive the server that installed them, so their name carries a version.
const TABLE: Table = Table { family: IPV4, name: "ortet1", owned: false };
const LOG_GROUP: u16 = 1;
/// Room for a burst of a few thousand SYNs.
const LOG_BUFFER: usize = 1 << 20;

// The numbers in this file are those of the kernel's nfnetlink.h and nfnetlink_log.h.
const LOG: u16 = 4;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// Installs the rules, unless an earlier server has.
pub(crate) fn install(attachment: Attachment) -> io::Result<()> {
    let netlink = Netlink::netfilter()?;
    // Check first whether the table exists. A batch that fails is rolled back, which waits for RCU
    // and would slow every adoption.
    if netlink.call(&[TABLE.find()]).is_ok() {
        return Ok(());
    }
    let any = Rule::default;
    let tcp = || any().protocol(true, TCP);
    let mut rules = vec![tcp().interface(true, LOOPBACK).tproxy(LISTENER).verdict(ACCEPT)];
    if attachment == Attachment::Veths {
        let agent = any().interface(true, veth::AGENT.host_index);
        rules.push(agent.protocol(false, TCP).verdict(DROP));
    }
    rules.extend([
        any().interface(false, attachment.user_index()?).verdict(ACCEPT),
        tcp().syn().log(LOG_GROUP).verdict(DROP),
        tcp().verdict(ACCEPT),
        any().protocol(true, UDP).tproxy(RESOLVER).verdict(ACCEPT),
        any().log(LOG_GROUP).verdict(DROP),
    ]);
    netlink.call(&TABLE.create(&rules)).map(drop)
}

/// Opens the socket that hears the packets which the rules log.
pub(crate) fn open_log() -> io::Result<OwnedFd> {
    const BIND: u8 = 1;
    const COPY_WHOLE_PACKETS: [u8; 6] = [0, 0, 0xff, 0xff, 2, 0];
    let netlink = Netlink::netfilter()?;
    setsockopt(&netlink.0, sockopt::RcvBufForce, &LOG_BUFFER)?;
    // The last attribute is how many packets to gather before passing them on.
    let attributes =
        Attributes::default().bytes(1, &[BIND]).bytes(2, &COPY_WHOLE_PACKETS).number(5, 1);
    netlink.call(&[Request::new(LOG << 8 | 1, ACK, &header(0, LOG_GROUP), &attributes)])?;
    Ok(netlink.0)
}

/// The IP packets in one datagram from the log socket.
pub(crate) fn logged_packets(datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    const PAYLOAD: u16 = 9;
    netlink::messages(datagram)
        .filter(|(kind, _)| *kind == LOG << 8)
        .filter_map(|(_, body)| netlink::attribute(body.get(4..)?, PAYLOAD))
}
