//! Feeds [`Ownership::step`](ortet_ownership::Ownership::step), and carries out what it returns.
//!
//! Nothing here decides who owns a pause, so that the protocol's model test speaks for the node.
//! Each sandbox has a lock for each of the two rules that the protocol gives its caller. Local work
//! needs only the lock for steps, which is never held during a call to the repository.

use std::sync::Arc;
use std::time::Duration;

use ortet_ownership::{Call, Effect, Goal, Next};
use ortet_store::Version;
use ortet_util::{KeyGuard, KeyedLock};

use super::PauseServices;
use super::calls::Calls;
use super::states::States;
use crate::error::{Error, Result};
use crate::events::Event;
use crate::ownership::{Handover, HandoverDone, PausedSandbox, Shown};
use crate::records::Offered;

pub(super) struct Driver {
    pub services: Arc<PauseServices>,
    pub states: States,
    /// Held for one step with its effects, and by a claim until its work is done.
    steps: KeyedLock<String>,
    /// Held by the one goal that may call the repository.
    turns: KeyedLock<String>,
}

/// How the pursuit of a goal ended.
pub(super) enum Outcome {
    /// The sandbox's ownership stays as it is until the guard is dropped.
    Reached(KeyGuard<String>),
    /// Another node has taken the pause, and the sandboxes have been told to end their copy.
    Taken(HandoverDone),
    /// A pause is on offer, and the caller does not want it.
    Declined,
}

/// A pause from the repository, as this node will have it.
pub(super) struct Arrival {
    pub pause: PausedSandbox,
    pub event: Event,
}

impl Driver {
    pub(super) fn open(services: PauseServices) -> Result<Self> {
        let states = States::load(&services.journal.records)?;
        let (steps, turns) = Default::default();
        Ok(Self { services: Arc::new(services), states, steps, turns })
    }

    /// Whether another node may have taken the pause that is here.
    pub(super) fn has_offer(&self, id: &str) -> bool {
        self.states.get(id).offer_of(self.services.sandboxes.shown(id).sandbox()).is_some()
    }

    /// Uploads the layers of a pause that has no offer yet. A write of its record would do that
    /// too, but on a worker for small requests, and during the sandbox's turn.
    pub(super) async fn upload(&self, id: &str) -> Result<()> {
        let shown = self.services.sandboxes.shown(id);
        let Some(pause) = shown.pause().filter(|_| !self.has_offer(id)) else { return Ok(()) };
        pause.snapshot.mark_memory();
        let stacks = pause.stacks(&self.services.layers);
        self.services.repository.call_bulk(move |repository| repository.publish(&stacks)).await
    }

    /// Takes steps until `goal` is reached. It waits for other goals for at most `patience`.
    ///
    /// The future must be run to its end, since an effect cannot be left half done.
    pub(super) async fn pursue(&self, id: &str, goal: Goal, patience: Duration) -> Result<Outcome> {
        self.pursue_with(id, goal, patience, |_| Ok(None)).await
    }

    /// The same, where `accept` is asked before a pause is taken over.
    pub(super) async fn pursue_with(
        &self,
        id: &str,
        goal: Goal,
        patience: Duration,
        mut accept: impl FnMut(Offered) -> Result<Option<Arrival>>,
    ) -> Result<Outcome> {
        let mut calls = Calls::new(&self.services, id, goal);
        let (mut turn, mut answer, mut arrival) = (None, None, None);
        loop {
            let no_other_steps = self.steps.lock(id.to_owned()).await;
            let shown = self.services.sandboxes.shown(id);
            let step = self.states.get(id).step(goal, shown.sandbox(), answer.take());
            if matches!(step.next, Next::Call(_)) && turn.is_none() {
                drop(no_other_steps);
                turn = Some(self.wait_for_turn(id, patience).await?);
                continue;
            }
            if let Next::Call(Call::Take(_)) = step.next {
                arrival = calls.take_last_read().map_or(Ok(None), &mut accept)?;
                if arrival.is_none() {
                    return Ok(Outcome::Declined);
                }
            }
            for effect in step.effects {
                self.perform(id, effect, &shown, &mut arrival).await?;
            }
            self.states.set(id, step.state);
            let call = match step.next {
                Next::Call(call) => call,
                Next::Done => return Ok(Outcome::Reached(no_other_steps)),
                Next::Taken => {
                    let pause = shown.pause().expect("only a pause can be taken");
                    let left = Handover::Left { id: id.to_owned(), paused_at: pause.info.end_at };
                    return Ok(Outcome::Taken(self.services.handovers.send(left)));
                }
            };
            drop(no_other_steps);
            let pause = match call {
                Call::Take(_) => arrival.as_ref().map(|arrival| &arrival.pause),
                _ => shown.pause(),
            };
            answer = Some(calls.make(call, pause).await?);
        }
    }

    async fn wait_for_turn(&self, id: &str, patience: Duration) -> Result<KeyGuard<String>> {
        tokio::time::timeout(patience, self.turns.lock(id.to_owned())).await.map_err(|_| {
            let seconds = patience.as_secs();
            Error::RepositoryAway(format!("the repository did not answer in {seconds} s"))
        })
    }

    async fn perform(
        &self,
        id: &str,
        effect: Effect<Version>,
        shown: &Shown,
        arrival: &mut Option<Arrival>,
    ) -> Result<()> {
        let PauseServices { journal, handovers, .. } = &*self.services;
        let store = async |state| {
            journal.records.write(vec![States::change(id, &state, shown.pause())?]).await
        };
        match effect {
            Effect::Sync => journal.records.sync().await?,
            Effect::Store(state) => store(state).await?,
            Effect::TryStore(state) => store(state).await.unwrap_or_else(|error| {
                tracing::warn!(sandbox = id, %error, "cannot record that a pause is withdrawn");
            }),
            Effect::Adopt(state) => {
                let Arrival { pause, event } = arrival.take().expect("a pause has been taken");
                let record = Some(pause.record().state);
                let mut changes = journal.changes(&pause.info, record, Some(event));
                changes.push(States::change(id, &state, Some(&pause))?);
                journal.records.write(changes).await?;
                // Before the sandbox is shown, or it would look as if it had no offer.
                self.states.set(id, state);
                handovers.send(Handover::Arrived(pause)).wait().await;
            }
        }
        Ok(())
    }
}
