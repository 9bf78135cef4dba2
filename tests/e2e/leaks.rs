//! What a snapshot takes along to other sandboxes and other teams.

use ortet_api::SandboxOptions;
use ortet_api::client::Client;
use reqwest::Method;
use serde_json::json;

use crate::harness::{Guest, Node, TEMPLATE, needs_vm};

const SECRET: &str = "hunter2-f00dfeed";

#[tokio::test]
async fn a_snapshots_variables_stay_with_its_team_and_its_policy_holds_unless_one_is_given() {
    let node = Node::start().await;
    let (admin, client) = (node.key(), node.client());
    let options = json!({"envVars": {"TOKEN": SECRET}, "allow_internet_access": false});
    let source = node.sandbox_with(options).await;
    let with_ram = source.snapshot(Some("with-ram")).await.snapshot_id;
    for name in ["--name=raw", "--name=raw:later"] {
        node.cli(&["snapshot", "create", source.id(), name, "--disk-only"]).await.ok();
    }
    node.cli(&["snapshot", "export", "raw", "raw.tar"]).await.ok();
    node.cli(&["snapshot", "import", "raw.tar", "--name=disk"]).await.ok();

    for (options, has_internet) in
        [(json!({}), false), (json!({"allow_internet_access": true}), true)]
    {
        let options = serde_json::from_value(options).unwrap();
        let own = Guest::create(node.client(), &with_ram, options).await;
        assert_eq!(own.sh("echo $TOKEN").await, SECRET);
        let detail = client.sandbox(own.id()).await.unwrap();
        assert_eq!(detail.allow_internet_access, Some(has_internet));
        own.kill().await;
    }

    // This is what older SDKs send when their user says nothing.
    let unasked = json!({"templateID": with_ram, "allow_internet_access": true});
    let id = node.call(&admin, Method::POST, "/sandboxes", unasked).await.field("sandboxID");
    assert_eq!(client.sandbox(&id).await.unwrap().allow_internet_access, Some(false));

    let update = async |name: &str, body| {
        node.call(&admin, Method::PATCH, &format!("/v2/templates/{name}"), body).await
    };
    update("with-ram", json!({"public": true})).await.assert_error(409, "shareMemory");
    assert_eq!(update("with-ram", json!({"public": true, "shareMemory": true})).await.status, 200);
    let key = async |team| node.call(&admin, Method::POST, "/keys", json!({"team": team})).await;
    let (red, blue) = (key("red").await.field("key"), key("blue").await.field("key"));
    let sees = async |key: &str, name: &str| {
        node.call(key, Method::GET, &format!("/v2/templates/{name}"), json!(null)).await.status
            == 200
    };
    node.cli(&["snapshot", "unshare", "with-ram"]).await.ok();
    node.cli(&["snapshot", "share", "with-ram", "--team=red"]).await.failed_with("--with-memory");
    node.cli(&["snapshot", "share", "raw", "--all"]).await.failed_with("deleted files");
    let one = ["snapshot", "share", "raw:later", "--all", "--with-memory"];
    node.cli(&one).await.failed_with("one of 2");
    node.cli(&["snapshot", "share", "disk", "--team=Red Team"]).await.failed_with("sharedWith");
    for team in ["red", "blue"] {
        node.cli(&["snapshot", "share", "disk", "--team", team]).await.ok();
    }
    node.cli(&["snapshot", "unshare", "disk", "--team=blue"]).await.ok();
    node.cli(&["template", "share", TEMPLATE, "--all"]).await.ok();
    assert!(sees(&red, "disk").await && !sees(&blue, "disk").await);
    assert!(sees(&blue, TEMPLATE).await && !sees(&red, "with-ram").await);
    let export = node.call(&red, Method::POST, "/templates/disk/export", json!({})).await;
    export.assert_error(403, "another team");
    let red = Client::new(node.url(), &red).unwrap();
    node.cli(&["snapshot", "share", "with-ram", "--team=red", "--with-memory"]).await.ok();
    let name = if needs_vm("an imported disk is never trusted") { "with-ram" } else { "disk" };
    let theirs = Guest::create(red, name, SandboxOptions::default()).await;
    assert_eq!(theirs.sh("echo [$TOKEN]").await, "[]");

    for name in [TEMPLATE, "base", "disk"] {
        let path = format!("/sandboxes/{}/snapshots", source.id());
        let refusal = node.call(&admin, Method::POST, &path, json!({"name": name})).await;
        refusal.assert_error(409, "public template");
    }
}
