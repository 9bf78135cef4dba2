//! The private protocol between the host and the guest agent: constants and wire types only.
//!
//! The agent listens on two ports of its own NIC ([`link::AGENT`]), both HTTP/1.1. [`ENVD_PORT`]
//! serves E2B's envd protocol to users, through the host's proxy. [`CONTROL_PORT`] serves
//! [`control`] to the host alone. The agent checks no credentials on either.
//!
//! # Boot contract
//!
//! The initramfs holds `/init` (the agent) and `/modules/*.ko` (uncompressed, loaded in name
//! order). Disk slot 0 (`/dev/vda`) is the root ext4. Slot 1 is a read-only ext4 with the kernel's
//! module tree, and `modules.dep`, `modules.alias` and `modules.builtin` at its root. Later slots
//! are attached drives.

pub mod control;
pub mod link;

/// The version of the control protocol. Old agents live on in snapshots, so it rises with every
/// change that they would misread.
pub const VERSION: u32 = 1;

/// The port of E2B's envd protocol.
pub const ENVD_PORT: u16 = 49983;

/// The port of the [`control`] protocol.
pub const CONTROL_PORT: u16 = 49984;

/// The envd version whose behaviour the agent has. E2B's clients switch features on by it.
pub const ENVD_VERSION: &str = "0.6.13";
