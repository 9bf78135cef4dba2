//! Histories, labels, and sandboxes that have ended. tests/sdk/test_history.py has the stock SDK's part.

use std::fs;

use ortet_api::client::{Event, Exec, TerminalSize};
use ortet_api::{HistoryCommand, HistoryEntry, HistoryQuery, NewSecret};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Guest, Node, Stop, TEMPLATE, full_size, until};

async fn entries(node: &Node, id: &str, kind: &str) -> Vec<HistoryEntry> {
    // Small pages, so that each test also follows the tokens.
    let query = HistoryQuery { kind: Some(kind.into()), limit: Some(3), ..HistoryQuery::default() };
    node.client().history(id, &query).await.unwrap()
}

async fn commands(node: &Node, id: &str) -> Vec<HistoryCommand> {
    entries(node, id, "command").await.into_iter().flat_map(|entry| entry.command).collect()
}

/// The text of each command, in brackets if it was undone.
fn story(entries: Vec<HistoryEntry>) -> String {
    let word = |HistoryEntry { command, undone_by, .. }| {
        let text = command.unwrap().text.replace("echo ", "");
        if undone_by.is_some() { format!("({text})") } else { text }
    };
    Vec::from_iter(entries.into_iter().map(word)).join(" ")
}

/// Starts `sleep` inside a command, and waits until the history lists it.
async fn start_a_program(node: &Node, guest: &Guest, seconds: &str) -> HistoryEntry {
    guest.sh(&format!("cd /tmp; /bin/sleep {seconds} >/dev/null 2>&1 &")).await;
    let mut found = None;
    until("the program is listed", async || {
        let is_it =
            |it: &HistoryEntry| it.program.as_ref().unwrap().argv == ["/bin/sleep", seconds];
        found = entries(node, guest.id(), "program").await.into_iter().find(is_it);
        found.is_some()
    })
    .await;
    found.unwrap()
}

#[tokio::test]
async fn programs_started_inside_are_listed_once_through_a_fork_and_a_rollback() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    let first = start_a_program(&node, &parent, "1001").await;
    let program = first.program.unwrap();
    assert_eq!((&*first.source, program.uid, program.cwd.as_deref()), ("guest", 0, Some("/tmp")));
    assert_eq!(parent.sh("pidof sleep").await, program.pid.unwrap().to_string());

    // This one is still in a VM's memory when that is captured.
    parent.sh("/bin/sleep 1002 >/dev/null 2>&1 & until grep -q ^/bin/sleep /proc/$!/cmdline; do :; done").await;
    let child = parent.fork(1).await.remove(0);
    let snapshot = child.snapshot(None).await.snapshot_id;
    start_a_program(&node, &child, "1003").await;
    node.client().rollback(child.id(), &snapshot).await.unwrap();
    start_a_program(&node, &child, "1004").await;
    let sleeps = entries(&node, child.id(), "program").await.into_iter().filter_map(|it| {
        let argv = it.program.unwrap().argv;
        let place = if it.sandbox_id == parent.id() { "parent" } else { "child" };
        (argv[0] == "/bin/sleep").then(|| format!("{} {place} {}", argv[1], it.undone_by.is_some()))
    });
    let expected =
        ["1001 parent false", "1002 parent false", "1003 child true", "1004 child false"];
    assert_eq!(Vec::from_iter(sleeps), expected);
    // A container's captures run `tar` in it, which is not the guest's doing.
    for entry in entries(&node, child.id(), "program").await {
        let argv = entry.program.unwrap().argv;
        assert!(!argv.iter().any(|it| it.ends_with("/tar")), "{argv:?}");
    }
}

