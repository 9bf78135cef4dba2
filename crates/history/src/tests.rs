use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::output::END_BYTES;
use crate::*;

const SECRET: &str = "sk-0123456789-abcdefghij";

fn seeded() -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    ProptestConfig { cases: 64, rng_seed, failure_persistence, ..ProptestConfig::default() }
}

struct Rig {
    recorder: Arc<Recorder>,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn new(log_bytes: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let allowance = Arc::new(Allowance { log_bytes: log_bytes.into(), ..Allowance::default() });
        let log = Log::at(folder.path().join("log"));
        let recorder = Recorder::new(log, Mask::default(), SharedMask::default(), allowance);
        Self { recorder: Arc::new(recorder), _folder: folder }
    }

    /// Passes a call and its reply, the latter in pieces of `pace` bytes.
    fn call(&self, method: &str, request: &Value, reply: &[u8], pace: usize) {
        let head = http::Request::post(format!("/process.Process/{method}")).body(()).unwrap();
        let mut exchange = Exchange::begin(self.recorder.clone(), &head).unwrap();
        exchange.sent(&message(&request.to_string()));
        exchange.answered(http::StatusCode::OK);
        reply.chunks(pace).for_each(|piece| exchange.received(piece));
    }

    fn content(&self) -> Content {
        Content::parse(&self.recorder.log.read().unwrap())
    }

    fn only_command(&self) -> Command {
        match &self.content().into_entries()[..] {
            [Entry { what: What::Command(command), .. }] => Command::clone(command),
            other => panic!("{other:?}"),
        }
    }
}

fn message(json: &str) -> Vec<u8> {
    [&[0][..], &u32::try_from(json.len()).unwrap().to_be_bytes(), json.as_bytes()].concat()
}

