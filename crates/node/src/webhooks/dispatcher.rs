//! Follows one team's webhooks, and keeps a courier running for each that is enabled.
//!
//! Another node may change them at any time. So they are read again after each event, and while a
//! courier is at work, but never by a team that has nothing to deliver.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::courier::{Courier, Services};
use super::reads::Reads;
use crate::lifetime::Lifetime;
use crate::records::WebhookRecord;

/// The least time between two reads, unless a request waits for one.
const READ_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Dispatcher {
    team: String,
    reads: Arc<Reads>,
    read_awaited: Notify,
    new_events: watch::Sender<()>,
}

/// A courier, which stops when this is dropped.
struct Running(WebhookRecord, JoinHandle<()>);

impl Drop for Running {
    fn drop(&mut self) {
        self.1.abort();
    }
}

impl Dispatcher {
    pub(super) fn start(team: &str, services: &Arc<Services>, lifetime: &Lifetime) -> Arc<Self> {
        let (reads, read_awaited, new_events) = Default::default();
        let team = team.to_owned();
        let dispatcher = Arc::new(Self { team, reads, read_awaited, new_events });
        lifetime.spawn_until_stopped(dispatcher.clone().run(services.clone()));
        dispatcher
    }

    pub(super) fn note_new_events(&self) {
        self.new_events.send_replace(());
        self.reads.wanted.notify_one();
    }

    /// Reads the webhooks now, and gives them once they are in force.
    pub(super) async fn refresh(&self) -> Arc<[WebhookRecord]> {
        let asked_at = Instant::now();
        self.reads.wanted.notify_one();
        self.read_awaited.notify_one();
        self.reads.one_that(|began| began >= asked_at).await
    }

    async fn run(self: Arc<Self>, services: Arc<Services>) {
        let (team, mut couriers, mut is_failing) = (&self.team, Vec::new(), false);
        let mut tidied_for = None;
        loop {
            self.reads.wanted.notified().await;
            let began = Instant::now();
            let outcome = services.secrets.webhooks_patiently(team).await;
            let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
            match outcome {
                Ok(webhooks) => {
                    self.employ(&mut couriers, &webhooks, &services).await;
                    let subscriptions = webhooks.iter().filter_map(|it| it.subscription(team));
                    let keys: Vec<_> = subscriptions.map(|it| it.key).collect();
                    self.reads.last.send_replace(Some((began, webhooks.into())));
                    if tidied_for.as_ref() != Some(&keys) {
                        let tidied = services.records.forget_webhooks(team, &keys).await;
                        tidied_for = tidied.is_ok().then_some(keys);
                    }
                }
                Err(error) => {
                    if !was_failing && !couriers.is_empty() {
                        tracing::warn!(team, %error, "cannot read a team's webhooks again");
                    }
                    self.reads.wanted.notify_one();
                }
            }
            tokio::select! {
                () = sleep(READ_INTERVAL) => {}
                () = self.read_awaited.notified() => {}
            }
        }
    }

    /// A webhook that has changed gets a new courier, which goes on from the last finished round.
    async fn employ(
        &self,
        couriers: &mut Vec<Running>,
        webhooks: &[WebhookRecord],
        services: &Arc<Services>,
    ) {
        let outdated: Vec<_> = couriers.extract_if(.., |it| !webhooks.contains(&it.0)).collect();
        for mut courier in outdated {
            courier.1.abort();
            let _ = (&mut courier.1).await;
        }
        for webhook in webhooks {
            if let Some(subscription) = webhook.subscription(&self.team)
                && couriers.iter().all(|it| it.0.id != webhook.id)
            {
                let courier = Courier::new(services, webhook, subscription);
                let run = courier.run(self.new_events.subscribe(), self.reads.clone());
                couriers.push(Running(webhook.clone(), tokio::spawn(run)));
            }
        }
    }
}
