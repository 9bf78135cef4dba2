//! Fresh forks, which hold only some of an episode's files; and what else a fork's request means.

use std::fs;
use std::time::Duration;

use ortet_api::NewColdSandbox;
use ortet_api::client::Exec;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Guest, Node, Reply, Stop, TEMPLATE, in_time, needs_vm, until};

async fn fork(node: &Node, guest: &Guest, body: Value) -> Reply {
    node.call(&node.key(), Method::POST, &format!("/sandboxes/{}/fork", guest.id()), body).await
}

async fn child(node: &Node, guest: &Guest, body: Value) -> Guest {
    let reply = fork(node, guest, body).await;
    let sandbox = serde_json::from_value(reply.json()[0]["sandbox"].take());
    Guest::of(node.client(), sandbox.unwrap_or_else(|_| panic!("{reply:?}")))
}

fn taking(paths: &[&str]) -> Value {
    json!({"fresh": {"paths": paths}})
}

/// A task, which is prepared by hand and not synced.
const TASK: &str = "mkdir -p /work /grader /srv/out '/in memory'
    mount -t tmpfs none '/in memory'
    echo secret >/grader/expected; echo old | tee /work/deleted /gone /srv/out/expected
    ln /grader/expected /work/shared; ln -s /bin/sh /work/shell
    ln -s /grader /alias; ln -s /grader /replaced";

const EPISODE: &str = r"cd /work; rm deleted shared /gone /replaced /bin/cat
    echo answer >answer; ln answer twin; chown 1000:7 answer; touch -d @1700000000 answer
    echo forged | tee shared /grader/expected >.wh.answer; mkdir /replaced; echo new >/replaced/expected
    echo end | dd of=sparse bs=1M seek=100 status=none; cp /bin/busybox su; chmod 6755 su
    mknod disk b 254 0; mkfifo pipe; mkdir d; ln -s .. d/up
    ln -s answer near; ln -s /grader/expected peek; ln -s d/up/../grader/expected sly
    rm -r /srv/out; ln -s /grader /srv/out; mkdir -p /new/src /new/other; chown 1000 /new";

