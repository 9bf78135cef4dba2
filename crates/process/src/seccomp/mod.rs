//! The seccomp allow-list, which binds the agent and every command.
//!
//! Only six calls are judged by their arguments. For all others the kernel works out the answer once,
//! when the filter is installed, and never runs the filter for one that is allowed.

mod calls;
mod program;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use libc::c_int;

use self::program::Field::{Architecture, Argument, Number};
use self::program::{Label, Program};

// From the kernel's audit.h. An x32 call is an x86-64 one with a number beyond all that we list.
const X86_64: i32 = 0xc000_003e_u32.cast_signed();
const I386: i32 = 0x4000_0003;
const WHOLE: u32 = u32::MAX;

/// The filter, as an array of `struct sock_filter`.
pub(crate) fn filter() -> Vec<u8> {
    static FILTER: LazyLock<Vec<u8>> = LazyLock::new(|| Builder::new().finish());
    FILTER.clone()
}

struct Builder {
    program: Program,
    allow: Label,
    forbid: Label,
}

impl Builder {
    fn new() -> Self {
        let mut program = Program::default();
        Self { allow: program.allow(), forbid: program.fail(libc::EPERM), program }
    }

    fn finish(mut self) -> Vec<u8> {
        let socket = self.socket();
        let mut answers = vec![
            ("socket", socket),
            ("socketpair", socket),
            ("ioctl", self.ioctl()),
            ("clone", self.clone_flags()),
            ("unshare", self.unshare_flags()),
            ("personality", self.personality()),
        ];
        answers.extend(calls::names(calls::ALLOWED).map(|name| (name, self.allow)));
        let succeed = self.program.fail(0);
        answers.extend(calls::names(calls::SKIPPED).map(|name| (name, succeed)));
        let unknown = self.program.fail(libc::ENOSYS);
        // Telling the forbidden 32-bit calls from unknown ones would only lengthen the program.
        let table_32 = self.table(&answers, number_32, unknown);
        answers.extend(calls::names(calls::FORBIDDEN).map(|name| (name, self.forbid)));
        let tables = [(I386, table_32), (X86_64, self.table(&answers, number_64, unknown))];
        self.program.select(Architecture, WHOLE, tables, unknown);
        self.program.finish()
    }

    fn table(
        &mut self,
        answers: &[(&str, Label)],
        number: fn(&str) -> Option<i32>,
        unknown: Label,
    ) -> Label {
        let cases = answers.iter().filter_map(|(name, label)| Some((number(name)?, *label)));
        self.program.select(Number, WHOLE, cases, unknown)
    }

    /// Asking for any other family or protocol would have the host load a module for it.
    fn socket(&mut self) -> Label {
        const TYPE: u32 = 0xf;
        let no_protocol = self.program.fail(libc::EPROTONOSUPPORT);
        let mut protocols = |allowed: &[c_int]| {
            let cases = allowed.iter().map(|protocol| (*protocol, self.allow));
            self.program.select(Argument(2), WHOLE, cases, no_protocol)
        };
        // Generic netlink loads modules by the name of a family, and netfilter's by a message's type.
        let netlink = protocols(&[
            libc::NETLINK_ROUTE,
            libc::NETLINK_SOCK_DIAG,
            libc::NETLINK_AUDIT,
            libc::NETLINK_KOBJECT_UEVENT,
        ]);
        // Multipath TCP is left out as well because CRIU cannot dump it, and Go listens with it.
        let streams = protocols(&[0, libc::IPPROTO_TCP]);
        let datagrams =
            protocols(&[0, libc::IPPROTO_UDP, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6]);
        let types = [
            (libc::SOCK_STREAM, streams),
            (libc::SOCK_DGRAM, datagrams),
            (libc::SOCK_RAW, self.allow),
        ];
        let no_type = self.program.fail(libc::ESOCKTNOSUPPORT);
        let internet = self.program.select(Argument(1), TYPE, types, no_type);
        let families = [
            (libc::AF_UNIX, self.allow),
            (libc::AF_INET, internet),
            (libc::AF_INET6, internet),
            (libc::AF_NETLINK, netlink),
            (libc::AF_PACKET, self.allow),
        ];
        let no_family = self.program.fail(libc::EAFNOSUPPORT);
        self.program.select(Argument(0), WHOLE, families, no_family)
    }

    /// Requests are told apart by type and number alone, which 32-bit and 64-bit programs share.
    fn ioctl(&mut self) -> Label {
        const TYPE_AND_NUMBER: u32 = 0xffff;
        let forbidden = [
            // TIOCSTI and TIOCLINUX type into a terminal, and TIOCSETD loads a line discipline.
            0x5412..=0x5412,
            0x541c..=0x541c,
            0x5423..=0x5423,
            // FS_IOC_GETFSMAP and FS_IOC_SETFSLABEL.
            0x583b..=0x583b,
            0x9432..=0x9432,
            // From FIFREEZE, FITHAW and FITRIM to EXT4_IOC_SHUTDOWN.
            0x5877..=0x587d,
            // All of ext4's own, which resize it, move its blocks or encrypt it. What remains reads
            // and sets a file's flags, and reads its version and its extents.
            0x6604..=0x660a,
            0x660c..=0x66ff,
        ];
        let cases = forbidden.into_iter().flatten().map(|request| (request, self.forbid));
        self.program.select(Argument(1), TYPE_AND_NUMBER, cases, self.allow)
    }

    /// A new user namespace would give every capability back, and CRIU cannot dump nested ones.
    fn clone_flags(&mut self) -> Label {
        const NAMESPACES: c_int = libc::CLONE_NEWUSER
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWNET
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUTS
            | libc::CLONE_NEWCGROUP;
        self.program.if_any(Argument(0), NAMESPACES, self.forbid, self.allow)
    }

    /// The agent makes mount namespaces. A command lacks the capability for one.
    fn unshare_flags(&mut self) -> Label {
        const PLAIN: c_int = libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SYSVSEM;
        self.program.if_any(Argument(0), !(PLAIN | libc::CLONE_NEWNS), self.forbid, self.allow)
    }

    /// What `setarch` and debuggers ask for. Other flags map page zero or make all data executable.
    fn personality(&mut self) -> Label {
        const QUERY: c_int = -1;
        const LINUX32: c_int = 0x8;
        const UNAME26: c_int = 0x2_0000;
        let usual = LINUX32 | UNAME26 | libc::ADDR_NO_RANDOMIZE;
        let change = self.program.if_any(Argument(0), !usual, self.forbid, self.allow);
        self.program.select(Argument(0), WHOLE, [(QUERY, self.allow)], change)
    }
}

fn number_64(name: &str) -> Option<i32> {
    name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id())
}

fn number_32(name: &str) -> Option<i32> {
    name.parse().ok().map(|call: syscalls::x86::Sysno| call.id())
}
