//! Random operations amid random faults, checked against a model of what was acknowledged.
//! `cargo xtask chaos` runs the first test for longer, and with any seed.

mod faults;
mod user;

use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use ortet_api::{SandboxQuery, SnapshotQuery};

use self::faults::{Fault, Host, Weather, layer_files};
use self::user::User;
use crate::harness::{Node, ObjectStore, full_size, setting, until};

/// Has `users`, with up to `each` sandboxes, work until `enough` says so, given how many faults there have been.
async fn run(
    seed: u64,
    (users, each): (usize, usize),
    faults: &[Fault],
    enough: impl Fn(u32) -> bool,
) {
    let mut faults = faults.to_vec();
    let store =
        if faults.contains(&Fault::StoreOutage) { ObjectStore::start().await } else { None };
    faults.retain(|fault| *fault != Fault::StoreOutage || store.is_some());
    let config = store.as_ref().map(ObjectStore::config).unwrap_or_default()
        + "sandbox = { pool_size = 1, pool_idle_seconds = 5 }\nstorage.reserve_mb = 64";
    let mut node = Node::with_config(&config).await;
    let ballast = match faults.contains(&Fault::FillDisk) {
        true => Some(node.move_to_small_disk(1024).await),
        false => None,
    };
    let (client, weather) = (node.client(), Weather::default());
    let count = |node: &Node, folder| fs::read_dir(node.data_dir().join(folder)).unwrap().count();
    node.cli(&["gc"]).await.ok();
    let layers = layer_files(&node);
    let mut host = Host { node, ballast, store };

    let mut rng = Rng::with_seed(seed);
    let mut users: Vec<_> =
        (0..users).map(|n| User::new(n, &client, &weather, rng.fork())).collect();
    join_all(users.iter_mut().map(User::create)).await;
    let strike = async {
        let mut struck = 0;
        while !enough(struck) {
            tokio::time::sleep(Duration::from_millis(rng.u64(..4000))).await;
            // Each kind comes once before any comes at random.
            let fault = faults.get(struck as usize).or_else(|| rng.choice(&faults));
            weather.strike(&mut host, *fault.unwrap(), &mut rng).await;
            struck += 1;
        }
        weather.end();
        struck
    };
    let (struck, _) = tokio::join!(strike, join_all(users.iter_mut().map(|user| user.work(each))));
    join_all(users.iter_mut().map(User::check_everything)).await;
    let sum = |count: fn(&User) -> u32| users.iter().map(count).sum::<u32>();
    let (done, lost, blames) = (sum(|it| it.done), sum(|it| it.lost), sum(|it| it.blames.get()));
    println!(
        "seed {seed}: {done} operations, {struck} faults, {lost} sandboxes ended by them, \
         {blames} blames checked"
    );

    let Host { mut node, ballast, store: _store } = host;
    // A layer that was put back may have been deleted while it was away.
    node.restart().await;
    assert_eq!(node.cli(&["fsck"]).await.json()["problems"], serde_json::json!([]));
    until("nothing is left", async || {
        for sandbox in client.sandboxes(&SandboxQuery::default()).await.unwrap() {
            client.kill(&sandbox.sandbox_id).await.unwrap();
        }
        for snapshot in client.snapshots(&SnapshotQuery::default()).await.unwrap() {
            client.delete_template(&snapshot.snapshot_id).await.unwrap();
        }
        let open = count(&node, "blockd/uppers") + count(&node, "blockd/mnt");
        node.machines().is_empty()
            && open == 0
            && layer_files(&node).iter().all(|it| layers.contains(it))
    })
    .await;
    if ballast.is_some() {
        node.leave_disk().await;
    }
}

#[tokio::test]
async fn no_fault_loses_what_was_acknowledged() {
    let seed = setting("ORTET_CHAOS_SEED", "1").parse().unwrap();
    let seconds = setting("ORTET_CHAOS_SECONDS", "0").parse().unwrap();
    let end = Instant::now() + Duration::from_secs(seconds);
    run(seed, (3, 2), &Fault::ALL, |struck| struck >= 10 && Instant::now() >= end).await;
}

#[tokio::test]
async fn killing_the_server_again_and_again_loses_no_sandbox_snapshot_or_exit_code() {
    let (sandboxes, kills) = if full_size() { (20, 50) } else { (3, 5) };
    run(2, (sandboxes, 1), &[Fault::KillServer], |struck| struck == kills).await;
}
