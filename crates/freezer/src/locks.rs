//! Record locks, as `fcntl` takes them.
//!
//! A process loses those on a file when it closes any descriptor for that file, and CRIU closes one
//! for each file that it maps. That would let two writers into an SQLite database in WAL mode. So a
//! restored process is made to take its locks again.

use std::fs;
use std::io;

use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::memory::Memory;
use crate::procfs::{self, Status};
use crate::tracee::Tracee;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    /// In the sandbox's pid namespace.
    pub process: i32,
    descriptor: u32,
    exclusive: bool,
    start: u64,
    /// Zero reaches past the end of the file.
    length: u64,
}

impl Lock {
    /// Those that the process of a frozen thread holds.
    pub fn all(thread: i32, status: &Status) -> Vec<Self> {
        let names = fs::read_dir(format!("/proc/{thread}/fdinfo")).into_iter().flatten().flatten();
        let mut locks = Vec::new();
        for descriptor in names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            let info = procfs::read(thread, &format!("fdinfo/{descriptor}")).unwrap_or_default();
            let parse = |line| Self::parse(status.inner_process, descriptor, line);
            locks.extend(info.lines().filter_map(parse));
        }
        locks
    }

    fn parse(process: i32, descriptor: u32, line: &str) -> Option<Self> {
        let words = Vec::from_iter(line.strip_prefix("lock:")?.split_whitespace());
        let [_, "POSIX", _, kind, _, _, start, last] = words[..] else { return None };
        let start = start.parse().ok()?;
        let length = last.parse().map_or(0, |last: u64| last - start + 1);
        Some(Self { process, descriptor, exclusive: kind == "WRITE", start, length })
    }

    /// The thread's cgroup must be thawed.
    pub fn take(&self, tracee: &mut Tracee) -> io::Result<()> {
        let kind = if self.exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
        let flock = [kind.unsigned_abs().into(), self.start, self.length, 0].map(u64::to_le_bytes);
        let (place, command) = (tracee.registers()?.rsp, libc::F_SETLK.unsigned_abs().into());
        let args = [self.descriptor.into(), command, place, 0, 0, 0];
        let memory = Memory::of(tracee.thread);
        let take = || tracee.call(Call { number: libc::SYS_fcntl, args });
        memory.with_patch(place, flock.as_flattened(), take)?.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_record_locks_are_read_from_the_kernels_lines() {
        let read = |line| Lock::parse(1, 3, line).map(|it| (it.exclusive, it.start, it.length));
        assert_eq!(
            read("lock:\t1: POSIX  ADVISORY  WRITE 4 07:00:96 120 120"),
            Some((true, 120, 1))
        );
        assert_eq!(read("lock:\t2: POSIX  ADVISORY  READ 4 07:00:96 7 EOF"), Some((false, 7, 0)));
        assert_eq!(read("lock:\t1: FLOCK  ADVISORY  WRITE 4 07:00:96 0 EOF"), None);
    }
}
