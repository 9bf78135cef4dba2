//! Finds every process that descends from a node, without asking the node.
//!
//! Its processes detach, change user and clear their environment, but all inherit resource limits.
//! Linux has long ignored `RLIMIT_LOCKS`, so its value serves as a tag. A restored container
//! has the limits that it was captured with, so containers are known by their cgroups instead.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

/// What marks the processes of one node.
#[derive(Clone, Copy)]
pub struct Tag(u64);

/// A live process.
#[derive(Debug)]
pub struct Process {
    pub pid: Pid,
    /// The file name that it was started by.
    pub program: String,
    /// Whether it is in a container's cgroup, as CRIU is while it restores one.
    pub contained: bool,
}

impl Tag {
    pub fn new() -> Self {
        Self(uuid::Uuid::new_v4().as_u64_pair().1 >> 8)
    }

    /// Tags `command`, and has it interrupted if this thread dies first.
    pub fn apply(self, command: &mut Command) {
        let limit = Rlimit { current: Some(self.0), maximum: None };
        let mark = move || {
            setrlimit(Resource::Locks, limit)?;
            Ok(set_parent_process_death_signal(Some(Signal::INT))?)
        };
        // SAFETY: `mark` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(mark) };
    }

    pub fn processes(self, own_cgroups: &str) -> Vec<Process> {
        let tag = self.0.to_string();
        let inspect = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let limits = fs::read_to_string(entry.path().join("limits")).ok()?;
            let cgroups = fs::read_to_string(entry.path().join("cgroup")).ok()?;
            let contained = cgroups.contains(own_cgroups);
            let tagged = limits.split_whitespace().any(|word| word == tag);
            if !contained && (!tagged || cgroups.contains("/ortet-p")) {
                return None;
            }
            // A zombie has no command line, and holds nothing.
            let arguments = fs::read_to_string(entry.path().join("cmdline")).ok()?;
            let program = arguments.split_once('\0')?.0.rsplit('/').next()?.to_owned();
            Some(Process { pid, program, contained })
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(inspect).collect()
    }
}

impl Process {
    pub fn is_vmm(&self) -> bool {
        self.program.contains("qemu") || self.program.contains("firecracker")
    }

    /// Whether it is a VMM or a container's agent, one of which each running sandbox has.
    pub fn is_machine(&self) -> bool {
        let status = || fs::read_to_string(self.proc("status")).unwrap_or_default();
        let is_first = |line: &str| line.starts_with("NSpid:") && line.ends_with("\t1");
        self.is_vmm() || self.contained && self.program == "init" && status().lines().any(is_first)
    }

    /// A field of its status in `/proc`.
    pub fn status(&self, field: &str) -> String {
        let status = fs::read_to_string(self.proc("status")).unwrap();
        let mut fields = status.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| *name == field).expect(field).1.trim().to_owned()
    }

    /// The memory that it shares with no other process.
    pub fn private_kib(&self) -> u64 {
        self.status("RssAnon").trim_end_matches(" kB").parse().unwrap()
    }

    /// The path of `name` in its folder under `/proc`.
    pub fn proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid.as_raw_nonzero())
    }
}
