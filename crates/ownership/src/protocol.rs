//! Who owns a paused sandbox. Each node keeps one [`Ownership`] for each sandbox.
//!
//! ```text
//!     ┌─────────────────► Local ◄─────────────────────────────┬───────────┐
//!     │                   │   └───────────────────────┐       │           │
//!   no pause is here:     │ a pause is here:          │       │           │
//!   delete the record     │ write Reserved            │       │           │
//!     │                   ▼                           │     the record is missing
//!     └──────────────  Recorded ◄────────┐     a takeover:  or another node's:
//!                         │              │     write this   the pause was taken,
//!   Reserved is written:  │         Withdrawn  node's name  and its copy here ends
//!   write Open            ▼         is written        │       │           │
//!                      Offering ─────────┴────────────│───────┘           │
//!                         │ ▲                         │                   │
//!       Open is written   │ │ a claim:                │                   │
//!                         ▼ │ write Withdrawn         │                   │
//!                      Offered ◄──────────────────────┘                   │
//!                         └───────────────────────────────────────────────┘
//! ```
//!
//! A published pause has one record in the repository, which names its node. Every write of it is
//! conditional on its version. Another node takes the pause by writing its own name, and the owner
//! must write `Withdrawn` before the pause runs, changes or ends. Only one of the two can succeed.
//! No clock, timeout or cluster plays a part.
//!
//! - **An offered pause waits for the repository**, in `Offering` and `Offered`. That holds for a
//!   kill too, or another node could resume a sandbox that its user was told is gone. In `Local`
//!   and `Recorded` nobody else can have the pause, so a claim needs no call, even during an upload.
//! - **A record is not `Open` at its first write or at its last.** Any request may fail without
//!   saying whether it took effect. If a node created or deleted an open record, and later found
//!   none, it could not tell its own doing from a takeover. As it is, a record that goes missing
//!   while the node has an offer was always taken.
//! - **`Reserved` differs from `Withdrawn`**, because a request that creates a record can arrive
//!   late, after another node has taken the pause and deleted the record. Such a record has this
//!   node's name and proves nothing.
//! - **Every write to the repository follows a sync**, so that no power cut takes a node back to a
//!   state from which it would misread the record. Each has its reason beside it below.
//! - **A taker leaves the record `Open`.** If it loses power before it has stored the pause, any
//!   node can take the pause again.
//! - **A repository that was replaced holds no offers**, and its lack of a record is no takeover.
//!   The node keeps its pause, and offers it anew. A takeover that the node had not noticed by then
//!   is forgotten with the old repository.
//!
//! A resume or a kill is not synced, with or without a repository. A power cut soon after it takes
//! the running sandbox with it, and may bring the pause back.
//!
//! # What the caller must do
//!
//! It calls [`Ownership::step`] with no answer, and then with each answer until there is no further
//! call. It may give up at any call, which is all that it does about a timeout. For one sandbox:
//!
//! - Only one goal at a time makes calls. A goal whose first step makes none need not wait.
//! - Steps do not overlap with each other, nor with the work that a claim was made for.

use crate::Effect::{Adopt, Store, Sync, TryStore};
use crate::{Answer, Call, Effect, Goal, Next, Offer, PauseId, Record, Sandbox, Stage, Step};

/// What one node knows about who may have one sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ownership<V> {
    /// The node has no record in the repository. If the sandbox is here, it is this node's.
    #[default]
    Local,
    /// The repository may hold a record of this node's, which no other node can take.
    Recorded,
    /// The record may be open, so another node may have taken the pause.
    Offering(Offer<V>),
    /// The record was open when the node last heard, so the pause would outlive the node.
    Offered(Offer<V>),
}

impl<V: Clone + Eq> Ownership<V> {
    /// The node's offer, if it is of the pause that is here now. An offer can outlast its pause.
    pub fn offer_of(&self, sandbox: Sandbox) -> Option<&Offer<V>> {
        self.offer().filter(|offer| sandbox == Sandbox::Paused(offer.pause))
    }

    /// The node's last offer, of whichever pause.
    pub fn offer(&self) -> Option<&Offer<V>> {
        match self {
            Self::Local | Self::Recorded => None,
            Self::Offering(offer) | Self::Offered(offer) => Some(offer),
        }
    }

    /// The transition function. `answer` is to the call of the step before, if there was one.
    pub fn step(&self, goal: Goal, sandbox: Sandbox, answer: Option<Answer<V>>) -> Step<V> {
        match (goal, sandbox, self.offer_of(sandbox)) {
            (Goal::Claim, _, Some(offer)) => self.withdraw(offer, answer),
            (Goal::Publish, _, Some(offer)) => self.keep_open(offer, answer),
            (Goal::Publish, Sandbox::Paused(pause), None) => self.reserve(pause, answer),
            (Goal::Publish, ..) | (Goal::TakeOver, Sandbox::Absent, _) if *self != Self::Local => {
                self.clean_up(goal, answer)
            }
            (Goal::TakeOver, Sandbox::Absent, _) => Self::take_over(answer),
            _ => self.stay(Next::Done),
        }
    }

