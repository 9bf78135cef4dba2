//! The five rtnetlink requests that set up the guest's links. A netlink crate would be larger than
//! the rest of the boot code together.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const AF_INET: u8 = 2;
const IFF_UP: u32 = 1;
/// NLM_F_REQUEST, NLM_F_ACK and NLM_F_CREATE.
const FLAGS: u16 = 0x405;

/// A socket for the network namespace of the thread that opened it.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    pub fn move_link(&self, index: u32, namespace: BorrowedFd<'_>) -> io::Result<()> {
        let header = [0, index, 0, 0].map(u32::to_ne_bytes);
        self.request(
            libc::RTM_SETLINK,
            header.as_flattened(),
            &[(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes())],
        )
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        self.request(
            libc::RTM_SETLINK,
            [0, index, IFF_UP, IFF_UP].map(u32::to_ne_bytes).as_flattened(),
            &[],
        )
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let header = [[AF_INET, prefix, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()];
        self.request(
            libc::RTM_NEWADDR,
            header.as_flattened(),
            &[(libc::IFA_LOCAL, &address.octets())],
        )
    }

    pub fn add_neighbour(&self, index: u32, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let [low, high] = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[AF_INET, 0, 0, 0], index.to_ne_bytes(), [low, high, 0, 0]];
        self.request(
            libc::RTM_NEWNEIGH,
            header.as_flattened(),
            &[(libc::NDA_DST, &address.octets()), (libc::NDA_LLADDR, &mac)],
        )
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let kind =
            [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
        self.request(
            libc::RTM_NEWROUTE,
            [[AF_INET, 0, 0, 0], kind, [0; 4]].as_flattened(),
            &[(libc::RTA_GATEWAY, &gateway.octets())],
        )
    }

    fn request(&self, kind: u16, header: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        let mut message =
            [&[0; 4][..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8], header].concat();
        for (kind, value) in attributes {
            message.extend(u16::try_from(4 + value.len()).map_err(io::Error::other)?.to_ne_bytes());
            message.extend(kind.to_ne_bytes());
            message.extend(*value);
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let length = u32::try_from(message.len()).map_err(io::Error::other)?;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        rustix::net::send(&self.0, &message, SendFlags::empty())?;
        // The acknowledgement is a header and then a negated errno.
        let mut reply = [[0; 4]; 5];
        rustix::net::recv(&self.0, reply.as_flattened_mut(), RecvFlags::empty())?;
        match i32::from_ne_bytes(reply[4]) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }
}
