//! The nftables rules that hand a guest's packets to the relay. They are the same for every sandbox
//! and hold no policy: the namespace has no way out, so they decide only who hears a packet.
//!
//! ```text
//! iif lo, tcp        tproxy to the listener   a SYN that the relay has admitted and sent on
//! iif not tap0       accept
//! tcp, SYN           log, drop                the relay hears it, and first tries the real host
//! tcp                accept                   an admitted connection, or else a reset
//! udp                tproxy to the UDP socket
//! anything else      log, drop                pings; and UDP while the server is away
//! ```

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use nix::net::if_::if_nametoindex;
use nix::sys::socket::{SockProtocol, setsockopt, sockopt};
use ortet_agent_proto::link::USER;

use super::links::LOOPBACK;
use super::netlink::{self, ACK, APPEND, Attributes, CREATE, EXCLUSIVE, Netlink, Request};
use crate::uplink::DNS_PORT;

/// Where admitted connections arrive, whatever address they were for.
pub(crate) const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
/// Where datagrams arrive. It is the guest's DNS server, so look-ups get an answer even without rules.
pub(crate) const RESOLVER: SocketAddrV4 = SocketAddrV4::new(USER.host_ip, DNS_PORT);

/// The rules outlive the server that installed them, so their name carries a version.
const TABLE: &str = "ortet1";
const CHAIN: &str = "guest";
const LOG_GROUP: u16 = 1;
/// Room for a burst of a few thousand SYNs.
const LOG_BUFFER: usize = 1 << 20;

// The numbers in this file are those of the kernel's nfnetlink.h, nf_tables.h and nfnetlink_log.h.
const NFTABLES: u16 = 10;
const LOG: u16 = 4;
const IPV4: u8 = 2;
const TCP: u8 = 6;
const UDP: u8 = 17;
const DROP: u32 = 0;
const ACCEPT: u32 = 1;

/// Installs the rules, unless an earlier server has.
pub(crate) fn install() -> io::Result<()> {
    const PREROUTING: u32 = 0;
    const MANGLE_PRIORITY: i32 = -150;
    let batch = |kind| Request::new(kind, 0, &header(0, NFTABLES), &Attributes::default());
    let add = |kind: u16, flags, attributes| {
        Request::new(NFTABLES << 8 | kind, ACK | CREATE | flags, &header(IPV4, 0), &attributes)
    };
    let table = Attributes::default().text(1, TABLE);
    let hook =
        Attributes::default().number(1, PREROUTING).number(2, MANGLE_PRIORITY.cast_unsigned());
    let mut requests = vec![
        batch(16),
        add(0, EXCLUSIVE, table.clone()),
        add(3, 0, table.clone().text(3, CHAIN).nested(4, &hook).number(5, DROP).text(7, "filter")),
    ];
    let rules = [
        Rule::default().interface(true, LOOPBACK).protocol(TCP).tproxy(LISTENER).verdict(ACCEPT),
        Rule::default().interface(false, if_nametoindex(USER.tap)?).verdict(ACCEPT),
        Rule::default().protocol(TCP).syn().log().verdict(DROP),
        Rule::default().protocol(TCP).verdict(ACCEPT),
        Rule::default().protocol(UDP).tproxy(RESOLVER).verdict(ACCEPT),
        Rule::default().log().verdict(DROP),
    ];
    requests.extend(
        rules.iter().map(|rule| add(6, APPEND, table.clone().text(2, CHAIN).nested(4, &rule.0))),
    );
    requests.push(batch(17));
    let netlink = Netlink::open(SockProtocol::NetlinkNetFilter)?;
    // Asking first spares an adoption the RCU wait of a batch that is rolled back.
    if netlink.call(&[Request::new(NFTABLES << 8 | 1, ACK, &header(IPV4, 0), &table)]).is_err() {
        netlink.call(&requests)?;
    }
    Ok(())
}

/// Opens the socket that hears the packets which the rules log.
pub(crate) fn open_log() -> io::Result<OwnedFd> {
    const BIND: u8 = 1;
    const COPY_WHOLE_PACKETS: [u8; 6] = [0, 0, 0xff, 0xff, 2, 0];
    let netlink = Netlink::open(SockProtocol::NetlinkNetFilter)?;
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

fn header(family: u8, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family, 0, high, low]
}

/// A rule's expressions. Tests load register 1 and compare it.
#[derive(Default)]
struct Rule(Attributes);

impl Rule {
    fn with(self, name: &str, data: impl FnOnce(Attributes) -> Attributes) -> Self {
        Self(self.0.nested(
            1,
            &Attributes::default().text(1, name).nested(2, &data(Attributes::default())),
        ))
    }

    fn compare(self, equal: bool, with: &[u8]) -> Self {
        self.with("cmp", |data| {
            data.number(1, 1).number(2, u32::from(!equal)).nested(3, &value(with))
        })
    }

    fn interface(self, equal: bool, index: u32) -> Self {
        const INPUT_INTERFACE: u32 = 4;
        self.with("meta", |data| data.number(1, 1).number(2, INPUT_INTERFACE))
            .compare(equal, &index.to_ne_bytes())
    }

    fn protocol(self, protocol: u8) -> Self {
        const TRANSPORT_PROTOCOL: u32 = 16;
        self.with("meta", |data| data.number(1, 1).number(2, TRANSPORT_PROTOCOL))
            .compare(true, &[protocol])
    }

    fn syn(self) -> Self {
        const TRANSPORT_HEADER: u32 = 2;
        const FLAGS_OFFSET: u32 = 13;
        const SYN: u8 = 0x02;
        self.with("payload", |data| {
            data.number(1, 1).number(2, TRANSPORT_HEADER).number(3, FLAGS_OFFSET).number(4, 1)
        })
        .with("bitwise", |data| {
            data.number(1, 1)
                .number(2, 1)
                .number(3, 1)
                .nested(4, &value(&[SYN]))
                .nested(5, &value(&[0]))
        })
        .compare(true, &[SYN])
    }

    fn tproxy(self, to: SocketAddrV4) -> Self {
        self.with("immediate", |data| data.number(1, 1).nested(2, &value(&to.ip().octets())))
            .with("immediate", |data| data.number(1, 2).nested(2, &value(&to.port().to_be_bytes())))
            .with("tproxy", |data| data.number(1, IPV4.into()).number(2, 1).number(3, 2))
    }

    fn log(self) -> Self {
        self.with("log", |data| data.bytes(1, &LOG_GROUP.to_be_bytes()))
    }

    fn verdict(self, code: u32) -> Self {
        let verdict = Attributes::default().nested(2, &Attributes::default().number(1, code));
        self.with("immediate", |data| data.number(1, 0).nested(2, &verdict))
    }
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::default().bytes(1, bytes)
}
