//! Watches a running guest: its use of CPU, memory and disk, the limits that it runs into,
//! whether it idles, and whether it still answers.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ortet_agent_client::{Incidents, Metrics};
use tokio::time::{Instant, sleep, timeout};

use super::Services;
use super::actor::{Actor, State};
use super::handle::Handle;
use super::reclaiming::ReclaimTimer;
use crate::capacity::Capacity;
use crate::error::Result;
use crate::events::{Blame, Event, EventKind};
use crate::history::HistoryLogs;
use crate::journal::Journal;
use crate::machine::{Link, Machines};
use crate::{Sample, SandboxConfig};

/// An hour's worth at the default interval.
const SAMPLES_KEPT: usize = 720;

/// How long a caller waits for a guest's latest news.
const ASK_PATIENCE: Duration = Duration::from_secs(5);

/// How long a pause or a deletion waits for them.
const FINAL_SAMPLE_TIMEOUT: Duration = Duration::from_millis(500);

/// How late a sample may be during a burst of starts.
const SAMPLE_DELAY: Duration = Duration::from_secs(30);

const RETRY: Duration = Duration::from_secs(1);

fn events(Incidents { oom_kills, forks_refused, disk_filled }: Incidents) -> Vec<Event> {
    let all = [
        (oom_kills > 0, EventKind::OomKill, format!("processes killed for memory: {oom_kills}")),
        (forks_refused > 0, EventKind::PidLimit, format!("forks refused: {forks_refused}")),
        (disk_filled, EventKind::DiskFull, "its root disk is full".into()),
    ];
    let happened = all.into_iter().filter(|(happened, ..)| *happened);
    happened.map(|(_, kind, detail)| Event::now(kind, Blame::Guest, detail)).collect()
}

#[derive(Clone)]
pub(super) struct Watcher {
    machines: Arc<Machines>,
    config: SandboxConfig,
    capacity: Arc<Capacity>,
    journal: Journal,
    history: Arc<HistoryLogs>,
}

impl Services {
    pub(super) fn watcher(&self) -> Watcher {
        Watcher {
            machines: self.machines.clone(),
            config: self.config.clone(),
            capacity: self.capacity.clone(),
            journal: self.journal.clone(),
            history: self.history.clone(),
        }
    }
}

impl Watcher {
    /// Gives whether the guest answered. The guest tells of each incident once, so the exchange is
    /// finished even if the caller stops waiting.
    async fn sample(&self, sandbox: &Arc<Handle>, link: &Arc<Link>) -> bool {
        let (journal, sandbox, link) = (self.journal.clone(), sandbox.clone(), link.clone());
        let history = self.history.clone();
        let exchange = link.closed.clone().run_until_cancelled_owned(async move {
            let _one_at_a_time = sandbox.sampling.lock().await;
            let metrics = link.agent.metrics().await.ok()?;
            for event in events(metrics.incidents) {
                journal.note(&sandbox.info(), event).await;
            }
            if metrics.has_programs {
                history.fetch_programs(&sandbox.info().id, &link.agent).await;
            }
            let mut samples = sandbox.samples.lock();
            if samples.len() == SAMPLES_KEPT {
                samples.pop_front();
            }
            samples.push_back(Sample { time: Timestamp::now(), metrics });
            Some(())
        });
        matches!(tokio::spawn(exchange).await, Ok(Some(Some(()))))
    }

    /// Brings a running sandbox's samples and events up to date, and gives whether its guest
    /// answered in time.
    pub(super) async fn catch_up(&self, sandbox: &Arc<Handle>) -> bool {
        let ask = async { Some(self.sample(sandbox, &sandbox.link().await?).await) };
        timeout(ASK_PATIENCE, ask).await == Ok(Some(true))
    }

