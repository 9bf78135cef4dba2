//! Reads the few IPv4 packets that the relay handles whole, and writes the replies to them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::atomic::{AtomicU16, Ordering};

use ortet_agent_proto::link::USER;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const IP_HEADER: usize = 20;
/// What fits in the tap's MTU of 1500, in the units of 8 that fragments use.
const FRAGMENT: usize = 1480;
const ECHO_REQUEST: u8 = 8;
const ECHO_REPLY: u8 = 0;

/// A packet that the filter held back.
pub(crate) enum Held<'a> {
    Syn(Syn),
    Ping(Ping<'a>),
}

pub(crate) struct Syn {
    /// The guest's port.
    pub port: u16,
    pub to: SocketAddrV4,
    pub sequence: u32,
    /// The SYN without any data, and with the checksum that the guest may have left to its NIC.
    pub packet: Vec<u8>,
}

pub(crate) struct Ping<'a> {
    to: Ipv4Addr,
    id: u16,
    /// The sequence number and data, which the reply repeats.
    pub body: &'a [u8],
}

/// Which of the guest's datagram flows a packet belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Udp { port: u16, to: SocketAddrV4 },
    Ping { id: u16, to: Ipv4Addr },
}

/// Why a datagram was not delivered, as the code of an ICMP "destination unreachable".
#[derive(Clone, Copy)]
pub(crate) enum Unreachable {
    Port = 3,
    Prohibited = 13,
}

impl<'a> Held<'a> {
    /// Gives `None` for anything else, and for any packet that is not from the guest's own address.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let payload = payload(packet)?;
        if packet[12..16] != USER.guest_ip.octets() {
            return None;
        }
        let address = destination(packet);
        let word = |at: usize| u16::from_be_bytes([payload[at], payload[at + 1]]);
        match (packet[9], payload) {
            (TCP, [_, _, _, _, a, b, c, d, _, _, _, _, offset, flags, ..])
                if flags & 0x17 == 0x02 =>
            {
                let header = payload
                    .get(..usize::from(offset >> 4) * 4)
                    .filter(|header| header.len() >= 20)?;
                Some(Self::Syn(Syn {
                    port: word(0),
                    to: SocketAddrV4::new(address, word(2)),
                    sequence: u32::from_be_bytes([*a, *b, *c, *d]),
                    packet: whole(TCP, USER.guest_ip, address, header.to_vec()),
                }))
            }
            (ICMP, [ECHO_REQUEST, 0, _, _, _, _, _, _, ..]) => {
                Some(Self::Ping(Ping { to: address, id: word(4), body: &payload[6..] }))
            }
            _ => None,
        }
    }
}

impl Syn {
    /// The reply that makes the guest's `connect` fail at once.
    pub fn reset(&self) -> Vec<u8> {
        const LENGTH_AND_RST_ACK: [u8; 2] = [0x50, 0x14];
        let acknowledged = self.sequence.wrapping_add(1).to_be_bytes();
        let ports = [self.to.port(), self.port].map(u16::to_be_bytes).concat();
        let segment = [&ports[..], &[0; 4], &acknowledged, &LENGTH_AND_RST_ACK, &[0; 6]].concat();
        whole(TCP, *self.to.ip(), USER.guest_ip, segment)
    }
}

impl Ping<'_> {
    pub fn key(&self) -> Key {
        Key::Ping { id: self.id, to: self.to }
    }
}

impl Key {
    /// Where the flow goes. Pings have port 0.
    pub fn to(self) -> SocketAddrV4 {
        match self {
            Self::Udp { to, .. } => to,
            Self::Ping { to, .. } => SocketAddrV4::new(to, 0),
        }
    }

