//! Choosing a runtime, and what passes from one to the other.

use std::fs;

use ortet_api::Runtime;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{
    Guest, Image, Node, Reply, TEMPLATE, fetch_criu, needs_container, needs_vm, skip_if,
};

const ONE_RUN_IS_ENOUGH: &str = "it uses both runtimes in the run with VMs";

/// Prints the runtime. Only in a VM is root the kernel's own.
const WHERE: &str = r#"awk '{ print $2 ? "process" : "vm" }' /proc/self/uid_map"#;

async fn with_both() -> Node {
    fetch_criu();
    Node::with_config("runtime.allowed = ['vm', 'process']").await
}

async fn post(node: &Node, path: &str, body: Value) -> Reply {
    node.call(&node.key(), Method::POST, path, body).await
}

async fn fork(node: &Node, parent: &Guest, body: Value) -> Reply {
    post(node, &format!("/sandboxes/{}/fork", parent.id()), body).await
}

async fn child(node: &Node, parent: &Guest, body: Value) -> Guest {
    let reply = fork(node, parent, body).await;
    let child = serde_json::from_value(reply.json()[0]["sandbox"].take());
    Guest::of(node.client(), child.unwrap_or_else(|_| panic!("{reply:?}")))
}

/// What the API says must be what the guest finds.
async fn assert_runs_on(node: &Node, guest: &Guest, runtime: Runtime) {
    let listed = node.client().sandbox(guest.id()).await.unwrap().listed;
    assert_eq!((guest.info.runtime, listed.runtime), (runtime, runtime));
    assert_eq!(guest.sh(WHERE).await, runtime.to_string());
}

#[tokio::test]
async fn only_a_team_that_the_operator_names_gets_the_hosts_kernel() {
    if needs_vm(ONE_RUN_IS_ENOUGH) {
        return;
    }
    fetch_criu();
    let node = Node::with_config("runtime.teams.rl.allowed = ['vm', 'process']").await;
    node.cli(&["template", "share", TEMPLATE, "--all"]).await.ok();
    let key = post(&node, "/keys", json!({"team": "rl"})).await.field("key");
    let by_field = json!({"templateID": TEMPLATE, "runtime": "process"});
    let by_label = json!({"templateID": TEMPLATE, "metadata": {"ortet.runtime": "process"}});
    for body in [by_field, by_label] {
        post(&node, "/sandboxes", body.clone()).await.assert_error(403, "runtime.allowed");
        let created = node.call(&key, Method::POST, "/sandboxes", body).await;
        assert_eq!(created.field("runtime"), "process");
    }
    let build = json!({"name": "built", "runtime": "process"});
    post(&node, "/v3/templates", build).await.assert_error(403, "runtime.allowed");
    for (metadata, why) in [
        (json!({"ortet.runtme": "process"}), "ortet.runtime"),
        (json!({"ortet.runtime": "docker"}), "`vm` or `process`"),
        (json!({"ortet.runtime": "process"}), "give one of them"),
    ] {
        let body = json!({"templateID": TEMPLATE, "runtime": "vm", "metadata": metadata});
        node.call(&key, Method::POST, "/sandboxes", body).await.assert_error(400, why);
    }
    assert_runs_on(&node, &node.sandbox().await, Runtime::Vm).await;
}

