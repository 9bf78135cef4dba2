//! The CPUs and RAM of a guest.

use crate::error::{Error, Result};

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

/// The largest size that a template's sandboxes may ask for. What is absent is left to the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ceiling {
    /// Virtual CPUs.
    pub vcpus: Option<u32>,
    /// RAM in MiB.
    pub memory_mib: Option<u32>,
}

impl Ceiling {
    pub(crate) fn check(self, size: Size) -> Result<()> {
        for (what, asked, limit, most) in [
            ("cpuCount", size.vcpus, "maxCpuCount", self.vcpus),
            ("memoryMB", size.memory_mib, "maxMemoryMB", self.memory_mib),
        ] {
            if let Some(most) = most.filter(|most| asked > *most) {
                let why = format!("{what} is {asked}, and the template's {limit} is {most}");
                return Err(Error::Invalid(why));
            }
        }
        Ok(())
    }
}
