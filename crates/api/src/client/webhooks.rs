//! The routes of webhooks. Each finds a webhook by its id or its name.

use reqwest::Method;

use super::{Client, Result, call};
use crate::{NewWebhook, Webhook, WebhookStatus, WebhookUpdate};

impl Client {
    /// Registers a webhook.
    pub async fn create_webhook(&self, request: &NewWebhook) -> Result<Webhook> {
        call(self.post(&["events", "webhooks"], request)?).await
    }

    /// Changes a webhook.
    pub async fn update_webhook(&self, webhook: &str, change: &WebhookUpdate) -> Result<Webhook> {
        call(self.request(Method::PATCH, &["events", "webhooks", webhook])?.json(change)).await
    }

    /// Lists webhooks.
    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        call(self.get(&["events", "webhooks"])?).await
    }

    /// Says how the deliveries to a webhook have gone.
    pub async fn webhook_status(&self, webhook: &str) -> Result<WebhookStatus> {
        call(self.get(&["events", "webhooks", webhook, "status"])?).await
    }

    /// Deletes a webhook.
    pub async fn delete_webhook(&self, webhook: &str) -> Result<()> {
        self.delete(&["events", "webhooks", webhook]).await
    }
}
