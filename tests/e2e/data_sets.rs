//! Many images at once: `ortet pull --list`, and creates that name their image in metadata.

use std::fs;
use std::process::Stdio;

use ortet_api::SandboxOptions;

use crate::harness::{
    Guest, Image, Layer, Node, Registry, Stop, TEMPLATE, full_size, noise, until,
};

/// Pushes images that differ only in their top layer, and gives their names.
async fn push(node: &Node, registry: &Registry, count: usize) -> Vec<String> {
    let (mut names, shared) = (Vec::new(), noise(4));
    for number in 0..count {
        let base = Image::busybox().layer(Layer::default().file("shared", 0o644, shared.clone()));
        let image = base.layer(Layer::default().file("number", 0o644, number.to_string()));
        names.push(registry.push(node, &image, &format!("set/task:{number}")).await);
    }
    names
}

#[tokio::test]
async fn a_list_is_imported_through_a_killed_client_and_a_killed_server() {
    let count = if full_size() { 500 } else { 24 };
    let mut node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let images = push(&node, &registry, count).await;
    let missing = format!("{}/missing", registry.address);
    fs::write(
        node.path("list"),
        format!("\u{feff}# tasks\r\n{}\r\n\r\n{missing}\r\n", images.join("\r\n")),
    )
    .unwrap();
    let pull = ["pull", "--list=list"];
    let ready = async |node: &Node| {
        let all = node.client().templates().await.unwrap();
        all.iter().filter(|it| it.build_status == ortet_api::BuildStatus::Ready).count()
    };

    for (kills_server, share) in [(false, 1), (true, 2)] {
        let mut command = node.command(&pull);
        let mut client = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while ready(&node).await <= count * share / 4 {
            let before = ready(&node).await;
            until("an image is imported", async || {
                ready(&node).await > before || before > count * share / 4
            })
            .await;
        }
        if kills_server {
            node.stop(Stop::Crash).await;
            assert!(!client.wait().await.unwrap().success());
            node.serve().await;
        } else {
            client.kill().await.unwrap();
        }
    }
    let last = node.command(&pull).output().await.unwrap();
    let summary = String::from_utf8_lossy(&last.stderr);
    assert!(
        summary.contains(&format!("{missing}: ")) && summary.contains(", 1 failed"),
        "{summary}"
    );
    node.cli(&pull).await.failed_with(&format!("0 pulled, {count} done before, 1 failed"));
    node.cli(&["template", "logs", "missing"]).await.failed_with("404");

    assert_eq!(registry.blobs_served_over(3 << 20), 1);
    for number in [0, count / 4, count / 2, count - 1] {
        let guest = node.sandbox_from(&format!("task-{number}")).await;
        guest.expect(&[("cat /number; echo; wc -c </shared", &format!("{number} 4194304"))]).await;
    }
}

#[tokio::test]
async fn a_create_without_a_template_gets_the_image_that_its_metadata_names() {
    let node = Node::with_config("templates.image_metadata_key = 'task/image'").await;
    let registry = Registry::start_open(&node).await;
    let image = push(&node, &registry, 1).await.remove(0);
    let options = SandboxOptions {
        metadata: Some([("task/image".into(), image)].into()),
        ..SandboxOptions::default()
    };
    for (template, expected) in [("base", "0"), (TEMPLATE, "none")] {
        let guest = Guest::create(node.client(), template, options.clone()).await;
        guest.expect(&[("cat /number 2>/dev/null || echo none", expected)]).await;
    }
}
