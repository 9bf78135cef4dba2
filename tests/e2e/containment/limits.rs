//! A container that uses up its memory or its pids harms no neighbour. `guest` has the full disk.

use std::fs;
use std::path::Path;

use ortet_api::client::{Exec, Signal};

use crate::harness::{Guest, Node, Process, in_time, needs_container, until};

/// A file of the process's cgroup, in whichever version has the controller.
fn cgroup_file(process: &Process, controller: &str, [v1, v2]: [&str; 2]) -> String {
    let membership = fs::read_to_string(process.proc("cgroup")).unwrap();
    let path_in = |hierarchy: &str| {
        let mut lines =
            membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        lines.find(|(names, _)| names.split(',').any(|name| name == hierarchy)).map(|it| it.1)
    };
    let root = Path::new("/sys/fs/cgroup");
    let file = match path_in(controller) {
        // A host that is itself in a container has its own cgroup mounted as the root.
        Some(path) => [path, path.rsplit('/').next().unwrap()]
            .map(|path| root.join(controller).join(path).join(v1))
            .into_iter()
            .find(|file| file.exists())
            .unwrap(),
        None => root.join(path_in("").unwrap()).join(v2),
    };
    fs::read_to_string(file).unwrap().trim().to_owned()
}

/// Checks for the limits of the usual sandbox, with 1 CPU and 256 MiB.
pub fn assert_limited(process: &Process) {
    let memory = cgroup_file(process, "memory", ["memory.limit_in_bytes", "memory.max"]);
    assert_eq!(memory, (256 << 20).to_string());
    let cpu = cgroup_file(process, "cpu", ["cpu.cfs_quota_us", "cpu.max"]);
    assert_eq!(cpu.split(' ').next(), Some("100000"));
    let pids: u32 = cgroup_file(process, "pids", ["pids.max"; 2]).parse().unwrap();
    assert!(pids <= 4096, "{pids}");
}

/// Starts a sandbox whose limits are known to hold, and then a neighbour.
async fn limited_and_neighbour(node: &Node) -> (Guest, Process, Guest) {
    let guest = node.sandbox().await;
    let agent = node.machines().remove(0);
    assert_limited(&agent);
    (guest, agent, node.sandbox().await)
}

async fn until_told(guest: &Guest, event: &str) {
    until(event, async || guest.events().await.contains(&event.into())).await;
    assert!(guest.events().await.iter().all(|event| !event.ends_with("platform")));
}

#[tokio::test]
async fn a_fork_bomb_is_the_guests_doing_and_can_be_ended() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    let (guest, agent, neighbour) = limited_and_neighbour(&node).await;
    // Subshells that wait take little memory, so the pids run out first.
    let bomb = "mkfifo /never; bomb() { (while :; do read _ </never & done) 2>&-; }; bomb & exec sleep 3600";
    let bomb = guest.spawn(bomb).await;
    until("forks are refused", async || cgroup_file(&agent, "pids", ["pids.events"; 2]) != "max 0")
        .await;
    neighbour.assert_untouched().await;
    until_told(&guest, "pid_limit guest").await;

    guest.envd().signal(bomb, Signal::Kill).await.unwrap();
    until("a command starts again", async || {
        let end_all = guest.envd().run(&Exec::shell("kill -9 -1")).await;
        end_all.is_ok_and(|output| output.exit.code == 0)
    })
    .await;
    until("the bomb is gone", async || {
        cgroup_file(&agent, "pids", ["pids.current"; 2]).parse::<u32>().unwrap() < 20
    })
    .await;
    assert_eq!(guest.fork(1).await[0].sh("echo well").await, "well");
    neighbour.assert_untouched().await;
}

#[tokio::test]
async fn a_memory_hog_is_killed_before_the_agent_and_is_the_guests_doing() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    let (guest, _, neighbour) = limited_and_neighbour(&node).await;
    // No kill gives back what the two tmpfs hold.
    guest.sh("! cat /dev/zero >/dev/shm/full && ! cat /dev/zero >/dev/full-too").await;
    let hog = Exec::new("dd", &["if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]);
    let ended = in_time("the hog", guest.envd().run(&hog)).await.unwrap();
    assert_eq!(ended.exit.status, "signal: killed");
    until_told(&guest, "oom_kill guest").await;
    assert_eq!(guest.sh("rm /dev/shm/full /dev/full-too; echo well").await, "well");
    neighbour.assert_untouched().await;
}
