//! Datasets: how they are made, mounted, changed and deleted.

mod elsewhere;

use std::fs;
use std::os::unix::fs::symlink;

use ortet_api::{PauseRequest, SandboxOptions};
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Guest, Image, Layer, Node, Ran, Reply, TEMPLATE, gzip, noise, until};

/// Makes a version of a dataset from these files, and gives the `NAME:VERSION` of it.
async fn make(node: &Node, name: &str, files: Layer) -> String {
    fs::write(node.path("files.tar"), files.tar()).unwrap();
    node.cli(&["dataset", "create", name, "files.tar", "--quiet"]).await.ok()
}

fn note(text: &str) -> Layer {
    Layer::default().file("note", 0o644, text)
}

async fn start(node: &Node, template: &str, mounts: &[&str]) -> Guest {
    let datasets = Some(mounts.iter().map(|mount| mount.parse().unwrap()).collect());
    Guest::create(node.client(), template, SandboxOptions { datasets, ..Default::default() }).await
}

async fn create(node: &Node, key: &str, template: &str, mounts: &str) -> Reply {
    let body = json!({"templateID": template, "metadata": {"ortet.datasets": mounts}});
    node.call(key, Method::POST, "/sandboxes", body).await
}

async fn child(node: &Node, parent: &Guest, body: Value) -> Guest {
    let path = format!("/sandboxes/{}/fork", parent.id());
    let reply = node.call(&node.key(), Method::POST, &path, body).await;
    let sandbox = serde_json::from_value(reply.json()[0]["sandbox"].take());
    Guest::of(node.client(), sandbox.unwrap_or_else(|_| panic!("{reply:?}")))
}

#[tokio::test]
async fn a_template_with_processes_is_restored_with_datasets_whose_changes_are_each_sandboxs_own() {
    let node = Node::start().await;
    // A sandbox that has the same process and memory as its sibling was restored, and did not boot.
    let task = node.sandbox().await;
    let pid = task.spawn("exec sleep 100000").await;
    task.sh("echo restored >/dev/shm/mark").await;
    task.snapshot(Some("task")).await;
    make(&node, "set", note("first\n")).await;
    let restored = format!("kill -0 {pid} && cat /dev/shm/mark");

    let parent = start(&node, "task", &["set:/ro", "set:/new/rw:rw"]).await;
    parent
        .expect(&[
            (&restored, "restored"),
            ("mount -o remount,rw /ro 2>&-; touch /ro/new 2>&- || echo refused", "refused"),
            ("echo parent >>/new/rw/note; cat /new/rw/note /ro/note", "first parent first"),
        ])
        .await;
    parent.snapshot(Some("before")).await;
    let children = parent.fork(2).await;
    for (child, name) in children.iter().zip(["a", "b"]) {
        child.sh(&format!("echo {name} >>/new/rw/note; sync")).await;
    }
    children[0].pause().await;
    children[0].resume().await;
    children[0].expect(&[(&restored, "restored"), ("cat /new/rw/note", "first parent a")]).await;
    children[1].expect(&[("cat /new/rw/note /ro/note", "first parent b first")]).await;
    parent.expect(&[("cat /new/rw/note", "first parent")]).await;
    node.client().rollback(children[1].id(), "before").await.unwrap();
    children[1].expect(&[("cat /new/rw/note", "first parent")]).await;
}

#[tokio::test]
async fn a_fresh_fork_has_the_unchanged_dataset_and_a_boot_has_the_changed_one() {
    let mut node = Node::start().await;
    make(&node, "set", note("first\n")).await;
    let episode = start(&node, TEMPLATE, &["set:/data:rw"]).await;
    episode.sh("echo forged >/data/note; echo answer >/data/answer").await;
    episode.snapshot(Some("later")).await;
    make(&node, "set", note("second\n")).await;
    node.restart().await;

    let graded = child(&node, &episode, json!({"fresh": {"paths": ["/data/answer"]}})).await;
    graded.expect(&[("cat /data/note /data/answer", "first answer")]).await;
    // Its own start has the agent's changes, which a start that is named must not get.
    let later = node.sandbox_from("later").await;
    let named = json!({"fresh": {"paths": ["/data/answer"], "start": TEMPLATE}});
    child(&node, &later, named).await.expect(&[("cat /data/*", "answer first")]).await;

    let disk_only = PauseRequest { memory: Some(false), ..PauseRequest::default() };
    node.client().pause(episode.id(), &disk_only).await.unwrap();
    episode.resume().await;
    episode.expect(&[("cat /data/*", "answer forged")]).await;
}

