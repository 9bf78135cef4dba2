//! Diffs, patches, and reading the files of states that do not run.

mod trees;

use ortet_api::client::DiffOf;
use ortet_api::{Diff, SandboxState, SnapshotRequest};
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Image, Node, Ran, Reply, TEMPLATE};

async fn diff(node: &Node, from: Option<&str>, to: &str) -> Diff {
    let of = DiffOf { from: from.map(Into::into), to: to.into(), paths: Vec::new() };
    node.client().diff(&of).await.unwrap()
}

/// Without the mount points that a sandbox's first boot adds to the image.
fn lines(diff: &Diff) -> Vec<String> {
    let of_boot = ["/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
    let changes = diff.changes.iter().filter(|it| !of_boot.contains(&&*it.path));
    changes.map(|it| format!("{} {}", it.change, it.path)).collect()
}

async fn get(node: &Node, key: &str, path: &str) -> Reply {
    node.call(key, Method::GET, path, Value::Null).await
}

/// In a VM, neither the task nor the cheat has reached the disk when it is captured.
#[tokio::test]
async fn the_snapshot_of_a_killed_rollout_shows_its_cheat_and_nothing_of_its_parents() {
    let mut node = Node::start().await;
    let parent = node.sandbox().await;
    parent
        .sh("mkdir /work; cd /work; echo 'assert 1 == 2' >test; echo x >hard; echo x >same")
        .await;
    let rollout = parent.fork(1).await.remove(0);
    let (parent_id, rollout_id) = (parent.id().to_owned(), rollout.id().to_owned());
    parent.sh("echo later >/work/same").await;
    parent.kill().await;
    let cheat = "cd /work; touch -r test /dev/shm/time; rm hard
        printf 1 | dd of=test bs=1 seek=12 conv=notrunc 2>/dev/null; touch -r /dev/shm/time test";
    rollout.sh(cheat).await;
    rollout.snapshot(Some("kept")).await;
    let disk_only = SnapshotRequest { name: Some("disk".into()), memory: Some(false) };
    node.client().snapshot(&rollout_id, &disk_only).await.unwrap();
    rollout.kill().await;
    node.restart().await;

    for name in ["kept", "disk"] {
        let found = diff(&node, None, name).await;
        assert_eq!(lines(&found), ["removed /work/hard", "changed /work/test"]);
        assert_eq!((&*found.from.kind, &found.from.id), ("fork", &parent_id));
        let [before, after] = [&found.changes[1].before, &found.changes[1].after];
        assert_eq!(before, after, "the size and the time are as they were");
    }
    let patch = node.cli(&["diff", "kept", "--patch", "--path=/work/test"]).await.ok();
    assert!(
        patch.ends_with("+++ b/work/test\n@@ -1 +1 @@\n-assert 1 == 2\n+assert 1 == 1"),
        "{patch}"
    );
    assert_eq!(node.cli(&["files", "cat", "kept", "/work/test"]).await.ok(), "assert 1 == 1");
    node.cli(&["diff", &rollout_id]).await.failed_with("it ended here");
    assert!(node.machines().is_empty());
}

#[tokio::test]
async fn any_two_states_can_be_compared_and_read_and_none_is_changed_by_that() {
    let node = Node::start().await;
    node.pull(&Image::busybox(), "twin").await;
    let (one, other) = (node.sandbox().await, node.sandbox_from("twin").await);
    one.sh("mkdir -p /work/.git; cd /work; echo one >file; echo hook >.git/hook; ln -s file link")
        .await;
    other.sh("mkdir /work; echo other >/work/file").await;
    let all = ["/work", "/work/.git", "/work/.git/hook", "/work/file", "/work/link"];
    let since_create = diff(&node, None, one.id()).await;
    assert_eq!(lines(&since_create), all.map(|path| format!("added {path}")));
    assert_eq!(since_create.from.description, format!("the create from {TEMPLATE}"));
    assert_eq!(lines(&diff(&node, Some(TEMPLATE), "twin").await), [""; 0]);
    one.pause().await;
    let key = node.key();
    let query = format!(
        "/sandboxes/{}/diff?from={}&path=/work/file&path=/work/link&limit=1",
        other.id(),
        one.id()
    );
    let across = get(&node, &key, &query).await.json();
    assert_eq!([&across["total"], &across["changed"], &across["removed"]], [2, 1, 1], "{across}");
    assert_eq!(across["changes"].as_array().unwrap().len(), 1);

    let patch = node.cli(&["diff", one.id(), "--patch", "--relative=/work"]).await.ok();
    assert!(
        patch.starts_with("# Left out, since git refuses the path: .git/hook\ndiff --git a/file"),
        "{patch}"
    );
    assert_eq!(node.cli(&["files", "ls", one.id(), "/work", "-q"]).await.ok(), ".git\nfile\nlink");
    let file =
        get(&node, &key, &format!("/disk/content?of={}&path=/work/file&limit=2", one.id())).await;
    assert_eq!(file.text, "on");
    for (name, value) in [
        ("content-type", "application/octet-stream"),
        ("content-disposition", "attachment"),
        ("x-content-type-options", "nosniff"),
    ] {
        assert_eq!(file.headers[name], value);
    }
    let id = one.id();
    for (query, status, words) in [
        (format!("/disk/content?of={id}&path=/work/link"), 400, "a link to \"file\""),
        (format!("/disk/content?of={id}&path=/work"), 400, "a folder"),
        (format!("/disk/entries?of={id}&path=/work/link/x"), 404, "is not in sandbox"),
        (format!("/disk/entries?of={id}&path=/work/../etc"), 400, "without '..'"),
        (format!("/diff?to={id}&path=work"), 400, "must be absolute"),
        (format!("/diff?to={id}{}", "&path=/a".repeat(257)), 400, "the limit is 256"),
        (format!("/diff?to={id}&form=twin"), 400, "\"form\""),
        (format!("/diff/patch?to={id}&relative=/work&path=/etc"), 400, "is outside"),
        ("/diff?to=twin".into(), 400, "no earlier state"),
        ("/diff?to=twin&from=nothing".into(), 404, "nothing"),
    ] {
        get(&node, &key, &query).await.assert_error(status, words);
    }
    assert_eq!(one.state().await, SandboxState::Paused);
    other.assert_untouched().await;
    let metrics = node.client().prometheus().await.unwrap();
    assert!(metrics.contains(r#"ortet_stage_seconds_count{operation="diff",stage="compare"}"#));
}

#[tokio::test]
async fn a_team_reads_only_its_own_states_and_those_shared_with_it() {
    let node = Node::start().await;
    let made = node.call(&node.key(), Method::POST, "/keys", json!({"team": "other"})).await;
    let (key, guest) = (made.field("key"), node.sandbox().await);
    guest.sh("echo secret >/file").await;
    guest.snapshot(Some("private")).await;
    guest.snapshot(Some("shared")).await;
    let share = json!({"sharedWith": ["other"], "shareMemory": true});
    assert_eq!(
        node.call(&node.key(), Method::PATCH, "/v2/templates/shared", share).await.status,
        200
    );
    for state in [guest.id(), "admin/private"] {
        for query in [
            format!("/diff?to={state}"),
            format!("/diff?to=admin/shared&from={state}"),
            format!("/diff/patch?from=admin/shared&to={state}"),
            format!("/disk/entries?of={state}"),
            format!("/disk/content?of={state}&path=/file"),
        ] {
            get(&node, &key, &query).await.assert_error(404, "not found");
        }
    }
    assert_eq!(get(&node, &key, "/disk/content?of=admin/shared&path=/file").await.text, "secret\n");
    // Where its sandbox began was not shared.
    get(&node, &key, "/diff?to=admin/shared").await.assert_error(400, "no earlier state");
}

#[tokio::test]
async fn names_and_content_cannot_steer_a_terminal() {
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let evil = r"$(printf '\033]0;title\007\302\233\342\200\256\r<b>')";
    guest
        .sh(&format!(
            r#"mkdir /w; echo "{evil}" >"/w/{evil}"; ln -s "{evil}" /w/link; echo "{evil}" >/w/f"#
        ))
        .await;
    let is_text = |text: &str| {
        text.contains("<b>")
            && text.chars().all(|c| c == '\n' || c == '\t' || (' '..='~').contains(&c))
    };
    for arguments in [
        "diff ID",
        "diff ID -q",
        "diff ID --json",
        "diff ID --patch",
        "files ls ID /w",
        "files cat ID /w/f",
    ] {
        // `script` gives the command a terminal.
        let line = format!(
            "{} {}",
            crate::harness::binary().display(),
            arguments.replace("ID", guest.id())
        );
        let mut script = tokio::process::Command::new("script");
        script.args(["-qec", &line, "/dev/null"]).stdin(std::process::Stdio::null());
        script.env("ORTET_URL", node.url()).env("ORTET_API_KEY", node.key());
        let shown = Ran::from(&mut script).await.ok().replace("\r\n", "\n");
        assert!(is_text(&shown), "{arguments}: {shown:?}");
    }
    let piped = node.cli(&["files", "cat", guest.id(), "/w/f"]).await.ok();
    assert_eq!(piped, "\x1b]0;title\x07\u{9b}\u{202e}\r<b>");
}

#[tokio::test]
async fn a_drive_is_compared_and_read_where_it_is_mounted() {
    let node = Node::start().await;
    let drive = json!({"driveID": "data", "source": {"image": TEMPLATE}, "readOnly": false});
    let request = json!({"image": TEMPLATE, "memoryMB": 256, "attachedDrives": [drive]});
    let guest = node.cold(serde_json::from_value(request).unwrap()).await;
    guest.sh("echo new >/mnt/data/file").await;
    let changes = lines(&diff(&node, None, guest.id()).await);
    assert!(changes.contains(&"added /mnt/data/file".into()), "{changes:?}");
    assert!(!changes.contains(&"added /mnt/data/bin".into()), "{changes:?}");
    let changes = lines(&diff(&node, Some(TEMPLATE), guest.id()).await);
    assert!(changes.contains(&"added /mnt/data/bin".into()), "{changes:?}");
    assert_eq!(node.cli(&["files", "cat", guest.id(), "/mnt/data/file"]).await.ok(), "new");
}
