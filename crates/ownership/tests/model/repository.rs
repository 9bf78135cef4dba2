//! A repository that holds the record of one sandbox.

use ortet_ownership::{Answer, Call, Offer, PauseId, Record, RepositoryId, Stage};

use crate::faults::{Removed, Write};

pub type Version = u32;

/// What a node or a record holds of a paused sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pause {
    pub id: PauseId,
    /// Counts the changes of its settings.
    pub settings: u32,
}

impl Pause {
    pub const fn new(id: i128) -> Self {
        Self { id: PauseId(id), settings: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub node: usize,
    pub stage: Stage,
    pub pause: Pause,
    pub version: Version,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub node: usize,
    pub call: Call<Version>,
    /// What it writes.
    pub pause: Option<Pause>,
}

#[derive(Debug)]
pub struct Repository {
    pub id: RepositoryId,
    pub record: Option<Stored>,
    last_version: Version,
    removed: Option<Removed>,
}

impl Repository {
    pub const FIRST: RepositoryId = RepositoryId(1);

    pub fn new(record: Option<Stored>, removed: Option<Removed>) -> Self {
        Self { id: Self::FIRST, record, last_version: 100, removed }
    }

    pub fn replace(&mut self) {
        (self.id.0, self.record) = (self.id.0 + 1, None);
    }

    pub fn serve(&mut self, Request { node, call, pause }: Request) -> Answer<Version> {
        let (expected, stage) = match call {
            Call::Read => {
                let record = self.record.map(|stored| Record {
                    names_this_node: stored.node == node,
                    stage: stored.stage,
                    pause: stored.pause.id,
                    version: stored.version,
                });
                return Answer::Read(self.id, record);
            }
            Call::Write(stage, expected) => (expected, Some(stage)),
            Call::Take(expected) => (Some(expected), Some(Stage::Open)),
            Call::Delete(expected) => (Some(expected), None),
        };
        let is_conditional = self.removed != Write::of(call).map(Removed::ConditionOf);
        if is_conditional && expected != self.record.map(|stored| stored.version) {
            return Answer::Refused;
        }
        let Some(stage) = stage else {
            self.record = None;
            return Answer::Deleted;
        };
        self.last_version += 1;
        let (pause, version) = (pause.expect("a write has a pause"), self.last_version);
        let stored = Stored { node, stage, pause, version };
        self.record = match (self.removed, stage) {
            (Some(Removed::Reservation), Stage::Reserved) => {
                Some(Stored { stage: Stage::Open, ..stored })
            }
            (Some(Removed::Withdrawal), Stage::Withdrawn) => None,
            _ => Some(stored),
        };
        Answer::Written(stage, Offer { repository: self.id, pause: pause.id, version })
    }
}
