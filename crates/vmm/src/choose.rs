//! Chooses the VMM.

use std::path::Path;
use std::sync::Arc;

use crate::error::Context;
use crate::firecracker::{self, Firecracker, release};
use crate::host::{self, Kvm, Program};
use crate::jail::{Bundle, Cgroups, Jailer};
use crate::machine::{self, Launcher};
use crate::memory::write_protection_works;
use crate::qemu::{self, Qemu};
use crate::{Accelerator, Backend, Choice, Config, DirtyTracking, Error, Fingerprint, Result};

/// The kernel's highest pid, and so the number of uids that VMMs may take.
const MAX_PID: u32 = 1 << 22;

/// What was chosen, before anything is set up for it.
#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) firecracker: bool,
    pub(crate) program: Program,
    /// `kvm` or `pvm`, or `None` for emulation.
    pub(crate) kvm: Option<&'static str>,
    pub(crate) why: String,
    pub(crate) faster: Option<String>,
}

/// Chooses the fastest VMM that the host and `config` allow, and gets it ready. This blocks.
pub fn choose(config: &Config, data_dir: &Path) -> Result<Choice> {
    if !(1..=i32::MAX.cast_unsigned() - MAX_PID).contains(&config.uid_base) {
        let reason = format!("uid_base = {} leaves no room for {MAX_PID} uids", config.uid_base);
        return Err(Error::Unavailable(reason));
    }
    let data_dir = std::fs::create_dir_all(data_dir)
        .and_then(|()| data_dir.canonicalize())
        .doing(format_args!("open {}", data_dir.display()))?;
    let decision = decide(config, &data_dir)?;
    let Decision { firecracker, program, kvm, .. } = &decision;
    let (backend, bundle): (Arc<dyn machine::Backend>, _) = if *firecracker {
        let name = firecracker::PROGRAM;
        (Arc::new(Firecracker), Bundle::gather(&data_dir, name, &program.path, Vec::new(), &[])?)
    } else {
        let qemu = Qemu::new(program, kvm.is_some(), write_protects(config)?);
        (Arc::new(qemu), Qemu::bundle(&program.path, &data_dir)?)
    };
    let jailer = Arc::new(Jailer {
        bundle,
        cgroups: Cgroups::open(&data_dir)?,
        uid_base: config.uid_base,
        kvm: kvm.is_some(),
        captures_in_jail: *firecracker,
    });
    let (fingerprint, extra_kernel_args) = (decision.fingerprint(), config.kernel_args.clone());
    let vmm = Arc::new(Launcher { backend, jailer, fingerprint, extra_kernel_args });
    Ok(Choice { vmm, why: decision.why, faster: decision.faster })
}

impl Decision {
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            vmm: if self.firecracker { "firecracker" } else { "qemu" }.into(),
            version: host::version_text(self.program.version),
            accelerator: self.kvm.unwrap_or("emulated").into(),
            cpu_model: host::cpu_model(),
        }
    }
}

/// Looks at the host, and changes nothing on it.
pub(crate) fn decide(config: &Config, data_dir: &Path) -> Result<Decision> {
    decide_among(config, host::kvm(), || find_firecracker(config, data_dir), || find_qemu(config))
}

fn decide_among(
    config: &Config,
    kvm: Kvm,
    firecracker: impl FnOnce() -> Result<Program>,
    qemu: impl FnOnce() -> Result<Program>,
) -> Result<Decision> {
    let kvm = match judge_kvm(config, kvm) {
        Ok(kvm) => kvm,
        Err(why) if config.backend == Backend::Firecracker => {
            return Err(Error::Unavailable(format!("Firecracker needs KVM, but {why}")));
        }
        Err(why) if config.accelerator == Accelerator::Kvm => {
            return Err(Error::Unavailable(format!("the config asks for KVM, but {why}")));
        }
        Err(why) => {
            let faster =
                Some("KVM with hardware virtualization runs guests ten times as fast".into());
            return Ok(Decision { firecracker: false, program: qemu()?, kvm: None, why, faster });
        }
    };
    let works =
        if kvm == "pvm" { "the guest kernel is built for this PVM host" } else { "KVM works" };
    let (why, faster) = match (config.backend != Backend::Qemu).then(firecracker) {
        Some(Ok(program)) => {
            let why = format!("{works}, and Firecracker is at {}", program.path.display());
            return Ok(Decision { firecracker: true, program, kvm: Some(kvm), why, faster: None });
        }
        Some(Err(error)) if config.backend == Backend::Firecracker => return Err(error),
        // A path that the operator gave is not passed over in silence.
        Some(Err(error)) if config.firecracker.is_some() => return Err(error),
        Some(Err(error)) => (format!("{works}, but {error}"), "; `ortet setup` fetches it"),
        None => (format!("{works}, and the config asks for QEMU"), ""),
    };
    let faster = Some(format!("Firecracker starts sooner and uses less memory{faster}"));
    Ok(Decision { firecracker: false, program: qemu()?, kvm: Some(kvm), why, faster })
}

