mod cluster;
mod parsing;

use std::fs;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ortet_store::{Kind, Provider};
use tokio::io::AsyncWriteExt;

use self::cluster::{Cluster, Node, SECRET, runtime};
use crate::Holder;
use crate::swarm::bind;
use crate::swarm::wire::{ALPN, Address, Membership, Request};

const MIB: usize = 1 << 20;

type Spoil = fn(&mut Vec<u8>) -> bool;

#[test]
fn a_second_and_a_third_node_read_from_the_one_before() {
    let (cluster, _builder) = Cluster::new();
    let mut before = cluster.join("first");
    assert!(before.report().layers.is_empty());
    cluster.read_all(&before);
    let (from_peers, size) = before.sources();
    assert_eq!((from_peers, before.report().layers.len()), (0, 2));
    for name in ["second", "third"] {
        cluster.name([before.report()]);
        let node = cluster.join(name);
        cluster.read_all(&node);
        assert_eq!(node.sources(), (size, 0));
        assert!(before.swarm.counters().served_bytes > size);
        before = node;
    }
}

#[test]
fn the_builder_serves_from_its_own_files_and_asks_nobody() {
    let (cluster, builder) = Cluster::new();
    cluster.read_all(&builder);
    assert_eq!(cluster.directory.questions.load(Relaxed), 0);
    cluster.name([builder.report()]);
    let node = cluster.join("a");
    cluster.read_all(&node);
    assert!(matches!(node.sources(), (1.., 0)));
    assert!(!builder.cache.exists());
}

#[test]
fn chunks_come_from_whoever_has_them_intact_and_else_from_the_repository() {
    let (cluster, _builder) = Cluster::new();
    let [a, b, reader] = ["a", "b", "reader"].map(|name| cluster.join(name));
    cluster.read_all(&a);
    cluster.read_all(&b);
    // Of the large layer, `a` keeps the even chunks and `b` the odd ones. Both spoil the fourth.
    for (node, parity) in [(&a, 0), (&b, 1)] {
        let folders = fs::read_dir(node.cache.join("v1")).unwrap().map(|it| it.unwrap().path());
        for path in folders.flat_map(|it| fs::read_dir(it).unwrap()).map(|it| it.unwrap().path()) {
            match path.to_str().unwrap().rsplit('-').next().unwrap().parse::<u64>().unwrap() {
                3 => fs::write(path, vec![0; MIB / 4]).unwrap(),
                number if number % 2 != parity => fs::remove_file(path).unwrap(),
                _ => {}
            }
        }
    }
    cluster.name([a.report(), b.report(), Holder { address: "junk".into(), ..a.report() }]);
    cluster.read_all(&reader);
    assert_eq!(reader.sources().1, MIB as u64 / 4);
    assert_eq!(reader.swarm.counters().failures, 0);
}

/// A peer that has the builder's layers, and spoils chunk 5 with its proof before it sends it.
/// If `spoil` gives false, the peer goes away halfway through that chunk.
fn faulty_peer(cluster: &Cluster, builder: &Node, spoil: Spoil) -> Holder {
    let provider = Provider::new(builder.layers.clone(), &builder.cache);
    let endpoint = cluster.runtime.block_on(bind((Ipv4Addr::LOCALHOST, 0).into())).unwrap();
    let address = Address { id: endpoint.id(), socket: endpoint.bound_sockets()[0] }.to_string();
    cluster.runtime.spawn(async move {
        let connection = endpoint.accept().await?.await.ok()?;
        while let Ok((mut reply, mut stream)) = connection.accept_bi().await {
            let request = Request::decode(&stream.read_to_end(Request::LEN).await.ok()?)?;
            for (_, chunk) in request.chunks() {
                let mut proven = provider.offer(request.digest)?.chunk(chunk)?;
                let lives = chunk != 5 || spoil(&mut proven);
                reply.write_u32(proven.len().try_into().unwrap()).await.ok()?;
                if !lives {
                    reply.write_all(&proven[..proven.len() / 2]).await.ok()?;
                    endpoint.close().await;
                }
                reply.write_all(&proven).await.ok()?;
            }
        }
        Some(())
    });
    Holder { address, ..builder.report() }
}

