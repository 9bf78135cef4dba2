//! What the names and ids of snapshots and images mean as time passes.

use ortet_api::{BuildStatus, SnapshotQuery};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use crate::harness::{Image, Node, Plan, Ran, Registry, Reply, Stop};

async fn create(node: &Node, template: &str) -> Reply {
    node.call(&node.key(), Method::POST, "/v2/sandboxes", json!({"templateID": template})).await
}

async fn output(node: &Node, template: &str, script: &str) -> String {
    let guest = node.sandbox_from(template).await;
    let output = guest.sh(script).await;
    guest.kill().await;
    output
}

async fn digest(image: &str) -> String {
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["inspect", "--tls-verify=false", "--format={{.Digest}}"]);
    Ran::from(skopeo.arg(format!("docker://{image}"))).await.ok()
}

/// The id and names of each snapshot that was made under the name `best`, newest first.
async fn listed(node: &Node) -> Vec<(String, String)> {
    let query = SnapshotQuery { name: Some("best".into()), ..SnapshotQuery::default() };
    let all = node.client().snapshots(&query).await.unwrap();
    all.into_iter().map(|snapshot| (snapshot.snapshot_id, snapshot.names.join(" "))).collect()
}

#[tokio::test]
async fn a_snapshots_name_moves_and_its_id_keeps_its_meaning_on_every_node() {
    let shared = TempDir::new().unwrap();
    let config = format!("backend.posix_fs.snapshot_store = {:?}", shared.path());
    let node = Node::with_config(&config).await;
    let (first, second) = (node.sandbox().await, node.sandbox().await);
    first.sh("echo first >/note").await;
    second.sh("echo second >/note").await;
    let older = first.snapshot(Some("best")).await.snapshot_id;
    let newer = second.snapshot(Some("best")).await.snapshot_id;

    first.sh("echo later >/note").await;
    node.client().rollback(first.id(), &older).await.unwrap();
    assert_eq!(first.sh("cat /note").await, "first");
    node.client().rollback(first.id(), "best").await.unwrap();
    assert_eq!(first.sh("cat /note").await, "second");

    // Another node moves the name once more, and then deletes the snapshot that has it.
    let other = Node::empty(&config).await;
    let both = [(newer.clone(), "admin/best:default".into()), (older.clone(), String::new())];
    assert_eq!(listed(&other).await, both);
    let third = other.sandbox_from(&older).await;
    assert_eq!(third.sh("cat /note; echo third >/note").await, "first");
    let newest = third.snapshot(Some("best")).await.snapshot_id;
    assert_eq!(output(&node, &newest, "cat /note").await, "third");
    assert_eq!(output(&node, "best", "cat /note").await, "third");
    other.client().delete_template(&newest).await.unwrap();
    create(&other, "best").await.assert_error(404, "best");
    assert_eq!(output(&other, &newer, "cat /note").await, "second");

    node.client().delete_template(&newer).await.unwrap();
    assert_eq!(listed(&node).await, [(older.clone(), String::new())]);
    node.client().delete_template(&older).await.unwrap();
    assert_eq!(listed(&node).await, []);
    create(&node, &older).await.assert_error(404, &older);
}

#[tokio::test]
async fn an_images_tag_is_followed_and_its_digest_pins_it() {
    const READ: &str = "echo $RELEASE";
    let mut node = Node::empty("templates.image_tag_ttl_seconds = 3600").await;
    let registry = Registry::start_open(&node).await;
    let release = |number| Image::busybox().config(json!({"Env": [format!("RELEASE={number}")]}));
    let name = registry.push(&node, &release(1), "app:latest").await;
    let pinned = format!("{name}@{}", digest(&name).await);
    assert_eq!(output(&node, &name, READ).await, "1");

    registry.push(&node, &release(2), "app:latest").await;
    let requests = registry.replies().len();
    assert_eq!(output(&node, &name, READ).await, "1");
    assert_eq!(registry.replies().len(), requests);

    node.stop(Stop::PauseSandboxes).await;
    node.configure("templates.image_tag_ttl_seconds = 0");
    node.serve().await;
    assert_eq!(output(&node, &name, READ).await, "2");
    let builds = async || {
        let templates = node.client().templates().await.unwrap();
        templates.iter().map(|it| (it.build_id, it.build_count)).collect::<Vec<_>>()
    };
    let moved = builds().await;
    assert_eq!(moved[0].1, 1, "the earlier image is still held");
    assert_eq!(output(&node, &name, READ).await, "2");
    assert_eq!(builds().await, moved, "a tag that had not moved was built again");
    assert_eq!(output(&node, &pinned, READ).await, "1");
    create(&node, &name.replace("latest", "missing")).await.assert_error(400, "404");

    drop(registry);
    assert_eq!(output(&node, &name, READ).await, "2");
    create(&node, &name.replace("latest", "other")).await.assert_error(503, "cannot reach");
}

#[tokio::test]
async fn a_build_that_a_full_node_refuses_is_not_blamed_on_its_image() {
    let node = Node::empty("sandbox = { memory_budget_mb = 1, admission_wait_seconds = 0 }").await;
    let registry = Registry::start_open(&node).await;
    let name = registry.push(&node, &Image::busybox(), "app").await;
    let cold =
        node.call(&node.key(), Method::POST, "/sandboxes-cold", json!({"image": name})).await;
    for refused in [create(&node, &name).await, create(&node, &name).await, cold] {
        refused.assert_error(429, "budget");
        // This is what makes a gateway try another node.
        assert_eq!(refused.headers["x-ortet-hint"], "full");
    }

    let build = node.start_build("mine", &Plan::from_image(&name)).await;
    assert_eq!(build.ended().await.status, BuildStatus::Error);
    create(&node, "mine").await.assert_error(500, "build it again");
}