    /// Adds the samples that a guest would have given, if it had not been set aside.
    pub(super) fn repeat_last_sample(&self, sandbox: &Handle) {
        let (mut samples, now) = (sandbox.samples.lock(), Timestamp::now());
        let Some(Sample { time, metrics }) = samples.back().cloned() else { return };
        let metrics = Metrics { cpu_used_pct: 0.0, ..metrics };
        let interval = Duration::from_secs(self.config.metrics_interval_seconds);
        let times = std::iter::successors(Some(time), |time| time.checked_add(interval).ok());
        for time in times.skip(1).take_while(|time| *time <= now) {
            if samples.len() == SAMPLES_KEPT {
                samples.pop_front();
            }
            samples.push_back(Sample { time, metrics });
        }
    }

    /// Returns when the guest has stopped answering.
    async fn follow(&self, sandbox: &Arc<Handle>, link: &Arc<Link>) {
        let patience = Duration::from_secs(self.config.frozen_after_seconds);
        let reclaim_after = Duration::from_secs(self.config.reclaim_after_seconds);
        let mut reclaim_timer = ReclaimTimer::new(reclaim_after, Instant::now());
        loop {
            let (received_before, since) = (link.agent.bytes_received(), Instant::now().into_std());
            sleep(Duration::from_secs(self.config.metrics_interval_seconds)).await;
            self.capacity.after_burst(SAMPLE_DELAY).await;
            // The node's own questions to the agent do not count as connections.
            let has_sent = link.agent.bytes_received() != received_before
                && link.net.last_used().is_some_and(|at| at >= since);
            let answered = async {
                while !self.sample(sandbox, link).await {
                    sleep(RETRY).await;
                }
            };
            // A guest that is still serving others is only slow.
            let silent = async {
                let mut received = None;
                while received.replace(link.agent.bytes_received()) != received {
                    self.machines.guest_time(&link.entry, patience).await;
                }
            };
            tokio::select! {
                () = answered => {}
                () = silent => return,
            }
            let Some(metrics) = sandbox.samples.lock().back().map(|last| last.metrics) else {
                continue;
            };
            if let Some(depth) = reclaim_timer.note(&metrics, has_sent, Instant::now()) {
                let _ = timeout(patience, link.reclaim(&metrics, depth)).await;
            }
        }
    }
}

impl Actor {
    fn watched(&self) -> Option<(Arc<Handle>, Arc<Link>)> {
        let State::Running(machine, _) = &self.state else { return None };
        Some((self.services.table.handle(&self.info.id)?, machine.link().clone()))
    }

    /// Watches the guest, if one runs, until it stops.
    pub(super) fn watch_guest(&self) {
        let Some((sandbox, link)) = self.watched() else { return };
        let watcher = self.services.watcher();
        tokio::spawn(link.closed.clone().run_until_cancelled_owned(async move {
            watcher.follow(&sandbox, &link).await;
            sandbox.ask(|actor| Box::pin(actor.pause_unresponsive(link))).await
        }));
    }

    /// Records what the guest has not told yet, before its VM is stopped.
    pub(super) async fn collect_incidents(&self) {
        if let Some((sandbox, link)) = self.watched().filter(|_| !self.info.frozen) {
            let _ = timeout(FINAL_SAMPLE_TIMEOUT, self.services.watcher().sample(&sandbox, &link))
                .await;
        }
    }

    /// Pauses a guest that has stopped answering, so that its files can still be had.
    async fn pause_unresponsive(&mut self, link: Arc<Link>) -> Result<()> {
        if link.closed.is_cancelled() {
            return Ok(());
        }
        let seconds = self.services.config.frozen_after_seconds;
        let detail = format!("it had {seconds} s to run, and did not answer");
        let event = Event::now(EventKind::GuestFrozen, Blame::Guest, detail);
        self.note(event).await;
        let keep = self.retention_after_failure();
        let paused = Event::now(EventKind::Paused, Blame::Guest, "its guest froze");
        if self.pause_as_it_is(keep, paused).await.is_err() {
            // Its files are kept, and this is tried again. Nobody waits for it meanwhile.
            link.agent.disconnect();
            self.watch_guest();
        }
        Ok(())
    }
}