    /// The packets that bring `body` to the guest as this flow's reply.
    pub fn reply(self, body: &[u8]) -> Vec<Vec<u8>> {
        static NEXT_ID: AtomicU16 = AtomicU16::new(0);
        let from = *self.to().ip();
        let (protocol, payload) = match self {
            Self::Udp { port, to } => {
                (UDP, with_checksum(UDP, from, USER.guest_ip, udp(to.port(), port, body)))
            }
            Self::Ping { id, .. } => (ICMP, icmp(ECHO_REPLY, 0, &[&id.to_be_bytes(), body])),
        };
        // The kernel would replace an id of zero, differently in each fragment.
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed).max(1);
        let fragment = |(index, part): (usize, &[u8])| {
            let more = (index + 1) * FRAGMENT < payload.len();
            ip(
                protocol,
                from,
                USER.guest_ip,
                [id, u16::from(more) << 13 | length(index * FRAGMENT / 8)],
                part,
            )
        };
        payload.chunks(FRAGMENT).enumerate().map(fragment).collect()
    }

    /// The packet that tells the guest that its datagram, which began with `body`, went nowhere.
    pub fn refusal(self, body: &[u8], why: Unreachable) -> Vec<u8> {
        const UNREACHABLE: u8 = 3;
        let (protocol, start) = match self {
            Self::Udp { port, to } => (UDP, udp(port, to.port(), &[])),
            Self::Ping { id, .. } => (ICMP, echo_request(id, body.get(..2).unwrap_or_default())),
        };
        let quoted = ip(protocol, USER.guest_ip, *self.to().ip(), [0, 0], &start);
        ip(
            ICMP,
            USER.host_ip,
            USER.guest_ip,
            [0, 0],
            &icmp(UNREACHABLE, why as u8, &[&[0; 4], &quoted]),
        )
    }
}

/// An ICMP echo request, without an IP header.
pub(crate) fn echo_request(id: u16, body: &[u8]) -> Vec<u8> {
    icmp(ECHO_REQUEST, 0, &[&id.to_be_bytes(), body])
}

/// The body of an IP packet that is an echo reply with this id.
pub(crate) fn echo_reply(packet: &[u8], id: u16) -> Option<&[u8]> {
    match payload(packet)? {
        [ECHO_REPLY, 0, _, _, a, b, body @ ..] if [*a, *b] == id.to_be_bytes() => Some(body),
        _ => None,
    }
}

/// An IP packet's destination, or the unspecified address if it is too short to have one.
pub(crate) fn destination(packet: &[u8]) -> Ipv4Addr {
    packet
        .get(16..)
        .and_then(<[u8]>::first_chunk::<4>)
        .map_or(Ipv4Addr::UNSPECIFIED, |octets| (*octets).into())
}

fn payload(packet: &[u8]) -> Option<&[u8]> {
    let header = packet.first_chunk::<IP_HEADER>()?;
    let start = usize::from(header[0] & 0xf) * 4;
    packet.get(start.max(IP_HEADER)..usize::from(u16::from_be_bytes([header[2], header[3]])))
}

fn length(bytes: usize) -> u16 {
    u16::try_from(bytes).unwrap_or(u16::MAX)
}

fn udp(from: u16, to: u16, body: &[u8]) -> Vec<u8> {
    [&[from, to, length(8 + body.len()), 0].map(u16::to_be_bytes).concat(), body].concat()
}

fn icmp(kind: u8, code: u8, parts: &[&[u8]]) -> Vec<u8> {
    let rest = parts.concat();
    [&[kind, code][..], &checksum(&[&[kind, code], &rest]), &rest].concat()
}

/// A TCP or UDP segment as one packet.
fn whole(protocol: u8, from: Ipv4Addr, to: Ipv4Addr, segment: Vec<u8>) -> Vec<u8> {
    ip(protocol, from, to, [0, 0], &with_checksum(protocol, from, to, segment))
}

fn with_checksum(protocol: u8, from: Ipv4Addr, to: Ipv4Addr, mut segment: Vec<u8>) -> Vec<u8> {
    let field = if protocol == TCP { 16..18 } else { 6..8 };
    segment[field.clone()].fill(0);
    let size = length(segment.len()).to_be_bytes();
    let sum = checksum(&[&from.octets(), &to.octets(), &[0, protocol], &size, &segment]);
    segment[field].copy_from_slice(&sum);
    segment
}

fn ip(
    protocol: u8,
    from: Ipv4Addr,
    to: Ipv4Addr,
    [id, fragment]: [u16; 2],
    payload: &[u8],
) -> Vec<u8> {
    let words = [
        0x4500,
        length(IP_HEADER + payload.len()),
        id,
        fragment,
        u16::from_be_bytes([64, protocol]),
    ];
    let start = words.map(u16::to_be_bytes).concat();
    let addresses = [from.octets(), to.octets()].concat();
    [&start[..], &checksum(&[&start, &addresses]), &addresses, payload].concat()
}

/// The Internet checksum. Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([word[0], word.get(1).copied().unwrap_or(0)]));
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}