#[tokio::test]
async fn a_dataset_has_the_files_of_its_folder_archive_or_image_and_no_others() {
    let node = Node::start().await;
    // A boot would put its own in the place of each of the first three.
    let folder = node.path("folder");
    fs::create_dir_all(folder.join("etc")).unwrap();
    for name in ["dev", "proc", "etc/hosts", ".wh.kept"] {
        fs::write(folder.join(name), name).unwrap();
    }
    symlink("etc/hosts", folder.join("link")).unwrap();
    node.cli(&["dataset", "create", "folder", "folder"]).await.ok();
    fs::write(node.path("files.tgz"), gzip(&note("packed").tar())).unwrap();
    node.cli(&["dataset", "create", "archive", "files.tgz", "--owner=7:8"]).await.ok();
    let image = Image::default().layer(note("lower").file("gone", 0o644, ""));
    let image = image.layer(note("upper").file(".wh.gone", 0o644, "").file("tmp", 0o644, ""));
    node.cli(&["dataset", "create", "image", &image.write(&node.path("image"))]).await.ok();

    fs::write(node.path("outside"), "followed").unwrap();
    symlink("../outside", folder.join("out")).unwrap();
    node.cli(&["dataset", "create", "links", "folder"]).await.failed_with("folder/out");
    node.cli(&["dataset", "create", "links", "folder", "--follow-links"]).await.ok();
    node.cli(&["dataset", "create", "bad", "outside"]).await.failed_with("not a tar archive");
    node.cli(&["dataset", "create", "bad", "fodler"]).await.failed_with("does not exist");

    let flags =
        ["folder:/f:rw", "archive:/a", "image:/i", "links:/l"].map(|it| format!("--dataset={it}"));
    let mut command = vec!["start", TEMPLATE, "--detach", "--json"];
    command.extend(flags.iter().map(String::as_str));
    let guest =
        Guest::of(node.client(), serde_json::from_value(node.cli(&command).await.json()).unwrap());
    guest
        .expect(&[
            ("cd /f; find . | sort", ". ./.wh.kept ./dev ./etc ./etc/hosts ./link ./proc"),
            ("cd /f; cat dev link; readlink link", "devetc/hostsetc/hosts"),
            ("su user -c 'touch /f/new && echo >>/f/dev && echo written'", "written"),
            ("ls -A /a; stat -c %u:%g /a /a/note; cat /a/note", "note 7:8 7:8 packed"),
            ("ls -A /i; cat /i/note", "note tmp upper"),
            ("cat /l/out", "followed"),
        ])
        .await;
}

