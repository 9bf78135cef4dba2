//! Every format as release e3b0ada wrote it. These texts never change: users have them stored.

use ortet_store::Layers;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::*;
use crate::{Blame, EventKind, Retention};

const CONFIG: &str = r#"{"env":{"PATH":"/bin"},"user":"root","workdir":"/work",
    "entrypoint":["init"],"cmd":["sh"],"ports":["80/tcp"],"volumes":["/data"],"labels":{"a":"b"},
    "shell":["bash","-c"]}"#;
const LAYOUT: &str = r#"{"size":{"vcpus":1,"memory_mib":128},"config":CONFIG,
    "mounts":[{"path":"/mnt/a","read_only":true}]}"#;
const ORIGIN: &str = r#"{"vmm":{"vmm":"qemu","version":"7.2.22","accelerator":"emulated",
    "cpu_model":"Xeon"},"agent_protocol":1}"#;
const SNAPSHOT: &str = r#"{"layout":LAYOUT,"disks":[{"layers":[],"size":8192}],
    "memory":{"ram":{"layers":[],"size":134217728},"modules":{"layers":[],"size":4096},
    "devices":"KLUv/SAAAQAA","origin":ORIGIN,"frozen":true}}"#;
const SETTINGS: &str = r#"{"metadata":{"role":"warm"},"env":{"A":"1"},"auto_pause":true,
    "auto_pause_disk_only":false,"auto_resume":true,"retention":{"seconds":60},
    "egress":{"allow_out":["a.test"],"deny_out":["10.0.0.0/8"],"allow_internet":false},
    "ingress":{"allow_public_traffic":false,"expose_localhost_ports":true,
    "mask_request_host":"b.test","https_ports":[443]},"no_access_token":false,
    "disk_bytes_per_second":50000,"disk_ops_per_second":100}"#;
const INFO: &str = r#"{"id":"ichild","team":"admin","template_id":"t","alias":"tiny",
    "parent":"iparent","ancestors":["iparent"],"size":{"vcpus":1,"memory_mib":128},
    "disk_mib":10496,"started_at":TIME,"end_at":TIME,"access_token":"a","traffic_token":"b",
    "settings":SETTINGS,"pauses_at_deadline":true,
    "paused":{"disk_only":false,"unresponsive":true,"expires_at":TIME},"moves":2}"#;
const TEMPLATE: &str = r#"{"id":"t","team":"admin","name":"tiny","public":true,
    "is_snapshot":false,"created_at":TIME,"builds":[{"info":{"id":UUID,"template_id":"t",
    "state":"ready","failure":{"message":"no","step":"2"},"tags":["default"],
    "size":{"vcpus":1,"memory_mib":128},"disk_mib":10496,"sandbox_id":"iparent",
    "created_at":TIME,"updated_at":TIME},"min_free_disk_mib":512,
    "startup":{"start_cmd":"serve","ready_cmd":"true","user":"root","workdir":"~"},
    "image":SNAPSHOT,"warm":[{"guest":"e266ea3b","snapshot":SNAPSHOT,"for_others":true}],
    "ancestors":["iparent"]}]}"#;

