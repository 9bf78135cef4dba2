//! Records, publishing and collection.

use std::io;
use std::sync::{Arc, Barrier};

use super::fleet::{Member, in_directory, noise, two_nodes};
use super::*;
use crate::{Config, Fault, Kind, StackRecord};

const T: Kind = Kind::Template;

pub(super) fn a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it(
    config: &Config,
    len: usize,
) {
    let [a, b] = ["a", "b"].map(|name| Member::new(config, name));
    let mut content = noise(1, len);
    let parent = a.stack(&Stack::default(), &content);
    let child = a.stack(&parent, &[7; 8192]);
    content[..8192].fill(7);
    let versions = [("parent", &parent), ("child", &child)]
        .map(|(name, stack)| a.try_put(T, name, stack).unwrap().unwrap());
    assert_eq!(
        (a.blobs(), a.repository.list(T).unwrap()["child"].clone()),
        (2, versions[1].clone())
    );
    drop((parent, child));

    assert!(a.repository.delete(T, "parent", &versions[0]).unwrap());
    assert_eq!(a.repository.collect(false, true).unwrap().layers, 0);
    assert!(b.get("parent").is_none());
    assert!(b.read(&b.get("child").unwrap()) == content);
    assert_eq!(b.repository.check().unwrap().problems, [""; 0]);

    assert!(b.repository.delete(T, "child", &versions[1]).unwrap());
    assert_eq!((b.repository.collect(true, true).unwrap().layers, b.blobs()), (2, 2));
    assert_eq!((b.repository.collect(false, true).unwrap().layers, b.blobs()), (2, 0));
}

