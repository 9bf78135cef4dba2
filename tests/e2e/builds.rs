//! E2B's template builds.

use futures_util::future::join_all;
use ortet_api::BuildStatus;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Build, Image, Layer, Node, Plan, Registry, TEMPLATE, sha256, until};

#[tokio::test]
async fn steps_from_an_image_named_by_an_argument_leave_the_files_that_docker_would() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let merged_usr = Layer::default().file("usr/lib/x", 0o644, "").symlink("lib", "usr/lib");
    let image =
        Image::busybox().layer(merged_usr.file("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\n"));
    let image = registry.push(&node, &image, "start").await;
    let tree = Layer::default().folder("tree/etc", 0o700).file("tree/etc/profile.d/x", 0o644, "");
    let plan = Plan::from_image("${B}")
        .step("ENV", &["B", &image])
        .step("RUN", &["echo $(id -un) $PWD > first"])
        .step("USER", &["root"])
        .copy(&["tree", "/"], tree.folder("tree/lib", 0o755).file("tree/lib/y", 0o644, ""))
        .copy(&["a", "/new/"], Layer::default().file("a", 0o644, ""))
        .copy(&["b", "/new/", "user", "0600"], Layer::default().file("b", 0o644, ""))
        .step("RUN", &["mkdir -p /usr/local && touch /tmp/kept /usr/local/kept"])
        .step("RUN", &["setsid sleep 1234 > /dev/null & sleep 1234 &"])
        .step("RUN", &["! pidof sleep"])
        .step("USER", &["newcomer"])
        .step("ENV", &["PATH", "$HOME/bin:$PATH", "TEXT", "it's $(not run)"])
        .step("WORKDIR", &["work"])
        .copy(&["src/*.py", "code"], Layer::default().file("src/m.py", 0o644, ""))
        .step("RUN", &["tr '\\0' '\\n' < /proc/$$/environ | grep ^TEXT= > environ"]);
    node.build("built", &plan).await;

    let guest = node.sandbox_from("built").await;
    let expected = [
        ("cat /home/user/first", "user /home/user"),
        ("ls /etc/profile.d; stat -c %a /etc", "x 755"),
        ("readlink /lib; ls /usr/lib | grep -v modules", "usr/lib x y"),
        ("stat -c %n:%U:%a /new/*", "/new/a:root:644 /new/b:user:600"),
        ("ls /tmp/kept /usr/local/kept", "/tmp/kept /usr/local/kept"),
        ("id -un; pwd; stat -c %U . code/m.py", "newcomer /home/newcomer/work newcomer newcomer"),
        ("echo ${PATH%%:*}; cat environ", "/home/newcomer/bin TEXT=it's $(not run)"),
        ("df -k / | awk 'NR == 2 { print ($4 >= 10 * 1024 * 1024) }'", "1"),
    ];
    guest.expect(&expected).await;
}

#[tokio::test]
async fn a_rebuild_runs_only_what_changed_and_a_failure_names_its_step() {
    let node = Node::start().await;
    let roll = |file: &str| format!("cat /proc/sys/kernel/random/uuid | tee /{file}");
    let plan = |content: &str| {
        Plan::from_template(TEMPLATE)
            .step("RUN", &[&roll("before")])
            .copy(&["file", "/"], Layer::default().file("file", 0o644, content))
            .step("RUN", &[&roll("after")])
    };
    let rolls = async |plan: &Plan| {
        node.build("rebuilt", plan).await;
        let guest = node.sandbox_from("rebuilt").await;
        [guest.sh("cat /before").await, guest.sh("cat /after").await]
    };
    let first = rolls(&plan("one")).await;
    assert_eq!(rolls(&plan("one")).await, first);
    let changed = rolls(&plan("two")).await;
    assert!(changed[0] == first[0] && changed[1] != first[1], "{first:?} {changed:?}");

    let mut forced = plan("two").step("RUN", &["echo out; echo last words >&2; exit 3"]);
    forced.request.force = Some(true);
    let build = node.start_build("rebuilt", &forced).await;
    let reason = build.ended().await.reason.unwrap();
    assert_eq!(reason.step.as_deref(), Some("4"));
    assert!(reason.message.contains("exit status 3\n"), "{}", reason.message);
    assert!(reason.message.contains("\nlast words"), "{}", reason.message);
    assert!(!build.log().await.contains(&"CACHED".into()));
    assert_eq!(node.sandbox_from("rebuilt").await.sh("cat /file").await, "two");
}

