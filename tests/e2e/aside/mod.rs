//! Idle sandboxes are set aside, and nothing in them or outside can tell.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ortet_api::client::Event;
use ortet_api::{PauseRequest, SandboxState};
use reqwest::Method;

use crate::harness::{Guest, Node, Reply, Stop, in_containers, until};

const ALWAYS: &str = "sandbox = { set_aside = 'always', set_aside_after_seconds = 0 }";

async fn is_aside(node: &Node, guest: &Guest) -> bool {
    node.client().sandbox(guest.id()).await.unwrap().set_aside == Some(true)
}

async fn until_aside(node: &Node, guest: &Guest) {
    until("it is set aside", async || is_aside(node, guest).await).await;
}

async fn uptime(guest: &Guest) -> f64 {
    guest.sh("cut -d' ' -f1 /proc/uptime").await.parse().unwrap()
}

#[tokio::test]
async fn servers_output_and_clocks_are_as_if_it_had_run_through_a_crash_of_the_node() {
    let mut node = Node::with_config(ALWAYS).await;
    let guest = node.sandbox().await;
    let unread = guest.spawn("echo unread").await;
    guest.sh("cd /dev/shm; echo hello >index.html; httpd -p 8080 >/dev/null 2>&1").await;
    let (before, since) = (uptime(&guest).await, Instant::now());
    until_aside(&node, &guest).await;
    until("it has no machine", async || node.machines().is_empty()).await;

    node.stop(Stop::Crash).await;
    node.serve().await;
    assert_eq!(guest.state().await, SandboxState::Running);
    assert_eq!(node.client().nodes().await.unwrap()[0].set_aside_sandboxes, 1);
    let away = since.elapsed().as_secs_f64();
    let page = node.http(Method::GET, "/").header("e2b-sandbox-id", guest.id());
    assert_eq!(Reply::to(page.header("e2b-sandbox-port", 8080)).await.text, "hello\n");
    let (passed, at_most) = (uptime(&guest).await - before, since.elapsed().as_secs_f64() + 5.0);
    // `/proc/uptime` has two decimals, and a container's clocks are read before its dump ends.
    assert!((away - 0.25..at_most).contains(&passed), "{passed} s passed in {away} s");
    let output = guest.envd().attach(unread, 0).await.unwrap().next().await.unwrap();
    assert!(matches!(output, Event::Output { bytes, .. } if bytes[..] == *b"unread\n"));
    guest.assert_untouched().await;
}

#[tokio::test]
async fn it_is_forked_and_paused_as_it_is_and_work_keeps_it_where_it_is() {
    let node = Node::with_config(ALWAYS).await;
    let (computing, commanded) = (node.sandbox().await, node.sandbox().await);
    computing.sh("while :; do :; done >/dev/null 2>&1 & renice 19 -p $!").await;
    commanded.spawn("exec sleep 100000").await;
    let guest = node.sandbox().await;
    guest.sh("echo kept >/dev/shm/file; echo unsynced >/file").await;
    until_aside(&node, &guest).await;
    let child = guest.fork(1).await.remove(0);
    assert!(is_aside(&node, &guest).await);
    guest.pause().await;
    guest.resume().await;
    for guest in [&child, &guest] {
        assert_eq!(guest.sh("cat /dev/shm/file /file").await, "kept\nunsynced");
    }
    until_aside(&node, &guest).await;
    let disk_only = PauseRequest { memory: Some(false), ..PauseRequest::default() };
    node.client().pause(guest.id(), &disk_only).await.unwrap();
    guest.resume().await;
    assert_eq!(guest.sh("cat /dev/shm/file /file 2>/dev/null; true").await, "unsynced");
    assert!(!is_aside(&node, &computing).await && !is_aside(&node, &commanded).await);
}

/// This needs no compiler, so it also runs in the nested host.
#[tokio::test]
async fn a_sleep_in_the_background_brings_it_back() {
    let node = Node::with_config(ALWAYS).await;
    let guest = node.sandbox_with(serde_json::json!({"cpuCount": 2})).await;
    let began = Instant::now();
    guest.sh("(date +%s; sleep 40; date +%s) >/times 2>&1 &").await;
    until_aside(&node, &guest).await;
    assert!(began.elapsed().as_secs() < 40, "it was not set aside while it slept");
    tokio::time::sleep(Duration::from_secs(60).saturating_sub(began.elapsed())).await;
    let slept: u64 = guest.sh("set -- $(cat /times); echo $(($2 - $1))").await.parse().unwrap();
    assert!((40..55).contains(&slept), "it slept for {slept} s");
    guest.assert_untouched().await;
}

#[tokio::test]
async fn every_kind_of_wait_ends_as_on_the_host() {
    const CALLS: &str = "sleep nanosleep nanosleep-rest steady wall poll ppoll select pselect epoll \
                         futex futex-deadline sigtimedwait";
    let seconds = "30";
    let length = Duration::from_secs(seconds.parse().unwrap());
    let node = Node::with_config(&ALWAYS.replace("= 0", "= 1")).await;
    let sorted = |text: &str| {
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        lines.sort();
        lines
    };
    // Each timer has a sandbox to itself, or another's could bring it back in time.
    let kept = in_containers();
    let cases =
        [(CALLS, false), ("alarm", kept), ("timer", kept), ("timerfd", kept), ("socket", true)];
    let mut guests = Vec::new();
    for (names, _) in cases {
        let guest = node.sandbox().await;
        let name = names.split(' ').next().unwrap();
        let program = guest.install(&node, name, include_str!("waits.c")).await;
        guests.push((guest, name, program));
    }
    let run =
        async |((names, stays), (guest, name, program)): ((&str, bool), (Guest, &str, PathBuf))| {
            let began = Instant::now();
            guest
                .sh(&format!("(/{name} {seconds} {names} >/out; touch /done) >/dev/null 2>&1 &"))
                .await;
            let mut on_host = tokio::process::Command::new(program);
            let on_host = on_host.arg(seconds).args(names.split_whitespace()).output();
            if !stays {
                until_aside(&node, &guest).await;
                assert!(began.elapsed() < length, "{name} was not set aside while it waited");
            }
            let expected = sorted(str::from_utf8(&on_host.await.unwrap().stdout).unwrap());
            // Only its own timer may bring it back, so nothing is asked of it until that is overdue.
            tokio::time::sleep(length / 2).await;
            let output = guest.sh("until [ -e /done ]; do sleep 0.1; done; cat /out").await;
            assert_eq!(sorted(&output), expected);
            guest.assert_untouched().await;
        };
    join_all(cases.into_iter().zip(guests).map(run)).await;
}

#[tokio::test]
async fn more_sandboxes_than_fit_in_the_budget_all_run() {
    let config = "sandbox = { memory_budget_mb = 200, admission_wait_seconds = 300 }";
    let node = Node::with_config(config).await;
    let mut guests = Vec::new();
    for number in 0..8 {
        let guest = node.sandbox().await;
        guest.sh(&format!("(dd if=/dev/zero bs=1M count=40; echo {number}) >/dev/shm/x")).await;
        guests.push(guest);
    }
    assert!(node.machines().len() < 6);
    for (number, guest) in guests.iter().enumerate() {
        assert_eq!(guest.sh("dd if=/dev/shm/x bs=1M skip=40").await, number.to_string());
        guest.assert_untouched().await;
    }
}
