//! The processor that a QEMU guest sees, and the emulator's faults that it is shaped around.
//!
//! A running guest has read its processor's features, so a restore must offer the same ones. Each
//! change to them is therefore a new revision, which only boots use and which snapshots record:
//!
//! | Revision | An emulated guest has |
//! |---|---|
//! | 0 | All that the emulator offers |
//! | 1 | No feature that this version of the emulator is known to get wrong |

/// Before this version, the emulator's `cmpxchg16b` can leave garbage in the flags register. The
/// kernel's allocator uses it all the time, and dies if an interrupt then comes at once, which is
/// likeliest while RAM is slow to load. Programs still get the instruction, as x86-64-v2 demands.
const SOUND_CMPXCHG16B: [u32; 3] = [8, 0, 0];

/// Before this version, an AVX2 gather whose index is in register 4 reads the wrong elements, and
/// BMI1's `blsi` inverts its carry flag.
const SOUND_AVX2_AND_BMI: [u32; 3] = [9, 1, 0];

/// No real processor has BMI2 or VAES without the other two, and programs count on that.
const WITHOUT_AVX2_AND_BMI: &str = ",avx2=off,bmi1=off,bmi2=off,vaes=off";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Processor {
    /// QEMU's version.
    pub(crate) version: [u32; 3],
    pub(crate) kvm: bool,
    pub(crate) revision: u32,
}

impl Processor {
    /// The revision that emulated guests boot on. Guests on KVM have only revision 0.
    pub(crate) const EMULATED_REVISION: u32 = 1;

    /// The value of `-accel`.
    pub(super) fn accelerator(self) -> &'static str {
        // With a thread for each vCPU, one can run a stale translation of code that another has
        // patched, which on a busy host now and then panics the guest's kernel. QEMU 10.0 still
        // does that, in spite of the locking that 8.1 added.
        if self.kvm { "kvm" } else { "tcg,thread=single,tb-size=256" }
    }

    /// The value of `-cpu`.
    pub(super) fn model(self) -> String {
        // A guest's own VMs would not survive a capture, so it gets no virtualization.
        if self.kvm {
            return "host,vmx=off,svm=off".into();
        }
        // Five-level paging only makes the emulator's page walks longer, and it runs the "fast"
        // string copies a byte at a time.
        let hidden = if self.hides_features() { WITHOUT_AVX2_AND_BMI } else { "" };
        format!("max,svm=off,la57=off,erms=off,fsrm=off{hidden}")
    }

    pub(crate) fn hides_features(self) -> bool {
        !self.kvm && self.revision >= 1 && self.version < SOUND_AVX2_AND_BMI
    }

    /// Whether the shim may call into this emulator. QEMU's functions change between its series,
    /// so add one only after comparing it with `shim/translations.rs`.
    pub(super) fn can_drop_translations(self) -> bool {
        !self.kvm && matches!(self.version, [10, 0, _])
    }

    pub(super) fn spoils_flags_in_cmpxchg16b(self) -> bool {
        !self.kvm && self.version < SOUND_CMPXCHG16B
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revision_0_stays_what_released_snapshots_were_made_with() {
        for version in [[7, 2, 22], [10, 0, 2]] {
            let processor = Processor { version, kvm: false, revision: 0 };
            assert_eq!(processor.accelerator(), "tcg,thread=single,tb-size=256");
            assert_eq!(processor.model(), "max,svm=off,la57=off,erms=off,fsrm=off");
        }
    }
}
