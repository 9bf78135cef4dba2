//! Facts about the host.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::{Errno, retry_on_intr};

use crate::error::Context;
use crate::jail::check;
use crate::{Error, Result};

const KVM_CREATE_VM: libc::Ioctl = 0xae01;

/// What `/dev/kvm` is good for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kvm {
    /// It runs any guest.
    Hardware,
    /// It runs only a kernel that was built for PVM.
    Pvm,
    /// It runs nothing, for this reason.
    Unusable(String),
}

/// Judges `/dev/kvm` without running a guest, since a stock one hangs for minutes on PVM.
pub(crate) fn kvm() -> Kvm {
    let device = match File::options().read(true).write(true).open("/dev/kvm") {
        Ok(device) => device,
        Err(error) => return Kvm::Unusable(format!("/dev/kvm cannot be opened: {error}")),
    };
    // A busy host interrupts this now and then, and a node that took that for an answer would
    // emulate its guests until its next start.
    if let Err(error) = retry_on_intr(|| create_vm(&device)) {
        return Kvm::Unusable(format!("/dev/kvm cannot create a VM: {error}"));
    }
    if Path::new("/sys/module/kvm_pvm").exists() {
        Kvm::Pvm
    } else if cpu_info("flags").split(' ').any(|flag| matches!(flag, "vmx" | "svm")) {
        Kvm::Hardware
    } else {
        Kvm::Unusable("/dev/kvm exists, but the processor has neither vmx nor svm".into())
    }
}

fn create_vm(device: &File) -> Result<OwnedFd, Errno> {
    // SAFETY: this request takes a machine type, and 0 is the default one.
    let vm = unsafe { libc::ioctl(device.as_raw_fd(), KVM_CREATE_VM, 0) };
    check(vm.into())?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(vm) })
}

/// The version of the host's kernel, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Clouds give several generations of processor one name, so the numbers are part of it.
pub fn cpu_model() -> String {
    let [name, family, model] = ["model name", "cpu family", "model"].map(cpu_info);
    format!("{name}, family {family} model {model}")
}

pub(crate) fn cpu_info(key: &str) -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim()).into()
}

/// Differs after each boot of the host.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// Whether the host forces huge pages on every tmpfs, which fills the holes of sparse files.
pub(crate) fn forces_huge_tmpfs() -> bool {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
        .is_ok_and(|setting| setting.contains("[force]"))
}

/// A VMM's program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Program {
    pub(crate) path: PathBuf,
    pub(crate) version: [u32; 3],
    /// Set if the program's folder holds all that it loads, this dynamic loader included.
    pub(crate) own_loader: Option<PathBuf>,
}

impl Program {
    /// Asks an installed program for its version, which must be `minimum` or later.
    pub(crate) fn inspect(path: PathBuf, minimum: [u32; 3]) -> Result<Self> {
        Self { path, version: minimum, own_loader: None }.with_true_version()
    }

    /// The same for the program `name` in a folder that holds all that it loads.
    pub(crate) fn inspect_in(folder: &Path, name: &str, minimum: [u32; 3]) -> Result<Self> {
        let entries = fs::read_dir(folder).doing(format_args!("list {}", folder.display()))?;
        let loader = entries.flatten().find(|it| it.file_name().as_bytes().starts_with(b"ld-"));
        let own_loader = loader.map(|entry| entry.path());
        Self { path: folder.join(name), version: minimum, own_loader }.with_true_version()
    }

    /// The folder that holds all that the program loads, if it has one.
    pub(crate) fn own_folder(&self) -> Option<&Path> {
        self.own_loader.as_deref()?.parent()
    }

    /// Runs the program outside a jail.
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.own_loader.as_ref().unwrap_or(&self.path));
        if let Some(folder) = self.own_folder() {
            command.arg("--library-path").args([folder, &self.path]);
        }
        if let Some(folder) = self.path.canonicalize().ok().as_deref().and_then(Path::parent) {
            ortet_boot::allow_execution(&mut command, folder);
        }
        command
    }

    /// Replaces `version`, which holds the minimum so far.
    fn with_true_version(self) -> Result<Self> {
        let minimum = self.version;
        let printed = output(self.command().arg("--version"))?;
        let problem = match parse_version(&printed) {
            Some(version) if version >= minimum => return Ok(Self { version, ..self }),
            Some(version) => format!("is version {}", version_text(version)),
            None => "prints no version".into(),
        };
        let (path, minimum) = (self.path.display(), version_text(minimum));
        Err(Error::Unavailable(format!("{path} {problem}, and {minimum} or later is needed")))
    }
}

/// The first word of `text` that starts like `1.2.3` or `v1.2.3`.
pub(crate) fn parse_version(text: &str) -> Option<[u32; 3]> {
    text.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some([next()?, next()?, next()?])
    })
}

pub(crate) fn version_text([major, minor, patch]: [u32; 3]) -> String {
    format!("{major}.{minor}.{patch}")
}

/// Finds a program on `PATH`, or in the sbin folders that an ordinary user's lacks.
pub(crate) fn on_path(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin".into());
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

/// What a program that succeeds prints.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().doing(format_args!("run {program}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Unavailable(format!("{program} fails ({}): {said}", output.status)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::thread::JoinHandleExt;
    use std::time::Duration;

    use super::*;

    #[test]
    fn signals_do_not_make_kvm_seem_unusable() {
        let device = File::options().read(true).write(true).open("/dev/kvm").ok();
        let Some(device) = device.filter(|device| retry_on_intr(|| create_vm(device)).is_ok())
        else {
            // Straight to stderr, which the test harness does not swallow.
            writeln!(std::io::stderr(), "SKIPPED: the interrupted probe, without /dev/kvm")
                .unwrap();
            return;
        };
        extern "C" fn ignore(_: libc::c_int) {}
        // SAFETY: the handler does nothing, and nothing else in these tests uses the signal.
        unsafe { libc::signal(libc::SIGURG, ignore as *const () as libc::sighandler_t) };
        let calm = kvm();
        // The bare request shows that the signals do interrupt it.
        let prober = std::thread::spawn(move || {
            let mut interruptions = 0;
            while interruptions < 10 {
                interruptions += u32::from(matches!(create_vm(&device), Err(Errno::INTR)));
                assert_eq!(kvm(), calm);
            }
        });
        while !prober.is_finished() {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(prober.as_pthread_t(), libc::SIGURG) };
            std::thread::sleep(Duration::from_micros(200));
        }
        prober.join().unwrap();
    }

    #[test]
    fn versions_are_read_as_programs_print_them() {
        let qemu = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18)";
        assert_eq!(parse_version(qemu), Some([7, 2, 22]));
        assert_eq!(parse_version("Firecracker v1.17.0-dev\n"), Some([1, 17, 0]));
        assert_eq!(parse_version("6.1.0-47-cloud-amd64"), Some([6, 1, 0]));
        assert_eq!(parse_version("version 7 of 99999999999.1.1"), None);
    }
}
