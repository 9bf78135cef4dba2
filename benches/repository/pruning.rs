//! Requests to a node that is pruning 2 million events, beside a node that has none.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::compare::{Comparison, Scale, node_with_template, sides};
use crate::harness::Stop;

const EVENTS_EACH: u32 = 10;
const LONGEST_TIME: Duration = Duration::from_secs(60);
/// A request that waited for pruning would take most of the time that pruning takes in one piece.
const LONGEST_SHARE: f64 = 0.1;
/// What a node logs when it has finished pruning.
const DONE: &str = "pruned old events and receipts";

pub async fn run(scale: Scale) {
    let (sandboxes, least_rounds) = scale.pick((200_000, 21), (10_000, 1));
    let mut nodes = [node_with_template("").await, node_with_template("").await];
    for node in &mut nodes {
        node.stop(Stop::LeaveSandboxes).await;
        node.log_filter = Some("warn,ortet=info,ortet_node::node=debug");
    }
    let (path, copy) = (nodes[1].data_dir().join("node.db"), nodes[1].path("copy.db"));
    forge_events(&path, sandboxes);
    let events_at_first = count_events(&path);
    std::fs::copy(&path, &copy).unwrap();
    let in_one_piece = prune_in_one_piece(&copy).as_secs_f64() * 1000.0;
    std::fs::remove_file(copy).unwrap();
    rustix::fs::syncfs(std::fs::File::open(&path).unwrap()).unwrap();
    // A node begins to prune as it starts.
    for node in &mut nodes {
        node.serve().await;
    }

    let is_done = || std::fs::read_to_string(nodes[1].log_path()).unwrap().contains(DONE);
    let (began, mut rounds, mut comparison) = (Instant::now(), 0, Comparison::default());
    while began.elapsed() < LONGEST_TIME && !is_done() {
        for side in sides(rounds) {
            comparison.time_local_work(side, &nodes[side]).await;
        }
        rounds += 1;
    }
    let time = began.elapsed();
    nodes[1].stop(Stop::LeaveSandboxes).await;
    let pruned = events_at_first - count_events(&path);
    println!(
        "{pruned} of {events_at_first} events were pruned in {time:.0?}, during {rounds} rounds"
    );
    assert!(rounds >= least_rounds && pruned > 0, "the node did not prune while it was measured");
    let holds = comparison.report(["with no old events", "while pruning"]);
    let [usual, longest] = [0, 1].map(|side| comparison.largest(side));
    let share = longest / in_one_piece;
    println!(
        "the longest request: {usual:.0} ms with no old events, {longest:.0} ms while pruning: \
         {share:.3} of the {in_one_piece:.0} ms of pruning in one piece (target: {LONGEST_SHARE})"
    );
    scale.judge(holds && share <= LONGEST_SHARE);
}

/// Counts those of [`forge_events`].
fn count_events(path: &Path) -> u32 {
    let query = "SELECT count(*) FROM events WHERE team = 'forged'";
    Connection::open(path).unwrap().query_row(query, [], |row| row.get(0)).unwrap()
}

/// Adds the events of sandboxes that have ended, every second one of them long ago.
fn forge_events(path: &Path, sandboxes: u32) {
    let forge = format!(
        r#"BEGIN;
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {sandboxes})
        INSERT INTO ended SELECT lower(hex(randomblob(10))), n % 2 * unixepoch() FROM numbers;
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {EVENTS_EACH})
        INSERT INTO events SELECT sandbox, 'forged',
            '{{"time":"2020-01-01T00:00:00Z","kind":"forked","blame":"client","detail":""}}'
            FROM ended CROSS JOIN numbers;
        COMMIT;"#
    );
    Connection::open(path).unwrap().execute_batch(&forge).unwrap();
}

/// How long the same pruning takes as one transaction, which all requests would wait for.
fn prune_in_one_piece(path: &Path) -> Duration {
    let (database, began) = (Connection::open(path).unwrap(), Instant::now());
    let prune = "BEGIN;
        DELETE FROM events WHERE sandbox IN (SELECT sandbox FROM ended WHERE time = 0);
        DELETE FROM ended WHERE time = 0;
        DELETE FROM events WHERE rowid IN (
            SELECT id FROM (
                SELECT rowid AS id, row_number()
                    OVER (PARTITION BY sandbox, body ->> 'blame' ORDER BY rowid DESC) AS newer
                FROM events)
            WHERE newer > 1000);
        COMMIT;";
    database.execute_batch(prune).unwrap();
    began.elapsed()
}
