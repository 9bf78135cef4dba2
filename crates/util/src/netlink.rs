//! Just enough netlink to send requests and read replies. No crate with a fitting licence speaks
//! nftables without a C library or a subprocess, and routing needs nothing more than this.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{netlink, recv, send, socket_with};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const REQUEST: u16 = 0x1;
const NESTED: u16 = 0x8000;
/// Asks for an acknowledgement, which [`Netlink::call`] then checks.
pub const ACK: u16 = 0x4;
/// Fails if the object exists.
pub const EXCLUSIVE: u16 = 0x200;
/// Creates the object if it does not exist.
pub const CREATE: u16 = 0x400;
/// Adds the object at the end of its list.
pub const APPEND: u16 = 0x800;

/// A list of attributes under construction.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    /// Adds an attribute with these bytes as its value.
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("our attributes are small");
        self.0.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    /// Adds a string that ends with NUL.
    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// A number in network order, as netfilter takes them.
    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    /// An attribute that holds a family's own `header` before its attributes.
    pub fn headed(self, kind: u16, header: &[u8], inner: &Self) -> Self {
        self.bytes(kind, &[header, &inner.0].concat())
    }

    /// Adds an attribute that holds other attributes.
    pub fn nested(self, kind: u16, inner: &Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }
}

/// One message: the netlink header, the family's own `header`, then attributes.
pub struct Request {
    bytes: Vec<u8>,
    acknowledged: bool,
}

impl Request {
    /// `flags` need not include `NLM_F_REQUEST`.
    pub fn new(kind: u16, flags: u16, header: &[u8], attributes: &Attributes) -> Self {
        let length = u32::try_from(HEADER + header.len() + attributes.0.len())
            .expect("our messages are small");
        let parts: [&[u8]; 6] = [
            &length.to_ne_bytes(),
            &kind.to_ne_bytes(),
            &(flags | REQUEST).to_ne_bytes(),
            &[0; 8],
            header,
            &attributes.0,
        ];
        Self { bytes: parts.concat(), acknowledged: flags & ACK != 0 }
    }
}

/// A non-blocking socket, in the network namespace of the thread that opened it.
pub struct Netlink(pub OwnedFd);

impl Netlink {
    /// A socket for links, addresses and routes.
    pub fn route() -> io::Result<Self> {
        Self::open(None)
    }

    /// A socket for nftables and its packet log.
    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?))
    }

    /// Sends the requests at once, and gives the first failure, or else the last reply's body. The
    /// kernel handles them before `send` returns, so the replies are never waited for.
    pub fn call(&self, requests: &[Request]) -> io::Result<Vec<u8>> {
        let bytes: Vec<u8> = requests.iter().flat_map(|request| &request.bytes).copied().collect();
        send(&self.0, &bytes, SendFlags::empty())?;
        let mut awaited = requests.iter().filter(|request| request.acknowledged).count();
        let (mut buffer, mut reply) = ([0; 8192], vec![]);
        while awaited > 0 {
            let (length, _) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            for (kind, body) in messages(&buffer[..length]) {
                match body
                    .first_chunk()
                    .filter(|_| kind == ERROR)
                    .map(|code| i32::from_ne_bytes(*code))
                {
                    Some(0) => awaited = awaited.saturating_sub(1),
                    Some(code) => return Err(io::Error::from_raw_os_error(-code)),
                    None => reply = body.to_vec(),
                }
            }
        }
        Ok(reply)
    }
}

/// The kind and body of each message in a datagram.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let header = bytes.first_chunk::<HEADER>()?;
        let length = u32::from_ne_bytes(*header.first_chunk()?) as usize;
        let message = (u16::from_ne_bytes([header[4], header[5]]), bytes.get(HEADER..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The value of the first attribute of this kind.
pub fn attribute(mut bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return Some(value);
        }
        bytes = bytes.get(length.next_multiple_of(4)..)?;
    }
}
