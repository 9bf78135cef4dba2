//! The CLI's commands, with their output piped.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Stdio;

use ortet_api::client::Event;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::harness::{Node, Ran, TEMPLATE, binary, in_time};

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap()).collect()
}

fn write(node: &Node, path: &str, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(node.path(path).parent().unwrap()).unwrap();
    fs::write(node.path(path), contents).unwrap();
}

#[tokio::test]
async fn a_sandbox_is_started_listed_paused_forked_saved_and_deleted() {
    let node = Node::start().await;
    let label = "k y=a&b=%41 é";
    let started = node
        .cli(&["start", "-d", TEMPLATE, "--timeout=1h", "-e", "A=b c", "--metadata", label])
        .await
        .json();
    let id = started["sandboxID"].as_str().unwrap();
    assert_eq!(node.cli(&["ls", "-q", "--metadata", label]).await.ok(), id);
    assert_eq!(node.cli(&["ls", "-q", "--metadata", "k y=other"]).await.ok(), "");

    node.cli(&["pause", id]).await.ok();
    node.cli(&["pause", id]).await.ok();
    assert_eq!(column(&node.cli(&["ls"]).await.json(), "state"), ["paused"]);
    node.cli(&["resume", id]).await.ok();
    assert_eq!(node.cli(&["ls", "-q", "--state=running"]).await.ok(), id);
    node.cli(&["timeout", id, "3h"]).await.ok();
    let listed = node.client().sandbox(id).await.unwrap().listed;
    assert_eq!(listed.end_at.duration_since(listed.started_at).as_hours(), 3);

    let children = node.cli(&["fork", id, "--count", "2", "--timeout=1h"]).await.json();
    let children = column(&children, "sandboxID");
    node.cli(&["pause", children[1]]).await.ok();
    for child in &children {
        assert_eq!(node.cli(&["exec", child, "sh", "-c", "echo $A"]).await.ok(), "b c");
    }

    let snapshot = node.cli(&["snapshot", "create", id, "--name", "saved", "-q"]).await.ok();
    assert_eq!(column(&node.cli(&["snapshot", "ls"]).await.json(), "snapshotID"), [&snapshot]);
    let clone = node.cli(&["start", "-dq", "saved"]).await.ok();
    node.cli(&["snapshot", "rm", &snapshot]).await.ok();
    assert_eq!(node.cli(&["snapshot", "ls", "-q"]).await.ok(), "");

    let log = node.cli(&["logs", id]).await.ok();
    let entries: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mentions =
        |word| entries.iter().filter(|e| e["message"].as_str().unwrap().contains(word)).count();
    assert_eq!((mentions("paused"), mentions("resumed")), (1, 1), "{log}");

    node.cli(&["rm", children[0], "nosuch", children[1]]).await.failed_with("nosuch");
    node.cli(&["delete", id, &clone]).await.ok();
    assert_eq!(node.cli(&["ls"]).await.ok(), "[]");
    assert_eq!(node.cli(&["template", "ls"]).await.json()[0]["aliases"][0], TEMPLATE);
    node.cli(&["template", "rm", TEMPLATE]).await.ok();
    node.cli(&["start", "-d", TEMPLATE]).await.failed_with(TEMPLATE);
}

