//! What a node keeps from its teams and from the host's other users.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ortet_api::{NewSandbox, SandboxOptions};
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Image, Layer, Node, Registry, Reply, TEMPLATE};

#[tokio::test]
async fn a_team_at_its_quota_cannot_boot_a_vm_by_asking_for_a_new_size() {
    let node = Node::with_config("quotas.default.sandboxes = 1").await;
    let _only = node.sandbox().await;
    let layers = || fs::read_dir(node.data_dir().join("layers")).unwrap().count();
    let before = layers();
    let options = SandboxOptions { memory_mb: Some(192), ..SandboxOptions::default() };
    let refused = node.client().create(&NewSandbox { template_id: TEMPLATE.into(), options }).await;
    assert_eq!(refused.unwrap_err().status(), Some(429));
    // A boot would have left the RAM snapshot for that size.
    assert_eq!(layers(), before);
}

#[tokio::test]
async fn what_one_team_pulled_or_uploaded_is_not_there_for_another() {
    let mut node = Node::start().await;
    let registry = Registry::start(&node).await;
    let image = Image::default().layer(Layer::default().program("cat"));
    let image = registry.push(&node, &image, "private").await;
    let start = json!({"image": image, "username": "me", "password": "secret"});
    let key = node.call(&node.key(), Method::POST, "/keys", json!({"team": "red"})).await;
    let refusal =
        node.call(&key.field("key"), Method::POST, "/sandboxes-cold", start.clone()).await;
    refusal.assert_error(400, "image.private_registries");
    assert_eq!(registry.replies(), []);

    node.configure(&format!("image.private_registries = [{:?}]", registry.address));
    node.restart().await;
    for (earlier_pulls, team) in ["red", "blue"].into_iter().enumerate() {
        let key =
            node.call(&node.key(), Method::POST, "/keys", json!({"team": team})).await.field("key");
        let post = async |path, body| node.call(&key, Method::POST, path, body).await;
        post("/sandboxes-cold", json!({"image": image})).await.assert_error(400, "401");
        assert_eq!(post("/sandboxes-cold", start.clone()).await.status, 201);
        assert_eq!(registry.blobs_served_over(100_000), earlier_pulls + 1);

        let template = post("/v3/templates", json!({"name": "a"})).await.field("templateID");
        let files = format!("/templates/{template}/files/{}", "0".repeat(64));
        let ask = async || node.call(&key, Method::GET, &files, Value::Null).await;
        let before = ask().await;
        let path = before.field("url").replace(node.url(), "");
        assert_eq!(Reply::to(node.http(Method::PUT, &path).body("files")).await.status, 200);
        assert_eq!([&before.json()["present"], &ask().await.json()["present"]], [false, true]);
    }
}

#[tokio::test]
async fn other_users_can_read_no_secret_although_the_data_directory_is_open() {
    let node = Node::start().await;
    node.sandbox().await.sh("echo secret >/tmp/secret; sync").await;
    // These hold the guest's kernel, and copies of the VMM's program and of the agent's.
    let public = ["guest", "vmm", "containers"].map(|name| node.data_dir().join(name));
    let mut readable = readable_by_others(&node.data_dir());
    readable.retain(|file| !public.iter().any(|folder| file.starts_with(folder)));
    readable.retain(|file| file.metadata().unwrap().len() > 0);
    assert_eq!(readable, [] as [PathBuf; 0]);
}

#[tokio::test]
async fn no_secret_is_in_the_log_or_the_process_list() {
    let node = Node::start().await;
    let options = json!({"envVars": {"A": "hunter2"}, "network": {"allowPublicTraffic": false}});
    let guest = node.sandbox_with(options).await;
    assert_eq!(guest.sh("echo $A").await, "hunter2");

    let mut seen = fs::read_to_string(node.log_path()).unwrap();
    for process in node.processes() {
        for file in ["cmdline", "environ"] {
            let bytes = fs::read(format!("/proc/{}/{file}", process.pid.as_raw_pid()));
            seen += &String::from_utf8_lossy(&bytes.unwrap_or_default());
        }
    }
    assert!(seen.contains(guest.id()) && seen.contains("--data-dir"));
    let tokens =
        [guest.info.envd_access_token, guest.info.traffic_access_token].map(Option::unwrap);
    for secret in tokens.into_iter().chain([node.key(), "hunter2".into()]) {
        assert!(!seen.contains(&secret));
    }
}

/// The files that anyone who can enter `folder` can read.
fn readable_by_others(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| match path.metadata().unwrap().permissions().mode() {
        mode if path.is_dir() && mode & 0o011 != 0 => readable_by_others(&path),
        mode if !path.is_dir() && mode & 0o044 != 0 => vec![path],
        _ => vec![],
    });
    found.collect()
}