#[test]
fn a_peer_that_sends_wrong_bytes_or_leaves_midway_is_not_asked_again() {
    fn flip(proven: &mut [u8], at: usize) -> bool {
        proven[at] ^= 1;
        true
    }
    let (cluster, builder) = Cluster::new();
    let faults: [(Spoil, _); 4] = [
        (|proven| flip(proven, 100_000), 1),
        (|proven| flip(proven, 0), 1),
        (
            |proven| {
                proven.resize(MIB, 0);
                true
            },
            1,
        ),
        (|_| false, 0),
    ];
    for (number, (spoil, wrong_answers)) in faults.into_iter().enumerate() {
        cluster.name([faulty_peer(&cluster, &builder, spoil)]);
        let node = cluster.join(&format!("n{number}"));
        cluster.read(&node, 0..5 * MIB / 2);
        let counters = node.swarm.counters();
        assert_eq!((counters.failures, counters.wrong_answers), (1, wrong_answers));
        cluster.read_all(&node);
        assert!(matches!(node.sources(), (1.., 1..)));
        // A wrong answer's rest outlasts any test.
        assert!(wrong_answers == 0 || node.swarm.counters().requests == counters.requests);
    }
}

#[test]
fn a_peer_that_dies_without_a_word_is_given_up_on() {
    let (cluster, _builder) = Cluster::new();
    let its_runtime = runtime();
    let dying = cluster.join_with("dying", &its_runtime, |_| {});
    cluster.read_all(&dying);
    cluster.name([dying.report()]);
    let node = cluster.join_with("a", &cluster.runtime, |options| {
        options.timeout = Duration::from_secs(2);
    });
    cluster.read(&node, 0..4096);
    // Its only thread stops, so it sends nothing more, as after a loss of power.
    let (stopped, has_stopped) = std::sync::mpsc::channel();
    let (_alive, wait) = std::sync::mpsc::channel::<()>();
    its_runtime.spawn(async move { stopped.send(()).map(|()| wait.recv()) });
    has_stopped.recv().unwrap();
    cluster.read_all(&node);
    assert!(node.sources().1 > 0);
    assert!(node.swarm.counters().failures > 0);
}

#[test]
fn a_node_with_another_secret_gets_nothing() {
    let (cluster, builder) = Cluster::new();
    cluster.name([builder.report()]);
    let stranger = cluster.join_with("s", &cluster.runtime, |options| options.secret = "another");
    cluster.read_all(&stranger);
    assert_eq!(stranger.sources().0, 0);
    assert!(builder.swarm.counters().refusals > 0);
    assert_eq!(builder.swarm.counters().served_bytes, 0);
}

#[test]
fn a_pass_works_only_for_the_caller_that_it_names() {
    let (cluster, builder) = Cluster::new();
    let callee = Address::parse(&builder.report().address).unwrap();
    cluster.runtime.block_on(async {
        let loopback = (Ipv4Addr::LOCALHOST, 0).into();
        let (member, other) = (bind(loopback).await.unwrap(), bind(loopback).await.unwrap());
        let pass = Membership::new(SECRET).pass(member.id(), callee.id);
        let request = Request { pass, digest: ortet_store::Digest::of(""), first: 0, wanted: 1 };
        for (caller, expected) in [(member, Some(vec![0; 4])), (other, None)] {
            let connection = caller.connect(callee, ALPN).await.unwrap();
            let (mut stream, mut reply) = connection.open_bi().await.unwrap();
            stream.write_all(&request.encode()).await.unwrap();
            stream.finish().unwrap();
            assert_eq!(reply.read_to_end(MIB).await.ok(), expected);
        }
    });
}

#[test]
fn a_layer_without_a_tree_is_read_from_the_repository() {
    let (cluster, builder) = Cluster::new();
    let record = cluster.dir.path().join("repository/records/templates/t");
    fs::write(&record, fs::read_to_string(&record).unwrap().replace("tree_v1", "tree_v9")).unwrap();
    cluster.name([builder.report()]);
    let node = cluster.join("a");
    cluster.read_all(&node);
    assert_eq!((node.sources().0, cluster.directory.questions.load(Relaxed)), (0, 0));
    assert!(node.report().layers.is_empty());
}

#[test]
fn a_tree_is_collected_with_its_layer() {
    let (cluster, Node { repository, stack, .. }) = Cluster::new();
    let trees = || fs::read_dir(cluster.dir.path().join("repository/trees/v1")).unwrap().count();
    repository.collect(false, true).unwrap();
    assert_eq!(trees(), 1);
    let version = &repository.list(Kind::Template).unwrap()["t"];
    assert!(repository.delete(Kind::Template, "t", version).unwrap());
    drop(stack);
    assert_eq!((repository.collect(false, true).unwrap().layers, trees()), (2, 0));
}

#[test]
fn a_node_listens_at_its_own_address_only_and_names_a_port_that_is_taken() {
    let (cluster, builder) = Cluster::new();
    let taken = Address::parse(&builder.report().address).unwrap().socket;
    assert_eq!(builder.swarm.0.endpoint.bound_sockets(), [taken]);
    let error = cluster.runtime.block_on(bind(taken)).unwrap_err().to_string();
    assert!(error.contains(&taken.to_string()) && error.contains("already in use"), "{error}");
}
