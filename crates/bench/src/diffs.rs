//! A diff of one changed file, in a small tree and in a large one.

use anyhow::{Result, ensure};
use ortet_api::SnapshotRequest;
use ortet_api::client::DiffOf;

use crate::node::{Node, TEMPLATE};
use crate::report::Bound::AtMost;
use crate::report::Report;

const FILES_IN_A_FOLDER: u32 = 100;
const CHANGED: &str = "/tree/1/1";

/// Each diff is of a new rollout's snapshot, since its fork from a sandbox that has the tree.
/// Only the first of each size has to index that tree, and it is reported by itself.
pub(crate) async fn measure(node: &Node, report: &mut Report, quick: bool) -> Result<()> {
    let (sizes, rounds) = if quick { ([100, 200], 1) } else { ([1000, 100_000], 15) };
    let mut rollouts = Vec::new();
    for files in sizes {
        let (parent, folders) = (node.started(TEMPLATE).await?, files / FILES_IN_A_FOLDER);
        let fill = format!(
            "set -e; mkdir /tree; cd /tree; mkdir $(seq {folders}); names=$(seq {FILES_IN_A_FOLDER})
            for folder in *; do for name in $names; do echo $folder $name >$folder/$name; done; done
            sync"
        );
        node.sh(&parent, &fill).await?;
        // All forks of a pause begin in the same state, as the children of one fork do.
        node.pause(&parent).await?;
        let mut snapshots = Vec::new();
        for round in 0..=rounds {
            let child = node.forked(&parent, 1).await?.remove(0);
            node.sh(&child, &format!("echo {round} >{CHANGED}")).await?;
            // With memory, a VM's diff would be mostly a restore, which hides the cost of the rest.
            let request = SnapshotRequest { name: None, memory: Some(false) };
            snapshots.push(node.client.snapshot(&child.sandbox_id, &request).await?.snapshot_id);
            node.kill(&child).await?;
        }
        rollouts.push(snapshots);
    }
    let names = sizes.map(|files| format!("diff, 1 file of {files}"));
    for round in 0..=rounds {
        for (name, snapshots) in names.iter().zip(&rollouts) {
            let name = if round == 0 { format!("{name}, the first") } else { name.clone() };
            let of = DiffOf { to: snapshots[round].clone(), ..DiffOf::default() };
            let diff = report.time(&name, async { Ok(node.client.diff(&of).await?) }).await?;
            let paths = diff.changes.iter().map(|change| &*change.path);
            let in_tree: Vec<_> = paths.filter(|path| path.starts_with("/tree")).collect();
            ensure!(in_tree == [CHANGED], "the diff has {in_tree:?}");
        }
    }
    report.compare(&names[1], &names[0], AtMost(2.0));
    node.clear().await
}
