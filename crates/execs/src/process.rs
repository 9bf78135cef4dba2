//! Reads from `/proc` what a process has just begun to run.

use std::os::fd::OwnedFd;

use ortet_agent_proto::control::Program;
use rustix::fs::{Mode, OFlags};

/// How much of a command line is read.
const LINE_BYTES: usize = 4096;

/// How the agent starts each command's shell, which the host has recorded as the command.
const COMMAND_SHELL: &[u8] = b"/bin/bash\0--norc\0-c\0";
/// What Debian's `/etc/profile` runs before each command.
const OF_THE_PROFILE: [&[u8]; 2] = [
    b"id\0-u\0",
    b"run-parts\0--list\0--regex\0^[a-zA-Z0-9_][a-zA-Z0-9._-]*\\.sh$\0/etc/profile.d\0",
];

/// One process. It never comes to mean another that gets the same pid.
pub struct Process {
    folder: OwnedFd,
}

impl Process {
    /// Gives `None` if it has gone.
    pub fn open(pid: u32) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Some(Self { folder: rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty()).ok()? })
    }

    /// Its effective user, as the reader's namespace numbers it.
    pub fn uid(&self) -> Option<u32> {
        rustix::fs::fstat(&self.folder).ok().map(|found| found.st_uid)
    }

    /// What it runs, unless that is a part of starting every command. Its pids are those of its own
    /// namespace. Of a process that has just exited, only the program's name is known.
    pub fn program(&self, uid: u32) -> Option<Program> {
        let mut buffer = [0; LINE_BYTES];
        let line = self.read("cmdline", &mut buffer)?;
        if line.starts_with(COMMAND_SHELL) || OF_THE_PROFILE.contains(&line) {
            return None;
        }
        let mut argv = arguments(line);
        let cwd = rustix::fs::readlinkat(&self.folder, "cwd", Vec::new()).ok();
        let cwd = cwd.map(|path| path.to_string_lossy().into_owned());
        let status = self.status();
        if argv.is_empty() {
            argv.push(last_field(&status, "Name:")?.into());
        }
        let parent = last_field(&status, "PPid:").and_then(|pid| Self::open(pid.parse().ok()?));
        let own_pid = |status: &str| last_field(status, "NSpid:")?.parse().ok();
        let parent_pid = parent.and_then(|parent| own_pid(&parent.status()));
        Some(Program { argv, pid: own_pid(&status), parent_pid, uid, cwd, age_micros: 0 })
    }

    fn status(&self) -> String {
        String::from_utf8_lossy(self.read("status", &mut [0; 1024]).unwrap_or_default()).into()
    }

    fn read<'a>(&self, name: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.folder, name, flags, Mode::empty()).ok()?;
        let length = rustix::io::read(file, &mut *buffer).ok()?;
        Some(&buffer[..length])
    }
}

fn arguments(line: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(line).split_terminator('\0').map(Into::into).collect()
}

fn last_field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name))?.rsplit('\t').next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_described_as_it_knows_itself() {
        let program = Process::open(std::process::id()).unwrap().program(7).unwrap();
        // The tests' own command line can be longer than what is read.
        let (read, whole) = (program.argv.join("\0"), Vec::from_iter(std::env::args()).join("\0"));
        assert_eq!(
            read.trim_end_matches('\0'),
            whole[..whole.len().min(LINE_BYTES)].trim_end_matches('\0')
        );
        assert_eq!(program.pid, Some(std::process::id()));
        assert_eq!(program.cwd.as_deref(), std::env::current_dir().unwrap().to_str());
        assert_eq!(arguments(b"a\0\0b c\0"), ["a", "", "b c"]);
    }
}
