//! A node: its disk, which keeps only some of its unsynced writes at a power cut, and its memory.

use ortet_ownership::{Answer, Goal, Ownership, Sandbox, Step};

use crate::repository::{Pause, Request, Version};

/// The node's own record of the sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Held {
    Nothing,
    Running,
    Paused(Pause),
}

#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub sandbox: Held,
    pub ownership: Ownership<Version>,
    /// How many writes led to this.
    pub writes: u32,
}

/// What a node is working on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    Publish,
    TakeOver,
    Resume,
    /// A resume whose sandbox then fails to start.
    FailedResume,
    Change,
    Kill,
}

impl Job {
    pub fn goal(self) -> Goal {
        match self {
            Self::Publish => Goal::Publish,
            Self::TakeOver => Goal::TakeOver,
            _ => Goal::Claim,
        }
    }
}

#[derive(Debug)]
pub enum Progress {
    /// The step's remaining effects are to be performed.
    Performing(Step<Version>),
    /// The request is on its way to the repository.
    Sent(Request),
    /// The answer is on its way back.
    Answered(Answer<Version>),
}

#[derive(Debug)]
pub struct Node {
    /// The disk as it was last synced, and after each write since.
    disks: Vec<Disk>,
    pub ownership: Ownership<Version>,
    /// The one job that may call the repository.
    pub job: Option<(Job, Progress)>,
    /// The pause in the record that the job last read.
    pub read: Option<Pause>,
}

impl Node {
    pub fn new(sandbox: Held, ownership: Ownership<Version>) -> Self {
        let disks = vec![Disk { sandbox, ownership, writes: 0 }];
        Self { disks, ownership, job: None, read: None }
    }

    pub fn disk(&self) -> Disk {
        self.disks[self.disks.len() - 1]
    }

    pub fn pause(&self) -> Option<Pause> {
        match self.disk().sandbox {
            Held::Paused(pause) => Some(pause),
            _ => None,
        }
    }

    pub fn sandbox(&self) -> Sandbox {
        match self.disk().sandbox {
            Held::Nothing => Sandbox::Absent,
            Held::Running => Sandbox::Running,
            Held::Paused(pause) => Sandbox::Paused(pause.id),
        }
    }

    /// Whether a step is under way, so that no other may begin.
    pub fn is_in_step(&self) -> bool {
        matches!(self.job, Some((_, Progress::Performing(_))))
    }

    pub fn write(&mut self, change: impl FnOnce(&mut Disk)) {
        let mut disk = self.disk();
        change(&mut disk);
        self.disks.push(Disk { writes: disk.writes + 1, ..disk });
    }

    pub fn hold(&mut self, sandbox: Held) {
        self.write(|disk| disk.sandbox = sandbox);
    }

    pub fn sync(&mut self) {
        self.disks.drain(..self.disks.len() - 1);
    }

    /// Loses the last few writes, as a write-ahead log does: often all that were not synced.
    pub fn lose_writes(&mut self, random: &mut fastrand::Rng) {
        let kept = if random.bool() { 0 } else { random.usize(..self.disks.len()) };
        self.disks.truncate(kept + 1);
        self.sync();
    }

    /// Starts the server again. Gives the request that the old one had on its way.
    pub fn restart(&mut self) -> Option<Request> {
        self.ownership = self.disk().ownership;
        match self.job.take() {
            Some((_, Progress::Sent(request))) => Some(request),
            _ => None,
        }
    }
}