pub(super) fn racing_writers_leave_one_winner(config: &Config) {
    let nodes: Vec<_> = (0..6).map(|n| Member::new(config, &n.to_string())).collect();
    let mut expected = None;
    for _ in 0..5 {
        let start = Barrier::new(nodes.len());
        let write = |(node, number): (&Member, usize)| {
            node.repository.refresh().unwrap();
            start.wait();
            let written = node.repository.put(T, "name", expected.as_ref(), &number, &[], None);
            written.unwrap().map(|version| (number, version))
        };
        let winners: Vec<_> = std::thread::scope(|scope| {
            let racers: Vec<_> =
                nodes.iter().zip(0..).map(|racer| scope.spawn(move || write(racer))).collect();
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        let record = nodes[0].repository.get::<usize>(T, "name").unwrap().unwrap();
        assert_eq!(winners, [(record.body, record.version.clone())]);
        assert!(expected.is_none_or(|old| !nodes[0].repository.delete(T, "name", &old).unwrap()));
        expected = Some(record.version);
    }
}

#[test]
fn a_directory_keeps_what_is_needed_and_nothing_else() {
    let shared = TempDir::new().unwrap();
    a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it(
        &in_directory(shared.path()),
        1 << 20,
    );
}

#[test]
fn a_name_in_a_directory_has_one_winner() {
    racing_writers_leave_one_winner(&in_directory(TempDir::new().unwrap().path()));
}

#[test]
fn layers_are_stored_compressed() {
    let (_shared, a, _) = two_nodes();
    a.put("t", &vec![7; 4 << 20]);
    let space = a.repository.space().unwrap();
    assert!(space[0].files == 1 && space[0].bytes < 100_000, "{space:?}");
}

#[test]
fn a_write_whose_answer_was_lost_knows_that_it_won() {
    let (_shared, a, _) = two_nodes();
    let mut lost = false;
    a.bucket.hook(move |verb, key| match (verb, key) {
        ("answer", "records/templates/t") if !std::mem::replace(&mut lost, true) => {
            Err(io::Error::other("reset"))
        }
        _ => Ok(()),
    });
    a.put("t", &[1; 4096]);
}

#[test]
fn two_attempts_at_one_write_never_have_the_same_content() {
    let (shared, a, _) = two_nodes();
    let (path, (sender, contents)) =
        (shared.path().join("records/templates/t"), std::sync::mpsc::channel());
    let mut attempts = 0..;
    a.bucket.hook(move |verb, key| {
        if (verb, key) != ("answer", "records/templates/t") {
            return Ok(());
        }
        sender.send(fs::read(&path).unwrap()).unwrap();
        match attempts.next() {
            Some(0) => fs::remove_file(&path).and(Err(io::Error::other("reset"))),
            _ => Ok(()),
        }
    });
    a.put("t", &[1; 4096]);
    assert_ne!(contents.recv().unwrap(), contents.recv().unwrap());
}

#[test]
fn layers_that_another_node_is_using_outlive_their_record() {
    let (_shared, a, b) = two_nodes();
    let version = a.put("t", &[1; 4096]);
    let running = b.get("t").unwrap();
    assert!(a.repository.delete(T, "t", &version).unwrap());
    let collected = a.repository.collect(false, true).unwrap();
    assert_eq!((collected.layers, collected.layers_in_use), (0, 1));
    assert_eq!(b.read(&running), [1; 4096]);
    drop(running);
    b.repository.refresh().unwrap();
    assert_eq!(a.repository.collect(false, true).unwrap().layers, 1);
}

#[test]
fn a_collection_at_any_moment_of_a_publish_or_a_read_takes_nothing_that_they_need() {
    for moment in 0.. {
        let (_shared, a, b) = two_nodes();
        let old = b.put("old", &[2; 4096]);
        a.repository.refresh().unwrap();
        let (b, mut requests) = (Arc::new(b), 0..);
        let collector = b.clone();
        a.bucket.hook(move |_, _| {
            if requests.next() == Some(moment) {
                collector.repository.delete(T, "old", &old).unwrap();
                collector.repository.collect(false, true).unwrap();
            }
            Ok(())
        });
        let adopted = a.get("old");
        a.put("new", &[1; 4096]);
        a.bucket.hook(|_, _| Ok(()));
        adopted.inspect(|stack| assert_eq!(a.read(stack), [2; 4096]));
        assert_eq!(b.read(&b.get("new").unwrap()), [1; 4096]);
        if b.get("old").is_some() {
            return assert!(moment > 5);
        }
    }
}

#[test]
fn a_node_that_dies_at_any_request_leaves_every_acknowledged_record_whole() {
    for moment in 0.. {
        let (_shared, a, b) = two_nodes();
        b.put("kept", &[1; 4096]);
        let doomed = a.put("doomed", &[2; 4096]);
        a.bucket.die_after(moment);
        let acknowledged = a.try_put(T, "new", &a.stack(&Stack::default(), &[3; 4096])).is_ok();
        let finished = a
            .repository
            .delete(T, "doomed", &doomed)
            .and_then(|_| a.repository.collect(false, true));

        b.repository.collect(false, true).unwrap();
        assert_eq!(b.repository.check().unwrap().problems, [""; 0]);
        assert_eq!(b.read(&b.get("kept").unwrap()), [1; 4096]);
        assert!(!acknowledged || b.read(&b.get("new").unwrap()) == [3; 4096]);
        if finished.is_ok() {
            return assert!(moment > 10);
        }
    }
}

#[test]
fn a_node_that_was_away_publishes_again_what_was_collected() {
    let (_shared, a, b) = two_nodes();
    let stack = a.stack(&Stack::default(), &[1; 4096]);
    a.repository.publish(std::slice::from_ref(&stack)).unwrap();
    a.repository.leave().unwrap();
    assert_eq!(b.repository.collect(false, true).unwrap().layers, 1);

    let a = Member::in_folder(&a.config, "a", a.dir);
    let stack = a.layers.load(&stack.record()).unwrap();
    a.try_put(T, "t", &stack).unwrap().unwrap();
    assert_eq!(b.read(&b.get("t").unwrap()), [1; 4096]);
}

#[test]
fn cached_steps_and_resident_layers_keep_nothing_from_a_full_collection() {
    let (_shared, a, _) = two_nodes();
    let modules = a.stack(&Stack::default(), &[1; 4096]);
    modules.mark_resident();
    a.try_put(Kind::Cached, "team/key", &a.stack(&modules, &[2; 4096])).unwrap().unwrap();
    assert_eq!(a.repository.collect(false, false).unwrap().layers, 0);
    assert!(a.repository.get::<StackRecord>(Kind::Cached, "team/key").unwrap().is_some());
    let collected = a.repository.collect(false, true).unwrap();
    assert_eq!((collected.layers, collected.records, a.blobs()), (2, 1, 0));
    assert_eq!(a.read(&modules), [1; 4096]);
}

#[test]
fn a_record_that_cannot_be_read_stops_a_collection() {
    let (shared, a, _) = two_nodes();
    a.put("t", &[1; 4096]);
    fs::write(shared.path().join("records/templates/t"), r#"{"version":2}"#).unwrap();
    assert!(
        a.repository.collect(false, true).unwrap_err().to_string().contains("format version 2")
    );
    assert_eq!(a.blobs(), 1);
}

#[test]
fn a_repository_that_has_vanished_does_not_pass_for_an_empty_one() {
    let (shared, a, _) = two_nodes();
    a.put("t", &[1; 4096]);
    fs::remove_dir_all(shared.path()).unwrap();
    assert!(a.repository.get::<StackRecord>(T, "t").is_err());
}

#[test]
fn a_share_that_is_unmounted_for_a_moment_of_a_publish_loses_nothing_that_is_acknowledged() {
    for moment in 0.. {
        let mounts = TempDir::new().unwrap();
        let [point, away] = ["point", "away"].map(|name| mounts.path().join(name));
        let a = Member::new(&in_directory(&point), "a");
        a.repository.refresh().unwrap();
        let (stack, (reached, was_reached)) =
            (a.stack(&Stack::default(), &[1; 4096]), std::sync::mpsc::channel());
        let (mut requests, [from, to]) = (0.., [point.clone(), away.clone()]);
        // Removing the bare mount point fails if anything was written to it.
        let mount = || fs::remove_dir(&point).and_then(|()| fs::rename(&away, &point)).unwrap();
        a.bucket.hook(move |_, _| {
            if to.exists() {
                fs::remove_dir(&from).and_then(|()| fs::rename(&to, &from)).unwrap();
            }
            if requests.next() == Some(moment) {
                fs::rename(&from, &to).and_then(|()| fs::create_dir(&from)).unwrap();
                reached.send(()).unwrap();
            }
            Ok(())
        });
        let first = a.try_put(T, "t", &stack);
        a.bucket.hook(|_, _| Ok(()));
        if away.exists() {
            mount();
        }
        first.or_else(|_| a.try_put(T, "t", &stack)).unwrap().unwrap();
        let b = Member::new(&a.config, "b");
        assert_eq!(b.read(&b.get("t").unwrap()), [1; 4096]);
        if was_reached.try_recv().is_err() {
            return assert!(moment > 5);
        }
    }
}

#[test]
fn only_one_node_does_the_periodic_collection() {
    let (_shared, a, b) = two_nodes();
    a.put("t", &[1; 4096]);
    let interval = Duration::from_secs(3600);
    assert!(a.repository.collect_if_due(interval).unwrap().is_some());
    let requests =
        b.bucket.requests(|| assert_eq!(b.repository.collect_if_due(interval).unwrap(), None));
    assert_eq!(requests.len(), 1, "{requests:?}");
    assert!(a.repository.collect_if_due(Duration::ZERO).unwrap().is_some());
    assert!(b.repository.collect_if_due(interval).unwrap().is_some(), "a's turn has run out");
}

#[test]
fn an_absent_repository_a_damaged_record_and_a_full_disk_are_told_apart() {
    let (shared, a, _) = two_nodes();
    a.put("t", &[1; 4096]);
    let fault = || a.repository.get::<StackRecord>(T, "t").err().unwrap().fault();
    assert_eq!(a.repository.get::<bool>(T, "t").err().unwrap().fault(), Fault::Damaged);
    fs::write(shared.path().join("records/templates/t"), "{").unwrap();
    assert_eq!(fault(), Fault::Damaged);
    fs::remove_dir_all(shared.path()).unwrap();
    assert_eq!(fault(), Fault::RepositoryAway);
    a.bucket.hook(|_, _| Err(io::ErrorKind::PermissionDenied.into()));
    assert_eq!(fault(), Fault::RepositoryRefused);
    a.bucket.hook(|_, _| Err(io::ErrorKind::StorageFull.into()));
    assert_eq!(fault(), Fault::RepositoryFull);
    let full = fs::write("/dev/full", "x").map_err(Error::file("write", "/dev/full".as_ref()));
    assert_eq!(full.unwrap_err().fault(), Fault::DiskFull);
}

#[test]
fn a_layer_that_cannot_be_fetched_blames_the_repository_and_not_the_node() {
    let (_shared, a, b) = two_nodes();
    a.put("t", &[1; 4096]);
    let stack = b.get("t").unwrap();
    b.bucket.hook(|_, _| Err(io::ErrorKind::PermissionDenied.into()));
    let error = b.layers.images().open(&stack.record().layers).err().unwrap();
    assert_eq!(error.fault(), Fault::RepositoryRefused);
}

#[test]
fn a_claim_keeps_other_nodes_out_until_it_is_given_up_or_runs_out() {
    let (_shared, a, b) = two_nodes();
    let claim = |node: &Member, seconds| {
        node.repository.claim("team/key", Duration::from_secs(seconds)).unwrap()
    };
    assert!(claim(&a, 3600).is_some() && claim(&b, 3600).is_none());
    let renewed = claim(&a, 3600).unwrap();
    assert!(a.repository.delete(Kind::Claim, "team/key", &renewed).unwrap());
    assert!(claim(&b, 0).is_some() && claim(&a, 0).is_some());
    assert_eq!(b.repository.collect(false, false).unwrap().records, 1);
}