    /// Begins to offer a pause that no other node can have.
    fn reserve(&self, pause: PauseId, answer: Option<Answer<V>>) -> Step<V> {
        match answer {
            // Whatever record is there is left over, since the pause is this node's.
            Some(Answer::Read(_, record)) => {
                let write = Call::Write(Stage::Reserved, record.map(|record| record.version));
                // Without the sync, an earlier offer of this pause could come back. The new
                // reservation would not be that offer's, and the pause would look taken.
                Self::Recorded.after(vec![Store(Self::Recorded), Sync], Next::Call(write))
            }
            // The sandbox may have run and paused again meanwhile, and then has new layers.
            Some(Answer::Written(Stage::Reserved, offer)) if offer.pause == pause => {
                Self::open(offer)
            }
            _ => self.stay(Next::Call(Call::Read)),
        }
    }

    fn open(offer: Offer<V>) -> Step<V> {
        let write = Call::Write(Stage::Open, Some(offer.version.clone()));
        let state = Self::Offering(offer);
        // Without the sync, the node could forget the offer, and run a pause that was taken.
        state.clone().after(vec![Store(state), Sync], Next::Call(write))
    }

    /// Sees that an offered pause is still this node's, and that its record is open.
    fn keep_open(&self, offer: &Offer<V>, answer: Option<Answer<V>>) -> Step<V> {
        match answer {
            Some(Answer::Written(Stage::Open, offer)) => {
                let state = Self::Offered(offer);
                state.clone().after(vec![Store(state)], Next::Done)
            }
            Some(Answer::Read(repository, _)) if repository != offer.repository => {
                self.reserve(offer.pause, answer)
            }
            Some(Answer::Read(_, Some(record))) if offer.is_continued_by(&record) => match self {
                Self::Offered(_) if record.version == offer.version => self.stay(Next::Done),
                _ => Self::open(Offer { version: record.version, ..offer.clone() }),
            },
            Some(Answer::Read(..)) => self.stay(Next::Taken),
            _ => self.stay(Next::Call(Call::Read)),
        }
    }

    /// Races other nodes for an offered pause.
    fn withdraw(&self, offer: &Offer<V>, answer: Option<Answer<V>>) -> Step<V> {
        let version = match answer {
            None => offer.version.clone(),
            // Nothing is stored, so that a kill works on a full disk. After a crash the node finds
            // the record withdrawn, just as if this answer had been lost.
            Some(Answer::Written(..)) => return Self::Recorded.stay(Next::Done),
            Some(Answer::Read(repository, _)) if repository != offer.repository => {
                return Self::Recorded.stay(Next::Done);
            }
            // Even a record that is not open is written: a request to open it may be on its way.
            Some(Answer::Read(_, Some(record))) if offer.is_continued_by(&record) => record.version,
            Some(Answer::Read(..)) => return self.stay(Next::Taken),
            Some(Answer::Refused | Answer::Deleted) => return self.stay(Next::Call(Call::Read)),
        };
        // Without the sync, a taker could lose its copy of a pause that nobody else may take.
        let write = Call::Write(Stage::Withdrawn, Some(version));
        // The state is stored only so that, after a crash, the pause is not called published.
        let state = Self::Offering(offer.clone());
        state.clone().after(vec![TryStore(state), Sync], Next::Call(write))
    }

    /// Deletes this node's record of a sandbox that is no longer paused here.
    fn clean_up(&self, goal: Goal, answer: Option<Answer<V>>) -> Step<V> {
        let is_left_over = |record: &Record<V>| {
            record.names_this_node && self.offer().is_none_or(|offer| offer.pause == record.pause)
        };
        match answer {
            // Without the sync, the pause and its offer could come back, and look taken.
            Some(Answer::Read(_, Some(record))) if is_left_over(&record) => {
                self.clone().after(vec![Sync], Next::Call(Call::Delete(record.version)))
            }
            Some(Answer::Read(..) | Answer::Deleted) => {
                let next = if goal == Goal::TakeOver { Next::Call(Call::Read) } else { Next::Done };
                Self::Local.after(vec![Store(Self::Local)], next)
            }
            _ => self.stay(Next::Call(Call::Read)),
        }
    }

    fn take_over(answer: Option<Answer<V>>) -> Step<V> {
        match answer {
            // Without the sync, an offer from the sandbox's last time here could come back. The
            // node would see its own name in the record, and trust a copy that is out of date.
            Some(Answer::Read(_, Some(Record { stage: Stage::Open, version, .. }))) => {
                Self::Local.after(vec![Sync], Next::Call(Call::Take(version)))
            }
            Some(Answer::Read(..)) => Self::Local.stay(Next::Done),
            Some(Answer::Written(_, offer)) => {
                let state = Self::Offered(offer);
                state.clone().after(vec![Adopt(state)], Next::Done)
            }
            _ => Self::Local.stay(Next::Call(Call::Read)),
        }
    }

    fn after(self, effects: Vec<Effect<V>>, next: Next<V>) -> Step<V> {
        Step { effects, state: self, next }
    }

    fn stay(&self, next: Next<V>) -> Step<V> {
        self.clone().after(Vec::new(), next)
    }
}

impl<V: Eq> Offer<V> {
    /// Whether no other node has had the record since this offer. The version alone does not say,
    /// since the node may have written it again without getting the answer.
    fn is_continued_by(&self, record: &Record<V>) -> bool {
        record.names_this_node
            && record.pause == self.pause
            && (record.stage != Stage::Reserved || record.version == self.version)
    }
}
