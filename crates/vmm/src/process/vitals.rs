//! What the host's kernel knows about a VMM's process.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{Signal, pidfd_send_signal};

use super::{Handle, stat_field};
use crate::VmRecord;

/// A reading of a VMM's process, which does not involve the VMM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vitals {
    /// Whether a signal or a debugger has stopped it.
    pub stopped: bool,
    /// Memory that it shares with no other process.
    pub private_bytes: u64,
}

impl VmRecord {
    /// `None` once the VMM has ended.
    pub fn vitals(&self) -> Option<Vitals> {
        let vmm = Handle::find(self)?;
        let state: char = stat_field(&vmm.read_proc("stat").ok()?, 3)?;
        let statm = vmm.read_proc("statm").ok()?;
        let mut pages = statm.split(' ').skip(1).map_while(|count| count.parse::<u64>().ok());
        let (resident, shared) = (pages.next()?, pages.next()?);
        let private_bytes = resident.saturating_sub(shared) * rustix::param::page_size() as u64;
        Some(Vitals { stopped: matches!(state, 'T' | 't'), private_bytes })
    }

    /// Whether its guest may report single free pages. In Firecracker, each could become a mapping.
    pub fn takes_single_pages(&self) -> bool {
        self.vmm == "qemu"
    }

    /// Asks an emulator to give back the memory of the code that it has translated, which it then
    /// translates again as it is needed. A QEMU that cannot ignores this.
    pub fn drop_translations(&self) {
        if let Some(vmm) = Handle::find(self).filter(|_| self.vmm == "qemu") {
            // This fails only if it has ended.
            let _ = pidfd_send_signal(&vmm.pidfd, Signal::URG);
        }
    }

    /// Kills the VMM, whatever its owner is waiting for.
    pub fn kill(&self) {
        Handle::find(self).inspect(Handle::kill);
    }
}

/// How long each of a process's threads has waited for a host CPU, by its id.
pub fn time_starved(pid: u32) -> HashMap<OsString, Duration> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
    let waited = |thread: std::fs::DirEntry| {
        let text = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.file_name(), Duration::from_nanos(text.split(' ').nth(1)?.parse().ok()?)))
    };
    threads.flatten().filter_map(waited).collect()
}

impl Handle {
    /// How the process ended. `/proc` knows until it has been reaped, and from
    /// Linux 6.15 on its pidfd knows afterwards.
    pub(super) fn exit_status(&self) -> Option<ExitStatus> {
        const PIDFD_GET_INFO: libc::Ioctl = 0xC040_FF0B;
        const PIDFD_INFO_EXIT: u64 = 1 << 3;
        #[repr(C)]
        struct Info {
            mask: u64,
            others: [u32; 13],
            exit_code: i32,
        }
        let zombie = self.read_proc("stat").ok().and_then(|stat| stat_field(&stat, 52));
        let reaped = || {
            let mut info = Info { mask: PIDFD_INFO_EXIT, others: [0; 13], exit_code: 0 };
            // SAFETY: `info` has the 64 bytes of `pidfd_info` that the request's number declares.
            let status = unsafe { libc::ioctl(self.pidfd.as_raw_fd(), PIDFD_GET_INFO, &mut info) };
            (status == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
        };
        zombie.or_else(reaped).map(ExitStatus::from_raw)
    }
}
