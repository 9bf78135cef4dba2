//! The CPUs and RAM of a guest.

/// The guest kernel and the agent do not fit in less.
pub const MIN_MEMORY_MIB: u32 = 128;

/// A size asked for. What is absent comes from the template, or from the node's defaults.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRequest {
    /// Virtual CPUs.
    pub vcpus: Option<u32>,
    /// RAM in MiB.
    pub memory_mib: Option<u32>,
}

/// The CPUs and RAM of a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    /// Virtual CPUs.
    pub vcpus: u32,
    /// RAM in MiB.
    pub memory_mib: u32,
}
