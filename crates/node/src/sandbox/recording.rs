//! What a sandbox's task tells its [history](crate::history), and its labels.

use std::collections::BTreeMap;

use ortet_history::Defaults;
use ortet_image::Init;

use super::Sandboxes;
use super::actor::{Actor, State};
use crate::error::Result;
use crate::history::MachineFacts;
use crate::model::LabelChange;

impl Sandboxes {
    /// Has a running guest tell what it has not yet, if it answers in time.
    pub(crate) async fn catch_up(&self, id: &str) {
        if let Some(sandbox) = self.services.table.handle(id) {
            self.services.watcher().catch_up(&sandbox).await;
        }
    }

    /// Changes a sandbox's labels, durably, and gives them all.
    pub(crate) async fn label(
        &self,
        team: &str,
        id: &str,
        change: LabelChange,
    ) -> Result<BTreeMap<String, String>> {
        self.ask(team, id, move |actor| Box::pin(actor.label(change))).await
    }
}

impl Actor {
    async fn label(&mut self, change: LabelChange) -> Result<BTreeMap<String, String>> {
        let mut labels = self.info.settings.metadata.clone();
        change.apply(&mut labels)?;
        self.check_layers_before_claim(false)?;
        let _claim = self.claim().await?;
        self.update(|info| info.settings.metadata.clone_from(&labels)).await?;
        self.services.history.describe(&self.info);
        self.services.journal.records.sync().await.map(|()| labels)
    }

    /// Tells the history which machine it runs on now, if any.
    pub(super) fn record_machine(&self, is_adopted: bool) {
        let State::Running(machine, _) = &self.state else {
            return self.services.history.set_machine(&self.info, None);
        };
        let (config, link) = (machine.image_config(), machine.link());
        // A service has the defaults of its own image.
        let defaults = (config.init != Init::Compose).then(|| Defaults {
            user: config.user.clone().unwrap_or_else(|| "root".into()),
            cwd: config.workdir.clone().unwrap_or_else(|| "~".into()),
        });
        let (connections, container) = (link.net.log().clone(), link.container());
        let facts = MachineFacts { defaults, connections, container, is_adopted };
        self.services.history.set_machine(&self.info, Some(facts));
    }

    /// Lets the history follow wherever its present state is taken.
    pub(super) fn share_history(&self) {
        self.services.history.upload_soon(&self.info.team, &self.info.id, &self.info.ancestors);
    }
}