/// As the guest agent sends it, from `offset` on.
fn stream(output: &[u8], offset: usize, piece: usize, exits: bool) -> Vec<u8> {
    let mut all = message(r#"{"event":{"start":{"pid":7}}}"#);
    for (index, bytes) in output[offset..].chunks(piece).enumerate() {
        let (text, offset) = (BASE64_STANDARD.encode(bytes), offset + index * piece);
        let data = format!(r#"{{"stdout":"{text}","offset":"{offset}"}}"#);
        // Some with a space, which only the general parser takes.
        let space = if index % 3 == 2 { " " } else { "" };
        all.extend(message(&format!(r#"{{"event":{space}{{"data":{data}}}}}"#)));
    }
    if exits {
        all.extend(message(r#"{"event":{"end":{"exitCode":3,"exited":true}}}"#));
    }
    all
}

fn start(value: &str) -> Value {
    json!({"process": {"cmd": "echo", "args": [value], "envs": {"KEY": value}}})
}

fn at(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap()
}

fn point(sandbox: &str, seconds: i64) -> Point {
    Point { sandbox: sandbox.into(), until: at(seconds) }
}

fn file(seconds: i64, path: &str) -> Entry {
    Entry::at(at(seconds), What::File(File { path: path.into(), ..File::default() }))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_ends_are_those_of_the_masked_whole_however_the_output_is_cut(
        repeats in prop::sample::select(vec![1, 20]),
        before in prop_oneof![0..50_usize, END_BYTES - 500..END_BYTES + 200],
        between in prop_oneof![0..500_usize, 0..60_000_usize],
        after in prop_oneof![0..50_usize, END_BYTES - 500..END_BYTES + 200],
        piece in prop_oneof![7..50_usize, 4000..33_000_usize],
        pace in prop_oneof![3..20_usize, 20..70_000_usize],
    ) {
        let secret = String::from_iter((0..repeats).map(|number| format!("{SECRET}{number}")));
        let filler = |length| String::from_iter(('A'..='W').cycle().take(length));
        let output = [before, between, after].map(filler).join(&secret);
        let rig = Rig::new(1 << 20);
        rig.call("Start", &start(&secret), &stream(output.as_bytes(), 0, piece, true), pace);

        let (command, stars) = (rig.only_command(), "*".repeat(secret.len()));
        let (masked, kept) = (output.replace(&secret, &stars), command.stdout.unwrap());
        prop_assert_eq!((&command.argv[1], command.exit_code), (&stars, Some(3)));
        prop_assert!(masked.starts_with(&kept.head) && masked.ends_with(&kept.tail));
        let shown = (kept.head.len() + kept.tail.len()) as u64;
        prop_assert_eq!([kept.bytes, shown + kept.omitted_bytes], [output.len() as u64; 2]);
    }

    #[test]
    fn no_reply_makes_an_exchange_panic(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..8),
        pace in 1..9000_usize,
    ) {
        let mut reply = stream(&[b'x'; 30_000], 0, 7000, true);
        for (index, byte) in damage {
            *index.get_mut(&mut reply) = byte;
            *index.get_mut(&mut reply[..80]) = byte;
        }
        let rig = Rig::new(1 << 20);
        rig.call("Start", &start(SECRET), &reply, pace);
        prop_assert_eq!(&rig.only_command().argv[0], "echo");
    }
}

#[test]
fn a_client_that_attaches_again_completes_the_entry_and_half_a_value_is_never_shown() {
    let (rig, output) = (Rig::new(1 << 20), format!("first\nkey {SECRET}\n"));
    rig.call("Start", &start(SECRET), &stream(&output.as_bytes()[..20], 0, 4, false), 9);
    let detached = rig.only_command();
    assert_eq!((detached.exit_code, &*detached.stdout.unwrap().head), (None, "first\n"));
    rig.call("Connect", &json!({}), &stream(output.as_bytes(), 3, 5, true), 9);
    let expected = output.replace(SECRET, &"*".repeat(SECRET.len()));
    assert_eq!(rig.only_command().stdout.unwrap().head, expected);
    let stored = String::from_utf8(rig.recorder.log.read().unwrap()).unwrap();
    assert!(!stored.contains("sk-"), "{stored}");
}

#[test]
fn the_variables_of_commands_push_none_of_the_sandboxs_out_of_the_mask() {
    let rig = Rig::new(1 << 20);
    rig.recorder.environment.write().add(SECRET);
    let long = (0..400_000).map(|number: u32| number.to_string()).collect::<Vec<_>>().join(", ");
    let request = json!({"process": {"cmd": "echo", "args": [SECRET], "envs": {"DATA": long}}});
    rig.call("Start", &request, &stream(b"", 0, 1, true), 9);
    assert_eq!(rig.only_command().argv[1], "*".repeat(SECRET.len()));
}

#[test]
fn a_flood_of_programs_pushes_out_no_request_and_all_that_is_dropped_is_counted() {
    let (rig, limit) = (Rig::new(32 << 10), 32 << 10);
    let program = |number: i64| {
        let argv = vec![number.to_string()];
        Entry::at(at(number), What::Program(Program { argv, ..Program::default() }))
    };
    let mut early = Content::default();
    for round in 0..20 {
        rig.recorder.add(vec![file(round * 100, "kept")]);
        rig.recorder.add((round * 100..(round + 1) * 100).map(program).collect());
        if round == 0 {
            early = rig.content();
        }
        rig.recorder.tidy().unwrap();
        assert!(rig.recorder.log.bytes() <= limit);
    }
    // An older copy brings nothing back.
    rig.recorder.log.merge(early).unwrap();
    let (mut files, mut programs, mut dropped) = (0, Vec::new(), 0);
    for entry in rig.content().into_entries() {
        match entry.what {
            What::File(_) => files += 1,
            What::Program(program) => programs.extend(program.argv),
            What::Gap(gap) => dropped += gap.entries.unwrap(),
            other => panic!("{other:?}"),
        }
    }
    assert_eq!((files, programs.len() as u64 + dropped), (20, 2000));
    assert_eq!([&programs[0], programs.last().unwrap()], ["0", "1999"]);
}

#[test]
fn a_stored_log_is_read_and_a_torn_line_spoils_no_other() {
    let stored = r#"
{"summary":{"id":"i1","team":"a","begins_at":{"sandbox":"i0","until":"2026-01-01T00:00:00Z"}}}
{"entry":{"id":"1","time":"2026-01-01T00:00:01Z","revised_at":"2026-01-01T00:00:01Z","wh
{"entry":{"id":"2","time":"2026-01-01T00:00:02Z","revised_at":"2026-01-01T00:00:02Z","what":{"command":{"argv":["ls"],"exit_code":0}}}}
{"summary":{"id":"i1","team":"a","moves":1}}"#;
    let content = Content::parse(stored.as_bytes());
    let summary = content.summary.clone().unwrap();
    assert_eq!((summary.moves, &*summary.begins_at.unwrap().sandbox), (1, "i0"));
    assert_eq!(Vec::from_iter(content.into_entries().into_iter().map(|it| it.id)), ["2"]);
}

/// The paths of a history's files, with those that were undone in brackets.
fn history(end: Point, logs: &[(&str, Option<Point>, Vec<Entry>)]) -> String {
    let mut timeline = Timeline::up_to(end);
    while let Some(wanted) = timeline.wanted() {
        let Some((_, begins_at, entries)) = logs.iter().find(|log| log.0 == wanted.sandbox) else {
            timeline.lack(wanted, "gone");
            continue;
        };
        let mut content = Content::default();
        content.describe(Summary { begins_at: begins_at.clone(), ..Summary::default() });
        entries.iter().for_each(|entry| content.add(entry.clone()));
        timeline.add(wanted.sandbox, content);
    }
    let word = |shown: Shown| match (shown.entry.what, shown.undone_by) {
        (What::File(file), None) => file.path,
        (What::File(file), Some(_)) => format!("({})", file.path),
        _ => "?".into(),
    };
    Vec::from_iter(timeline.entries().into_iter().map(word)).join(" ")
}

#[test]
fn a_history_follows_forks_and_rollbacks_also_forward_and_to_a_sibling() {
    let rollback = |seconds, to| Entry::at(at(seconds), What::Rollback(to));
    let child = vec![
        file(10, "c"),
        file(12, "d"),
        rollback(14, point("child", 11)),
        file(15, "e"),
        rollback(17, point("child", 13)),
        file(18, "f"),
        rollback(20, point("sibling", 7)),
        file(21, "g"),
    ];
    let logs = [
        ("parent", Some(point("lost", 0)), vec![file(1, "a"), file(3, "b"), file(5, "later")]),
        ("sibling", Some(point("parent", 2)), vec![file(6, "s"), file(8, "later")]),
        ("child", Some(point("parent", 4)), child),
    ];
    for (seconds, expected) in [
        (13, "? a b c d"),
        (16, "? a b c (d) e"),
        (19, "? a b c d (e) f"),
        (22, "? a (b) s (c) (d) (e) (f) g"),
    ] {
        assert_eq!(history(point("child", seconds), &logs), expected);
    }
}