#[tokio::test]
async fn a_history_and_its_labels_outlive_their_sandbox_and_a_killed_server() {
    let mut node = Node::start().await;
    let parent = node.sandbox_with(json!({"metadata": {"job": "7"}})).await;
    parent.sh("echo a").await;
    let [left, right] = &parent.fork(2).await[..] else { unreachable!() };
    parent.sh("echo later").await;
    left.sh("echo b").await;
    let snapshot = left.snapshot(Some("kept")).await.snapshot_id;
    left.sh("echo c").await;
    node.client().rollback(left.id(), &snapshot).await.unwrap();
    left.sh("echo d").await;
    parent.kill().await;
    node.cli(&["label", parent.id(), "reward=0.5", "--remove", "job"]).await.ok();
    let script = "until [ -e /go ]; do sleep 0.1; done; exit 4";
    let waiting = right.envd().start(&Exec::shell(script)).await.unwrap();
    assert_eq!(commands(&node, right.id()).await[1].state, "running");
    left.kill().await;
    node.stop(Stop::Crash).await;
    node.serve().await;

    assert_eq!(story(entries(&node, left.id(), "command").await), "a b (c) d");
    assert_eq!(story(entries(&node, "kept", "command").await), "a b");
    let restored = node.sandbox_from("kept").await;
    restored.sh("echo e").await;
    assert_eq!(story(entries(&node, restored.id(), "command").await), "a b e");
    let query = HistoryQuery { kind: Some("command".into()), ..HistoryQuery::default() };
    let apart = HistoryQuery { apart_from: Some(restored.id().into()), ..query.clone() };
    assert_eq!(story(node.client().history(left.id(), &apart).await.unwrap()), "(c) d");
    let shared = HistoryQuery { shared_with: Some(parent.id().into()), ..query };
    assert_eq!(story(node.client().history(left.id(), &shared).await.unwrap()), "a");
    let events = entries(&node, left.id(), "event").await;
    let kinds = Vec::from_iter(events.iter().map(|it| &*it.event.as_ref().unwrap().kind));
    assert_eq!(kinds, ["created", "created", "snapshotted", "rolled_back", "killed"]);
    assert_eq!(entries(&node, left.id(), "command").await[2].undone_by, Some(events[3].id.clone()));

    // The command that the crash cut off gets its exit code once a client reads that.
    assert_eq!(commands(&node, right.id()).await[1].state, "detached");
    let right = right.on(&node);
    right.envd().write_file("/go", "").await.unwrap();
    right.envd().attach(waiting.pid(), 0).await.unwrap().output().await.unwrap();
    assert_eq!(commands(&node, right.id()).await[1].exit_code, Some(4));

    let ids = async |args: &[&str]| node.cli(&[args, &["--quiet"]].concat()).await.ok();
    for id in [right.id(), "kept"] {
        node.cli(&["label", id, "reward=0.5"]).await.ok();
    }
    let rewarded = ["ls", "--metadata=reward=0.5", "--state"];
    assert_eq!(ids(&[&rewarded[..], &["ended"]].concat()).await, parent.id());
    let both = ids(&[&rewarded[..], &["running,ended"]].concat()).await;
    assert_eq!(both, format!("{}\n{}", right.id(), parent.id()));
    assert_eq!(ids(&["ls", "--state=ended", "--metadata=job=7"]).await, left.id());
    assert_eq!(ids(&["snapshot", "ls", "--metadata=reward=0.5"]).await, snapshot);
    assert_eq!(ids(&["snapshot", "ls", "--metadata=reward=1"]).await, "");
    node.cli(&["label", right.id(), "ortet.history=off"]).await.failed_with("cannot be changed");

    node.cli(&["rm", "--descendants", parent.id()]).await.ok();
    assert_eq!(ids(&["tree"]).await, "");
    let tree = node.cli(&["tree", "--ended", left.id()]).await.json();
    assert_eq!(
        (tree.as_array().unwrap().len(), &tree[0]["metadata"]),
        (5, &json!({"reward": "0.5"}))
    );
    // One at a time, so that each page ends among the ended ones.
    let query = serde_json::from_value(json!({"state": "running,ended", "limit": 1})).unwrap();
    let listed = node.client().sandboxes(&query).await.unwrap().into_iter().map(|it| it.sandbox_id);
    let listed = Vec::from_iter(listed);
    assert_eq!([&listed[0], &listed[3]], [restored.id(), parent.id()]);
}

