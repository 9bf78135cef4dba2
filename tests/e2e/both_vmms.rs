//! What passes from one VMM to the other. This needs Firecracker, so it runs in the nested host.

use std::fs;
use std::io::Write;

use ortet_api::{NewSandbox, SandboxOptions};

use crate::harness::{Node, Stop, in_time};

/// Starts the node again on another VMM.
async fn switch(node: &mut Node, from: &str, to: &str) {
    node.stop(Stop::PauseSandboxes).await;
    let path = node.path("config.toml");
    let setting = |vmm| format!("backend = \"{vmm}\"");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(&setting(from), &setting(to)))
        .unwrap();
    node.serve().await;
}

/// Starts the template, which must run on `vmm`, and takes a snapshot that is named after that.
async fn use_template(node: &Node, vmm: &str) {
    let guest = node.sandbox().await;
    guest.sh(&format!("echo {vmm} >/dev/shm/vmm")).await;
    assert!(node.vmms().iter().all(|process| process.program.contains(vmm)));
    guest.snapshot(Some(vmm)).await;
    guest.kill().await;
}

async fn assert_refused(node: &Node, snapshot: &str) {
    let request = NewSandbox { template_id: snapshot.into(), options: SandboxOptions::default() };
    let error = in_time("a create", node.client().create(&request)).await.unwrap_err().to_string();
    // With their versions, since the snapshot's own name is one of the two.
    let names = |vmm| error.split(vmm).skip(1).any(|rest| rest.starts_with(char::is_numeric));
    assert!(names("firecracker ") && names("qemu "), "{error}");
}

#[tokio::test]
async fn a_template_runs_on_either_vmm_and_a_snapshot_only_on_its_own() {
    if std::env::var("ORTET_TEST_VMM").as_deref() != Ok("firecracker") {
        // Straight to stderr, which the test harness does not swallow.
        writeln!(std::io::stderr(), "SKIPPED: both_vmms, which `cargo xtask nested` runs").unwrap();
        return;
    }
    let mut node = Node::start().await;
    use_template(&node, "firecracker").await;

    switch(&mut node, "firecracker", "qemu").await;
    assert_refused(&node, "firecracker").await;
    use_template(&node, "qemu").await;

    switch(&mut node, "qemu", "firecracker").await;
    assert_refused(&node, "qemu").await;
    let guest = node.sandbox_from("firecracker").await;
    assert_eq!(guest.sh("cat /dev/shm/vmm").await, "firecracker");
    guest.kill().await;
}
