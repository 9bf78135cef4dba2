//! Keeps collectors away from the layers that this node uses.
//!
//! A node's pins are split into pages, so that pinning a layer rewrites one small object however
//! many layers the node holds. A pin stays on its page until it is removed: a collector reads the
//! pages one after another, and would miss a pin that moved between two of them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{REQUESTS_AT_ONCE, Repository, now};
use crate::bucket::If;
use crate::pointer::FORMAT;
use crate::{Digest, Result, parallel};

const NODES: &str = "nodes";
const PINS_PER_PAGE: usize = 128;
/// How often all pages are written although no pin has changed. That is a sign of life, and mends
/// a page that a late request has set back.
const RENEWAL_SECONDS: u64 = 3600;
/// How many changes a refresh writes before it lets a waiting publish or read go first.
const CHANGES_PER_TURN: usize = 256;

#[derive(Serialize, Deserialize)]
struct Page {
    version: u32,
    written_at: u64,
    digests: BTreeSet<Digest>,
    /// Whose page it is. Absent from a node's first page, which is named after the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    /// On the first page: how many pages follow it.
    #[serde(default)]
    further_pages: usize,
}

#[derive(Default)]
pub(super) struct Pins {
    /// Never held across a request.
    table: Mutex<Table>,
    /// Held by the one thread that writes pages. It writes for all who are waiting.
    writer: Mutex<()>,
}

#[derive(Default)]
struct Table {
    /// Empty until the pages that the node's last server left have been read.
    pages: Vec<BTreeSet<Digest>>,
    page_of: HashMap<Digest, usize>,
    pages_with_room: BTreeSet<usize>,
    /// The pages that may differ from the repository's.
    unwritten: BTreeSet<usize>,
    /// The pins that the repository surely holds.
    stored: HashSet<Digest>,
    /// Of those, the ones whose blob has been seen to exist since it was pinned.
    confirmed: HashSet<Digest>,
    /// Pins that a publish or a read is waiting for.
    urgent: HashSet<Digest>,
    /// Pins that a refresh has yet to add or remove.
    backlog: Vec<Digest>,
    written_at: u64,
    /// When all pages were last due to be written.
    renewed_at: u64,
    /// The node is stopping, and its pins are final.
    left: bool,
}

impl Table {
    fn add(&mut self, digest: Digest) {
        if self.page_of.contains_key(&digest) {
            return;
        }
        let page = self.pages_with_room.pop_first().unwrap_or_else(|| {
            self.pages.push(BTreeSet::new());
            self.unwritten.insert(0);
            self.pages.len() - 1
        });
        self.pages[page].insert(digest);
        if self.pages[page].len() < PINS_PER_PAGE {
            self.pages_with_room.insert(page);
        }
        self.page_of.insert(digest, page);
        self.unwritten.insert(page);
    }

    fn remove(&mut self, digest: Digest) {
        let Some(page) = self.page_of.remove(&digest) else { return };
        self.pages[page].remove(&digest);
        if self.pages[page].len() < PINS_PER_PAGE {
            self.pages_with_room.insert(page);
        }
        self.stored.remove(&digest);
        self.confirmed.remove(&digest);
        self.unwritten.insert(page);
    }

    fn age(&self) -> u64 {
        now().saturating_sub(self.written_at)
    }
}

impl Repository {
    /// Brings this node's pins in line with the layers that it needs.
    pub(super) fn update_pins(&self) -> Result<()> {
        self.pins.table.lock().backlog.extend(self.layers.ledger.take_changes());
        loop {
            let writer = self.wait_for_turn(&self.pins.writer, "pin layers")?;
            self.write_pins(CHANGES_PER_TURN)?;
            MutexGuard::unlock_fair(writer);
            if self.pins.table.lock().backlog.is_empty() {
                return Ok(());
            }
        }
    }

    /// Returns once the repository holds pins on these blobs, each of which must have a
    /// [`Need`](crate::ledger::Need).
    pub(super) fn pin(&self, digests: &BTreeSet<Digest>) -> Result<()> {
        let is_done = || {
            let mut table = self.pins.table.lock();
            let missing: Vec<_> = digests.iter().filter(|it| !table.stored.contains(it)).collect();
            table.urgent.extend(missing.iter().copied());
            missing.is_empty() && (digests.is_empty() || self.are_in_force(&table))
        };
        while !is_done() {
            let _writer = self.wait_for_turn(&self.pins.writer, "pin layers")?;
            if !is_done() {
                self.write_pins(0)?;
            }
        }
        Ok(())
    }

    /// Collectors ignore the pins of a node that has been silent for too long.
    fn are_in_force(&self, table: &Table) -> bool {
        !table.left && table.age() < self.config.node_timeout_hours * 3600 / 2
    }

    /// Whether the blob is known to exist, and has been pinned ever since.
    pub(super) fn is_confirmed(&self, digest: Digest) -> bool {
        let table = self.pins.table.lock();
        self.are_in_force(&table) && table.confirmed.contains(&digest)
    }

    /// Notes that these blobs were seen to exist after they were pinned.
    pub(super) fn confirm(&self, digests: impl IntoIterator<Item = Digest>) {
        self.pins.table.lock().confirmed.extend(digests);
    }

