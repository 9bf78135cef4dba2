//! Delivers one webhook's events, in rounds. Each webhook has its own courier and its own
//! connections, so a receiver that is slow or down delays nobody else.
//!
//! A round takes the next events of the team's log and the retries that are due, posts them, and
//! then stores how far it has come. If the server dies before that, the next one repeats the round.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use ortet_egress::{Poster, SecretValue};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::reads::Reads;
use super::{Targets, message};
use crate::error::Result;
use crate::lifecycle::LifecycleEvent;
use crate::records::{
    Delivery, ProgressRecord, Records, Retry, Round, Subscription, WebhookRecord,
};
use crate::secrets::Secrets;

/// How long a receiver has for one event, from the look-up of its name to its status.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
const SANDBOXES_AT_ONCE: usize = 16;
/// The wait after an event's first failure. It doubles with each further one.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// With those waits, these take a little over a day.
pub(super) const MOST_ATTEMPTS: u32 = 300;
/// The rest for each attempt of a round in which all have failed, so that a receiver which is down
/// is not flooded, however many events wait for it.
const REST_PER_FAILURE: Duration = Duration::from_millis(100);
/// The wait after the node's records have failed.
const RECORDS_RETRY: Duration = Duration::from_secs(5);

/// What couriers use.
pub(super) struct Services {
    pub records: Records,
    pub secrets: Arc<Secrets>,
    pub targets: Targets,
    pub attempts: Family<[(&'static str, &'static str); 1], Counter>,
    pub dropped: Counter,
}

pub(super) struct Courier {
    services: Arc<Services>,
    id: Uuid,
    subscription: Subscription,
    /// Or why nothing can be sent. Each attempt then fails with that.
    means: Result<(Poster, SecretValue), String>,
}

enum Outcome {
    Delivered,
    Failed(String),
    /// It was not tried, since an earlier event of its sandbox has just failed.
    PutOff,
}

impl Courier {
    pub(super) fn new(
        services: &Arc<Services>,
        webhook: &WebhookRecord,
        subscription: Subscription,
    ) -> Self {
        let team = &subscription.team;
        let poster = services.targets.poster(team, &webhook.url).map_err(|it| it.to_string());
        let means = poster.and_then(|it| Ok((it, services.secrets.of_webhook(team, webhook)?)));
        Self { services: services.clone(), id: webhook.id, subscription, means }
    }

    pub(super) async fn run(self, mut new_events: watch::Receiver<()>, reads: Arc<Reads>) {
        loop {
            let Err(error) = self.run_rounds(&mut new_events, &reads).await;
            tracing::warn!(webhook = %self.id, %error, "cannot deliver events for now");
            sleep(RECORDS_RETRY).await;
        }
    }

    async fn run_rounds(
        &self,
        new_events: &mut watch::Receiver<()>,
        reads: &Reads,
    ) -> Result<std::convert::Infallible> {
        let (records, subscription) = (&self.services.records, &self.subscription);
        let mut progress = records.webhook_progress(subscription).await?;
        loop {
            new_events.mark_unchanged();
            let round = records.webhook_round(subscription, progress.reached).await?;
            let until_due = round.next_due.map(|due| due.duration_since(Timestamp::now()));
            let until_due = until_due.map_or(LONGEST_WAIT, |it| it.try_into().unwrap_or_default());
            if round.new.is_empty() && !until_due.is_zero() {
                let _ = timeout(until_due, new_events.changed()).await;
                continue;
            }
            reads.confirm().await;
            let dropped_before = progress.dropped;
            let (retries, rest) = self.deliver(round, &mut progress, reads).await;
            progress = records.finish_webhook_round(subscription, progress, retries).await?;
            if let count @ 1.. = progress.dropped - dropped_before {
                self.services.dropped.inc_by(count);
                let team = &subscription.team;
                tracing::warn!(team, webhook = %self.id, count, "gave up delivering events");
            }
            if !rest.is_zero() {
                sleep(rest).await;
            }
        }
    }