#[tokio::test]
async fn files_pass_to_a_vm_but_no_disk_or_memory_of_a_vms_reaches_the_hosts_kernel() {
    if needs_vm(ONE_RUN_IS_ENOUGH) {
        return;
    }
    let mut node = with_both().await;
    let container = node.sandbox_with(json!({"metadata": {"ortet.runtime": "process"}})).await;
    container.sh("mkdir /work; echo first >/work/file; chown 1000:42 /work/file").await;
    container.snapshot(Some("live")).await;
    node.restart().await;
    assert_runs_on(&node, &node.sandbox_from("live").await, Runtime::Process).await;
    let on_vm = json!({"templateID": "live", "runtime": "vm"});
    post(&node, "/sandboxes", on_vm).await.assert_error(400, "only the process runtime");
    fork(&node, &container, json!({"runtime": "vm"}))
        .await
        .assert_error(400, "memory set to false");
    node.cli(&["snapshot", "export", "live", "live.tar"]).await.failed_with("--disk-only");

    let vm = child(&node, &container, json!({"runtime": "vm", "memory": false})).await;
    assert_runs_on(&node, &vm, Runtime::Vm).await;
    vm.expect(&[("echo second >>/work/file; stat -c %u:%g /work/file", "1000:42")]).await;
    let back = json!({"runtime": "process", "memory": false});
    fork(&node, &vm, back).await.assert_error(400, "block by block");
    let path = format!("/sandboxes/{}/snapshots", vm.id());
    post(&node, &path, json!({"name": "tainted", "memory": false})).await.field("snapshotID");
    let on_host = json!({"templateID": "tainted", "runtime": "process"});
    post(&node, "/sandboxes", on_host).await.assert_error(400, "ortet pull --runtime process");

    // A fresh fork copies files, and no blocks.
    let fresh = json!({"runtime": "process", "fresh": {"paths": ["/work"]}});
    let fresh = child(&node, &vm, fresh).await;
    assert_runs_on(&node, &fresh, Runtime::Process).await;
    fresh.expect(&[("cat /work/file", "first second")]).await;
    // So does the way that the refusal shows.
    node.cli(&["snapshot", "push", "tainted", "oci-archive:files.tar"]).await.ok();
    let pull = ["pull", "--runtime", "process", "--name", "clean", "oci-archive:files.tar"];
    node.cli(&pull).await.ok();
    let clean = node.sandbox_from("clean").await;
    assert_runs_on(&node, &clean, Runtime::Process).await;
    clean.expect(&[("cat /work/file", "first second")]).await;
}

#[tokio::test]
async fn a_step_that_ran_in_a_vm_is_never_mounted_by_the_host_even_from_the_cache() {
    if needs_vm(ONE_RUN_IS_ENOUGH) {
        return;
    }
    let node = with_both().await;
    fs::create_dir(node.path("context")).unwrap();
    fs::copy("/bin/busybox", node.path("context/busybox")).unwrap();
    let text = format!(
        r#"FROM scratch
        COPY busybox /bin/
        RUN ["/bin/busybox", "--install", "-s", "/bin"]
        RUN {WHERE} >/built-on"#
    );
    fs::write(node.path("context/Dockerfile"), text).unwrap();
    node.cli(&["build", "--name", "app", "context"]).await.ok();
    let start = ["start", "--detach", "--runtime", "process", "app"];
    node.cli(&start).await.failed_with("ortet build --runtime process");

    node.cli(&["build", "--runtime", "process", "--name", "app", "context"]).await.ok();
    let guest = node.sandbox_from("app").await;
    assert_runs_on(&node, &guest, Runtime::Process).await;
    guest.expect(&[("cat /built-on", "process")]).await;
    let vm = json!({"runtime": "vm"});
    let vm = Guest::create(node.client(), "app", serde_json::from_value(vm).unwrap()).await;
    assert_runs_on(&node, &vm, Runtime::Vm).await;
}

#[tokio::test]
async fn a_host_without_a_vmm_or_criu_still_pulls_starts_and_grades() {
    if needs_container() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let has_own = ortet_boot::criu::find(&ortet_boot::Config::default(), cache.path()).is_some();
    if skip_if(has_own, "the host has a CRIU of its own") {
        return;
    }
    let no_vmm = "vmm = { qemu = '/missing', firecracker = '/missing' }";
    let node = Node::empty(&format!("{no_vmm}\nguest.cache_dir = {:?}", cache.path())).await;
    node.pull(&Image::busybox(), TEMPLATE).await;
    let guest = node.sandbox().await;
    guest.sh("echo work >/root/file").await;
    fork(&node, &guest, json!({})).await.assert_error(500, "ortet setup");
    assert_eq!(guest.last_event().await, "vmm_error platform");
    for body in [json!({"memory": false}), json!({"fresh": {"paths": ["/root"]}})] {
        child(&node, &guest, body).await.expect(&[("cat /root/file", "work")]).await;
    }
    let on_vm = json!({"templateID": TEMPLATE, "runtime": "vm"});
    post(&node, "/sandboxes", on_vm).await.assert_error(403, "runtime.allowed");
}
