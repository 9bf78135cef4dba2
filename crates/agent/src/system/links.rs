//! The five rtnetlink requests that set up the guest's links.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ortet_util::netlink::{ACK, Attributes, CREATE, Netlink, Request};

const AF_INET: u8 = 2;
const IFF_UP: u32 = 1;

/// The links of the network namespace of the thread that opened this.
pub struct Links(Netlink);

impl Links {
    pub fn open() -> io::Result<Self> {
        Netlink::route().map(Self)
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0.0, name)?)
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
        let add = |list: Attributes, &(kind, value): &(u16, &[u8])| list.bytes(kind, value);
        let attributes = attributes.iter().fold(Attributes::default(), add);
        self.0.call(&[Request::new(kind, ACK | CREATE, header, &attributes)]).map(drop)
    }
}
