//! All that one log says.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use crate::{Entry, Line, Share, Summary, What};

/// Begins the id of the one gap that stands for all that a share has lost.
const DROPPED: &str = "dropped-";

/// The latest revision of each line of a log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    /// The sandbox.
    pub summary: Option<Summary>,
    entries: HashMap<String, Entry>,
}

/// Adds a line. Its line break comes first, so that a write that was cut short spoils no other.
pub(crate) fn push_line(bytes: &mut Vec<u8>, line: &Line<&Summary, &Entry>) {
    bytes.push(b'\n');
    serde_json::to_writer(bytes, line).expect("lines hold only strings, numbers and such maps");
}

fn size(entry: &Entry) -> usize {
    let mut bytes = Vec::new();
    push_line(&mut bytes, &Line::Entry(entry));
    bytes.len()
}

fn dropped_id(share: Share) -> String {
    format!("{DROPPED}{share:?}").to_lowercase()
}

impl Content {
    /// Reads a log, or several in a row.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut content = Self::default();
        let lines = bytes.split(|byte| *byte == b'\n');
        for line in lines.flat_map(serde_json::from_slice::<Line>) {
            match line {
                Line::Summary(summary) => content.describe(*summary),
                Line::Entry(entry) => content.add(*entry),
            }
        }
        // Another copy of the log may still have had them.
        let gaps = content.entries.values().filter(|entry| entry.id.starts_with(DROPPED));
        for gap in Vec::from_iter(gaps.cloned()) {
            let span = gap.time..=gap.ended_at.unwrap_or(gap.time);
            content.entries.retain(|id, entry| {
                let was_dropped = span.contains(&entry.time) && entry.revised_at <= gap.revised_at;
                *id == gap.id || entry.share() != gap.share() || !was_dropped
            });
        }
        content
    }

    /// Takes a summary, unless it has a later one. Only a sandbox's first node knows where it began.
    pub fn describe(&mut self, summary: Summary) {
        let mut both = [self.summary.take(), Some(summary)];
        both.sort_by_key(|it| it.as_ref().map(|it| (it.moves, it.written_at)));
        if let [earlier, Some(mut later)] = both {
            later.begins_at = later.begins_at.or(earlier.and_then(|it| it.begins_at));
            self.summary = Some(later);
        }
    }

    /// Takes an entry, unless it has a later revision of it.
    pub fn add(&mut self, entry: Entry) {
        if self.entries.get(&entry.id).is_none_or(|known| known.revised_at <= entry.revised_at) {
            self.entries.insert(entry.id.clone(), entry);
        }
    }

    /// Whether it has this revision of the entry, or a later one, or has dropped it.
    pub fn has(&self, entry: &Entry) -> bool {
        let covers = |gap: &Entry| {
            (gap.time..=gap.ended_at.unwrap_or(gap.time)).contains(&entry.time)
                && entry.revised_at <= gap.revised_at
        };
        self.entries.get(&entry.id).is_some_and(|known| known.revised_at >= entry.revised_at)
            || self.entries.get(&dropped_id(entry.share())).is_some_and(covers)
    }

    /// What it has and `other` lacks.
    pub fn beyond(mut self, other: &Self) -> Self {
        self.entries.retain(|_, entry| !other.has(entry));
        let mut merged = Self { summary: other.summary.clone(), ..Self::default() };
        self.summary.take().into_iter().for_each(|summary| merged.describe(summary));
        Self { summary: merged.summary.filter(|it| other.summary.as_ref() != Some(it)), ..self }
    }

    /// Whether it has no line.
    pub fn is_empty(&self) -> bool {
        self.summary.is_none() && self.entries.is_empty()
    }

    /// The entries, oldest first.
    pub fn into_entries(self) -> Vec<Entry> {
        let mut entries = Vec::from_iter(self.entries.into_values());
        entries.sort_unstable_by(|a, b| (a.time, &a.id).cmp(&(b.time, &b.id)));
        entries
    }

    /// As a log.
    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.summary.iter().for_each(|summary| push_line(&mut bytes, &Line::Summary(summary)));
        self.into_entries().iter().for_each(|entry| push_line(&mut bytes, &Line::Entry(entry)));
        bytes
    }

    /// Drops entries until the rest take about `bytes`. Each share keeps its first entries and its
    /// last ones, and a share that needs less than its part leaves more for the others.
    pub fn shrunk(mut self, mut bytes: usize) -> Self {
        let mut kept = Self { summary: self.summary.take(), ..Self::default() };
        let mut shares = BTreeMap::<Share, Vec<(Entry, usize)>>::new();
        for entry in self.into_entries() {
            if entry.id.starts_with(DROPPED) {
                kept.add(entry);
            } else {
                let size = size(&entry);
                shares.entry(entry.share()).or_default().push((entry, size));
            }
        }
        let total = |entries: &[(Entry, usize)]| entries.iter().map(|it| it.1).sum::<usize>();
        let mut shares = Vec::from_iter(shares);
        shares.sort_by_cached_key(|(_, entries)| std::cmp::Reverse(total(entries)));
        while let Some((share, mut entries)) = shares.pop() {
            let part = bytes / (shares.len() + 1);
            if total(&entries) > part {
                kept.drop_middle(share, &mut entries, part);
            }
            bytes = bytes.saturating_sub(total(&entries));
            entries.into_iter().for_each(|(entry, _)| kept.add(entry));
        }
        kept
    }

    /// Takes entries out of `entries` until they fit in `bytes`, and widens the share's gap.
    fn drop_middle(&mut self, share: Share, entries: &mut Vec<(Entry, usize)>, bytes: usize) {
        let id = dropped_id(share);
        let earlier = self.entries.get(&id);
        let fitting = |sizes: &mut dyn Iterator<Item = &(Entry, usize)>, mut left: usize| {
            sizes.map_while(|it| left.checked_sub(it.1).inspect(|rest| left = *rest)).count()
        };
        let before_gap =
            entries.partition_point(|it| earlier.is_none_or(|gap| it.0.time < gap.time));
        let head = fitting(&mut entries[..before_gap].iter(), bytes / 4);
        let tail = fitting(&mut entries[head..].iter().rev(), bytes - bytes / 4);
        let dropped = Vec::from_iter(entries.drain(head..entries.len() - tail).map(|it| it.0));
        let all = || dropped.iter().chain(earlier);
        let count = all().map(|entry| match &entry.what {
            What::Gap(gap) => gap.entries.unwrap_or(0),
            _ => 1,
        });
        let Some(first) = all().map(|entry| entry.time).min() else { return };
        let last = dropped.iter().map(|entry| entry.time).max();
        let reason = "the sandbox's history reached its size limit";
        let gap = Entry {
            id,
            ended_at: last.max(earlier.and_then(|gap| gap.ended_at)),
            revised_at: Timestamp::now(),
            ..Entry::gap(first, share, Some(count.fold(0, u64::saturating_add)), reason)
        };
        self.entries.insert(gap.id.clone(), gap);
    }
}
