//! Puts together the history of one sandbox, from its own log and those that it continues.
//!
//! ```text
//!  parent   a ── b ── c ── d                  the child's history:
//!                └ fork
//!  child           e ── f ── g ── rollback ── h      a b e (f g) rollback h
//!                  └ snapshot ◄──────┘                      └ undone
//! ```

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use crate::{Command, Content, Entry, Point, Share, What};

/// No walk through the logs takes more steps, whatever clocks have done to their times.
const MAX_STEPS: usize = 1_000_000;
const TICK: SignedDuration = SignedDuration::from_nanos(1);

/// For each sandbox that a history draws on, the time up to which it does.
pub type Reach = BTreeMap<String, Timestamp>;

/// An entry in a history.
#[derive(Debug)]
pub struct Shown {
    /// Unique among all sandboxes.
    pub id: String,
    /// Where it happened.
    pub sandbox: String,
    /// The id of the event of the rollback that took it back.
    pub undone_by: Option<String>,
    /// It is never a [`What::Exit`] or a [`What::Rollback`].
    pub entry: Entry,
}

struct Loaded {
    begins_at: Option<Point>,
    /// Oldest first, like the entries.
    rollbacks: Vec<(Timestamp, Point)>,
    entries: Vec<Entry>,
}

/// Give it each log that it [wants](Self::wanted), and then take its entries.
pub struct Timeline {
    end: Point,
    logs: HashMap<String, Loaded>,
    reach: Reach,
    due: Vec<Point>,
}

impl Timeline {
    /// The history up to `end`.
    pub fn up_to(end: Point) -> Self {
        Self { due: vec![end.clone()], end, logs: HashMap::new(), reach: Reach::new() }
    }

    /// The next log that it needs.
    pub fn wanted(&mut self) -> Option<Point> {
        while let Some(point) = self.due.last() {
            let Some(log) = self.logs.get(&point.sandbox) else { return Some(point.clone()) };
            let Point { sandbox, until } = self.due.pop()?;
            if self.reach.get(&sandbox).is_none_or(|reached| *reached < until) {
                let targets = log.rollbacks.iter().filter(|it| it.0 <= until).map(|it| &it.1);
                let others = targets.chain(&log.begins_at).filter(|it| it.sandbox != sandbox);
                self.due.extend(others.cloned());
                self.reach.insert(sandbox, until);
            }
        }
        None
    }

    /// Takes a sandbox's log.
    pub fn add(&mut self, sandbox: String, mut content: Content) {
        let begins_at = content.summary.take().and_then(|summary| summary.begins_at);
        let entries = content.into_entries();
        let rollbacks = entries.iter().filter_map(|entry| match &entry.what {
            What::Rollback(to) => Some((entry.time, to.clone())),
            _ => None,
        });
        self.logs.insert(sandbox, Loaded { begins_at, rollbacks: rollbacks.collect(), entries });
    }

    /// Takes the reason why a log cannot be had.
    pub fn lack(&mut self, Point { sandbox, until }: Point, reason: &str) {
        let mut content = Content::default();
        let gap = Entry::gap(until, Share::Events, None, reason);
        content.add(Entry { id: "missing".into(), ..gap });
        self.add(sandbox, content);
    }

    /// Whose history it is.
    pub fn sandbox(&self) -> &str {
        &self.end.sandbox
    }

    /// What it draws on.
    pub fn reach(&self) -> &Reach {
        &self.reach
    }

    /// The spans of each log that the state at the end comes from.
    fn lasting_spans(&self) -> HashMap<String, Vec<(Timestamp, Timestamp)>> {
        let (mut spans, mut next) = (HashMap::<_, Vec<_>>::new(), Some(self.end.clone()));
        for _ in 0..MAX_STEPS {
            let Some(Point { sandbox, until }) = next.take() else { break };
            let Some(log) = self.logs.get(&sandbox) else { break };
            let earlier = &log.rollbacks[..log.rollbacks.partition_point(|it| it.0 <= until)];
            let since = earlier.last().map_or(Timestamp::MIN, |(time, _)| *time);
            next = match earlier.last() {
                Some((_, to)) => {
                    let before = since.checked_sub(TICK).unwrap_or(Timestamp::MIN);
                    Some(Point { sandbox: to.sandbox.clone(), until: to.until.min(before) })
                }
                None => log.begins_at.clone(),
            };
            spans.entry(sandbox).or_default().push((since, until));
        }
        spans
    }