    /// Writes the urgent pins, and up to `backlog_limit` other changes. The caller holds `writer`.
    fn write_pins(&self, backlog_limit: usize) -> Result<()> {
        if self.pins.table.lock().left {
            return Err(self.error("pin layers", io::Error::other("the node is stopping")));
        }
        self.load_pins()?;
        let mut table = self.pins.table.lock();
        let kept = table.backlog.len().saturating_sub(backlog_limit);
        let backlog = table.backlog.split_off(kept);
        for digest in backlog.into_iter().chain(std::mem::take(&mut table.urgent)) {
            match self.layers.ledger.is_needed(digest) {
                true => table.add(digest),
                false => table.remove(digest),
            }
        }
        if !self.are_in_force(&table) {
            table.confirmed.clear();
        }
        if now().saturating_sub(table.renewed_at) >= RENEWAL_SECONDS {
            (table.unwritten, table.renewed_at) = ((0..table.pages.len()).collect(), now());
        }
        let page = |&number: &usize| {
            let page = Page {
                version: FORMAT,
                written_at: now(),
                digests: table.pages[number].clone(),
                node: (number > 0).then(|| self.node.clone()),
                further_pages: if number == 0 { table.pages.len() - 1 } else { 0 },
            };
            (number, page)
        };
        let due: Vec<_> = table.unwritten.iter().map(page).collect();
        drop(table);
        if due.is_empty() {
            return Ok(());
        }

        self.check_still_there()?;
        let write = |(number, page): &(usize, Page)| {
            self.write(&self.page_key(*number), page, If::Always)?;
            let mut table = self.pins.table.lock();
            table.unwritten.remove(number);
            table.stored.extend(&page.digests);
            table.written_at = page.written_at;
            Ok(())
        };
        // The first page counts the others before they exist, so that a later server finds them all.
        let (first, further) = due.split_at(usize::from(due[0].0 == 0));
        first.iter().try_for_each(write)?;
        parallel::try_map(further, REQUESTS_AT_ONCE, write).map(drop)
    }

    /// Takes over the pages of the node's last server, at the first call. The caller holds `writer`.
    fn load_pins(&self) -> Result<()> {
        if !self.pins.table.lock().pages.is_empty() {
            return Ok(());
        }
        self.id()?;
        self.withdraw_old_announcement()?;
        let read = |&number: &usize| match self.read::<Page>(&self.page_key(number)) {
            // It is written anew from what the node needs.
            Err(error) if error.fault() == crate::Fault::Damaged => Ok(None),
            read => read.map(|found| found.map(|(page, _)| page)),
        };
        let first = read(&0)?;
        let further: Vec<_> = (1..=first.as_ref().map_or(0, |page| page.further_pages)).collect();
        let further = parallel::try_map(&further, REQUESTS_AT_ONCE, read)?;
        self.check_still_there()?;

        let mut table = self.pins.table.lock();
        for (number, page) in [first].into_iter().chain(further).enumerate() {
            if page.is_none() {
                table.unwritten.insert(number);
            }
            let (mut digests, written_at) =
                page.map(|page| (page.digests, page.written_at)).unwrap_or_default();
            // A crash can leave a pin on its old page and on its new one.
            let count = digests.len();
            digests.retain(|digest| !table.page_of.contains_key(digest));
            if digests.len() < count {
                table.unwritten.insert(number);
            }
            if digests.len() < PINS_PER_PAGE {
                table.pages_with_room.insert(number);
            }
            table.page_of.extend(digests.iter().map(|&digest| (digest, number)));
            table.stored.extend(&digests);
            table.backlog.extend(digests.iter().filter(|&&it| !self.layers.ledger.is_needed(it)));
            table.written_at = table.written_at.max(written_at);
            table.pages.push(digests);
        }
        table.renewed_at = table.written_at;
        Ok(())
    }

    /// Removes all of this node's pins, and refuses new ones.
    pub(super) fn remove_pins(&self) -> Result<()> {
        let _writer = self.wait_for_turn(&self.pins.writer, "remove pins")?;
        self.load_pins()?;
        let mut table = self.pins.table.lock();
        table.left = true;
        let further: Vec<_> = (1..table.pages.len()).collect();
        drop(table);
        let remove = |&number: &usize| self.remove(&self.page_key(number));
        parallel::try_map(&further, REQUESTS_AT_ONCE, remove)?;
        remove(&0)
    }

    fn page_key(&self, number: usize) -> String {
        match number {
            0 => format!("{NODES}/{}", self.node),
            _ => format!("{NODES}/{}.page-{number}", self.node),
        }
    }

    /// The pins of all nodes that have written any of their pages within `node_timeout_hours`.
    pub(super) fn pinned(&self) -> Result<HashSet<Digest>> {
        let mut nodes: HashMap<_, (u64, Vec<_>)> = HashMap::new();
        for (name, page, _) in self.read_all::<Page>(NODES)? {
            let (written_at, digests) = nodes.entry(page.node.unwrap_or(name)).or_default();
            *written_at = page.written_at.max(*written_at);
            digests.extend(page.digests);
        }
        let oldest = now().saturating_sub(self.config.node_timeout_hours * 3600);
        let alive = nodes.into_values().filter(|(written_at, _)| *written_at > oldest);
        Ok(alive.flat_map(|(_, digests)| digests).collect())
    }
}
