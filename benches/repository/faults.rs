//! A store that fails under a guest, and a node that is killed while it writes to the store.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use crate::harness::{Fault, Image, Layer, Node, ObjectStore, Stop, noise, sha256, until};

pub async fn outages(store: &ObjectStore) {
    let faults = [
        (Fault::Cut, 30),
        (Fault::Silence, 30),
        (Fault::Errors, 10),
        (Fault::ShortReads, 10),
        (Fault::FlippedBit, 0),
    ];
    let files = faults.map(|_| noise(4));
    let layer = (0..).zip(&files).fold(Layer::default(), |layer, (number, data): (u8, _)| {
        layer.file(&number.to_string(), 0o644, data.clone())
    });
    Node::empty(&store.config()).await.pull(&Image::busybox().layer(layer), "data").await;

    let (node, traffic) = (Node::empty(&store.config()).await, &store.traffic);
    let guest = node.sandbox_from("data").await;
    for (number, ((fault, seconds), data)) in faults.into_iter().zip(files).enumerate() {
        traffic.spoiled.store(0, Relaxed);
        traffic.set_fault(Some(fault));
        let script = format!("sha256sum < /{number}");
        let mut read = std::pin::pin!(guest.sh(&script));
        if seconds > 0 {
            let early = tokio::time::timeout(Duration::from_secs(seconds), &mut read).await;
            assert!(early.is_err(), "the read did not wait for {fault:?}");
            traffic.set_fault(None);
        }
        assert_eq!(read.await, format!("{}  -", sha256(data)));
        let spoiled = traffic.spoiled.load(Relaxed);
        println!("{fault:?}, {seconds} s, {spoiled} spoiled: the guest read the right bytes");
        assert_ne!(spoiled, 0);
    }
    guest.kill().await;
    let log = std::fs::read_to_string(node.data_dir().join("blockd/blockd.log")).unwrap();
    assert!(log.contains("is damaged in"), "the flipped bit went unnoticed:\n{log}");
}

pub async fn crashes(store: &ObjectStore) {
    let (mut node, traffic) = (Node::with_config(&store.config()).await, &store.traffic);
    let (guest, mut acknowledged) = (node.sandbox().await, Vec::new());
    let snapshots = format!("/sandboxes/{}/snapshots", guest.id());
    let moments = [
        (snapshots.as_str(), "PUT /snapshots/nodes/"),
        (&snapshots, "PUT /snapshots/layers/"),
        (&snapshots, "PUT /snapshots/records/templates/"),
        ("/storage/gc", "PUT /snapshots/collecting/"),
        ("/storage/gc", "DELETE /snapshots/layers/"),
        ("/storage/gc", "DELETE /snapshots/collecting/"),
    ];
    for (number, (path, moment)) in moments.into_iter().enumerate() {
        let name = format!("kept{number}");
        let sum = guest.sh("head -c 1048576 /dev/urandom | tee /data | sha256sum").await;
        guest.snapshot(Some(&name)).await;
        acknowledged.push((name, sum));
        if path != snapshots {
            let child = guest.fork(1).await.remove(0);
            child.snapshot(Some("garbage")).await;
            child.kill().await;
            node.cli(&["snapshot", "rm", "garbage"]).await.ok();
        }

        traffic.set_fault(Some(Fault::SilenceAfter(moment)));
        let request = node.http(Method::POST, path).header("x-api-key", node.key());
        let request = tokio::spawn(request.json(&json!({})).send());
        until(moment, async || traffic.fault() == Some(Fault::Silence)).await;
        node.stop(Stop::Crash).await;
        assert!(request.await.unwrap().is_err(), "it had finished before the kill");
        traffic.set_fault(None);

        let witness = Node::empty(&store.config()).await;
        witness.cli(&["gc"]).await.ok();
        assert_eq!(witness.cli(&["fsck"]).await.json()["problems"], json!([]));
        for (name, _) in &acknowledged {
            let alias = format!("/templates/aliases/{name}");
            assert_eq!(
                witness.call(&witness.key(), Method::GET, &alias, json!(null)).await.status,
                200
            );
        }
        println!("killed at {moment}: another node collects, and finds nothing missing");
        node.serve().await;
    }
    guest.kill().await;
    drop(node);

    let witness = Node::empty(&store.config()).await;
    for (name, sum) in &acknowledged {
        let guest = witness.sandbox_from(name).await;
        assert_eq!(guest.sh("sha256sum < /data").await, *sum);
        guest.kill().await;
    }
    println!(
        "all {} acknowledged snapshots start on a new node, with their data",
        acknowledged.len()
    );
}
