//! Keeps packets from a container's sockets while CRIU reads or rebuilds them.
//!
//! A packet that arrives during a dump changes a socket that is half read. During a restore it may
//! find no socket yet, and the answer to that is a reset. TCP sends again what is dropped here.
//!
//! A queue that drops everything would not do: CRIU restores a half-closed connection by sending it
//! a FIN through `lo`, and only a filter can let that one packet pass.

use std::os::fd::BorrowedFd;

use ortet_util::netlink::Netlink;

use crate::Result;
use crate::error::Context;
use crate::kernel::namespace::enter;
use crate::kernel::nftables::{ACCEPT, INET, Rule, Table};

/// The kernel deletes this table when its socket closes, so a server that is killed leaves no
/// container cut off.
const TABLE: Table = Table { family: INET, name: "ortet-hold", owned: true };
/// What CRIU marks its own packets with: `SOCCR_MARK` in its soccr.h.
pub(crate) const CRIU_MARK: u32 = 0xC114;

/// While this lives, no packet but CRIU's own arrives in the container, on any device.
#[must_use = "packets pass again once it is dropped"]
pub struct PacketHold(Option<Netlink>);

/// Holds a container's packets. Its devices stay up, with their addresses and routes. It blocks.
pub fn hold_packets(container_netns: BorrowedFd) -> Result<PacketHold> {
    let netlink = enter(container_netns, Netlink::netfilter)
        .flatten()
        .doing("enter the container's network namespace")?;
    netlink
        .call(&TABLE.create(&[Rule::default().mark(CRIU_MARK).verdict(ACCEPT)]))
        .doing("hold the container's packets (this needs the kernel module nf_tables)")?;
    Ok(PacketHold(Some(netlink)))
}

impl Drop for PacketHold {
    fn drop(&mut self) {
        let Some(netlink) = self.0.take() else { return };
        // Packets pass as soon as the table is deleted, but closing the socket then waits for RCU.
        // If either step fails, the socket is closed here, which deletes the table too.
        if netlink.call(&TABLE.delete()).is_ok() {
            drop(std::thread::Builder::new().name("net-release".into()).spawn(|| drop(netlink)));
        }
    }
}
