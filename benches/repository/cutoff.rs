//! Local work on a node whose store is cut off, beside a node whose store answers.

use crate::backlog::{Backlog, UNCACHED_STARTS};
use crate::compare::{Comparison, Scale, node_with_template, sides};
use crate::harness::ObjectStore;

/// The first requests give up after 90 s, so a few more are made than must be left waiting.
const SPARE_SNAPSHOTS: usize = 32;

pub async fn run([usual, cut_off]: [ObjectStore; 2], scale: Scale) {
    let (wanted, rounds) = scale.pick((600, 101), (8, 5));
    let nodes =
        [node_with_template(&usual.config()).await, node_with_template(&cut_off.config()).await];
    let sources = [nodes[0].sandbox().await, nodes[1].sandbox().await];
    let mut backlog =
        Backlog::build_up(&cut_off, &nodes[1], &sources[1], wanted + SPARE_SNAPSHOTS).await;

    let mut comparison = Comparison::default();
    for side in (0..rounds).flat_map(sides) {
        comparison.time_local_work(side, &nodes[side]).await;
    }
    let [snapshots, starts] = backlog.waiting();
    println!("{snapshots} snapshots and {starts} uncached starts waited throughout");
    let holds = comparison.report(["as usual", "cut off"]);
    let finished = backlog.work_off(&cut_off).await;
    println!("once the store was back, {} and {} of them succeeded", finished[0], finished[1]);
    assert!(snapshots >= wanted && starts == UNCACHED_STARTS, "too few requests were waiting");
    scale.judge(holds);
}