#[tokio::test]
async fn versions_stay_until_they_are_deleted_and_their_layers_until_nothing_uses_them() {
    const DATA_BYTES: u64 = 8 << 20;
    let node = Node::with_config("sandbox.pool_size = 1").await;
    let old = make(&node, "set", note("old").file("data", 0o644, noise(8))).await;
    make(&node, "set:v2", note("tagged")).await;
    let newest = make(&node, "set", note("newest")).await;
    let guest = start(&node, TEMPLATE, &[&format!("{old}:/a"), "set:v2:/b", "set:/c"]).await;
    guest.expect(&[("cat /?/note", "oldtaggednewest")]).await;
    let created = node.client().events(guest.id()).await.unwrap().remove(0).detail;
    assert!(created.contains(&format!(r#"{newest} at "/c""#)), "{created}");

    node.cli(&["dataset", "rm", &newest, "set:v2"]).await.ok();
    assert_eq!(node.cli(&["dataset", "ls", "--quiet"]).await.ok(), old);
    let pooled = async |count: u32| {
        let line = format!("ortet_pooled_sandboxes {count}\n");
        node.client().prometheus().await.unwrap().contains(&line)
    };
    for _ in 0..3 {
        start(&node, TEMPLATE, &["set:/a"]).await.kill().await;
    }
    until("a machine waits", async || pooled(1).await).await;
    // The same disks at another path, or writable, are another machine.
    for (mount, found) in
        [("set:/b", "/b/note"), ("set:/a:rw", "/a/new /a/note"), ("set:/a", "/a/note")]
    {
        let other = start(&node, TEMPLATE, &[mount]).await;
        other.expect(&[("touch /a/new 2>&-; ls /?/n*", found)]).await;
        other.kill().await;
    }

    node.cli(&["dataset", "rm", "set"]).await.ok();
    create(&node, &node.key(), TEMPLATE, "set:/a").await.assert_error(404, "dataset \"set\"");
    until("no machine waits", async || pooled(0).await).await;
    guest.pause().await;
    node.cli(&["gc"]).await.ok();
    guest.resume().await;
    guest.expect(&[("cat /a/data | wc -c; cat /a/note", &format!("{DATA_BYTES} old"))]).await;
    let has_the_data = |layer: fs::DirEntry| {
        let content = fs::read(layer.path()).unwrap_or_default();
        content.len() as u64 > DATA_BYTES && content.chunks(512).any(|it| it.starts_with(b"old\0"))
    };
    let layers = || fs::read_dir(node.data_dir().join("layers")).unwrap().flatten();
    assert!(layers().any(has_the_data));
    guest.kill().await;
    until("its layers are gone", async || !layers().any(has_the_data)).await;
}

#[tokio::test]
async fn other_teams_bad_mounts_and_a_dataset_over_the_quota_are_refused() {
    let node = Node::with_config("quotas.teams.other.storage_mb = 4").await;
    let (own, exact) = (node.key(), make(&node, "set", note("secret")).await);
    node.cli(&["template", "share", TEMPLATE, "--all"]).await.ok();
    let other = node.call(&own, Method::POST, "/keys", json!({"team": "other"})).await.field("key");
    for name in ["set", &exact] {
        create(&node, &other, TEMPLATE, &format!("{name}:/a")).await.assert_error(404, "dataset");
        let path = format!("/datasets/{name}");
        node.call(&other, Method::DELETE, &path, Value::Null).await.assert_error(404, "dataset");
    }
    create(&node, &other, TEMPLATE, "admin/set:/a").await.assert_error(400, "dataset name");
    assert_eq!(node.call(&other, Method::GET, "/datasets", Value::Null).await.json(), json!([]));

    for (mounts, why) in [
        ("set:/a,set:/a/b", "overlaps"),
        ("set:/proc/a", "/proc"),
        ("set:/a/..", "'..'"),
        ("set:a", "NAME:PATH"),
        ("set:/a,set:/b,set:/c,set:/d,set:/e", "the limit is 4"),
    ] {
        create(&node, &own, TEMPLATE, mounts).await.assert_error(400, why);
    }
    let guest = start(&node, TEMPLATE, &["set:/a"]).await;
    let fork = node.cli(&["fork", guest.id(), "--metadata=ortet.datasets=set:/b"]).await;
    fork.failed_with("its parent's datasets");

    // It is no template, although it is stored as one.
    let new = node.call(&own, Method::POST, "/datasets", json!({"name": "set"})).await;
    let (id, build) = (new.field("templateID"), new.field("buildID"));
    create(&node, &own, &id, "").await.assert_error(404, "template");
    node.cli(&["template", "share", &id, "--all"]).await.failed_with("cannot be shared");
    assert_eq!(node.client().templates().await.unwrap().len(), 1);
    let (path, steps) =
        (format!("/v2/templates/{id}/builds/{build}"), json!({"fromTemplate": TEMPLATE}));
    node.call(&own, Method::POST, &path, steps).await.assert_error(400, "a dataset is made from");

    let as_other =
        async |args: &[&str]| Ran::from(node.command(args).env("ORTET_API_KEY", &other)).await;
    let large = note("").file("data", 0o644, vec![1; 5 << 20]).tar();
    fs::write(node.path("large.tar"), gzip(&large)).unwrap();
    as_other(&["dataset", "create", "large", "large.tar"]).await.ok();
    as_other(&["dataset", "create", "more", "files.tar"]).await.failed_with("MiB");
    as_other(&["dataset", "rm", "large"]).await.ok();
    as_other(&["dataset", "create", "more", "files.tar"]).await.ok();
}