    /// The entries, oldest first.
    pub fn entries(mut self) -> Vec<Shown> {
        let lasting = self.lasting_spans();
        let (mut all, mut rollbacks) = (Vec::new(), Vec::new());
        for (sandbox, until) in &self.reach {
            let Some(log) = self.logs.remove(sandbox) else { continue };
            for (time, to) in log.rollbacks.into_iter().filter(|it| it.0 <= *until) {
                let id = format!("{sandbox}-{}", Entry::event_id(time, "rolled_back"));
                rollbacks.push((time, to, id));
            }
            for mut entry in log.entries.into_iter().filter(|entry| entry.time <= *until) {
                if let What::Command(command) = &mut entry.what
                    && *until < Timestamp::MAX
                    && entry.ended_at.is_none_or(|end| end > *until)
                {
                    // It went on in both sandboxes, and the log has only what it did in the other.
                    let (exit_code, error, stdout, stderr, is_followed) = Default::default();
                    let own = std::mem::take(&mut **command);
                    **command = Command { exit_code, error, stdout, stderr, is_followed, ..own };
                    entry.ended_at = None;
                }
                let id = format!("{sandbox}-{}", entry.id);
                all.push(Shown { id, sandbox: sandbox.clone(), undone_by: None, entry });
            }
        }
        all.sort_unstable_by(|a, b| (a.entry.time, &a.id).cmp(&(b.entry.time, &b.id)));
        rollbacks.sort_by_key(|(time, ..)| *time);
        for Shown { sandbox, entry, undone_by, .. } in &mut all {
            let mut spans = lasting.get(sandbox).into_iter().flatten();
            // An event has happened, whatever became of the state.
            if !matches!(entry.what, What::Event(_))
                && !spans.any(|(since, until)| (*since..=*until).contains(&entry.time))
            {
                let later = &rollbacks[rollbacks.partition_point(|it| it.0 <= entry.time)..];
                let undoes = |to: &Point| to.until < entry.time;
                let rollback = later.iter().find(|(_, to, _)| undoes(to)).or(later.last());
                *undone_by = rollback.map(|(.., id)| id.clone());
            }
        }
        join_parts(all)
    }
}

/// Gives commands the exits that were seen apart from them, and leaves out each program that is
/// only a command's own start.
fn join_parts(entries: Vec<Shown>) -> Vec<Shown> {
    let mut joined = Vec::<Shown>::with_capacity(entries.len());
    let (mut unfinished, mut starts) = (HashMap::new(), HashSet::new());
    for shown in entries {
        match &shown.entry.what {
            What::Command(command) => {
                starts.insert((command.pid, command.argv.first().cloned()));
                let key = (command.pid, command.service.clone());
                match shown.entry.ended_at {
                    None => unfinished.insert(key, joined.len()),
                    Some(_) => unfinished.remove(&key),
                };
            }
            What::Program(it) if starts.remove(&(it.pid, it.argv.first().cloned())) => continue,
            What::Exit(exit) => {
                if shown.undone_by.is_none()
                    && let Some(index) = unfinished.remove(&(Some(exit.pid), exit.service.clone()))
                    && let Entry { what: What::Command(command), ended_at, .. } =
                        &mut joined[index].entry
                {
                    (command.exit_code, *ended_at) = (Some(exit.code), Some(shown.entry.time));
                }
                continue;
            }
            What::Rollback(_) => continue,
            _ => {}
        }
        joined.push(shown);
    }
    joined
}
