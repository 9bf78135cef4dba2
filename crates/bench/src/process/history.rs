//! What a sandbox's history adds to a warm command.

use anyhow::{Result, ensure};
use ortet_api::{HistoryQuery, NewSandbox, SandboxOptions};

use super::Bench;
use crate::node::{Node, TEMPLATE};
use crate::report::Bound::AtMost;

impl Bench {
    /// The two kinds of sandboxes take turns, and never exist together. The node listens for
    /// programs while any container has a history, and that cost must fall on one side only.
    pub(super) async fn history(&mut self, node: &Node) -> Result<()> {
        let (turns, commands, warm_ups) = self.scaled((40, 50, 10), (1, 2, 1));
        let name = |switch| format!("command, history {switch} (ortet)");
        for turn in 0..turns {
            // Neither side always goes first.
            for switch in if turn % 2 == 0 { ["on", "off"] } else { ["off", "on"] } {
                let metadata = Some([("ortet.history".into(), switch.into())].into());
                let options = SandboxOptions { metadata, ..SandboxOptions::default() };
                let request = NewSandbox { template_id: TEMPLATE.into(), options };
                let sandbox = node.client.create(&request).await?;
                for _ in 0..warm_ups {
                    node.first_command(&sandbox).await?;
                }
                for _ in 0..commands {
                    self.report.time(&name(switch), node.first_command(&sandbox)).await?;
                }
                let query = HistoryQuery { kind: Some("command".into()), ..Default::default() };
                let recorded = node.client.history(&sandbox.sandbox_id, &query).await?.len();
                let expected = if switch == "on" { warm_ups + commands } else { 0 };
                ensure!(
                    recorded == expected,
                    "{recorded} commands are in a history that is {switch}"
                );
                node.kill(&sandbox).await?;
            }
        }
        self.report.compare(&name("on"), &name("off"), AtMost(1.05));
        Ok(())
    }
}
