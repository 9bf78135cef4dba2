//! Webhooks: teams' URLs, to which the node posts their sandboxes' lifecycle events.
//!
//! ```text
//!  a sandbox's change ─► the team's log ─► a courier for each webhook ─► targets ─► receiver
//!                              │                      ▲ starts, stops
//!                              ╰── wakes ─► the team's dispatcher ◄── its webhooks, in `secrets`
//! ```
//!
//! A request only writes its event. It neither looks for webhooks nor waits for one.

mod courier;
mod dispatcher;
mod message;
mod reads;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use strum::VariantNames;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use self::courier::Services;
use self::dispatcher::Dispatcher;
pub(crate) use self::targets::Targets;
use crate::error::{Error, Result};
use crate::lifecycle::{LifecycleEvent, LifecycleType};
use crate::lifetime::Lifetime;
use crate::records::{LifecycleQuery, Record, Records, WebhookRecord};
use crate::secrets::Secrets;

const TEAM_WEBHOOKS: usize = 16;
const NAME_BYTES: usize = 128;
const SECRET_BYTES: usize = 1024;
/// How long a request waits for its change to be in force, and a drain for deliveries.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// All that is told of a webhook.
#[derive(Clone, Debug)]
pub struct WebhookInfo {
    /// Unique among all webhooks.
    pub id: Uuid,
    /// The user's name for it.
    pub name: String,
    /// Where events are posted.
    pub url: String,
    /// The events that it gets.
    pub types: Vec<LifecycleType>,
    /// Whether it gets any.
    pub enabled: bool,
    /// When it was made.
    pub created_at: Timestamp,
}

/// A webhook's settings. In a change, what is absent stays as it is.
#[derive(Clone, Default)]
pub struct WebhookSettings {
    /// The user's name for it.
    pub name: Option<String>,
    /// Where events are posted.
    pub url: Option<String>,
    /// The names of the types of events that it gets. A new webhook gets all by default.
    pub events: Option<Vec<String>>,
    /// What its deliveries are signed with.
    pub secret: Option<String>,
    /// Whether it gets events. A new webhook does by default.
    pub enabled: Option<bool>,
}

/// How this node's deliveries to a webhook have gone since it was last enabled.
#[derive(Clone, Debug, Default)]
pub struct WebhookStatus {
    /// Events that its receiver has accepted.
    pub delivered: u64,
    /// Events that it has yet to accept.
    pub pending: u64,
    /// Events that were given up.
    pub dropped: u64,
    /// When it last accepted one.
    pub last_delivery_at: Option<Timestamp>,
    /// When an attempt last failed, and why.
    pub last_failure: Option<(Timestamp, String)>,
}

/// Requests about webhooks and lifecycle events. Each finds a webhook by its id or its name.
pub struct Webhooks {
    services: Arc<Services>,
    dispatchers: Mutex<HashMap<String, Arc<Dispatcher>>>,
    lifetime: Lifetime,
}

impl Webhooks {
    pub(crate) fn new(
        records: &Records,
        secrets: &Arc<Secrets>,
        targets: Targets,
        lifetime: &Lifetime,
    ) -> Arc<Self> {
        let (records, secrets) = (records.clone(), secrets.clone());
        let (attempts, dropped, dispatchers) = Default::default();
        let services = Arc::new(Services { records, secrets, targets, attempts, dropped });
        Arc::new(Self { services, dispatchers, lifetime: lifetime.clone() })
    }

    /// Delivers what the last server has left, and then each new event.
    pub(crate) async fn deliver(self: Arc<Self>) {
        let records = &self.services.records;
        let mut teams = records.lifecycle_teams().await.unwrap_or_else(|error| {
            tracing::warn!(%error, "earlier events wait for their team's next one");
            Vec::new()
        });
        loop {
            teams.iter().for_each(|team| self.dispatcher(team).note_new_events());
            teams = records.teams_with_new_events().await;
        }
    }

    fn dispatcher(&self, team: &str) -> Arc<Dispatcher> {
        let start = || Dispatcher::start(team, &self.services, &self.lifetime);
        self.dispatchers.lock().entry(team.into()).or_insert_with(start).clone()
    }

