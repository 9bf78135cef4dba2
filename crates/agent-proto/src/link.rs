//! The guest's two network links. Every guest has the same addresses, so a clone needs no
//! renumbering. Both ends use permanent neighbour entries, and IPv6 is off.

use std::net::Ipv4Addr;

/// The group that owns every tap and that every VMM is in. Recent kernels keep a tap without an
/// owner from unprivileged processes. A VMM still reaches only the taps in its own namespace.
pub const TAP_GROUP: u32 = 1_899_999_999;

/// A point-to-point link between a tap device on the host and a NIC in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The tap's name in the sandbox's network namespace.
    pub tap: &'static str,
    /// The guest's address.
    pub guest_ip: Ipv4Addr,
    /// The host's address.
    pub host_ip: Ipv4Addr,
    /// The subnet's prefix length.
    pub prefix: u8,
    /// The guest's hardware address, by which the agent tells its NICs apart.
    pub guest_mac: [u8; 6],
    /// The tap's hardware address.
    pub host_mac: [u8; 6],
}

/// The link that user processes see. The host's end is their gateway and DNS server.
pub const USER: Link = Link {
    tap: "tap0",
    guest_ip: Ipv4Addr::new(169, 254, 0, 21),
    host_ip: Ipv4Addr::new(169, 254, 0, 22),
    prefix: 30,
    guest_mac: [0x02, 0xfc, 0, 0, 0, 1],
    host_mac: [0x02, 0xfc, 0, 0, 0, 2],
};

/// The link to the agent, which keeps it in a private network namespace of the guest.
pub const AGENT: Link = Link {
    tap: "agent0",
    guest_ip: Ipv4Addr::new(169, 254, 1, 1),
    host_ip: Ipv4Addr::new(169, 254, 1, 2),
    prefix: 30,
    guest_mac: [0x02, 0xfc, 0, 0, 1, 1],
    host_mac: [0x02, 0xfc, 0, 0, 1, 2],
};
