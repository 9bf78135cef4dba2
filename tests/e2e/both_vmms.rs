//! What passes from one VMM to the other. This needs Firecracker, so it runs in the nested host.

use std::fs;
use std::io::Write;

use crate::harness::{Node, Stop};

/// Starts the node again with another default VMM, while its sandboxes run on.
async fn switch(node: &mut Node, from: &str, to: &str) {
    node.stop(Stop::LeaveSandboxes).await;
    let path = node.path("config.toml");
    let setting = |vmm| format!("backend = \"{vmm}\"");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(&setting(from), &setting(to)))
        .unwrap();
    node.serve().await;
}

fn count(node: &Node, vmm: &str) -> usize {
    node.vmms().iter().filter(|process| process.program.contains(vmm)).count()
}

#[tokio::test]
async fn a_template_runs_on_either_vmm_and_a_guest_stays_on_its_own() {
    if std::env::var("ORTET_TEST_VMM").as_deref() != Ok("firecracker") {
        // Straight to stderr, which the test harness does not swallow.
        writeln!(std::io::stderr(), "SKIPPED: both_vmms, which `cargo xtask nested` runs").unwrap();
        return;
    }
    let mut node = Node::start().await;
    let first = node.sandbox().await;
    first.sh("echo firecracker >/dev/shm/vmm").await;

    switch(&mut node, "firecracker", "qemu").await;
    first.pause().await;
    first.resume().await;
    let second = node.sandbox().await;
    assert_eq!((count(&node, "firecracker"), count(&node, "qemu")), (1, 1));
    assert_eq!(first.sh("cat /dev/shm/vmm").await, "firecracker");
    first.kill().await;
    second.sh("echo qemu >/dev/shm/vmm").await;
    second.snapshot(Some("on-qemu")).await;
    second.kill().await;

    switch(&mut node, "qemu", "firecracker").await;
    let guest = node.sandbox_from("on-qemu").await;
    assert_eq!((count(&node, "firecracker"), count(&node, "qemu")), (0, 1));
    assert_eq!(guest.sh("cat /dev/shm/vmm").await, "qemu");
    guest.kill().await;
}
