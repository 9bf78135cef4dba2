//! Takes one part out of the protocol, by changing what goes into a step or what comes out of it.

use ortet_ownership::{Answer, Call, Effect, Goal, Next, Ownership, Sandbox, Stage, Step};

use crate::repository::Version;

/// A kind of write to the repository.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Own(Stage),
    Take,
    Delete,
}

impl Write {
    pub fn of(call: Call<Version>) -> Option<Self> {
        match call {
            Call::Read => None,
            Call::Write(stage, _) => Some(Self::Own(stage)),
            Call::Take(_) => Some(Self::Take),
            Call::Delete(_) => Some(Self::Delete),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removed {
    SyncBefore(Write),
    /// The repository accepts this write whatever the record's version is.
    ConditionOf(Write),
    /// The record is open from its first write.
    Reservation,
    /// A claim deletes the open record, without writing it as withdrawn first.
    Withdrawal,
    /// A claim that gets no answer goes on.
    WaitForAnswer,
    /// A taker sees every record as open.
    CheckOfStage,
    /// A node sees its own name in every record.
    CheckOfNode,
    /// A node sees the pause of its offer in every record.
    CheckOfPause,
    /// A node takes every repository for that of its offer.
    CheckOfRepository,
    /// A reserved record reads as a withdrawn one.
    MarkOfReservation,
    /// A taker stores its offer and the pause in two writes.
    AtomicAdoption,
}

/// [`Ownership::step`], less what is removed from it.
pub fn step(
    removed: Option<Removed>,
    state: Ownership<Version>,
    goal: Goal,
    sandbox: Sandbox,
    mut answer: Option<Answer<Version>>,
) -> Step<Version> {
    if let Some(Answer::Read(repository, record)) = &mut answer {
        match (removed, record, state.offer()) {
            (Some(Removed::CheckOfRepository), _, Some(offer)) => *repository = offer.repository,
            (Some(Removed::CheckOfPause), Some(record), Some(offer)) => record.pause = offer.pause,
            (Some(Removed::CheckOfNode), Some(record), _) => record.names_this_node = true,
            (Some(Removed::CheckOfStage), Some(record), _) if goal == Goal::TakeOver => {
                record.stage = Stage::Open;
            }
            (Some(Removed::MarkOfReservation), Some(record), _) if record.stage != Stage::Open => {
                record.stage = Stage::Withdrawn;
            }
            _ => {}
        }
    }
    let mut step = state.step(goal, sandbox, answer);
    match (removed, step.next, &step.effects[..]) {
        (Some(Removed::SyncBefore(write)), Next::Call(call), _)
            if Write::of(call) == Some(write) =>
        {
            step.effects.retain(|effect| *effect != Effect::Sync);
        }
        (Some(Removed::AtomicAdoption), _, &[Effect::Adopt(state)]) => {
            step.effects.insert(0, Effect::Store(state));
        }
        _ => {}
    }
    step
}
