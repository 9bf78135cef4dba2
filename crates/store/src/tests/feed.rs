//! The feed of changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::fleet::{Member, backdate, in_directory, two_nodes};
use super::*;
use crate::{Config, Cursor, Kind, Version};

const T: Kind = Kind::Template;

/// A node that copies every record's number, and reads only what the feed names.
struct Reader {
    node: Member,
    cursor: Cursor,
    copy: BTreeMap<String, u64>,
}

impl Reader {
    fn new(node: Member) -> Self {
        let mut reader = Self { node, cursor: Cursor::default(), copy: BTreeMap::new() };
        assert_eq!(reader.follow(), None, "a new cursor knows nothing");
        reader
    }

    fn follow(&mut self) -> Option<Vec<String>> {
        let changes;
        (changes, self.cursor) = self.node.repository.changes(&self.cursor).unwrap();
        for name in changes.names(T)? {
            match self.node.repository.peek(T, &name).unwrap() {
                Some(record) => self.copy.insert(name, record.body),
                None => self.copy.remove(&name),
            };
        }
        changes.names(T)
    }

    fn truth(&self) -> BTreeMap<String, u64> {
        let repository = &self.node.repository;
        let read = |name: String| Some((name.clone(), repository.peek(T, &name).unwrap()?.body));
        repository.list(T).unwrap().into_keys().filter_map(read).collect()
    }
}

fn write(node: &Member, name: &str, over: Option<&Version>, number: u64) -> Version {
    node.repository.put(T, name, over, &number, &[], None).unwrap().unwrap()
}

#[test]
fn a_change_is_named_at_once_and_an_idle_node_then_sends_one_request() {
    let (_shared, a, b) = two_nodes();
    let mut reader = Reader::new(b);
    let version = write(&a, "t", None, 1);
    assert_eq!(reader.follow().unwrap(), ["t"]);
    a.repository.delete(T, "t", &version).unwrap();
    a.repository.put(Kind::Sandbox, "s", None, &1, &[], None).unwrap();
    let (changes, _) = reader.node.repository.changes(&reader.cursor).unwrap();
    assert_eq!([T, Kind::Sandbox].map(|kind| changes.names(kind).unwrap()), [["t"], ["s"]]);

    a.repository.refresh().unwrap();
    reader.node.repository.refresh().unwrap();
    reader.follow();
    let requests = reader.node.bucket.clone().requests(|| {
        reader.node.repository.refresh().unwrap();
        assert_eq!(reader.follow().unwrap(), [""; 0]);
    });
    assert_eq!(requests, ["list feed/logs"]);
}

#[test]
fn no_change_is_missed_wherever_its_writer_dies_and_whenever_the_reader_looks() {
    for moment in 0.. {
        let (_shared, a, b) = two_nodes();
        let reader = Arc::new(Mutex::new(Reader::new(b)));
        let (changed, deleted) = (write(&a, "changed", None, 1), write(&a, "deleted", None, 1));
        a.repository.refresh().unwrap();
        let (mut events, watcher) = (0.., reader.clone());
        a.bucket.hook(move |_, _| {
            if events.next() >= Some(moment) {
                return Err(std::io::ErrorKind::PermissionDenied.into());
            }
            watcher.lock().follow().unwrap();
            Ok(())
        });
        let finished = (a.repository.put(T, "new", None, &2, &[], None))
            .and_then(|_| a.repository.put(T, "changed", Some(&changed), &2, &[], None))
            .and_then(|_| a.repository.delete(T, "deleted", &deleted))
            .and_then(|_| a.repository.refresh());

        let mut reader = reader.lock();
        reader.follow().unwrap();
        assert_eq!(reader.copy, reader.truth(), "the writer died at {moment}");
        if finished.is_ok() {
            return assert!(moment > 10 && reader.copy.len() == 2);
        }
    }
}

#[test]
fn a_log_goes_on_after_a_write_that_failed_and_yet_took_effect() {
    let (_shared, a, b) = two_nodes();
    let mut reader = Reader::new(b);
    write(&a, "first", None, 1);
    a.bucket.die_after(1);
    a.repository.refresh().unwrap_err();
    a.bucket.hook(|verb, key| match (verb, key.starts_with("feed/")) {
        ("answer", true) => Err(std::io::ErrorKind::PermissionDenied.into()),
        _ => Ok(()),
    });
    a.repository.put(T, "never", None, &1, &[], None).unwrap_err();
    a.bucket.hook(|_, _| Ok(()));
    write(&a, "second", None, 2);
    assert_eq!(reader.follow().unwrap(), ["first", "second"]);
}

