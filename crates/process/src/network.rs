//! Connects a container's network namespace, which nothing inside has the right to change.

use std::fs::{self, File};
use std::os::fd::AsFd;

use ortet_agent_proto::container::IDS;
use ortet_net::SandboxNet;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::error::{Context, Error, Result};

pub(crate) fn namespace_of(pid: u32) -> Result<File> {
    File::open(format!("/proc/{pid}/ns/net")).doing("open the sandbox's network namespace")
}

pub(crate) fn connect(net: &SandboxNet, namespace: &File, first_id: u32) -> Result<()> {
    net.plug(namespace.as_fd()).map_err(|error| Error::host("connect the sandbox", error))?;
    let own = File::open("/proc/thread-self/ns/net").doing("open the node's network namespace")?;
    enter(namespace).doing("enter the sandbox's network namespace")?;
    // Anyone may ping. Before 6.4, Linux takes no ids this high, and `ping` needs a raw socket.
    let groups = format!("{first_id} {}", first_id + IDS - 1);
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", groups);
    // If the thread stayed in the container's namespace, the node's own connections would be made
    // from there.
    enter(&own).expect("a thread can go back to the namespace that it came from");
    Ok(())
}

fn enter(namespace: &File) -> rustix::io::Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
}
