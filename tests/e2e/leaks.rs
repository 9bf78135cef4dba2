//! What a snapshot takes along to other sandboxes, other teams and registries.

use std::process::Command;

use ortet_api::SandboxOptions;
use ortet_api::client::Client;
use reqwest::Method;
use serde_json::json;

use crate::harness::{Guest, Node, Registry, TEMPLATE};

const SECRET: &str = "hunter2-f00dfeed";

#[tokio::test]
async fn a_snapshots_variables_stay_with_its_team_and_its_policy_holds_unless_one_is_given() {
    let node = Node::start().await;
    let (admin, client) = (node.key(), node.client());
    let options = json!({"envVars": {"TOKEN": SECRET}, "allow_internet_access": false});
    let source = node.sandbox_with(options).await;
    let with_ram = source.snapshot(Some("with-ram")).await.snapshot_id;
    node.cli(&["snapshot", "create", source.id(), "--name=disk", "--disk-only"]).await.ok();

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

    let update = async |name: &str, body| {
        node.call(&admin, Method::PATCH, &format!("/v2/templates/{name}"), body).await
    };
    update("with-ram", json!({"public": true})).await.assert_error(409, "shareMemory");
    assert_eq!(update("with-ram", json!({"public": true, "shareMemory": true})).await.status, 200);
    for name in ["disk", TEMPLATE] {
        assert_eq!(update(name, json!({"public": true})).await.status, 200);
    }
    let key = node.call(&admin, Method::POST, "/keys", json!({"team": "red"})).await.field("key");
    let red = Client::new(node.url(), &key).unwrap();
    let theirs = Guest::create(red, "disk", SandboxOptions::default()).await;
    assert_eq!(theirs.sh("echo [$TOKEN]").await, "[]");

    for name in [TEMPLATE, "base"] {
        let path = format!("/sandboxes/{}/snapshots", source.id());
        let refusal = node.call(&admin, Method::POST, &path, json!({"name": name})).await;
        refusal.assert_error(409, "public template");
    }

    let registry = Registry::start_open(&node).await;
    node.cli(&["snapshot", "push", "disk", &format!("{}/pushed", registry.address)]).await.ok();
    let is_pushed = |text| {
        let grep = Command::new("grep").args(["-rqF", text]).arg(node.path("registry")).status();
        grep.unwrap().success()
    };
    assert!(is_pushed("PATH=") && !is_pushed(SECRET));
}
