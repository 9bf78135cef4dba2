//! What programs find in a guest, and what its agent outlives.

use ortet_api::PauseRequest;
use ortet_api::client::{Exec, Signal};
use serde_json::json;

use crate::harness::{Image, Layer, Node, in_time, needs_vm, until};

#[tokio::test]
async fn a_guest_has_the_devices_mounts_and_modules_that_programs_expect() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let as_user = "echo x >/dev/shm/a && echo y >/tmp/b && exec 3</dev/shm/a 4<>/dev/ptmx && cat /dev/fd/3 && ls /dev/pts";
    assert_eq!(
        guest.envd().as_user(Some("user")).run(&Exec::shell(as_user)).await.unwrap().stdout,
        b"x\n0\nptmx\n"
    );
    assert_eq!(guest.sh("stat -c %d /tmp").await, guest.sh("stat -c %d /").await);
    if needs_vm("a container has no cgroups or modules of its own") {
        return;
    }
    assert_eq!(guest.sh("cat /sys/fs/cgroup/cgroup.controllers").await, "cpuset cpu memory pids");
    let guards =
        "mkdir /s && mount -t securityfs s /s && grep -oE 'landlock|yama|apparmor|bpf' /s/lsm";
    guest.expect(&[(guards, "landlock yama apparmor bpf")]).await;

    let loaded = "cut -d' ' -f1 /proc/modules | grep -xE 'overlay|tun|veth|bridge' | sort | xargs";
    assert_eq!(guest.sh(loaded).await, "");
    guest.sh("mkdir /a /b /c && mount -t overlay o -o lowerdir=/a:/b /c && tunctl -t t0 && ip link add v type veth && ip link add b type bridge").await;
    assert_eq!(guest.sh(loaded).await, "bridge overlay tun veth");
}

#[tokio::test]
async fn the_name_files_are_the_guests_own_and_in_a_vm_they_are_plain_files() {
    let node = Node::start().await;
    let layer = Layer::default()
        .file("etc/hosts", 0o644, "127.0.0.8 image")
        .symlink("etc/resolv.conf", "../run/missing")
        .file("dev/kept", 0o644, "from the image");
    node.pull(&Image::busybox().layer(layer), "names").await;
    let parent = node.sandbox_from("names").await;
    parent.sh("echo 127.0.0.9 added >>/etc/hosts").await;
    let guest = &parent.fork(1).await[0];
    guest.sh("for name in localhost added $(hostname); do ping -4 -c1 $name || exit; done; grep nameserver /etc/resolv.conf").await;
    if needs_vm("root in a container cannot mount") {
        return;
    }
    assert_eq!(
        guest.sh("mkdir /mnt && mount --bind / /mnt && cat /mnt/dev/kept").await,
        "from the image"
    );
    guest.sh("sed -i '1s/$/ edited/' /etc/hosts /etc/resolv.conf").await;
    let disk_only = ortet_api::ForkRequest { memory: Some(false), ..Default::default() };
    let booted = node.client().fork(guest.id(), &disk_only).await.unwrap().remove(0);
    let booted = crate::harness::Guest::of(node.client(), booted.sandbox.unwrap());
    let kubernetes = "modprobe br_netfilter && ls /proc/sys/net/bridge/*call-iptables && grep -o cpuset /sys/fs/cgroup/cgroup.controllers";
    booted
        .expect(&[
            ("ping -4 -c1 edited >/dev/null && grep -c added /etc/hosts", "1"),
            (kubernetes, "/proc/sys/net/bridge/bridge-nf-call-iptables cpuset"),
        ])
        .await;
}

#[tokio::test]
async fn users_can_neither_reach_the_agent_nor_cut_it_off() {
    if needs_vm("root in a container cannot change its network") {
        return;
    }
    let node = Node::start().await;
    let guest = node.sandbox().await;
    assert_eq!(guest.sh("netstat -tan | tail -n +3; ls /sys/class/net").await, "eth0\nlo");
    guest.sh("ip link set eth0 down && ip link set lo down").await;
    assert_eq!(guest.sh("echo still here").await, "still here");
}

#[tokio::test]
async fn a_connection_inside_the_guest_survives_a_pause_and_only_files_a_disk_only_one() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    guest.spawn("nc -l -p 7000 -e cat").await;
    guest.sh("until netstat -tln | grep -q :7000; do sleep 0.1; done").await;
    let envd = guest.envd();
    let client = Exec { stdin: true, ..Exec::shell("nc 127.0.0.1 7000") };
    let pid = envd.start(&client).await.unwrap().pid();
    guest.sh("until netstat -tn | grep -q ESTABLISHED; do sleep 0.1; done").await;
    guest.pause().await;
    guest.resume().await;
    envd.write_stdin(pid, 0, b"echo").await.unwrap();
    envd.close_stdin(pid).await.unwrap();
    assert_eq!(
        in_time("the echo", envd.attach(pid, 0).await.unwrap().output()).await.unwrap().stdout,
        b"echo"
    );

    // Without memory, what was written stays even if it was not synced, and all else is new.
    guest.spawn("sleep 3600").await;
    guest.sh("echo kept >/file; echo gone >/dev/shm/file").await;
    let disk_only = PauseRequest { memory: Some(false), ..PauseRequest::default() };
    node.client().pause(guest.id(), &disk_only).await.unwrap();
    guest.resume().await;
    assert_eq!(guest.sh("cat /file /dev/shm/file; ! pidof sleep").await, "kept");
}