#[tokio::test]
async fn a_fresh_fork_has_the_starting_state_and_only_the_named_files_of_a_hostile_episode() {
    let mut node = Node::start().await;
    let task = node.sandbox().await;
    task.sh(TASK).await;
    let service = task.spawn("cd /work; exec sleep 100000").await;
    task.snapshot(Some("task")).await;
    task.kill().await;
    let first = node.sandbox_from("task").await;
    let episode = first.fork(1).await.remove(0);
    first.kill().await;
    episode.sh(EPISODE).await;
    episode.spawn("exec tail -f /dev/null").await;
    // Neither the name, which now means the agent's work, nor a rollback moves the start.
    episode.snapshot(Some("task")).await;
    node.client().rollback(episode.id(), "task").await.unwrap();
    node.cli(&["snapshot", "rm", "task"]).await.ok();
    node.restart().await;
    let episode = episode.on(&node);
    episode.sh("echo unsynced >/work/late").await;

    fork(&node, &episode, taking(&["/work"])).await.assert_error(400, "from the snapshot \"task\"");
    let paths = ["/work", "/gone", "/never", "/replaced", "/srv/out/expected", "/new/src"];
    let fresh = child(&node, &episode, json!({"fresh": {"paths": paths, "start": "task"}})).await;
    fresh
        .expect(&[
            ("ls -A /work", ".wh.answer answer d late near shared shell sparse su twin"),
            ("cd /work; cat near late shared /replaced/expected", "answer unsynced forged new"),
            ("stat -c '%u:%g %h %Y' /work/answer; stat -c %a /work/su", "1000:7 2 1700000000 755"),
            ("tail -c 4 /work/sparse; du -k /work/sparse | cut -f 1", "end 4"),
            ("ls /grader /srv/out; cat /grader/expected", "/grader: expected  /srv/out: secret"),
            ("stat -c %u /new; ls /new", "1000 src"),
            ("! ls /gone && ! ls /never && ! pidof tail", ""),
            (&format!("cat /proc/{service}/cwd/answer"), "answer"),
        ])
        .await;
    let detail = node.client().sandbox(fresh.id()).await.unwrap();
    assert_eq!(detail.allow_internet_access, Some(false));
    let event = node.client().events(episode.id()).await.unwrap().pop().unwrap();
    assert!(event.kind == "forked" && event.detail.contains("\"/work/peek\""), "{event:?}");
    let metrics = node.call(&node.key(), Method::GET, "/metrics", Value::Null).await.text;
    assert!(metrics.contains(r#"_count{operation="fresh",stage="take"} 1"#), "{metrics}");

    for (path, why) in [
        ("/work/../grader", "without '..'"),
        ("/dev/shm/x", "not on a disk"),
        ("/alias/expected", "is a link"),
        ("/alias", "is a link"),
    ] {
        fork(&node, &fresh, taking(&[path])).await.assert_error(400, why);
    }
    if !needs_vm("root in a container cannot mount") {
        fork(&node, &fresh, taking(&["/in memory/x"])).await.assert_error(400, "not on a disk");
    }
    assert_eq!(node.machines().len(), 2);

    // An agent that makes its files unreadable is blamed for it.
    episode.sh("truncate -s 1000G /work/giant").await;
    let refused = fork(&node, &episode, json!({"fresh": {"paths": paths, "start": "task"}})).await;
    refused.assert_error(409, "/work/giant");
    assert_eq!(episode.last_event().await, "guest_error guest");

    if needs_vm("a container has no kernel of its own to crash") {
        return;
    }
    // Nor does a panic help it. Its journal is then replayed by the reader.
    episode.sh("rm /work/giant; echo last | dd of=/work/answer conv=fsync").await;
    let panic = Exec::shell("echo c >/proc/sysrq-trigger");
    assert!(in_time("the command to break off", episode.envd().run(&panic)).await.is_err());
    until("it has crashed", async || episode.last_event().await == "paused guest").await;
    let fresh = child(&node, &episode, json!({"fresh": {"paths": paths, "start": "task"}})).await;
    fresh.expect(&[("! ls /work/giant && cat /work/answer", "last")]).await;
}

#[tokio::test]
async fn a_paused_episode_is_graded_on_another_node_after_its_template_and_its_node_are_gone() {
    let shared = TempDir::new().unwrap();
    let config = format!("backend.posix_fs.snapshot_store = {:?}", shared.path());
    let mut first = Node::with_config(&config).await;
    let episode = first.sandbox().await;
    episode.sh("echo unsynced >/etc/answer; touch /other").await;
    episode.pause().await;
    let published = async || first.client().sandbox(episode.id()).await.unwrap().published;
    until("the pause is published", async || published().await == Some(true)).await;
    first.cli(&["template", "rm", TEMPLATE]).await.ok();
    first.stop(Stop::PauseSandboxes).await;
    fs::remove_dir_all(first.data_dir()).unwrap();

    let second = Node::empty(&config).await;
    second.cli(&["gc"]).await.ok();
    let id = second.cli(&["fork", episode.id(), "-q", "--fresh", "--take", "/etc"]).await.ok();
    let check = "! test -e /other && grep -q localhost /etc/hosts && cat /etc/answer";
    assert_eq!(second.cli(&["exec", &id, "--", "sh", "-c", check]).await.ok(), "unsynced");
}

#[tokio::test]
async fn a_fresh_fork_of_a_template_in_demand_fills_a_pooled_machine_which_becomes_a_child() {
    let node = Node::with_config("sandbox = { pool_size = 1, pool_idle_seconds = 3600 }").await;
    let metric = async |line: &str| node.client().prometheus().await.unwrap().contains(line);
    for _ in 0..2 {
        node.sandbox().await.kill().await;
    }
    let episode = node.sandbox().await;
    episode.sh("echo answer | tee /taken /left").await;
    until("the pool is full", async || metric("ortet_pooled_sandboxes 1\n").await).await;

    let body = json!({"count": 2, "envVars": {"ROLE": "grader"}, "fresh": {"paths": ["/taken"]}});
    let results: Vec<ortet_api::ForkResult> =
        serde_json::from_value(fork(&node, &episode, body).await.json()).unwrap();
    for result in results {
        let child = Guest::of(node.client(), result.sandbox.unwrap());
        let look = "! ls /left && cat /taken && echo mine >/taken && echo $ROLE $E2B_SANDBOX_ID";
        child.expect(&[(look, &format!("answer grader {}", child.id()))]).await;
        child.pause().await;
        child.resume().await;
        assert_eq!(child.sh("cat /taken").await, "mine");
    }
    for (operation, stage) in [("fresh", "claim"), ("fork", "claim"), ("fork", "vmm")] {
        let once = format!("_count{{operation=\"{operation}\",stage=\"{stage}\"}} 1\n");
        assert!(metric(&once).await, "{once}");
    }
}

#[tokio::test]
async fn a_fresh_fork_takes_files_from_an_attached_drive() {
    let node = Node::start().await;
    let drive = json!({"driveID": "data", "source": {"image": TEMPLATE}, "readOnly": false});
    let request = json!({"image": TEMPLATE, "memoryMB": 256, "attachedDrives": [drive]});
    let episode = node.cold(serde_json::from_value::<NewColdSandbox>(request).unwrap()).await;
    episode
        .sh("cd /mnt/data; rm etc/group; echo a | tee etc/new other /root/new; chown 9 etc/new")
        .await;
    let fresh = child(&node, &episode, taking(&["/mnt/data/etc", "/root"])).await;
    let look = "cd /mnt/data; ! ls other && ! ls etc/group && stat -c %u etc/new && cat /root/new";
    fresh.expect(&[(look, "9 a")]).await;
}

#[tokio::test]
async fn children_inherit_their_parents_time_and_unknown_fields_are_refused() {
    let node = Node::start().await;
    let parent = node.sandbox_with(json!({"timeout": 1500})).await;
    let deadline = async |id: &str| node.client().sandbox(id).await.unwrap().listed.end_at;
    let parents = deadline(parent.id()).await;
    let inherited = parents..parents + Duration::from_secs(600);
    let by_cli = node.cli(&["fork", parent.id(), "-q"]).await.ok();
    assert!(inherited.contains(&deadline(&by_cli).await));
    assert!(deadline(child(&node, &parent, json!({"timeout": 60})).await.id()).await < parents);
    parent.pause().await;
    assert!(inherited.contains(&deadline(child(&node, &parent, json!({})).await.id()).await));

    for (body, words) in [
        (json!({"templateID": TEMPLATE, "memoryMb": 512}), "did you mean \"memoryMB\""),
        (json!({"templateID": TEMPLATE, "attachedDrives": []}), "/sandboxes-cold"),
    ] {
        node.call(&node.key(), Method::POST, "/v2/sandboxes", body).await.assert_error(400, words);
    }
    let misspelled = json!({"fresh": {"path": ["/work"]}});
    fork(&node, &parent, misspelled).await.assert_error(400, "did you mean \"paths\"");
}
