//! The guest's two NICs.
//!
//! The agent's NIC is moved to a separate network namespace, where only the agent's listening
//! sockets live. The agent's threads stay in the users' namespace. So users' firewall rules and
//! routes cannot cut the agent off, and users cannot connect to it, but the agent can still reach
//! their ports and start their commands.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;

use ortet_agent_proto::link::{self, Link};
use ortet_agent_proto::{CONTROL_PORT, ENVD_PORT, HOLD_PORT};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::links::Links;
use super::set;
use crate::error::{Code, Context, Result, on_file};

const LOOPBACK_INDEX: u32 = 1;

pub const MAX_UNSENT_BYTES: u32 = 128 << 10;

pub struct Listeners {
    pub control: TcpListener,
    pub envd: TcpListener,
    pub hold: TcpListener,
}

impl Listeners {
    /// The guest need not have `address` yet.
    pub fn open(address: Ipv4Addr) -> Result<Self> {
        let on = |port| listen(address, port).doing(format_args!("listen on port {port}"));
        Ok(Self { control: on(CONTROL_PORT)?, envd: on(ENVD_PORT)?, hold: on(HOLD_PORT)? })
    }
}

/// Whether a connection is the host's. In a container, users can reach the agent's ports too.
pub fn is_from_host(peer: SocketAddr) -> bool {
    peer.ip() == link::AGENT.host_ip
}

/// Also gives the agent's own network namespace.
pub fn start() -> Result<(Listeners, File)> {
    let current_namespace =
        || File::open("/proc/thread-self/ns/net").doing("open the network namespace");
    let (user_nic, agent_nic) = (name_of(&link::USER)?, name_of(&link::AGENT)?);
    let (users, links) = (current_namespace()?, Links::open().doing("open netlink")?);
    links.set_up(LOOPBACK_INDEX).doing("set up the loopback device")?;
    configure(&user_nic, &link::USER)?;
    links.add_default_route(link::USER.host_ip).doing("add the default route")?;

    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
        .doing("make a network namespace")?;
    let own = current_namespace()?;
    links
        .index_of(&agent_nic)
        .and_then(|index| links.move_link(index, own.as_fd()))
        .doing(on_file("move", &agent_nic))?;
    // Unsent bytes are lost if a connection breaks, so sockets should hold few. Slow start is of no
    // use, since the link is never congested.
    set("net/ipv4/tcp_notsent_lowat", &MAX_UNSENT_BYTES.to_string())?;
    set("net/ipv4/tcp_slow_start_after_idle", "0")?;
    // Listening comes first, so that the host's earliest attempts are answered instead of refused.
    let listeners = Listeners::open(Ipv4Addr::UNSPECIFIED)?;
    configure(&agent_nic, &link::AGENT)?;
    move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::Network))
        .doing("rejoin the users' network")?;
    Ok((listeners, own))
}

fn name_of(link: &Link) -> Result<String> {
    let mac = link.guest_mac.map(|byte| format!("{byte:02x}")).join(":");
    let mut nics =
        fs::read_dir("/sys/class/net").doing(on_file("list", "/sys/class/net"))?.flatten();
    nics.find(|nic| {
        fs::read_to_string(nic.path().join("address")).is_ok_and(|address| address.trim() == mac)
    })
    .map(|nic| nic.file_name().to_string_lossy().into_owned())
    .ok_or_else(|| Code::NotFound.error(format!("no network device has the address {mac}")))
}

fn configure(name: &str, link: &Link) -> Result<()> {
    match set(&format!("net/ipv6/conf/{name}/disable_ipv6"), "1") {
        Err(error) if error.code != Code::NotFound => return Err(error),
        _ => {}
    }
    let configure = |links: Links| {
        let index = links.index_of(name)?;
        links.add_address(index, link.guest_ip, link.prefix)?;
        links.add_neighbour(index, link.host_ip, link.host_mac)?;
        links.set_up(index)
    };
    Links::open().and_then(configure).doing(on_file("configure", name))
}

fn listen(address: Ipv4Addr, port: u16) -> io::Result<TcpListener> {
    let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let listener = TcpListener::from(socket);
    sockopt::set_socket_reuseaddr(&listener, true)?;
    sockopt::set_ip_freebind(&listener, true)?;
    rustix::net::bind(&listener, &SocketAddr::from((address, port)))?;
    rustix::net::listen(&listener, 1024)?;
    // Accepted sockets inherit this.
    sockopt::set_tcp_nodelay(&listener, true)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
