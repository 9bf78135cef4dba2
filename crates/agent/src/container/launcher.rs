//! The launcher's loop, which forks once for each plan that the server sends.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use ortet_agent_proto::container::MAX_PLAN_BYTES;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::launch::{fork, launch};
use crate::error::{Context, Result, check};

/// Returns when the server has gone, and in each child once that has done its launch.
pub fn serve_launches() -> Result<()> {
    // The launcher must survive a Ctrl-C in the server's terminal, because the server needs it to
    // pause the sandboxes.
    rustix::process::setsid().doing("start a session")?;
    // A server that a script has started ignores Ctrl-C, and no command may inherit that.
    (1..=libc::SIGRTMAX()).filter(|it| *it != libc::SIGPIPE).for_each(|it| on(it, libc::SIG_DFL));
    on(libc::SIGCHLD, libc::SIG_IGN);
    let mut plan = vec![0; MAX_PLAN_BYTES];
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut plan)];
        let received = recvmsg(io::stdin(), buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
        let length = received.doing("read a plan")?.bytes;
        let Some(RecvAncillaryMessage::ScmRights(stdio)) = control.drain().next() else {
            return Ok(());
        };
        let stdio = Vec::from_iter(stdio);
        match fork(0, None) {
            Ok(Some(_)) => {}
            Ok(None) => {
                on(libc::SIGCHLD, libc::SIG_DFL);
                for (number, file) in (0..).zip(stdio) {
                    // SAFETY: nothing owns the standard descriptors, which stay open.
                    check(unsafe { libc::dup2(file.as_raw_fd(), number) })
                        .doing("take a descriptor")?;
                }
                return launch(&plan[..length]);
            }
            Err(error) => {
                let message = format!("cannot make a process: {error}");
                let _ = stdio.last().map(|errors| rustix::io::write(errors, message.as_bytes()));
            }
        }
    }
}

fn on(signal: libc::c_int, action: libc::sighandler_t) {
    // SAFETY: the kernel reads a `sigaction` of four words, and neither action runs any code of
    // ours. libc's wrapper would refuse the signals that its own `posix_spawn` leaves ignored.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &[action, 0, 0, 0], 0usize, 8usize) };
}
