//! Turns the relay's running totals into entries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use ortet_history::{Connection, Entry, Recorder, What};
use ortet_net::{Attempt, ConnectionLog, LogEntry, Outcome, Protocol};

/// Further attempts join an entry for this long, unless a command starts meanwhile.
const JOINED_FOR: Duration = Duration::from_secs(60);

/// Attempts, bytes sent and bytes received.
type Totals = [u64; 3];

#[derive(Default)]
pub(super) struct Connections {
    log: Option<Arc<ConnectionLog>>,
    latest: HashMap<Attempt, Latest>,
}

/// The last entry about one kind of attempt.
struct Latest {
    entry: Entry,
    /// The relay begins its count again if it has dropped the attempt, which this then shows.
    counted_since: SystemTime,
    before_entry: Totals,
    recorded: Totals,
    commands_started: u64,
}

fn time(time: SystemTime) -> Timestamp {
    time.try_into().unwrap_or_default()
}

impl Connections {
    /// A sandbox's new log continues its last one, so the totals go on.
    pub(super) fn follow(&mut self, log: Option<Arc<ConnectionLog>>) {
        self.log = log;
    }

    pub(super) fn collect(&mut self, recorder: &Recorder) {
        let Some(log) = &self.log else { return };
        let (mut known, mut changed) = (std::mem::take(&mut self.latest), Vec::new());
        for now in log.entries() {
            let totals = [now.count, now.sent, now.received];
            let known = known.remove(&now.attempt).filter(|it| it.counted_since == now.first);
            let latest = match known {
                Some(known) if known.recorded == totals => known,
                known => {
                    let latest = advanced(known, &now, totals, recorder.commands_started());
                    changed.push(latest.entry.clone());
                    latest
                }
            };
            self.latest.insert(now.attempt, latest);
        }
        recorder.add(changed);
    }
}

fn advanced(
    known: Option<Latest>,
    now: &LogEntry,
    totals: Totals,
    commands_started: u64,
) -> Latest {
    let last = time(now.last);
    let goes_on = |known: &Latest| {
        let is_recent = known.entry.time.checked_add(JOINED_FOR).is_ok_and(|end| last < end);
        known.recorded[0] == now.count || is_recent && known.commands_started == commands_started
    };
    let new = |time| Entry::at(time, What::Connection(Connection::default()));
    let (entry, before_entry, commands_started) = match known {
        Some(known) if goes_on(&known) => (known.entry, known.before_entry, known.commands_started),
        Some(known) => (new(last), known.recorded, commands_started),
        None => (new(time(now.first)), Totals::default(), commands_started),
    };
    let added = std::array::from_fn(|index| totals[index].saturating_sub(before_entry[index]));
    let what = What::Connection(connection(&now.attempt, added));
    let entry = Entry { ended_at: Some(last), revised_at: Timestamp::now(), what, ..entry };
    Latest { entry, counted_since: now.first, before_entry, recorded: totals, commands_started }
}

fn connection(attempt: &Attempt, [count, sent_bytes, received_bytes]: Totals) -> Connection {
    let protocol = match attempt.protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Ping => "ping",
        Protocol::Dns => "dns",
        Protocol::Other => "other",
    };
    let (outcome, reason) = match &attempt.outcome {
        Outcome::Allowed => ("allowed", None),
        Outcome::Refused(why) => ("refused", Some((*why).into())),
        Outcome::Failed(why) => ("failed", Some(why.clone())),
    };
    Connection {
        protocol: protocol.into(),
        address: attempt.to.ip().to_string(),
        port: attempt.to.port(),
        name: attempt.name.clone(),
        outcome: outcome.into(),
        reason,
        count,
        sent_bytes,
        received_bytes,
    }
}
