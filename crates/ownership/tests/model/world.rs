//! One history: what happens next is drawn from a seed, and checked against what clients were told.

use fastrand::Rng;
use ortet_ownership::{Answer, Call, Effect, Goal, Next, Ownership, Stage, Step};

use crate::faults::{self, Removed};
use crate::node::{Held, Job, Node, Progress};
use crate::released::{LAST, STATES};
use crate::repository::{Pause, Repository, Request, Version};

const EVENTS: usize = 300;

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// An acknowledged pause, or a change to it, cannot be resumed on either node.
    Lost,
    /// A node ran, changed or killed a pause that had already been used up.
    RanTwice,
    /// A node called the repository before it used a pause that it had not even reserved.
    WaitedForRepository,
    /// The sandbox has ended, and a node or the repository still has a record of its ownership.
    LeftOver,
}

type Checked = Result<(), Violation>;

#[derive(Debug)]
struct World {
    random: Rng,
    removed: Option<Removed>,
    nodes: [Node; 2],
    repository: Repository,
    /// Requests that nobody waits for any more, and that may still arrive.
    late: Vec<Request>,
    /// The last pause that was acknowledged.
    pause: Pause,
    /// The node that resumed or killed that pause, and which of its writes says so.
    used: Option<(usize, u32)>,
    /// Whether the repository has confirmed any write of that pause.
    is_published: bool,
    /// Whether a record was created after its node had given up on it, so that nobody knows of it.
    has_stray_record: bool,
}

pub fn history(seed: u64, removed: Option<Removed>) -> Checked {
    let mut random = Rng::with_seed(seed);
    let state = if seed.is_multiple_of(4) { random.usize(..STATES.len()) } else { 0 };
    let (sandbox, ownership, record) = STATES[state];
    // Calm histories get far, and rough ones pile faults on each other.
    let (cuts, outages) = (random.u32(1..8), random.u32(1..25));
    let mut world = World {
        random,
        removed,
        nodes: [Node::new(sandbox, ownership), Node::new(Held::Nothing, Ownership::Local)],
        repository: Repository::new(record, removed),
        late: Vec::new(),
        pause: LAST,
        used: (sandbox == Held::Running).then_some((0, 0)),
        is_published: state != 0,
        has_stray_record: ownership == Ownership::Local && record.is_some(),
    };
    let mut node = 0;
    for _ in 0..world.random.usize(..EVENTS) {
        // One node often does much while the other stands still.
        node ^= usize::from(world.random.u8(..8) == 0);
        match world.random.u32(..200) {
            roll if roll < cuts => world.cut_power(node),
            roll if roll < cuts + outages => world.give_up(node)?,
            40..42 => world.late.extend(world.nodes[node].restart()),
            42..46 => world.deliver_late_request(),
            46 if world.random.u8(..8) == 0 => world.replace_repository(),
            47..70 => world.request(node)?,
            _ if world.nodes[node].job.is_none() => world.request(node)?,
            _ => world.advance(node)?,
        }
    }
    world.finish()
}

impl World {
    /// A client's request, or the node's own work in the background.
    fn request(&mut self, node: usize) -> Checked {
        let roll = self.random.u8(..40);
        let job = match (self.nodes[node].disk().sandbox, roll) {
            (Held::Running, 0..16) => {
                self.pause = Pause::new(self.pause.id.0 + 1);
                (self.used, self.is_published) = (None, false);
                self.nodes[node].hold(Held::Paused(self.pause));
                self.nodes[node].sync();
                return Ok(());
            }
            (Held::Nothing, 0..30) => Job::TakeOver,
            (Held::Paused(_), 0..7) => Job::Resume,
            (Held::Paused(_), 7..9) => Job::FailedResume,
            (Held::Paused(_), 9..12) => Job::Change,
            (Held::Paused(_), 12) if self.random.u8(..4) == 0 => Job::Kill,
            _ => Job::Publish,
        };
        self.begin(node, job)
    }

    fn step(&self, node: usize, job: Job, answer: Option<Answer<Version>>) -> Step<Version> {
        let node = &self.nodes[node];
        faults::step(self.removed, node.ownership, job.goal(), node.sandbox(), answer)
    }

    fn begin(&mut self, node: usize, job: Job) -> Checked {
        if self.nodes[node].is_in_step() {
            return Ok(());
        }
        let step = self.step(node, job, None);
        if step.next == Next::Done && step.effects.is_empty() {
            self.nodes[node].ownership = step.state;
            return self.complete(node, job);
        }
        let is_last_pause = self.nodes[node].pause() == Some(self.pause);
        if job.goal() == Goal::Claim && is_last_pause && !self.is_published {
            return Err(Violation::WaitedForRepository);
        }
        self.nodes[node].job.get_or_insert((job, Progress::Performing(step)));
        Ok(())
    }