    /// Some of the lifecycle events that the team's sandboxes have had on this node.
    pub async fn events(&self, team: &str, query: LifecycleQuery) -> Result<Vec<LifecycleEvent>> {
        self.services.records.lifecycle_events(team, query).await
    }

    /// Stores a new webhook. It gets the events from now on, from every node.
    pub async fn create(&self, team: &str, settings: WebhookSettings) -> Result<WebhookInfo> {
        self.check(team, &settings).await?;
        let WebhookSettings { name, url, events, secret, enabled } = settings;
        let (Some(name), Some(url), Some(secret)) = (name, url, secret) else {
            return Err(Error::Invalid("a webhook needs a name, a URL and a secret".into()));
        };
        let all = || LifecycleType::VARIANTS.iter().map(ToString::to_string).collect();
        let (id, now) = (Uuid::new_v4(), Timestamp::now());
        let webhook = WebhookRecord {
            id,
            name,
            url,
            types: Record::of(&types_named(&events.unwrap_or_else(all))?),
            created_at: now,
            enabled_at: (enabled != Some(false)).then_some(now),
            secret: self.services.secrets.seal_for_webhook(team, id, &secret)?,
        };
        self.edit(team, move |all| {
            // An earlier attempt may have been written although its answer was lost.
            all.retain(|it| it.id != id);
            if all.len() >= TEAM_WEBHOOKS {
                let limit = format!("a team may have {TEAM_WEBHOOKS} webhooks; delete one first");
                return Err(Error::Conflict(limit));
            }
            all.push(webhook.clone());
            Ok(info(&webhook))
        })
        .await
    }

    /// Changes a webhook. Events that wait for it go to its new URL, signed with its new secret.
    pub async fn update(
        &self,
        team: &str,
        id_or_name: &str,
        settings: WebhookSettings,
    ) -> Result<WebhookInfo> {
        let id = self.find(team, id_or_name).await?.id;
        self.check(team, &settings).await?;
        let WebhookSettings { name, url, events, secret, enabled } = settings;
        let types = events.as_deref().map(types_named).transpose()?;
        let seal = |text: String| self.services.secrets.seal_for_webhook(team, id, &text);
        let secret = secret.map(seal).transpose()?;
        self.edit(team, move |all| {
            let index = position(all, &id.to_string())?;
            let it = &mut all[index];
            name.iter().for_each(|name| it.name.clone_from(name));
            url.iter().for_each(|url| it.url.clone_from(url));
            types.iter().for_each(|types| it.types = Record::of(types));
            secret.iter().for_each(|secret| it.secret.clone_from(secret));
            if let Some(enabled) = enabled {
                it.enabled_at = enabled.then(|| it.enabled_at.unwrap_or_else(Timestamp::now));
            }
            Ok(info(it))
        })
        .await
    }

    /// Deletes a webhook. The events that wait for it are not delivered.
    pub async fn delete(&self, team: &str, id_or_name: &str) -> Result<()> {
        let wanted = id_or_name.to_owned();
        self.edit(team, move |all| position(all, &wanted).map(|index| _ = all.remove(index))).await
    }

    /// Describes a webhook.
    pub async fn get(&self, team: &str, id_or_name: &str) -> Result<WebhookInfo> {
        Ok(info(&self.find(team, id_or_name).await?))
    }

    /// Describes all of a team's webhooks, oldest first.
    pub async fn list(&self, team: &str) -> Result<Vec<WebhookInfo>> {
        Ok(self.services.secrets.webhooks(team).await?.iter().map(info).collect())
    }

    /// Says how this node's deliveries to a webhook have gone.
    pub async fn status(&self, team: &str, id_or_name: &str) -> Result<WebhookStatus> {
        let Some(subscription) = self.find(team, id_or_name).await?.subscription(team) else {
            return Ok(WebhookStatus::default());
        };
        // In this order, an event that is delivered meanwhile is counted twice and not missed.
        let backlog = self.services.records.webhook_backlog(&subscription).await?;
        let progress = self.services.records.webhook_progress(&subscription).await?;
        Ok(WebhookStatus {
            delivered: progress.delivered,
            pending: backlog.untried + backlog.retries,
            dropped: progress.dropped,
            last_delivery_at: progress.last_delivery_at,
            last_failure: progress.last_failure,
        })
    }