/// `text`, with the JSON that each word in capitals stands for.
fn json(text: &str) -> Value {
    let parts = [
        ("TEMPLATE", TEMPLATE),
        ("INFO", INFO),
        ("SETTINGS", SETTINGS),
        ("SNAPSHOT", SNAPSHOT),
        ("ORIGIN", ORIGIN),
        ("LAYOUT", LAYOUT),
        ("CONFIG", CONFIG),
        ("STACK", r#"{"layers":[UUID],"size":4096}"#),
        ("UUID", r#""b10a94c6-9782-4133-8c57-c8e6b16dda35""#),
        ("TIME", r#""2026-12-26T11:11:32.039542842Z""#),
    ];
    let text = parts.iter().fold(text.to_owned(), |text, (word, part)| text.replace(word, part));
    serde_json::from_str(&text).unwrap()
}

/// Whether `now` has all that `then` has. It may have more fields.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

#[track_caller]
fn assert_keeps(record: &impl Serialize, text: &str) {
    let (now, then) = (serde_json::to_value(record).unwrap(), json(text));
    assert!(keeps(&now, &then), "{then}\nis now written as\n{now}");
}

/// Reads a released record, and checks that writing it again loses nothing.
#[track_caller]
fn read<T: Serialize + DeserializeOwned>(text: &str) -> T {
    let Versioned(record) = serde_json::from_value(json(text)).unwrap();
    assert_keeps(&record, text);
    record
}

#[test]
fn released_sandboxes_are_read() {
    let paused: SandboxRecord = read(r#"{"info":INFO,"state":{"paused":SNAPSHOT}}"#);
    let info = paused.info.value();
    assert_eq!((info.settings.retention, info.moves), (Retention::Seconds(60), 2));
    assert_keeps(&SandboxInfoRecord::of(&info), INFO);
    read::<SandboxRecord>(
        r#"{"info":INFO,"state":{"running":{"holder":"h","layout":LAYOUT,"origin":ORIGIN,
            "vm":{"pid":7,"start_time":9,"boot_id":"b","vmm":"qemu","memory_mib":128}}}}"#,
    );
    let retentions: Vec<sandbox::RetentionRecord> = read(r#"["default","forever"]"#);
    assert_eq!(retentions.value(), [Retention::Default, Retention::Forever]);
}

#[test]
fn released_templates_are_read() {
    let dir = tempfile::tempdir().unwrap();
    let template = read::<TemplateRecord>(TEMPLATE).hold(&Layers::open(dir.path()).unwrap());
    assert_keeps(&template.record(), TEMPLATE);
    read::<PublishedTemplateRecord>(r#"{"repository":UUID,"version":"1-2","template":TEMPLATE}"#);
    read::<Vec<BuildStateRecord>>(r#"["waiting","building","ready","failed"]"#);
    read::<Vec<LogEntryRecord>>(r#"[{"time":TIME,"level":"info","step":"1","message":"COPY"}]"#);
    read::<Vec<template::LevelRecord>>(r#"["debug","info","warn","error"]"#);
    read::<CachedDiskRecord>(r#"{"id":"admin/k","disk":STACK,"config":CONFIG,"used_at":TIME}"#);
    read::<ModuleDiskRecord>(r#"{"guest":"e266ea3b","disk":STACK}"#);
}

#[test]
fn released_events_are_read() {
    let event: EventRecord = read(r#"{"time":TIME,"kind":"oom_kill","blame":"guest","detail":""}"#);
    assert_eq!((event.value().kind, event.value().blame), (EventKind::OomKill, Blame::Guest));
    read::<Vec<event::EventKindRecord>>(
        r#"["created","paused","resumed","forked","snapshotted","rolled_back","moved","killed",
            "expired","oom_kill","pid_limit","disk_full","guest_frozen","guest_panic","vmm_exit",
            "storage_error","node_lost"]"#,
    );
    read::<Vec<event::BlameRecord>>(r#"["client","guest","platform"]"#);
}

#[test]
fn what_released_nodes_tell_each_other_is_read() {
    read::<OwnershipRecord>(
        r#"{"id":"ichild","standing":{"repository":UUID,"version":"1-2","held":false,
            "content":"1499f583131bfa88bc09320b9789bdd38d420e7468768c6de454c53a6b4a24f1",
            "paused_at":TIME}}"#,
    );
    read::<Offered>(
        r#"{"node":"n","sandbox":{"info":INFO,"state":{"paused":SNAPSHOT}},"held":true}"#,
    );
    read::<AdoptionRecord>(r#"{"id":"i","team":"a","from":"n","run_for":{"secs":5,"nanos":0}}"#);
    read::<ForkRecord>(
        r#"{"descent":{"team":"a","template_id":"t","alias":"tiny","parent":"i","ancestors":["i"]},
            "settings":SETTINGS,"timeout":{"secs":300,"nanos":0},"snapshot":SNAPSHOT}"#,
    );
}
