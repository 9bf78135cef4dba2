//! What a snapshot's device state depends on.

use std::fmt;

/// The VMM and processor that a snapshot was taken on.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Fingerprint {
    /// `firecracker` or `qemu`.
    pub vmm: String,
    /// The VMM's version, such as `7.2.22`.
    pub version: String,
    /// `kvm`, `pvm` or `emulated`.
    pub accelerator: String,
    /// The host's processor. It matters under emulation too: the guest's clock is the host's TSC.
    pub cpu_model: String,
    /// Which of ortet's descriptions of the machine the guest booted on. A restore must repeat it.
    pub revision: u32,
}

impl Fingerprint {
    /// The same for VMMs that can restore each other's snapshots.
    ///
    /// Versions may differ in their patch level, so that a security update strands no snapshot.
    pub fn class(&self) -> String {
        let Self { accelerator, cpu_model, .. } = self;
        let (series, revision) = (self.series(), self.revision_suffix());
        format!("{series} {accelerator} {}{revision}", cpu_model.escape_default())
    }

    /// The VMM and its version without the patch level, such as `qemu 7.2`.
    pub(crate) fn series(&self) -> String {
        format!("{} {}", self.vmm, Vec::from_iter(self.version.split('.').take(2)).join("."))
    }

    fn revision_suffix(&self) -> String {
        match self.revision {
            0 => String::new(),
            revision => format!(", machine revision {revision}"),
        }
    }

    /// Checks that this VMM can restore a snapshot that was taken on `taken_on`.
    pub fn can_restore(&self, taken_on: &Fingerprint) -> Result<(), Mismatch> {
        if self.class() == taken_on.class() {
            return Ok(());
        }
        Err(Mismatch { taken_on: taken_on.to_string(), offered_to: self.to_string() })
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmm, version, accelerator, cpu_model, .. } = self;
        write!(f, "{vmm} {version} ({accelerator}, {cpu_model}{})", self.revision_suffix())
    }
}

/// A snapshot was offered to a VMM that cannot restore it.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the snapshot was taken on {taken_on} and cannot be restored on {offered_to}; \
     use a node like the first, or start from a template"
)]
pub struct Mismatch {
    taken_on: String,
    offered_to: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(vmm: &str, version: &str, accelerator: &str, cpu_model: &str) -> Fingerprint {
        let [vmm, version, accelerator, cpu_model] =
            [vmm, version, accelerator, cpu_model].map(String::from);
        Fingerprint { vmm, version, accelerator, cpu_model, revision: 0 }
    }

    #[test]
    fn only_the_patch_level_may_differ() {
        let here = on("qemu", "7.2.22", "kvm", "EPYC");
        here.can_restore(&on("qemu", "7.2.1", "kvm", "EPYC")).unwrap();
        for other in [
            on("firecracker", "7.2.22", "kvm", "EPYC"),
            on("qemu", "7.1.22", "kvm", "EPYC"),
            on("qemu", "7.2.22", "emulated", "EPYC"),
            on("qemu", "7.2.22", "kvm", "Xeon"),
            Fingerprint { revision: 1, ..here.clone() },
        ] {
            let message = here.can_restore(&other).unwrap_err().to_string();
            assert!(message.contains(&here.to_string()) && message.contains(&other.to_string()));
        }
    }
}