#[tokio::test]
async fn a_command_that_prints_gigabytes_leaves_a_bounded_record() {
    let node = Node::start().await;
    let (guest, mib) = (node.sandbox().await, if full_size() { 10 << 10 } else { 32_u64 });
    let script = format!("echo first; dd if=/dev/zero bs=1M count={mib} status=none; echo last");
    let start = json!({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).to_string();
    let body = [&[0][..], &u32::try_from(start.len()).unwrap().to_be_bytes(), start.as_bytes()];
    // Without decoding it, which would take this client longer than all the rest.
    let request = guest.envd().request(Method::POST, &["process.Process", "Start"]).unwrap();
    let request = request.header("content-type", "application/connect+json").body(body.concat());
    let mut reply = request.send().await.unwrap();
    while reply.chunk().await.unwrap().is_some() {}

    let command = commands(&node, guest.id()).await.remove(0);
    let output = command.stdout.unwrap();
    assert_eq!((command.exit_code, output.bytes), (Some(0), (mib << 20) + 11));
    assert!(output.head.starts_with("first\n") && output.tail.unwrap().ends_with("last\n"));
    let stored = fs::metadata(node.data_dir().join("history").join(guest.id())).unwrap().len();
    println!("{} bytes of output left a history of {stored}", output.bytes);
    // JSON takes six bytes for each zero, and a command that runs is saved once a minute.
    assert!(stored < if full_size() { 1 << 20 } else { 128 << 10 }, "{stored}");
}

#[tokio::test]
async fn a_history_keeps_no_secret_or_keystroke_and_stays_text_and_its_teams_own() {
    let node = Node::start().await;
    let secret: NewSecret =
        serde_json::from_value(json!({"name": "token", "value": "of-the-team"})).unwrap();
    node.client().create_secret(&secret).await.unwrap();
    let hostile = "\x1b]0;x\x07\x1b[2J\u{9b}1m\r<b>";
    let options = json!({"envVars": {"A": "of-the-sandbox"}, "metadata": {hostile: hostile}});
    let guest = node.sandbox_with(options).await;
    let envd = guest.envd();
    let script =
        "printf of-the-; sleep 0.1; echo sandbox $B of-the-team; echo $B >/kept; read line";
    let env = [("B".into(), "of-the-command".into())].into();
    let process = envd.start(&Exec { env, stdin: true, ..Exec::shell(script) }).await.unwrap();
    envd.write_stdin(process.pid(), 0, b"piped-in\n").await.unwrap();
    process.output().await.unwrap();
    guest.sh("cat /kept").await;
    let terminal = Some(TerminalSize { cols: 80, rows: 24 });
    let mut shell = envd.start(&Exec { terminal, ..Exec::new("/bin/sh", &["-i"]) }).await.unwrap();
    envd.write_terminal(shell.pid(), b": typed-in; exit 3\n").await.unwrap();
    while !matches!(shell.next().await.unwrap(), Event::Exit(_)) {}
    envd.write_file(&format!("/{hostile}"), "the-content").await.unwrap();
    guest.sh(&format!("echo '{hostile}\n00:00:00.000 event forged'")).await;
    guest.kill().await;

    let printed = commands(&node, guest.id()).await.into_iter().map(|it| it.stdout.unwrap().head);
    let printed = Vec::from_iter(printed);
    assert_eq!(printed[..2], ["************** ************** ***********\n", "**************\n"]);
    assert_eq!(
        entries(&node, guest.id(), "terminal").await[0].command.as_ref().unwrap().exit_code,
        Some(3)
    );
    let stored = fs::read_to_string(node.data_dir().join("history").join(guest.id())).unwrap();
    for word in
        ["of-the-team", "of-the-sandbox", "of-the-command", "piped-in", "typed-in", "the-content"]
    {
        assert!(!stored.contains(word), "{word} is in {stored}");
    }
    for args in
        [&["history", "--text"][..], &["history"], &["tree", "--ended"], &["label", "--remove=a"]]
    {
        let shown = node.cli(&[args, &[guest.id()]].concat()).await.ok();
        let steers = |letter: char| letter.is_control() && letter != '\n';
        assert!(
            shown.contains("<b>")
                && !shown.contains(steers)
                && !shown.contains("\n00:00:00.000 event f"),
            "{shown}"
        );
    }
    let lines = node.cli(&["history", guest.id(), "--kind=file"]).await.json();
    assert_eq!(
        (&lines["file"]["path"], &lines["file"]["bytes"]),
        (&json!(format!("/{hostile}")), &json!(11))
    );

    let key =
        node.call(&node.key(), Method::POST, "/keys", json!({"team": "blue"})).await.field("key");
    let own = format!("/sandboxes/{}", guest.id());
    for route in ["history", "summary", "lineage?ended=true"] {
        node.call(&key, Method::GET, &format!("{own}/{route}"), Value::Null)
            .await
            .assert_error(404, "");
    }
    let labels = json!({"metadata": {"a": "b"}});
    node.call(&key, Method::PATCH, &format!("{own}/metadata"), labels).await.assert_error(404, "");
    for list in ["/v2/sandboxes?state=ended", "/lineage?ended=true"] {
        assert_eq!(node.call(&key, Method::GET, list, Value::Null).await.json(), json!([]));
    }
}

#[tokio::test]
async fn a_history_can_be_switched_off_and_goes_in_time_unless_a_descendant_needs_it() {
    let mut node = Node::with_config("history.retention_seconds = 1").await;
    let unrecorded = node.sandbox_with(json!({"metadata": {"ortet.history": "off"}})).await;
    unrecorded.sh("echo a").await;
    assert_eq!(entries(&node, unrecorded.id(), "command,program,event").await.len(), 1);
    let misspelt = json!({"templateID": TEMPLATE, "metadata": {"ortet.history": "no"}});
    node.call(&node.key(), Method::POST, "/sandboxes", misspelt).await.assert_error(400, "\"off\"");

    let parent = node.sandbox().await;
    parent.sh("echo a").await;
    let child = parent.fork(1).await.remove(0);
    parent.kill().await;
    unrecorded.kill().await;
    until("a history has expired", async || node.client().summary(unrecorded.id()).await.is_err())
        .await;
    assert!(!node.data_dir().join("history").join(unrecorded.id()).exists());
    assert_eq!(story(entries(&node, child.id(), "command").await), "a");

    node.configure("history.enabled = false");
    node.restart().await;
    let guest = node.sandbox().await;
    guest.sh("echo a").await;
    assert_eq!(entries(&node, guest.id(), "command,program,event").await.len(), 1);
    assert!(!node.data_dir().join("history").join(guest.id()).exists());
}

#[tokio::test]
async fn a_history_follows_its_sandbox_to_another_node_and_back() {
    let shared = TempDir::new().unwrap();
    let config = format!("backend.posix_fs.snapshot_store = {:?}", shared.path());
    let mut first = Node::with_config(&config).await;
    let parent = first.sandbox().await;
    parent.sh("echo a").await;
    let guest = parent.fork(1).await.remove(0);
    parent.kill().await;
    guest.sh("echo b").await;
    first.stop(Stop::PauseSandboxes).await;

    let mut second = Node::empty(&config).await;
    second.cli(&["gc"]).await.ok();
    let moved = guest.on(&second);
    moved.resume().await;
    moved.sh("echo c").await;
    assert_eq!(story(entries(&second, guest.id(), "command").await), "a b c");
    second.stop(Stop::PauseSandboxes).await;

    first.serve().await;
    let guest = guest.on(&first);
    guest.resume().await;
    guest.sh("echo d").await;
    guest.kill().await;
    assert_eq!(story(entries(&first, guest.id(), "command").await), "a b c d");
}
