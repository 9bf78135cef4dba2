//! What holds a container in, as the host sees it and as its own root does.

mod limits;
mod refusals;

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::process::Command;

use ortet_api::client::Exec;

use crate::harness::{Guest, Node, Process, Stop, binary, needs_container, until};

/// What `docker run` shows in `CapEff`.
const DOCKERS_CAPABILITIES: &str = "00000000a80425fb";
const NAMESPACES: [&str; 8] = ["user", "pid", "mnt", "net", "ipc", "uts", "time", "cgroup"];

#[tokio::test]
async fn a_booted_and_a_restored_container_are_both_held_in() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    let parent = node.sandbox().await;
    parent.spawn("exec sleep 3600").await;
    let sleepers = || Vec::from_iter(node.processes().into_iter().filter(|p| p.program == "sleep"));
    until("the command runs", async || sleepers().len() == 1).await;
    let child = parent.fork(1).await.remove(0);

    for pair in [node.machines(), sleepers()] {
        let [one, other] = &pair[..] else { panic!("not two: {pair:?}") };
        for (process, neighbour) in [(one, other), (other, one)] {
            assert_is_nobody_on_the_host(process, neighbour);
            assert_in_own_namespaces(process, neighbour);
            assert_eq!(process.status("Seccomp"), "2");
            assert_eq!(process.status("CapBnd"), DOCKERS_CAPABILITIES);
            assert_has_only_its_own_mounts(process);
            limits::assert_limited(process);
        }
    }
    for command in sleepers() {
        assert_eq!(command.status("CapEff"), DOCKERS_CAPABILITIES);
    }
    for guest in [&parent, &child] {
        assert_root_is_powerless(guest).await;
        assert_sees_nothing_of_the_host(&node, guest).await;
    }
    let mounts = node.mounts();
    assert_eq!(mounts.len(), 1, "the host should have only the storage daemon's: {mounts:?}");
}

#[tokio::test]
async fn a_command_ignores_no_signal_that_its_server_was_started_to_ignore() {
    if needs_container() {
        return;
    }
    let mut node = Node::start().await;
    let wrapper = node.path("in-the-background");
    let script = format!("#!/bin/sh\ntrap '' HUP INT QUIT\nexec {:?} \"$@\"\n", binary());
    // By another process, since a file that this one has open for writing cannot be run.
    let write = ["-c", r#"printf %s "$1" >"$0" && chmod +x "$0""#];
    assert!(Command::new("sh").args(write).arg(&wrapper).arg(script).status().unwrap().success());
    node.stop(Stop::LeaveSandboxes).await;
    node.serve_with(&wrapper).await;
    let ignored = Exec::new("grep", &["SigIgn", "/proc/self/status"]);
    let printed = node.sandbox().await.envd().run(&ignored).await.unwrap().stdout;
    assert_eq!(String::from_utf8(printed).unwrap(), "SigIgn:\t0000000000000000\n");
}

#[tokio::test]
async fn root_cannot_end_the_agent_and_have_the_platform_blamed() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    let parent = node.sandbox().await;
    let limit = "#include <sys/syscall.h>\n#include <unistd.h>\nlong seconds[2] = {0, 0};\n\
                 int main(void) { return syscall(SYS_prlimit64, 1, 0, seconds, 0) != 0; }";
    parent.install(&node, "limit-cpu", limit).await;
    // Signals that arrive together are handled one on top of the other.
    let burst = "#include <signal.h>\n\
                 int main(void) { return kill(1, SIGBUS) | kill(1, SIGSEGV) | kill(1, SIGCHLD); }";
    parent.install(&node, "burst", burst).await;
    for guest in [&parent.fork(1).await[0], &parent] {
        let caught = guest.sh("awk '/^SigCgt/ { print $2 }' /proc/1/status").await;
        let (caught, bus_and_segv) = (u64::from_str_radix(&caught, 16).unwrap(), 0x440);
        assert_eq!(caught & bus_and_segv, 0, "their handlers' small stack can overflow");
        guest.sh("sleep 0.1; /burst").await;
        guest
            .sh("! /limit-cpu && for signal in $(seq 31) $(seq 31); do kill -$signal 1; done")
            .await;
        assert_eq!(guest.sh("echo alive").await, "alive");
    }
}