    /// Gives what is left to do for each event, and how long to rest.
    async fn deliver(
        &self,
        Round { retries, new, .. }: Round,
        progress: &mut ProgressRecord,
        reads: &Reads,
    ) -> (Vec<(i64, Retry)>, Duration) {
        if retries.is_empty() && new.is_empty() {
            // What is due has been forgotten by the log, and is dropped a step at a time.
            return (Vec::new(), FIRST_WAIT);
        }
        if let (Some(first), Some(last)) = (new.first(), new.last()) {
            // The log has forgotten those in between.
            progress.dropped += (first.number - 1).abs_diff(progress.reached);
            progress.reached = last.number;
        }
        let (mut by_sandbox, mut left) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for delivery in retries.into_iter().chain(new) {
            if self.subscription.types.contains(&delivery.event.lifecycle_type) {
                by_sandbox.entry(delivery.event.sandbox_id.clone()).or_default().push(delivery);
            } else {
                left.push((delivery.number, None));
            }
        }
        let posts: Vec<_> = by_sandbox.into_values().map(|it| self.in_order(it, reads)).collect();
        let outcomes: Vec<_> =
            stream::iter(posts).buffer_unordered(SANDBOXES_AT_ONCE).collect().await;

        let (now, delivered_before, mut failures) = (Timestamp::now(), progress.delivered, 0);
        for (Delivery { number, attempts, .. }, outcome) in outcomes.into_iter().flatten() {
            let retry = match outcome {
                Outcome::Delivered => {
                    progress.delivered += 1;
                    progress.last_delivery_at = Some(now);
                    None
                }
                Outcome::PutOff => Some((attempts, now + FIRST_WAIT)),
                Outcome::Failed(why) => {
                    failures += 1;
                    progress.last_failure = Some((now, why));
                    let wait = wait_after(attempts + 1);
                    progress.dropped += u64::from(wait.is_none());
                    wait.map(|wait| (attempts + 1, now + wait))
                }
            };
            left.push((number, retry));
        }
        let is_down = progress.delivered == delivered_before;
        (left, if is_down { REST_PER_FAILURE * failures } else { Duration::ZERO })
    }

    /// Posts the events of one sandbox, each after the last.
    async fn in_order(&self, mut events: Vec<Delivery>, reads: &Reads) -> Vec<(Delivery, Outcome)> {
        events.sort_by_key(|delivery| delivery.number);
        let (mut outcomes, mut has_failed) = (Vec::new(), false);
        for delivery in events {
            let mut outcome = Outcome::PutOff;
            if !has_failed {
                reads.wanted.notify_one();
                let posted = self.post(&delivery.event).await;
                has_failed = posted.is_err();
                let label = if has_failed { "failed" } else { "delivered" };
                self.services.attempts.get_or_create(&[("outcome", label)]).inc();
                outcome = posted.map_or_else(Outcome::Failed, |()| Outcome::Delivered);
            }
            outcomes.push((delivery, outcome));
        }
        outcomes
    }

    async fn post(&self, event: &LifecycleEvent) -> Result<(), String> {
        let (poster, secret) = self.means.as_ref().map_err(Clone::clone)?;
        let body = message::body(event);
        let headers = message::headers(self.id, secret.expose(), &body);
        match timeout(ATTEMPT_LIMIT, poster.post(headers, body.into())).await {
            Ok(Ok(status)) if status.is_success() => Ok(()),
            Ok(Ok(status)) if status.is_redirection() => {
                Err(format!("the receiver answered {status}, and redirects are not followed"))
            }
            Ok(Ok(status)) => Err(format!("the receiver answered {status}")),
            Ok(Err(error)) => Err(ortet_util::root_cause(&*error).to_string()),
            Err(_) => Err(format!("the receiver did not answer in {} s", ATTEMPT_LIMIT.as_secs())),
        }
    }
}

/// The wait until an event's next attempt, unless it is to be given up.
pub(super) fn wait_after(failed_attempts: u32) -> Option<Duration> {
    let wait = FIRST_WAIT * 2u32.saturating_pow(failed_attempts - 1);
    (failed_attempts < MOST_ATTEMPTS).then_some(wait.min(LONGEST_WAIT))
}