#[tokio::test]
async fn orphans_are_reaped() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let pids =
        guest.sh("for _ in $(seq 20); do (sleep 3600 >&- 2>&- & echo $!); done | xargs").await;
    guest
        .sh(&format!(
            "kill {pids}; for pid in {pids}; do while [ -e /proc/$pid ]; do sleep 0.1; done; done"
        ))
        .await;
}

#[tokio::test]
async fn the_agent_outlives_a_guest_that_runs_out_of_memory() {
    if needs_vm("`containment` tests a container's limits, which the host sets") {
        return;
    }
    let node = Node::start().await;
    let (guest, neighbour) = tokio::join!(node.sandbox(), node.sandbox());
    let hog = Exec::new("dd", &["if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]);
    assert_eq!(
        in_time("the hog", guest.envd().run(&hog)).await.unwrap().exit.status,
        "signal: killed"
    );
    // A clone is not told of what happened before it was made.
    assert_eq!(guest.fork(1).await[0].events().await, ["created client"]);
    assert!(guest.events().await.contains(&"oom_kill guest".into()));

    // Memory that no kill gives back.
    let fill = "mkdir /mnt && mount -t tmpfs -o size=1g none /mnt && exec dd if=/dev/zero of=/mnt/full bs=64k";
    assert_ne!(
        in_time("the filling", guest.envd().run(&Exec::shell(fill))).await.unwrap().exit.code,
        0
    );
    guest
        .envd()
        .rpc("filesystem.Filesystem", "Remove", &json!({"path": "/mnt/full"}))
        .await
        .unwrap();
    assert_eq!(guest.sh("echo well").await, "well");
    neighbour.assert_untouched().await;
}

#[tokio::test]
async fn the_agent_outlives_a_fork_bomb_and_can_end_it() {
    if needs_vm("`containment` tests a container's limits, which the host sets") {
        return;
    }
    let node = Node::start().await;
    let (guest, neighbour) = tokio::join!(node.sandbox(), node.sandbox());
    let envd = guest.envd();
    // The usual limit would take minutes to reach under emulation.
    let most: u32 = guest
        .sh("cat /sys/fs/cgroup/pids.max; echo 100 >/sys/fs/cgroup/pids.max")
        .await
        .parse()
        .unwrap();
    assert!(most + 256 < guest.sh("cat /proc/sys/kernel/threads-max").await.parse().unwrap());
    let bomb =
        guest.spawn("bomb() { while :; do (bomb &) 2>&-; done; }; bomb & exec sleep 3600").await;
    until("forks are refused", async || {
        envd.read_file("/sys/fs/cgroup/pids.events").await.unwrap() != "max 0\n"
    })
    .await;
    until("that is told", async || guest.events().await.contains(&"pid_limit guest".into())).await;
    guest.pause().await;
    guest.resume().await;
    envd.signal(bomb, Signal::Kill).await.unwrap();
    envd.write_file("/sys/fs/cgroup/commands/cgroup.kill", "1").await.unwrap();
    until("the bomb is gone", async || {
        envd.read_file("/sys/fs/cgroup/pids.current").await.unwrap() == "0\n"
    })
    .await;
    assert_eq!(guest.sh("echo well").await, "well");
    neighbour.assert_untouched().await;
}

#[tokio::test]
async fn the_agent_outlives_a_full_disk() {
    let node = Node::start().await;
    let (guest, neighbour) = tokio::join!(node.sandbox(), node.sandbox());
    let envd = guest.envd();
    guest.sh("fallocate -l 1000G /full; cat /dev/zero >/rest; ! cat /bin/busybox >/more").await;
    let refusal = envd.write_file("/upload", vec![1; 32 << 20]).await.unwrap_err().to_string();
    assert!(refusal.contains("No space left"), "{refusal}");
    until("that is told", async || guest.last_event().await == "disk_full guest").await;
    guest.pause().await;
    guest.resume().await;
    guest.sh("rm /full; sync").await;
    envd.write_file("/upload", "fits").await.unwrap();
    assert_eq!(guest.sh("cat /upload").await, "fits");
    neighbour.assert_untouched().await;
}
