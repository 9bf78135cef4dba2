//! What a node keeps from its teams and from the host's other users.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ortet_api::{NewSandbox, SandboxOptions};

use crate::harness::{Node, TEMPLATE};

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
async fn other_users_can_read_no_secret_although_the_data_directory_is_open() {
    let node = Node::start().await;
    node.sandbox().await.sh("echo secret >/tmp/secret; sync").await;
    // These hold the guest's kernel and copies of the VMM's program.
    let public = ["guest", "vmm"].map(|name| node.data_dir().join(name));
    let mut readable = readable_by_others(&node.data_dir());
    readable.retain(|file| !public.iter().any(|folder| file.starts_with(folder)));
    readable.retain(|file| file.metadata().unwrap().len() > 0);
    assert_eq!(readable, [] as [PathBuf; 0]);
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
