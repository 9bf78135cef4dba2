//! `ortet webhook`.

use anyhow::Result;
use ortet_api::client::Client;
use ortet_api::{self as api, NewWebhook, WebhookStatus, WebhookUpdate};

use crate::output::{Format, Row, for_each, relative};
use crate::secrets::Source;

#[derive(Debug, clap::Subcommand)]
pub enum Webhook {
    /// Register a webhook; the secret that signs its events comes from standard input, a file or a variable
    Create {
        /// Your name for it
        name: String,
        /// Where events are posted
        url: String,
        /// A type of event to post, such as sandbox.lifecycle.killed; repeat it for several. By default, all
        #[arg(long = "event", value_name = "TYPE")]
        events: Option<Vec<String>>,
        #[command(flatten)]
        secret: Source,
        #[command(flatten)]
        format: Format,
    },
    /// Change a webhook; a new secret comes from a file or a variable
    Update {
        /// Its name or id
        webhook: String,
        /// Post events here, also those that are pending
        #[arg(long)]
        url: Option<String>,
        /// A type of event to post; repeat it for several. These replace all types
        #[arg(long = "event", value_name = "TYPE")]
        events: Option<Vec<String>>,
        /// With false, it gets no more events, nor those that are pending
        #[arg(long, value_name = "BOOL")]
        enabled: Option<bool>,
        #[command(flatten)]
        secret: Source,
        #[command(flatten)]
        format: Format,
    },
    /// List webhooks, without their secrets
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Show how many events a webhook has got, how many wait, and why an attempt last failed
    Status {
        /// Its name or id
        webhook: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete webhooks
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "WEBHOOK")]
        webhooks: Vec<String>,
    },
}

impl Webhook {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, url, events, secret, format } => {
                let signature_secret = secret.read()?;
                let request = NewWebhook { name, url, events, signature_secret, enabled: None };
                format.one(&client.create_webhook(&request).await?)
            }
            Self::Update { webhook, url, events, enabled, secret, format } => {
                let signature_secret = secret.is_named().then(|| secret.read()).transpose()?;
                let change = WebhookUpdate { name: None, url, events, signature_secret, enabled };
                format.one(&client.update_webhook(&webhook, &change).await?)
            }
            Self::Ls { format } => format.many(&client.webhooks().await?),
            Self::Status { webhook, format } => format.one(&client.webhook_status(&webhook).await?),
            Self::Rm { webhooks } => {
                for_each(&webhooks, async |webhook| Ok(client.delete_webhook(webhook).await?)).await
            }
        }
    }
}

impl Row for api::Webhook {
    const COLUMNS: &[&str] = &["ID", "NAME", "ENABLED", "URL", "EVENTS"];

    fn cells(&self) -> Vec<String> {
        let events: Vec<_> = self.events.iter().filter_map(|it| it.rsplit('.').next()).collect();
        let (id, enabled) = (self.id.to_string(), self.enabled.to_string());
        vec![id, self.name.clone(), enabled, self.url.clone(), events.join(",")]
    }
}

impl Row for WebhookStatus {
    const COLUMNS: &[&str] = &["PENDING", "DELIVERED", "DROPPED", "LAST DELIVERY", "LAST FAILURE"];

    fn cells(&self) -> Vec<String> {
        let failure = self.last_failure_at.zip(self.last_failure.as_ref());
        let failure = failure.map(|(time, why)| format!("{}: {why}", relative(time)));
        let counts = [self.pending, self.delivered, self.dropped].map(|it| it.to_string());
        let times = [self.last_delivery_at.map(relative), failure].map(Option::unwrap_or_default);
        counts.into_iter().chain(times).collect()
    }
}
