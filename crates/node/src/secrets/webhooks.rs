//! A team's webhooks are stored with its secrets, because each has one. So they reach other nodes,
//! and follow a change of the key, in the same way.

use ortet_egress::SecretValue;
use uuid::Uuid;

use super::Secrets;
use crate::error::Result;
use crate::records::{SealedRecord, WebhookRecord};

impl Secrets {
    /// The team's webhooks, with every change that any node has made before this call.
    pub(crate) async fn webhooks(&self, team: &str) -> Result<Vec<WebhookRecord>> {
        Ok(self.copies.current(team).await?.webhooks.clone())
    }

    /// The same without a time limit, so that a caller who asks again and again during an outage
    /// ties up only one of the repository's workers.
    pub(crate) async fn webhooks_patiently(&self, team: &str) -> Result<Vec<WebhookRecord>> {
        Ok(self.copies.read(team, std::time::Duration::ZERO).await?.webhooks.clone())
    }

    /// Returns once the change is durable. If another node writes first, `change` runs again.
    pub(crate) async fn edit_webhooks<T: Send + 'static>(
        &self,
        team: &str,
        change: impl Fn(&mut Vec<WebhookRecord>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.copies.edit(team, move |_, vault| change(&mut vault.webhooks)).await
    }

    pub(crate) fn seal_for_webhook(
        &self,
        team: &str,
        id: Uuid,
        text: &str,
    ) -> Result<SealedRecord> {
        self.copies.vaults.seal_for_webhook(team, id, text)
    }

    /// The secret of a webhook, or why it cannot be read.
    pub(crate) fn of_webhook(&self, team: &str, it: &WebhookRecord) -> Result<SecretValue, String> {
        let secret = self.copies.vaults.unseal_for_webhook(team, it);
        secret.map_err(|why| format!("cannot read the webhook's secret: {why}"))
    }
}
