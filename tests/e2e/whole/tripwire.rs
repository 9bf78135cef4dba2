//! Stops a server at each line that it logs, so that a test can step through a request.
//!
//! The kernel sends SIGSTOP from within the write to the log, so the server gets no further.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use nix::libc;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::Node;

const F_SETSIG: libc::c_int = 10;

pub struct Tripwire {
    watch: Option<OwnedFd>,
    server: Pid,
}

impl Tripwire {
    pub fn on(node: &Node) -> Self {
        let (watch, server) = (inotify::init(CreateFlags::CLOEXEC).unwrap(), node.server_pid());
        // The signal goes to the main thread, which must run before the one that wrote goes on.
        // SAFETY: this call has no arguments.
        let cpu = unsafe { libc::sched_getcpu() };
        let script = format!("taskset -a -p -c {cpu} {server}; chrt -f -R -p 1 {server}");
        let done = Command::new("sh").args(["-ec", &script]).output().unwrap();
        assert!(done.status.success(), "{done:?}");
        for (command, value) in [
            (libc::F_SETOWN, server.as_raw_pid()),
            (F_SETSIG, libc::SIGSTOP),
            (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
        ] {
            // SAFETY: each of these commands takes an integer, and the descriptor is open.
            assert_eq!(unsafe { libc::fcntl(watch.as_raw_fd(), command, value) }, 0);
        }
        inotify::add_watch(&watch, node.log_path(), WatchFlags::MODIFY).unwrap();
        Self { watch: Some(watch), server }
    }

    pub fn has_stopped(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.server)).unwrap();
        status.contains("State:\tT")
    }

    pub fn go_on(&self) {
        // An event that is the same as an unread one raises no signal.
        self.watch.iter().for_each(|watch| _ = rustix::io::read(watch, &mut [0; 4096]));
        let _ = kill_process(self.server, Signal::CONT);
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        self.watch.take();
        self.go_on();
    }
}