#[tokio::test]
async fn sixteen_clients_share_one_build_which_serves_until_its_rebuild_is_ready() {
    let node =
        Node::with_config("image.stall_timeout_seconds = 300\ntemplates.max_concurrent_builds = 1")
            .await;
    let registry = Registry::start_open(&node).await;
    let image = registry.push(&node, &Image::busybox(), "start").await;
    let mut plan = Plan::from_image(&image).step("USER", &["root"]);
    plan = plan.step("RUN", &["cat /proc/sys/kernel/random/uuid > /built"]);
    // The start command is in no cache, so its result tells builds apart.
    plan.request.start_cmd = Some("cat /proc/sys/kernel/random/uuid > /started".into());
    plan.request.ready_cmd = Some("test -s /started".into());
    let all = join_all((0..16).map(|_| node.start_build("shared", &plan)));
    let builds = registry.hold_during(all).await;
    let client = async |build: &Build| {
        let guest = node.sandbox_from("shared").await;
        build.ready().await;
        let seen = guest.sh("cat /built /started").await;
        guest.kill().await;
        seen
    };
    let seen = join_all(builds.iter().map(client)).await;
    assert!(seen.iter().all(|each| *each == seen[0]), "{seen:#?}");

    let endless = plan.clone().step("RUN", &["rm /built; echo holding; sleep 100000"]);
    let held = node.start_build("shared", &endless).await;
    until("the rebuild runs", async || held.log().await.contains(&"holding".into())).await;
    let large = Layer::default().file(
        "large",
        0o644,
        (0..1000).map(|n: u32| sha256(n.to_be_bytes())).collect::<String>(),
    );
    let triggers = Image::busybox().layer(large).config(json!({"OnBuild": ["RUN true"]}));
    let triggers = registry.push(&node, &triggers, "triggers").await;
    let served = registry.blobs_served_over(10_000);
    let queued =
        node.start_build("queued", &Plan::from_image(&triggers).step("RUN", &["true"])).await;
    until("the next build has its manifest", async || queued.log().await.len() >= 2).await;
    assert_eq!(node.sandbox_from("shared").await.sh("cat /built /started").await, seen[0]);
    assert_eq!(registry.blobs_served_over(10_000), served, "a build downloaded out of turn");
    // Harbor looks up the name of a template whose first build is under way.
    for (name, status) in [("queued", 200), ("queued:default", 404)] {
        let path = format!("/templates/aliases/{name}");
        assert_eq!(node.call(&node.key(), Method::GET, &path, Value::Null).await.status, status);
    }
    let info = held.status().await;
    assert_eq!(info.status, BuildStatus::Building);
    let by_id = format!("shared:{}", info.build_id);
    node.cli(&["start", "--detach", &by_id]).await.failed_with("does not exist yet");
    node.client().delete_template(&by_id).await.unwrap();
    assert!(queued.ended().await.reason.unwrap().message.contains("ONBUILD"));

    // This inherits the start command, which still runs as root.
    let child = Plan::from_template("shared").step("RUN", &["rm /started; echo new > /built"]);
    node.build("shared", &child.step("USER", &["user"])).await;
    let guest = node.sandbox_from("shared").await;
    guest.expect(&[("cat /built; stat -c %U /started; id -un", "new root user")]).await;
}
