//! Restoring from deep in a search tree.

use anyhow::Result;

use crate::Bench;
use crate::node::TEMPLATE;
use crate::report::Bound::AtMost;

impl Bench {
    /// Each level has several snapshots, and the next level branches from the last of them.
    pub(crate) async fn tree(&mut self) -> Result<()> {
        let (depth, width, rounds) = self.scaled((50, 4, 15), (2, 1, 1));
        let Self { node, report, .. } = self;
        let (sandbox, mut trunk) = (node.started(TEMPLATE).await?, Vec::<String>::new());
        for level in 0..depth {
            let mut last = String::new();
            for branch in 0..width {
                if let Some(parent) = trunk.last().filter(|_| branch > 0) {
                    node.client.rollback(&sandbox.sandbox_id, parent).await?;
                }
                let write = "dd if=/dev/urandom bs=64k count=1 conv=fsync status=none";
                node.sh(&sandbox, &format!("{write} of=/{level}-{branch}")).await?;
                last = node.snapshot(&sandbox).await?.0;
            }
            trunk.push(last);
        }
        let names = [1, depth].map(|level| format!("rollback, to depth {level}"));
        for _ in 0..rounds {
            for (name, snapshot) in names.iter().zip([&trunk[0], &trunk[depth - 1]]) {
                let restore = async {
                    node.client.rollback(&sandbox.sandbox_id, snapshot).await?;
                    node.first_command(&sandbox).await
                };
                report.time(name, restore).await?;
            }
        }
        report.compare(&names[1], &names[0], AtMost(1.5));
        node.clear().await
    }
}
