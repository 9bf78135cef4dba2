//! The private protocol between the host and the guest agent: constants and wire types only.
//!
//! The agent listens on three ports of its own NIC ([`link::AGENT`]). [`ENVD_PORT`] serves E2B's
//! envd protocol to users, through the host's proxy. [`CONTROL_PORT`] serves [`control`], and
//! [`HOLD_PORT`] serves [`hold`], to the host alone. The agent checks no credentials on any of them.
//!
//! # Boot contract
//!
//! The initramfs holds `/init` (the agent) and `/modules/*.ko` (uncompressed, loaded in name
//! order). Disk slot 0 (`/dev/vda`) is the root ext4. Slot 1 is a read-only ext4 with the kernel's
//! module tree, and `modules.dep`, `modules.alias` and `modules.builtin` at its root. Later slots
//! are attached drives, and then perhaps spare ones, which are not to be read until an identity names
//! them. The root disk is not read either until the first identity arrives, so a snapshot from before
//! that can be restored with any disk. In a container the agent is started as [`container`] says.

pub mod container;
pub mod control;
pub mod hold;
pub mod link;

/// The version of the protocol. Old agents live on in snapshots, so it rises with every change that
/// they would misread, and the host speaks every version from 1 to this one.
///
/// | Version | Change |
/// |---|---|
/// | 2 | [`hold`] takes the place of the control calls that froze and woke processes |
pub const VERSION: u32 = 2;

/// The size of a root disk that only stands in for another. It is too small for a filesystem, so the
/// agent knows that the kernel has yet to hear of the real disk's size.
pub const STAND_IN_DISK_BYTES: u64 = 4096;

/// The port of E2B's envd protocol.
pub const ENVD_PORT: u16 = 49983;

/// The port of the [`control`] protocol.
pub const CONTROL_PORT: u16 = 49984;

/// The port of the [`hold`] protocol.
pub const HOLD_PORT: u16 = 49985;

/// The port on which the host serves a VM its volumes, at its own end of [`link::AGENT`].
pub const NFS_PORT: u16 = 2049;

/// The envd version whose behaviour the agent has. E2B's clients switch features on by it.
pub const ENVD_VERSION: &str = "0.6.13";
