//! Network namespaces and egress policy for sandboxes.
//!
//! Each sandbox has an anonymous network namespace that holds two taps and no link to anywhere
//! else. The server reaches into it by making sockets there, and carries the guest's permitted
//! traffic out through ordinary sockets of its own:
//!
//! ```text
//!  guest           the sandbox's namespace             the node's namespace
//!  agent NIC ───── agent0 ◄── connect_agent
//!  user NIC  ───── tap0 ────► relay's sockets ═ policy ═► outbound sockets ──► the world
//! ```
//!
//! A container has veth pairs in place of the taps, and all else is the same. The relay hands some
//! connections to a [`WebProxy`] or to [`Services`], in place of an outbound socket.
//!
//! So the host needs no forwarding, address translation or firewall rule, nothing is left to clean
//! up, and a guest whose server is not running reaches nothing. The price is that a guest's
//! outbound connections end when the server does.

mod boundary;
mod change;
mod config;
mod connection_log;
mod downloads;
mod error;
mod fuzz;
mod handoff;
mod hold;
mod kernel;
mod network;
mod open_connections;
mod outbound;
mod policy;
mod relay;
mod resolve;
mod rules;
mod sandbox;
mod socks;
mod stand_in;
#[cfg(test)]
mod tests;
mod uplink;

pub use boundary::ClosedRanges;
pub use change::PolicyChange;
pub use config::{Config, ServiceAccess};
pub use connection_log::{Attempt, ConnectionLog, LogEntry, MAX_LOG_ENTRIES, Outcome, Protocol};
pub use downloads::{Downloads, InvalidDownloads};
pub use error::{Error, Result};
pub use fuzz::fuzz_packets;
pub use handoff::{BoxStream, Flow, Owner, Services, Stream, WebProxy};
pub use hold::{PacketHold, hold_packets};
pub use network::{Network, probe};
pub use open_connections::OpenConnection;
pub use outbound::Outbound;
pub use policy::{HeaderRules, Headers, Policy, PolicyError, is_service_name};
pub use resolve::Unreachable;
pub use sandbox::{Denials, NetMemory, SandboxNet};
pub use socks::{SocksProxy, SocksTls};
pub use stand_in::SERVICE_SUFFIX;
