//! Which runtimes a build can start on, and what to do if it is not the one that was asked for.
//!
//! The process runtime has the host's kernel mount a disk, so it takes only a
//! [trusted](crate::model::snapshot::Layout::trusted) one. Memory is restored only by the runtime that
//! captured it.

use super::resolve::Ready;
use crate::catalog::{BASE, shortened};
use crate::error::{Error, Result};
use crate::{ADMIN_TEAM, RuntimeName};

/// Begins the message for each kind of untrusted disk.
pub(crate) const WHY_TRUST_MATTERS: &str =
    "the process runtime mounts only disks that untrusted code could never write block by block";

impl Ready {
    /// Refuses a runtime that could not start from this build, which the caller named `reference`.
    pub(super) fn check_starts_on(&self, reference: &str, runtime: RuntimeName) -> Result<()> {
        self.check_disk_serves(reference, runtime)?;
        let (image, name) = (self.image(), shortened(reference));
        if image.memory.is_some() && image.layout.runtime != runtime {
            return Err(Error::Invalid(format!(
                "snapshot {name:?} holds memory that only the {} runtime can restore; a snapshot or \
                 a fork with memory set to false (--disk-only) can start on the {runtime} runtime",
                image.layout.runtime
            )));
        }
        Ok(())
    }

    /// The same for its disks alone.
    pub(super) fn check_disk_serves(&self, reference: &str, runtime: RuntimeName) -> Result<()> {
        self.image().layout.check_init(runtime)?;
        if runtime == RuntimeName::Vm || self.image().layout.trusted {
            return Ok(());
        }
        let (head, name) = (&self.template.head, shortened(reference));
        let advice = if self.build().info.sandbox_id.is_some() {
            format!(
                "snapshot {name:?} comes from a VM or from an imported file. Start it on the vm \
                 runtime, or make a template of its files: run `ortet snapshot push {name} \
                 oci-archive:FILE`, and then `ortet pull --runtime process --name NAME \
                 oci-archive:FILE`"
            )
        } else if head.team == ADMIN_TEAM && head.name.as_deref() == Some(BASE) {
            format!(
                "this `{BASE}` was made by an older ortet, or from an overlaybd image or by steps \
                 in a VM. The operator can run `ortet template rm {BASE}`, and the node then makes \
                 it again"
            )
        } else {
            format!(
                "template {name:?} was built by steps in a VM, from an overlaybd image, or by an \
                 older ortet. Make it again with `ortet build --runtime process`, or from a plain \
                 OCI image with `ortet pull --runtime process`"
            )
        };
        Err(Error::Invalid(format!("{WHY_TRUST_MATTERS}, and {advice}")))
    }
}
