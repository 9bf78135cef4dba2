//! Commands in real guests: their surroundings, their input and output, and their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use ortet_api::SandboxOptions;
use ortet_api::client::{Event, Exec, Process, Signal};
use serde_json::{Value, json};

use crate::harness::{Guest, Image, Layer, Node, TEMPLATE, in_time, needs_vm, until};

const SERVICE: &str = "process.Process";

/// A command in the form in which E2B's clients send it.
fn login(text: &str) -> Exec {
    Exec::new("/bin/bash", &["-l", "-c", text])
}

async fn stdout(guest: &Guest, exec: &Exec) -> String {
    let output = in_time("a command", guest.envd().run(exec)).await.unwrap();
    assert_eq!(output.exit.code, 0, "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

async fn listed(guest: &Guest) -> Vec<Value> {
    let reply = guest.envd().rpc(SERVICE, "List", &json!({})).await.unwrap();
    reply["processes"].as_array().unwrap().clone()
}

async fn until_ended(guest: &Guest, pid: u32) {
    until("the process ends", async || {
        listed(guest).await.iter().all(|process| process["pid"] != pid)
    })
    .await;
}

fn numbers(range: std::ops::RangeInclusive<u32>) -> Vec<u8> {
    range.flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

/// Appends at least `more` bytes of a process's output to `text`.
async fn read_on(process: &mut Process, text: &mut Vec<u8>, more: usize) {
    let wanted = text.len() + more;
    while text.len() < wanted {
        match in_time("output", process.next()).await.unwrap() {
            Event::Output { bytes, lost: 0, .. } => text.extend(bytes),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_missing_program_is_exit_127_with_a_message_every_time() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let (envd, exec) = (guest.envd(), Exec::new("no-such-program", &["x"]));
    for _ in 0..1000 {
        let output = in_time("a command", envd.run(&exec)).await.unwrap();
        assert_eq!((output.exit.code, &output.stdout[..]), (127, &b""[..]));
        assert_eq!(output.stderr, b"ortet: no-such-program: command not found\n");
    }
    let open: u32 = guest.sh("ls /proc/1/fd | wc -l").await.parse().unwrap();
    assert!(open < 100, "the agent holds {open} descriptors");
}

#[tokio::test]
async fn streams_users_input_and_signals_behave_as_under_docker_exec() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let envd = guest.envd().as_user(Some("user"));
    let output =
        envd.run(&login("echo A >/dev/stdout; echo B >/dev/stderr; exit 3")).await.unwrap();
    assert_eq!(
        (&output.stdout[..], &output.stderr[..], output.exit.code),
        (&b"A\n"[..], &b"B\n"[..], 3)
    );

    let who = Exec::shell("echo $(id -u):$(id -G) $HOME");
    for (user, expected) in [
        ("user", "1000:1000 /home/user\n"),
        ("1000", "1000:1000 /home/user\n"),
        ("1234:99", "1234:99 /\n"),
        ("1234", "1234:0 /\n"),
    ] {
        assert_eq!(
            guest.envd().as_user(Some(user)).run(&who).await.unwrap().stdout,
            expected.as_bytes()
        );
    }
    assert!(
        guest.envd().as_user(Some("nobody")).run(&who).await.unwrap_err().is_rpc("unauthenticated")
    );
    assert!(
        envd.run(&Exec { cwd: Some("/nowhere".into()), ..who })
            .await
            .unwrap_err()
            .is_rpc("invalid_argument")
    );

    // More than a pipe holds, in both directions at once.
    let input = numbers(1..=100_000);
    let cat = envd.start(&Exec { stdin: true, ..Exec::shell("cat") }).await.unwrap();
    envd.write_stdin(cat.pid(), 0, &input).await.unwrap();
    envd.close_stdin(cat.pid()).await.unwrap();
    assert!(cat.output().await.unwrap().stdout == input);

    for (signal, status) in
        [(Signal::Terminate, "signal: terminated"), (Signal::Kill, "signal: killed")]
    {
        // The child keeps the output open, which must not keep the stream open.
        let mut process = envd.start(&Exec::shell("sleep 3600 & echo; wait")).await.unwrap();
        read_on(&mut process, &mut Vec::new(), 1).await;
        envd.signal(process.pid(), signal).await.unwrap();
        let exit = in_time("the end", process.output()).await.unwrap().exit;
        assert_eq!((exit.code, exit.status.as_str()), (-1, status));
    }
}

#[tokio::test]
async fn a_sandboxs_variable_holds_after_a_resume_and_in_a_fork_and_a_commands_own_wins() {
    let node = Node::start().await;
    let variable = |value: &str| BTreeMap::from([("WORD".to_owned(), value.to_owned())]);
    let options =
        SandboxOptions { env_vars: Some(variable("a $b 'c'")), ..SandboxOptions::default() };
    let parent = Guest::create(node.client(), TEMPLATE, options).await;
    parent.pause().await;
    parent.resume().await;
    for guest in [&parent.fork(1).await[0], &parent] {
        let echo = login("echo $WORD $E2B_SANDBOX_ID");
        assert_eq!(stdout(guest, &echo).await, format!("a $b 'c' {}", guest.id()));
        assert_eq!(
            stdout(guest, &Exec { env: variable("own"), ..echo }).await,
            format!("own {}", guest.id())
        );
    }
}

#[tokio::test]
async fn the_images_path_holds_in_a_login_shell_whose_profile_resets_it() {
    let libraries =
        String::from_utf8(Command::new("ldd").arg("/bin/bash").output().unwrap().stdout).unwrap();
    let files =
        libraries.split_whitespace().filter(|word| word.starts_with('/')).chain(["/bin/bash"]);
    let layer = files.fold(Layer::default(), |layer, path| {
        layer.file(&path[1..], 0o755, fs::read(path).unwrap())
    });
    let layer = layer.file("etc/profile", 0o644, "PATH=/usr/bin:/bin\nPATH=/profile/bin:$PATH\n");
    let node = Node::start().await;
    node.pull(
        &Image::busybox().layer(layer).config(json!({"Env": ["PATH=/app/bin:/bin"]})),
        "bash",
    )
    .await;
    let guest = node.sandbox_from("bash").await;
    assert_eq!(stdout(&guest, &login("echo $PATH")).await, "/profile/bin:/app/bin:/bin");
    let own = Exec { env: [("PATH".into(), "/own".into())].into(), ..login("echo $PATH") };
    assert_eq!(stdout(&guest, &own).await, "/profile/bin:/own");
    guest.sh("mkdir -p ~; echo 'echo bye; false' >~/.bash_logout").await;
    assert_eq!(stdout(&guest, &login("set -e; echo done; exit 0")).await, "done");

    let envd = guest.envd();
    let size = ortet_api::client::TerminalSize { cols: 80, rows: 24 };
    let shell = envd
        .start(&Exec { terminal: Some(size), ..Exec::new("/bin/bash", &["-i", "-l"]) })
        .await
        .unwrap();
    assert_eq!(
        listed(&guest).await[0]["config"],
        json!({"cmd": "/bin/bash", "args": ["-i", "-l"], "envs": {}})
    );
    envd.write_terminal(shell.pid(), b"sleep 3600 & echo [$PATH]; exit\n").await.unwrap();
    let screen =
        String::from_utf8(in_time("the shell", shell.output()).await.unwrap().stdout).unwrap();
    assert!(screen.contains("[/profile/bin:/app/bin:/bin]"), "{screen}");
}

#[tokio::test]
async fn a_timeout_kills_only_its_own_process_and_the_rest_outlive_a_pause() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let start = |script: &str| json!({"process": {"cmd": "sh", "args": ["-c", script]}});
    let mut unlimited = guest.stream(SERVICE, "Start", &start("sleep 3600"), Some(0)).await;
    let pid = unlimited.next().await["event"]["start"]["pid"].clone();

    // The child prints to its dead parent's output all the time, and must not die of that either.
    let script = "setsid sh -c 'while echo x; do touch /tmp/alive; sleep 0.1; done' & sleep 3600";
    until("a command times out after it has started its child", async || {
        let (_, last) =
            guest.stream(SERVICE, "Start", &start(script), Some(2000)).await.rest().await;
        assert_eq!(last["error"]["code"], "deadline_exceeded");
        guest.sh("ls /tmp").await == "alive"
    })
    .await;
    guest.pause().await;
    guest.resume().await;
    guest.sh("rm /tmp/alive; until [ -e /tmp/alive ]; do sleep 0.1; done").await;
    assert_eq!(
        listed(&guest).await.iter().map(|process| &process["pid"]).collect::<Vec<_>>(),
        [&pid]
    );
}

#[tokio::test]
async fn a_chatty_loop_is_heard_again_after_each_of_twenty_pauses() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let pid = guest.spawn("while :; do echo $((n += 1)); usleep 10000; done").await;
    let mut highest = 0;
    for _ in 0..20 {
        let mut attached =
            guest.stream(SERVICE, "Connect", &json!({"process": {"pid": pid}}), None).await;
        assert_eq!(attached.next().await["event"]["start"]["pid"], pid);
        let text = String::from_utf8(Guest::printed(&attached.next().await, "stdout")).unwrap();
        let last: u32 = text.lines().last().unwrap().parse().unwrap();
        assert!(last > highest, "{last} came after {highest}");
        highest = last;
        guest.pause().await;
        guest.resume().await;
    }
}

#[tokio::test]
async fn a_client_that_returns_gets_what_was_printed_while_it_was_away_and_the_exit_code() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let envd = guest.envd();
    let script = "seq 50000; read _; seq 50001 100000; exit 7";
    let sockets = async || -> BTreeSet<String> {
        guest.agents_files(&node).await.into_iter().filter(|it| it.starts_with("socket:")).collect()
    };
    for pause in [false, true] {
        let mut process = envd.start(&Exec { stdin: true, ..Exec::shell(script) }).await.unwrap();
        read_on(&mut process, &mut Vec::new(), numbers(1..=50_000).len()).await;
        let (pid, lasting) = (process.pid(), &sockets().await & &sockets().await);
        drop(process);
        until("the agent sees the client go", async || !lasting.is_subset(&sockets().await)).await;
        if pause {
            guest.pause().await;
            guest.resume().await;
        }
        envd.close_stdin(pid).await.unwrap();
        until_ended(&guest, pid).await;

        let children = if pause { guest.fork(1).await } else { Vec::new() };
        for guest in children.iter().chain([&guest]) {
            let request = json!({"process": {"pid": pid}});
            let (messages, last) =
                guest.stream(SERVICE, "Connect", &request, None).await.rest().await;
            let text: Vec<u8> =
                messages.iter().flat_map(|message| Guest::printed(message, "stdout")).collect();
            assert!(text == numbers(50_001..=100_000), "got {} bytes", text.len());
            assert_eq!(
                (&messages.last().unwrap()["event"]["end"]["exitCode"], last),
                (&json!(7), json!({}))
            );
        }
    }
}

#[tokio::test]
async fn a_reader_with_an_offset_gets_every_line_once_across_disconnects_a_pause_and_a_fork() {
    let node = Node::start().await;
    let parent = node.sandbox().await;
    let script = "seq 60000; read _; seq 60001 100000";
    let mut process =
        parent.envd().start(&Exec { stdin: true, ..Exec::shell(script) }).await.unwrap();
    let (pid, mut text) = (process.pid(), Vec::new());
    for pause in [false, true, false] {
        read_on(&mut process, &mut text, 40_000).await;
        if pause {
            parent.pause().await;
            parent.resume().await;
        }
        process = parent.envd().attach(pid, process.offset()).await.unwrap();
    }
    for guest in [&parent.fork(1).await[0], &parent] {
        let rest = guest.envd().attach(pid, process.offset()).await.unwrap();
        guest.envd().close_stdin(pid).await.unwrap();
        let rest = in_time("the rest", rest.output()).await.unwrap().stdout;
        assert!([&text[..], &rest].concat() == numbers(1..=100_000));
    }
}

#[tokio::test]
async fn beyond_the_limit_a_process_waits_for_its_fastest_reader_and_a_late_one_is_told_of_the_gap()
{
    const PRINTED: usize = 32 << 20;
    let node = Node::with_config("sandbox.output_limit_mb = 1").await;
    let guest = node.sandbox().await;
    let envd = guest.envd();
    let flood = Exec {
        stdin: true,
        ..Exec::shell(&format!(
            "read _; dd if=/dev/zero bs=64k count={} status=none",
            PRINTED >> 16
        ))
    };

    let dead = envd.start(&flood).await.unwrap();
    let live = envd.attach(dead.pid(), 0).await.unwrap();
    envd.close_stdin(dead.pid()).await.unwrap();
    assert_eq!(in_time("the flood", live.output()).await.unwrap().stdout.len(), PRINTED);
    // What is kept for it fills the guest's room for output, at the cost of the next process's.
    drop(dead);

    // Now the only reader reads nothing, until the process has long stood still.
    let stalled = envd.start(&flood).await.unwrap();
    let pid = stalled.pid();
    envd.close_stdin(pid).await.unwrap();
    let written = "cat /proc/$(pidof dd)/io | grep wchar";
    guest.sh("until pidof dd; do sleep 0.1; done").await;
    guest.sh(&format!(r#"until [ "$({written})" = "$(sleep 6; {written})" ]; do :; done"#)).await;
    assert_eq!(in_time("the flood", stalled.output()).await.unwrap().stdout.len(), PRINTED);

    let replay = json!({"process": {"pid": pid}, "offset": "0"});
    let (messages, _) = guest.stream(SERVICE, "Connect", &replay, None).await.rest().await;
    let kept: usize = messages.iter().map(|message| Guest::printed(message, "stdout").len()).sum();
    assert!((1_000_000..1_200_000).contains(&kept), "{kept} bytes were kept");
    let notice = format!("\n[ortet: {} bytes of output were lost]\n", PRINTED - kept);
    assert_eq!(Guest::printed(&messages[1], "stderr"), notice.as_bytes());
}

#[tokio::test]
async fn the_output_of_all_processes_together_is_bounded_and_short_outputs_go_last() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let short = guest.spawn("echo short").await;
    let users_mib =
        async || guest.sh("cat /sys/fs/cgroup/memory.max").await.parse::<u64>().unwrap() >> 20;
    let own_limit = !needs_vm("a container's agent and commands share one limit on memory");
    let (at_first, mut unread) = (if own_limit { users_mib().await } else { 0 }, Vec::new());
    for round in 0..10 {
        let pid = guest.spawn("sleep 1; dd if=/dev/zero bs=1M count=7 status=none").await;
        until_ended(&guest, pid).await;
        unread.push(pid);
        if round == 2 {
            // These would overflow the limit, but they have been read and so make way first.
            for _ in 0..40 {
                stdout(&guest, &Exec::shell("dd if=/dev/zero bs=256k count=1 status=none")).await;
            }
            for &pid in &unread {
                read_on(&mut guest.envd().attach(pid, 0).await.unwrap(), &mut Vec::new(), 1).await;
            }
        }
    }
    assert!(
        !own_limit || users_mib().await + 16 < at_first,
        "the logs are not charged to the users"
    );
    let resident_kib: u32 =
        guest.sh("awk '/RssAnon/ { print $2 }' /proc/1/status").await.parse().unwrap();
    assert!(resident_kib < 48 << 10, "the agent holds {resident_kib} KiB");
    assert_eq!(
        guest.envd().attach(short, 0).await.unwrap().output().await.unwrap().stdout,
        b"short\n"
    );
}

#[tokio::test]
async fn a_start_can_limit_the_wait_for_descendants_and_have_signals_reach_them() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let start = async |script: &str, option: &str, value: serde_json::Value| {
        let request =
            json!({"process": {"cmd": "sh", "args": ["-c", script]}, "tag": option, option: value});
        guest.stream(SERVICE, "Start", &request, None).await
    };
    let (messages, _) =
        start("sleep 1000 & echo started", "outputGraceMs", json!(50)).await.rest().await;
    assert!(messages.iter().any(|it| Guest::printed(it, "stdout") == b"started\n"), "{messages:?}");
    guest.sh("until pidof sleep; do :; done; kill $(pidof sleep)").await;

    let stream = start("tail -f /dev/null & wait", "killGroup", json!(true)).await;
    guest.sh("until pidof tail; do :; done").await;
    let kill = json!({"process": {"tag": "killGroup"}, "signal": "SIGNAL_SIGKILL"});
    guest.envd().rpc(SERVICE, "SendSignal", &kill).await.unwrap();
    stream.rest().await;
    guest.sh("while pidof tail; do :; done").await;
}