/// The kind of KVM that guests can run on, or why there is none.
pub(crate) fn usable_kvm(config: &Config) -> Result<&'static str, String> {
    judge_kvm(config, host::kvm())
}

fn judge_kvm(config: &Config, kvm: Kvm) -> Result<&'static str, String> {
    match kvm {
        _ if config.accelerator == Accelerator::Emulated => {
            Err("the config asks for emulation".into())
        }
        Kvm::Hardware => Ok("kvm"),
        Kvm::Pvm if config.pvm_guest_kernel => Ok("pvm"),
        Kvm::Pvm => Err("this host's KVM is PVM, which runs only a guest kernel built for it \
                         (name one in the config, and set pvm_guest_kernel)"
            .into()),
        Kvm::Unusable(why) => Err(why),
    }
}

pub(crate) fn find_firecracker(config: &Config, data_dir: &Path) -> Result<Program> {
    if host::forces_huge_tmpfs() {
        let reason = "transparent_hugepage/shmem_enabled is `force`, which would corrupt \
                      Firecracker's snapshots";
        return Err(Error::Unavailable(reason.into()));
    }
    let inspect = |path| Program::inspect(path, firecracker::MIN_VERSION);
    let from_environment = || std::env::var_os("ORTET_FIRECRACKER").filter(|path| !path.is_empty());
    if let Some(path) = config.firecracker.clone().or_else(|| Some(from_environment()?.into())) {
        return inspect(path);
    }
    // One on PATH that is too old gives way to the one that was fetched.
    let fetched = Some(release::installed_path(data_dir)).filter(|path| path.exists());
    let found = host::on_path(firecracker::PROGRAM).into_iter().chain(fetched).map(inspect);
    found
        .reduce(Result::or)
        .unwrap_or_else(|| Err(Error::Unavailable("Firecracker is not installed".into())))
}

fn find_qemu(config: &Config) -> Result<Program> {
    let path = config.qemu.clone().or_else(|| host::on_path(qemu::PROGRAM)).ok_or_else(|| {
        Error::Unavailable(format!("{} is not on PATH; install qemu-system-x86", qemu::PROGRAM))
    })?;
    Program::inspect(path, qemu::MIN_VERSION)
}

/// Whether a QEMU guest's writes are tracked by the kernel.
pub(crate) fn write_protects(config: &Config) -> Result<bool> {
    match (config.dirty_tracking, write_protection_works()) {
        (DirtyTracking::Compare, _) => Ok(false),
        (DirtyTracking::WriteProtect, false) => Err(Error::Unavailable(
            "dirty_tracking = \"write_protect\" needs Linux 6.7 with userfaultfd".into(),
        )),
        (_, works) => Ok(works),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The VMM and accelerator that are chosen, or the error.
    fn chosen(config: &Config, kvm: Kvm, has_firecracker: bool) -> String {
        let program = || Ok(Program { path: "/a".into(), version: [1, 2, 3] });
        let missing = Error::Unavailable("it is missing".into());
        let firecracker = || if has_firecracker { program() } else { Err(missing) };
        match decide_among(config, kvm, firecracker, program) {
            Ok(decision) => {
                assert_eq!(decision.faster.is_none(), decision.firecracker);
                let Fingerprint { vmm, accelerator, .. } = decision.fingerprint();
                format!("{vmm} {accelerator}")
            }
            Err(error) => error.to_string(),
        }
    }

    fn broken() -> Kvm {
        Kvm::Unusable("it is broken".into())
    }

    #[test]
    fn the_fastest_vmm_that_works_is_chosen() {
        let auto = Config::default();
        assert_eq!(chosen(&auto, Kvm::Hardware, true), "firecracker kvm");
        assert_eq!(chosen(&auto, Kvm::Hardware, false), "qemu kvm");
        assert_eq!(chosen(&auto, broken(), true), "qemu emulated");
    }

    #[test]
    fn pvm_is_used_only_with_a_kernel_built_for_it() {
        assert_eq!(chosen(&Config::default(), Kvm::Pvm, true), "qemu emulated");
        let config = Config { pvm_guest_kernel: true, ..Config::default() };
        assert_eq!(chosen(&config, Kvm::Pvm, true), "firecracker pvm");
    }

    #[test]
    fn what_the_config_asks_for_is_given_or_refused() {
        let ask = |backend, accelerator| Config { backend, accelerator, ..Config::default() };
        assert_eq!(chosen(&ask(Backend::Qemu, Accelerator::Auto), Kvm::Hardware, true), "qemu kvm");
        let emulated = ask(Backend::Auto, Accelerator::Emulated);
        assert_eq!(chosen(&emulated, Kvm::Hardware, true), "qemu emulated");

        let firecracker = ask(Backend::Firecracker, Accelerator::Auto);
        assert_eq!(chosen(&firecracker, Kvm::Hardware, false), "it is missing");
        assert_eq!(chosen(&firecracker, broken(), true), "Firecracker needs KVM, but it is broken");
        let kvm = ask(Backend::Auto, Accelerator::Kvm);
        assert_eq!(chosen(&kvm, broken(), true), "the config asks for KVM, but it is broken");
    }
}