    /// Waits a little while, until each event has been tried once. No other node can deliver them,
    /// and a node that has been drained may never come back.
    pub async fn flush(&self) {
        let records = &self.services.records;
        let of_team = async |team: String| -> Result<()> {
            let webhooks = self.dispatcher(&team).refresh().await;
            let subscriptions: Vec<_> =
                webhooks.iter().filter_map(|it| it.subscription(&team)).collect();
            let backlogs =
                || try_join_all(subscriptions.iter().map(|it| records.webhook_backlog(it)));
            while backlogs().await?.iter().any(|backlog| backlog.untried > 0) {
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        let teams = records.lifecycle_teams().await.unwrap_or_default();
        let _ = timeout(PATIENCE, join_all(teams.into_iter().map(of_team))).await;
    }

    pub(crate) fn register_in(&self, all: &mut Registry) {
        let Services { attempts, dropped, .. } = &*self.services;
        all.register("webhook_attempts", "Attempts to deliver an event", attempts.clone());
        all.register("webhook_dropped_events", "Events that were given up", dropped.clone());
    }

    async fn find(&self, team: &str, id_or_name: &str) -> Result<WebhookRecord> {
        let mut all = self.services.secrets.webhooks(team).await?;
        position(&all, id_or_name).map(|index| all.swap_remove(index))
    }

    /// Returns once the change is durable, and in force on this node.
    async fn edit<T: Send + 'static>(
        &self,
        team: &str,
        change: impl Fn(&mut Vec<WebhookRecord>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let outcome = self.services.secrets.edit_webhooks(team, change).await?;
        let _ = timeout(PATIENCE, self.dispatcher(team).refresh()).await;
        Ok(outcome)
    }

    async fn check(&self, team: &str, settings: &WebhookSettings) -> Result<()> {
        let WebhookSettings { name, url, secret, .. } = settings;
        for (what, text, most) in
            [("name", name, NAME_BYTES), ("signatureSecret", secret, SECRET_BYTES)]
        {
            let is_bad =
                |it: &String| !(1..=most).contains(&it.len()) || it.contains(char::is_control);
            if text.as_ref().is_some_and(is_bad) {
                return Err(Error::Invalid(format!(
                    "a webhook's {what} must have 1 to {most} bytes, and no control character"
                )));
            }
        }
        let Some(url) = url else { return Ok(()) };
        self.services.targets.check(team, url).await
    }
}

fn info(webhook: &WebhookRecord) -> WebhookInfo {
    WebhookInfo {
        id: webhook.id,
        name: webhook.name.clone(),
        url: webhook.url.clone(),
        types: webhook.types.value(),
        enabled: webhook.enabled_at.is_some(),
        created_at: webhook.created_at,
    }
}

fn types_named(names: &[String]) -> Result<Vec<LifecycleType>> {
    let mut types = Vec::new();
    for name in names {
        let named = LifecycleType::named(name)?;
        if !types.contains(&named) {
            types.push(named);
        }
    }
    if types.is_empty() {
        return Err(Error::Invalid("events is empty; name a type, or leave it out".into()));
    }
    Ok(types)
}

fn position(all: &[WebhookRecord], id_or_name: &str) -> Result<usize> {
    let by_id = all.iter().position(|it| id_or_name.parse() == Ok(it.id));
    let mut by_name = (0..all.len()).filter(|index| all[*index].name == id_or_name);
    let shown = &id_or_name[..id_or_name.floor_char_boundary(NAME_BYTES)];
    match (by_id, by_name.next(), by_name.next()) {
        (Some(index), ..) | (None, Some(index), None) => Ok(index),
        (None, None, _) => Err(Error::NotFound(format!("webhook {shown:?} was not found"))),
        _ => Err(Error::Conflict(format!("several webhooks are named {shown:?}; give an id"))),
    }
}