#[tokio::test]
async fn exec_passes_on_arguments_input_signals_and_the_exit_code() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let id = guest.id();
    let odd = ["$(reboot)", "a b", "'\"", "", "--help", "*"];
    let printed = node.cli(&[&["exec", id, "printf", "[%s]"], &odd[..]].concat()).await.ok();
    assert_eq!(printed, format!("[{}]", odd.join("][")));

    let script = "echo $(id -un) $PWD $A; echo B >&2; exit 42";
    let ran = node
        .cli(&["exec", "-u", "user", "-w", "/etc", "-e", "A=1", id, "--", "sh", "-c", script])
        .await;
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (Some(42), "user /etc 1\n", "B\n"));
    assert_eq!(node.cli(&["exec", id, "sh", "-c", "kill -9 $$"]).await.code, Some(137));
    assert_eq!(node.cli(&["exec", "nosuch", "true"]).await.code, Some(125));

    let bytes: Vec<u8> = (0..=255).cycle().take(1_000_001).collect();
    write(&node, "input", &bytes);
    let input = || File::open(node.path("input")).unwrap();
    assert!(
        node.command(&["exec", id, "cat"]).stdin(input()).output().await.unwrap().stdout == bytes
    );
    assert_eq!(
        Ran::from(node.command(&["exec", id, "echo", "unread"]).stdin(input())).await.ok(),
        "unread"
    );

    let script = "trap 'echo tidied; exit 7' TERM; echo ready; while :; do sleep 0.1; done";
    let mut exec =
        node.command(&["exec", id, "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(exec.stdout.take().unwrap()).lines();
    assert_eq!(in_time("a line", lines.next_line()).await.unwrap().unwrap(), "ready");
    kill_process(Pid::from_raw(exec.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert_eq!(in_time("a line", lines.next_line()).await.unwrap().unwrap(), "tidied");
    assert_eq!(exec.wait().await.unwrap().code(), Some(7));
}

#[tokio::test]
async fn exec_prints_every_line_once_across_a_pause_and_a_restart_of_the_node() {
    let mut node = Node::start().await;
    let guest = node.sandbox().await;
    let script = "seq 1 50000; seq 50001 75000; read line; seq 75001 100000; exit $line";
    let mut command = node.command(&["exec", guest.id(), "sh", "-c", script]);
    let mut exec = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(exec.stdout.take().unwrap());
    let mut text = String::new();
    in_time("the first line", output.read_line(&mut text)).await.unwrap();

    guest.pause().await;
    guest.resume().await;
    node.restart().await;
    guest.pause().await;
    exec.stdin.take().unwrap().write_all(b"9\n").await.unwrap();
    guest.resume().await;
    in_time("the other lines", output.read_to_string(&mut text)).await.unwrap();
    assert!(
        text.lines().eq((1..=100_000).map(|n| n.to_string())),
        "{} lines came",
        text.lines().count()
    );
    assert_eq!(exec.wait().await.unwrap().code(), Some(9));
}

#[tokio::test]
async fn exec_delivers_each_byte_of_input_once_although_a_pause_cuts_a_write_short() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    write(&node, "input", (1..=200_000).map(|n| format!("{n}\n")).collect::<String>());
    // The reader stops after one line, so the pipe fills in the middle of the first request.
    let script = "mkfifo /go; read first; echo $first; read _ </go; { echo $first; cat; } >/got";
    let mut command = node.command(&["exec", guest.id(), "sh", "-c", script]);
    command.stdin(File::open(node.path("input")).unwrap()).stdout(Stdio::piped());
    let mut exec = command.spawn().unwrap();
    in_time("the first line", exec.stdout.as_mut().unwrap().read_u8()).await.unwrap();

    guest.pause().await;
    guest.resume().await;
    guest.sh("echo >/go").await;
    assert!(in_time("exec", exec.wait()).await.unwrap().success());
    assert!(guest.envd().read_file("/got").await.unwrap() == fs::read(node.path("input")).unwrap());
}

#[tokio::test]
async fn a_tree_goes_in_and_comes_back_with_its_modes_and_links() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let id = guest.id();
    let long = format!("{}/a b\n&é", "long".repeat(40));
    write(&node, &format!("tree/{long}"), "odd");
    write(&node, "tree/run", vec![7; 3 << 20]);
    fs::set_permissions(node.path("tree/run"), PermissionsExt::from_mode(0o750)).unwrap();
    fs::create_dir(node.path("tree/empty")).unwrap();
    symlink("/etc/passwd", node.path("tree/link")).unwrap();

    node.cli(&["upload", "-u", "user", id, "tree", "/tmp"]).await.ok();
    assert_eq!(
        guest.sh("stat -c '%a %U' /tmp/tree/run; readlink /tmp/tree/link").await,
        "750 user\n/etc/passwd"
    );
    node.cli(&["download", id, "/tmp/tree", "back"]).await.ok();
    Ran::from(
        Command::new("diff")
            .args(["-r", "--no-dereference"])
            .args(["tree", "back"].map(|n| node.path(n))),
    )
    .await
    .ok();
    let facts = |path| node.path(path).metadata().map(|m| (m.mode(), m.mtime())).unwrap();
    assert_eq!(facts("back/run"), facts("tree/run"));

    node.cli(&["upload", id, "tree/.", "/tmp"]).await.ok();
    assert_eq!(guest.sh("stat -c %a /tmp /tmp/run").await, "1777\n750");
    node.cli(&["upload", id, "tree/run", "renamed"]).await.ok();
    node.cli(&["download", id, "/root/renamed", "new/"]).await.ok();
    assert_eq!(facts("new/renamed"), facts("tree/run"));

    node.cli(&["download", id, "/tmp/run", "--max-size-mb=1"]).await.failed_with("--max-size-mb");
    assert!(!node.path("run").exists());
    node.cli(&["download", id, "/missing"]).await.failed_with("/missing");
    node.cli(&["upload", id, "missing", "/tmp"]).await.failed_with("missing");
    node.cli(&["upload", id, "tree", "/tmp/run"]).await.failed_with("/tmp/run");
}

#[tokio::test]
async fn build_takes_a_dockerfile_its_arguments_and_its_ignore_file() {
    let node = Node::start().await;
    for file in ["kept", "a.log", "secrets/key", "secrets/public"] {
        write(&node, &format!("context/{file}"), file);
    }
    write(
        &node,
        "context/.dockerignore",
        "\u{feff}*.log\r\nsecrets\r\n!secrets/public\r\n.dockerignore\r\n",
    );
    write(&node, "context/busybox", fs::read("/bin/busybox").unwrap());
    let dockerfile = [
        "\u{feff}FROM scratch AS wanted",
        "COPY --chmod=755 busybox /bin/sh",
        "COPY . /app",
        "ARG WORD=default",
        "RUN echo $WORD | tee /word",
        "FROM wanted",
        "RUN echo about to fail; exit 3",
    ];
    write(&node, "recipe", dockerfile.join("\r\n"));

    let build =
        ["build", "context", "-f", "recipe", "--name", "built", "--build-arg", "WORD=given"];
    node.cli(&[&build[..], &["--target", "wanted"]].concat()).await.ok();
    let failed = node.cli(&build).await;
    assert_eq!(failed.stderr.lines().filter(|line| *line == "about to fail").count(), 1);
    assert_eq!(failed.stderr.matches("command failed").count(), 1, "{failed:?}");
    failed.failed_with("the build failed");
    let listing =
        node.sandbox_from("built").await.sh("cat /word; cd /app; find . -type f | sort").await;
    assert_eq!(listing, "given\n./busybox\n./kept\n./secrets/public");
}

#[tokio::test]
async fn a_key_is_made_saved_used_and_revoked() {
    let node = Node::start().await;
    let made = node.cli(&["key", "create", "--team", "red", "--name", "laptop"]).await.json();
    let [key, key_id] = ["key", "keyID"].map(|field| made[field].as_str().unwrap());
    let keys = node.cli(&["key", "ls"]).await.ok();
    assert!(keys.contains(key_id) && !keys.contains(key), "{keys}");

    let saved_only = async |args: &[&str], input: &str| {
        write(&node, "input", input);
        let mut command = node.command(args);
        command
            .env_remove("ORTET_URL")
            .env_remove("ORTET_API_KEY")
            .env("ORTET_DATA_DIR", node.path("none"));
        Ran::from(command.stdin(File::open(node.path("input")).unwrap())).await
    };
    saved_only(&["auth", node.url()], "wrong\n").await.failed_with("not saved");
    saved_only(&["auth", node.url()], &format!("{key}\n")).await.ok();
    assert_eq!(node.path(".config/ortet/auth.json").metadata().unwrap().mode() & 0o777, 0o600);
    assert_eq!(saved_only(&["template", "ls"], "").await.ok(), "[]");
    saved_only(&["key", "ls"], "").await.failed_with("admin");
    node.cli(&["key", "revoke", key_id]).await.ok();
    saved_only(&["ls"], "").await.failed_with("came from `ortet auth`");
    saved_only(&["auth", "--forget"], "").await.ok();
    saved_only(&["ls"], "").await.failed_with("ortet serve");

    let mut local = node.command(&["template", "ls", "-q"]);
    assert_ne!(
        Ran::from(local.env_remove("ORTET_API_KEY").env("ORTET_DATA_DIR", node.data_dir()))
            .await
            .ok(),
        ""
    );
}

#[tokio::test]
async fn completions_know_both_the_nodes_and_the_clients_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Ran::from(Command::new(binary()).args(["completions", shell])).await.ok();
        assert!(script.contains("data-dir") && script.contains("disk-size-mb"), "{shell}");
    }
}

#[tokio::test]
async fn exec_fails_if_output_was_lost() {
    let node = Node::with_config("sandbox.output_limit_mb = 1").await;
    let guest = node.sandbox().await;
    // More than the sockets on its way can hold, which grow to 32 MiB each.
    let script = "echo; dd if=/dev/zero bs=1M count=160 status=none";
    let mut command = node.command(&["exec", guest.id(), "sh", "-c", script]);
    let exec = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The command waits for its fastest reader, so only another's can make it outrun this one.
    guest.sh("until pidof dd; do sleep 0.1; done").await;
    let listed = guest.envd().rpc("process.Process", "List", &json!({})).await.unwrap();
    let mut all = listed["processes"].as_array().unwrap().iter();
    let flood = all.find(|it| it.to_string().contains("/dev/zero")).unwrap();
    let pid = flood["pid"].as_u64().unwrap().try_into().unwrap();
    let mut faster = guest.envd().attach(pid, 0).await.unwrap();
    while let Event::Output { .. } = in_time("the flood", faster.next()).await.unwrap() {}
    let output = in_time("the rest", exec.wait_with_output()).await.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(125) && errors.contains("exit status 0"), "{errors}");
}