pub(super) fn a_reader_ends_with_what_many_writers_wrote(config: &Config) {
    let mut reader = Reader::new(Member::new(config, "reader"));
    let mut sleeper = Reader::new(Member::new(config, "sleeper"));
    let nodes = ["a", "b"].map(|name| Member::new(config, name));
    std::thread::scope(|scope| {
        let writer = |number: usize| {
            let node = &nodes[number % nodes.len()];
            scope.spawn(move || {
                for name in (0..20).map(|record| format!("w{number}r{record}")) {
                    let first = write(node, &name, None, 1);
                    match name.ends_with('0') {
                        true => assert!(node.repository.delete(T, &name, &first).unwrap()),
                        false => drop(write(node, &name, Some(&first), 2)),
                    }
                }
            })
        };
        let writers: Vec<_> = (0..8).map(writer).collect();
        while !writers.iter().all(|writer| writer.is_finished()) {
            reader.follow().unwrap();
        }
    });
    let truth = reader.truth();
    assert_eq!(truth.len(), 8 * 18);
    for reader in [&mut reader, &mut sleeper] {
        reader.follow().unwrap();
        assert_eq!(reader.copy, truth);
    }
}

#[test]
fn a_reader_of_a_directory_ends_with_what_many_writers_wrote() {
    a_reader_ends_with_what_many_writers_wrote(&in_directory(TempDir::new().unwrap().path()));
}

#[test]
fn a_reader_that_a_collection_has_overtaken_is_told_so_and_others_are_not() {
    let (shared, a, b) = two_nodes();
    let mut late = Reader::new(b);
    let mut prompt = Reader::new(Member::new(&a.config, "c"));
    (0..70).for_each(|number| drop(write(&a, &format!("t{number}"), None, number)));
    a.repository.refresh().unwrap();
    assert_eq!(prompt.follow().unwrap().len(), 70);

    backdate(&shared.path().join("feed/segments"));
    a.repository.collect(false, false).unwrap();
    write(&a, "next", None, 1);
    assert_eq!((late.follow(), prompt.follow()), (None, Some(vec!["next".into()])));
    write(&a, "last", None, 1);
    assert_eq!(late.follow().unwrap(), ["last", "next"]);
}

#[test]
fn a_dead_writers_log_is_checked_ever_less_and_then_collected() {
    let (shared, a, b) = two_nodes();
    let mut reader = Reader::new(b);
    write(&a, "t", None, 1);
    let logs = shared.path().join("feed/logs");
    backdate(&logs);
    assert_eq!([reader.follow().unwrap().len(), reader.follow().unwrap().len()], [1, 0]);
    reader.node.repository.collect(false, false).unwrap();
    assert_eq!(fs::read_dir(logs).unwrap().count(), 0);
    assert_eq!(reader.follow().unwrap(), ["t"]);
}

#[test]
fn a_log_that_is_damaged_or_lost_makes_readers_check_for_themselves_once() {
    let (shared, a, b) = two_nodes();
    let mut reader = Reader::new(b);
    write(&a, "t", None, 1);
    reader.follow();
    let log = fs::read_dir(shared.path().join("feed/logs")).unwrap().next().unwrap().unwrap();
    fs::write(log.path(), "{").unwrap();
    assert_eq!([reader.follow(), reader.follow()], [None, Some(Vec::new())]);
    fs::remove_file(log.path()).unwrap();
    assert_eq!([reader.follow(), reader.follow()], [None, Some(Vec::new())]);
    write(&a, "u", None, 1);
    assert_eq!(reader.follow().unwrap(), ["t", "u"]);
}

#[test]
fn a_repository_without_a_feed_is_read_whole() {
    let (shared, a, b) = two_nodes();
    let version = write(&a, "t", None, 1);
    fs::remove_dir_all(shared.path().join("feed")).unwrap();
    let reader = Reader::new(b);
    let versions = reader.node.repository.versions(T, &["t".into(), "other".into()]).unwrap();
    assert_eq!(versions, [("t".into(), version)].into());
    assert_eq!(reader.truth(), [("t".into(), 1)].into());
}
