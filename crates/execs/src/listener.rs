//! The kernel's process connector.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::netlink::{CONNECTOR, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// Where an event's kind and its process are: after the headers of netlink and of the connector.
const KIND_AT: u32 = 36;
const PID_AT: usize = 56;

/// The kernel gives its first namespaces fixed numbers. From any other, it ignores a subscription.
const FIRST_NAMESPACES: [(&str, &str); 2] =
    [("/proc/self/ns/pid", "pid:[4026531836]"), ("/proc/self/ns/user", "user:[4026531837]")];

const STACK_BYTES: usize = 256 << 10;

/// A thread that hears of every program that starts on this kernel. It lasts as long as the process.
pub struct Listener(Arc<OwnedFd>);

impl Listener {
    /// Starts the thread, which calls `on_exec` with each pid while the listener is subscribed.
    pub fn start(mut on_exec: impl FnMut(u32) + Send + 'static) -> io::Result<Self> {
        for (link, first) in FIRST_NAMESPACES {
            if std::fs::read_link(link)?.as_os_str() != first {
                return Err(io::Error::other("it is not in the host's pid and user namespaces"));
            }
        }
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, Some(CONNECTOR))?;
        take_only_execs(&socket)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::CN_IDX_PROC))?;
        let socket = Arc::new(socket);
        let listener = Self(socket.clone());
        // This fails in a network namespace, which has no connector.
        listener.subscribe(true).and_then(|()| listener.subscribe(false))?;
        let listen = move || {
            take_priority();
            let mut event = [0; 128];
            loop {
                match rustix::net::recv(&*socket, &mut event[..], RecvFlags::empty()) {
                    Ok(_) => {
                        let pid = event[PID_AT..].first_chunk().copied().unwrap_or_default();
                        on_exec(u32::from_ne_bytes(pid));
                    }
                    // The second says that events were lost, and the next ones still come.
                    Err(Errno::INTR | Errno::NOBUFS) => {}
                    Err(_) => return,
                }
            }
        };
        let thread = std::thread::Builder::new().name("ortet-execs".into());
        thread.stack_size(STACK_BYTES).spawn(listen).map(|_| listener)
    }

    /// Has the kernel begin or cease to send events.
    pub fn subscribe(&self, is_wanted: bool) -> io::Result<()> {
        let order = if is_wanted { libc::PROC_CN_MCAST_LISTEN } else { libc::PROC_CN_MCAST_IGNORE };
        let done = libc::NLMSG_DONE.unsigned_abs();
        // Netlink's length, kind, number and sender; the connector's address, numbers and length.
        let words = [40, done, 0, 0, libc::CN_IDX_PROC, libc::CN_VAL_PROC, 0, 0, 4, order];
        let message = words.map(u32::to_le_bytes);
        rustix::net::send(&*self.0, message.as_flattened(), SendFlags::empty())?;
        Ok(())
    }
}

/// Keeps forks and exits from waking the thread.
fn take_only_execs(socket: &OwnedFd) -> io::Result<()> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let step = |code, jf, k| libc::sock_filter { code, jt: 0, jf, k };
    let mut steps = [
        step(LOAD_WORD, 0, KIND_AT),
        // The filter reads words in network order.
        step(JUMP_IF_EQUAL, 1, libc::PROC_EVENT_EXEC.to_be()),
        step(RETURN, 0, u32::MAX),
        step(RETURN, 0, 0),
    ];
    let filter = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    let size = libc::socklen_t::try_from(size_of_val(&filter)).map_err(io::Error::other)?;
    let (level, name) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    // SAFETY: the kernel copies `size` bytes of `filter` and its four steps, which outlive the call.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const filter).cast(), size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Lets the calling thread run ahead of the programs that it reads about. A cgroup may forbid
/// real-time threads, and without either priority it only misses more of them.
fn take_priority() {
    // SAFETY: the first call reads a parameter that outlives it, and the second takes no pointer.
    unsafe {
        if libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
            != 0
        {
            libc::setpriority(libc::PRIO_PROCESS, 0, -20);
        }
    }
}