fn assert_is_nobody_on_the_host(process: &Process, neighbour: &Process) {
    let numbers =
        |text: String| Vec::from_iter(text.split_whitespace().flat_map(str::parse::<u64>));
    for (map, accounts) in [("uid_map", "/etc/passwd"), ("gid_map", "/etc/group")] {
        let [own, theirs] = [process, neighbour].map(|process| {
            let [0, first, count] = numbers(fs::read_to_string(process.proc(map)).unwrap())[..]
            else {
                panic!("{map} is not one range")
            };
            first..first + count
        });
        assert!(own.end <= theirs.start || theirs.end <= own.start, "{own:?} {theirs:?}");
        for account in fs::read_to_string(accounts).unwrap().lines() {
            let id = account.split(':').nth(2).unwrap().parse().unwrap();
            assert!(!own.contains(&id), "{own:?} has {account}");
        }
    }
    assert_eq!(process.status("Groups").split_whitespace().find(|group| *group == "0"), None);
}

fn assert_in_own_namespaces(process: &Process, neighbour: &Process) {
    for kind in NAMESPACES {
        let name = format!("ns/{kind}");
        let paths = [process.proc(&name), neighbour.proc(&name), format!("/proc/self/{name}")];
        let distinct = BTreeSet::from(paths.map(|path| fs::read_link(path).unwrap()));
        assert_eq!(distinct.len(), 3, "{kind}");
    }
}

/// Of the host's, it has six devices that lead nowhere, and the agent and its own cgroups to read.
fn assert_has_only_its_own_mounts(process: &Process) {
    let harmless = ["null", "zero", "full", "random", "urandom", "tty"];
    for line in fs::read_to_string(process.proc("mountinfo")).unwrap().lines() {
        let (mount, filesystem) = line.split_once(" - ").unwrap();
        let [_, _, _, source, point, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let has = |wanted| options.split(',').any(|option| option == wanted);
        let is_device = harmless.iter().any(|name| point == format!("/dev/{name}"));
        let allowed = match filesystem.split(' ').next().unwrap() {
            _ if is_device => Path::new(source).file_name() == Path::new(point).file_name(),
            _ if point == "/dev/.ortet/init" => source.contains("/agent-") && has("ro"),
            "ext4" => point == "/" && has("nodev"),
            "tmpfs" => filesystem.contains("uid=") && has("nodev"),
            "sysfs" | "cgroup" | "cgroup2" => has("ro"),
            "proc" => point == "/proc" || has("ro"),
            "devpts" | "mqueue" => true,
            _ => false,
        };
        assert!(allowed, "{line}");
    }
}

/// Each attempt would touch only the sandbox itself if it worked.
async fn assert_root_is_powerless(guest: &Guest) {
    assert_eq!(guest.sh("id -u").await, "0");
    for attempt in [
        "mount -t tmpfs none /tmp",
        "umount /proc/sys",
        "unshare -U true",
        "unshare -m true",
        "unshare -n true",
        "mknod /tmp/zero c 1 5",
        "ip link set eth0 down",
        "dmesg",
        "true >>/proc/sysrq-trigger",
        "true >>/proc/sys/kernel/core_pattern",
        "true >>/sys/kernel/mm/transparent_hugepage/enabled",
        "true </proc/kcore",
        "find /sys/fs/cgroup -type f | while read f; do (true >>$f) && echo; done | grep ^",
        "cat /proc/1/environ",
        "renice 19 -p 1",
        "wget -qO- http://169.254.1.1:49983/health",
    ] {
        let script = format!("{{ {attempt}; }} >/dev/null 2>&1; echo $?");
        let code = guest.sh(&script).await;
        assert!(!["0", "127"].contains(&&*code), "{attempt} ended with {code}");
    }
}

async fn assert_sees_nothing_of_the_host(node: &Node, guest: &Guest) {
    let name = format!("ortet-test-{}", guest.id());
    let _unix = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = tcp.local_addr().unwrap().port();
    guest
        .expect(&[
            (
                "find /dev -type b -o -type c | sort",
                "/dev/full /dev/null /dev/pts/ptmx /dev/random /dev/tty /dev/urandom /dev/zero",
            ),
            ("ls /sys/class/net", "agent0 eth0 lo"),
            // `ps` ends before `grep` starts. BusyBox's shell runs `grep` as `/proc/self/exe`, so in
            // a pipeline `ps` could list it as `exe`, just before it renames itself.
            (r#"all=$(ps -o comm) && echo "$all" | grep -vxE 'COMMAND|sh|ps'"#, "init sleep"),
            (&format!("! grep {name} /proc/net/unix && ! nc 127.0.0.1 {port} </dev/null"), ""),
            (&format!("! test -e {}", node.data_dir().display()), ""),
            ("cut -d: -f3 /proc/self/cgroup | sort -u", "/"),
            ("nproc; grep -c ^processor /proc/cpuinfo", "1 1"),
            ("awk '/MemTotal/ { print $2 / 1024 }' /proc/meminfo", "256"),
        ])
        .await;
}
