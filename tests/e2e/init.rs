//! What a template starts when it boots. `tests/sdk/test_machines.py` has systemd, Docker and Compose.

use std::fs;

use ortet_api::{ForkRequest, NewBuild};
use serde_json::json;

use crate::harness::{
    Guest, Image, Node, Ran, Registry, TEMPLATE, in_containers, needs_container, needs_vm, until,
};

/// It gets ready only after a while, and notes each of its starts.
const SERVER: &str = r#"
ENV WORD=ready
USER user
WORKDIR /tmp
HEALTHCHECK --interval=1m30s --start-period=500ms CMD test -e /dev/shm/up && pidof sleep
ENTRYPOINT ["sh", "-c", "sleep 2; echo $WORD $0 $(id -un) >>starts; touch /dev/shm/up; exec sleep 1000"]
CMD ["argument"]
"#;

async fn build(node: &Node, image: &str, lines: &str, flags: &[&str]) -> Ran {
    fs::create_dir_all(node.path("context")).unwrap();
    fs::write(node.path("context/Dockerfile"), format!("FROM {image}\n{lines}")).unwrap();
    node.cli(&[&["build", "context", "--name=built"], flags].concat()).await
}

#[tokio::test]
async fn an_entrypoint_is_healthy_in_every_sandbox_and_starts_again_at_every_boot() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let image = registry.push(&node, &Image::busybox(), "start").await;
    build(&node, &image, SERVER, &["--init=entrypoint"]).await.ok();
    let state = "cat starts; ls /dev/shm; pidof sleep | wc -w";
    let guest = node.sandbox_from("built").await;
    guest.expect(&[(state, "ready argument user up 1")]).await;
    guest.fork(1).await[0].expect(&[(state, "ready argument user up 1")]).await;

    let disk_only = ForkRequest { memory: Some(false), ..ForkRequest::default() };
    let boot = async || {
        let child = node.client().fork(guest.id(), &disk_only).await.unwrap().remove(0);
        Guest::of(node.client(), child.sandbox.unwrap())
    };
    boot().await.expect(&[(state, "ready argument user ready argument user up 1")]).await;

    // An agent that breaks the entrypoint can still be graded.
    let as_root = guest.envd().as_user(Some("0"));
    as_root.rpc("filesystem.Filesystem", "Remove", &json!({"path": "/bin/sh"})).await.unwrap();
    let broken = boot().await;
    assert_eq!(broken.envd().read_file("/tmp/starts").await.unwrap(), "ready argument user\n");
    until("that is recorded", async || broken.last_event().await == "guest_error guest").await;
}

#[tokio::test]
async fn a_build_says_that_an_entrypoint_will_not_run_or_why_it_failed() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let config = json!({"Entrypoint": ["sh", "-c", "echo no config; exit 3"]});
    let image = registry.push(&node, &Image::busybox().config(config), "failing").await;
    for (flags, warns) in [(&[][..], true), (&["--init=none"], false)] {
        let ran = node.cli(&[&["pull", &image], flags].concat()).await;
        assert!(ran.code == Some(0) && ran.stderr.contains("will not run") == warns, "{ran:?}");
    }
    let failed = node.cli(&["pull", &image, "--name=failed", "--init=entrypoint"]).await;
    failed.failed_with("the entrypoint failed: exit status 3");
    let logs = node.cli(&["template", "logs", "failed"]).await;
    assert!(logs.stdout.contains("no config"), "{logs:?}");
    logs.failed_with("exit status 3");

    build(&node, &image, "ENTRYPOINT []", &["--init=entrypoint"])
        .await
        .failed_with("no ENTRYPOINT and no CMD");
    let why = if in_containers() { "use the vm runtime" } else { "needs the package systemd" };
    build(&node, &image, "", &["--init=systemd"]).await.failed_with(why);
}

#[tokio::test]
async fn the_process_runtime_refuses_docker_and_compose_by_name() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    fs::create_dir(node.path("project")).unwrap();
    fs::write(node.path("project/compose.yaml"), "services: {main: {image: a}}").unwrap();
    let build = ["build", "--compose=project/compose.yaml", "--name=project"];
    node.cli(&build).await.failed_with("a Compose project needs Docker");
    node.cli(&["start", "docker", "--detach"]).await.failed_with("runs Docker");
    let guest = node.sandbox().await;
    node.cli(&["exec", "--service=db", guest.id(), "true"]).await.failed_with("no service \"db\"");
}

#[tokio::test]
async fn an_imported_template_runs_its_start_command() {
    if needs_vm("an imported disk is never trusted") {
        return;
    }
    let node = Node::start().await;
    let client = node.client();
    let template = NewBuild { name: Some("served".into()), ..NewBuild::default() };
    let build = client.new_build(&template).await.unwrap();
    let recipe = json!({"fromTemplate": TEMPLATE, "startCmd": "touch /dev/shm/up", "readyCmd": "ls /dev/shm/up"});
    client.start_build(&build, &serde_json::from_value(recipe).unwrap()).await.unwrap();
    node.cli(&["template", "logs", "served"]).await.ok();
    node.cli(&["snapshot", "export", "served", "file"]).await.ok();
    node.cli(&["snapshot", "import", "file", "--name=imported"]).await.ok();
    node.sandbox_from("imported").await.expect(&[("ls /dev/shm", "up")]).await;
}