    /// Performs one effect of the node's job, or carries one message.
    fn advance(&mut self, index: usize) -> Checked {
        let node = &mut self.nodes[index];
        let Some((job, progress)) = node.job.take() else { return Ok(()) };
        let progress = match progress {
            Progress::Performing(mut step) if !step.effects.is_empty() => {
                match (step.effects.remove(0), node.read) {
                    (Effect::Sync, _) => node.sync(),
                    (Effect::TryStore(_), _) if self.random.bool() => {}
                    (Effect::Store(state) | Effect::TryStore(state), _) => {
                        node.write(|disk| disk.ownership = state);
                    }
                    (Effect::Adopt(state), read) => {
                        let pause = Held::Paused(read.expect("a takeover has read a pause"));
                        node.write(|disk| (disk.ownership, disk.sandbox) = (state, pause));
                        node.ownership = state;
                    }
                }
                Progress::Performing(step)
            }
            Progress::Performing(Step { state, next, .. }) => {
                node.ownership = state;
                match next {
                    Next::Done => return self.complete(index, job),
                    Next::Taken => {
                        node.hold(Held::Nothing);
                        return Ok(());
                    }
                    Next::Call(call) => {
                        let pause = if let Call::Take(_) = call { node.read } else { node.pause() };
                        Progress::Sent(Request { node: index, call, pause })
                    }
                }
            }
            Progress::Sent(request) => {
                node.read = self.repository.record.map(|record| record.pause);
                let answer = self.repository.serve(request);
                if let Answer::Written(_, offer) = answer {
                    node.read = request.pause;
                    self.is_published |= offer.pause == self.pause.id;
                }
                Progress::Answered(answer)
            }
            Progress::Answered(answer) => Progress::Performing(self.step(index, job, Some(answer))),
        };
        self.nodes[index].job = Some((job, progress));
        Ok(())
    }

    /// Does what a claim was made for.
    fn complete(&mut self, index: usize, job: Job) -> Checked {
        let node = &mut self.nodes[index];
        let (Goal::Claim, Some(pause)) = (job.goal(), node.pause()) else { return Ok(()) };
        if self.used.is_some() || pause.id != self.pause.id {
            return Err(Violation::RanTwice);
        } else if pause != self.pause {
            return Err(Violation::Lost);
        }
        match job {
            Job::Resume | Job::Kill => {
                node.hold(if job == Job::Resume { Held::Running } else { Held::Nothing });
                self.used = Some((index, node.disk().writes));
            }
            Job::Change => {
                self.pause.settings += 1;
                node.hold(Held::Paused(self.pause));
                node.sync();
            }
            _ => {}
        }
        Ok(())
    }

    /// The job's next effect fails, or its request or its answer is lost or late.
    fn give_up(&mut self, node: usize) -> Checked {
        match self.nodes[node].job.take() {
            Some((job, Progress::Sent(request))) => {
                self.late.push(request);
                if self.removed == Some(Removed::WaitForAnswer) {
                    return self.complete(node, job);
                }
            }
            // With no effect left, there is nothing that could fail.
            Some((job, Progress::Performing(step))) if step.effects.is_empty() => {
                self.nodes[node].job = Some((job, Progress::Performing(step)));
            }
            _ => {}
        }
        Ok(())
    }

    fn deliver_late_request(&mut self) {
        if !self.late.is_empty() {
            let request = self.late.swap_remove(self.random.usize(..self.late.len()));
            let answer = self.repository.serve(request);
            self.has_stray_record |= matches!(answer, Answer::Written(Stage::Reserved, _));
        }
    }

    fn cut_power(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.lose_writes(&mut self.random);
        self.late.extend(node.restart());
        // A resume or a kill that is lost is undone, and the pause must be there again.
        self.used.take_if(|&mut (user, write)| user == index && write > node.disk().writes);
        if node.disk().sandbox == Held::Running {
            node.hold(Held::Nothing);
        }
    }

    /// An operator stops the nodes, and starts them on a new repository. No protocol could keep its
    /// promises if the old one had the only copy of the pause, or the only word of a takeover.
    fn replace_repository(&mut self) {
        let copies: Vec<_> = self.nodes.iter().filter_map(Node::pause).collect();
        if copies[..] == *self.used.is_none().then_some(self.pause).as_slice() {
            for node in &mut self.nodes {
                node.sync();
                node.restart();
            }
            self.late.clear();
            self.repository.replace();
        }
    }

    /// Does a job with no fault, after the one that is under way.
    fn run(&mut self, node: usize, job: Job) -> Checked {
        for job in [Some(job), None] {
            while self.nodes[node].job.is_some() {
                self.advance(node)?;
            }
            job.map_or(Ok(()), |job| self.begin(node, job))?;
        }
        Ok(())
    }

    /// The faults end. Either node must now be able to resume the pause, and then not the other.
    fn finish(&mut self) -> Checked {
        let first = self.random.usize(..2);
        for node in [0, 1, 0, 1] {
            self.run(node, Job::Publish)?;
        }
        for node in [first, 1 - first] {
            self.run(node, Job::TakeOver)?;
            self.run(node, Job::Resume)?;
            if self.used.is_none() {
                return Err(Violation::Lost);
            }
        }
        for node in [0, 1] {
            self.run(node, Job::Publish)?;
        }
        let is_clean = self.nodes.iter().all(|node| node.ownership == Ownership::Local)
            && (self.repository.record.is_none() || self.has_stray_record);
        if is_clean { Ok(()) } else { Err(Violation::LeftOver) }
    }
}
