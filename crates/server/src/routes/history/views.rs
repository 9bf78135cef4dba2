//! Entries of histories, and ended sandboxes, as the wire shows them.

use ortet_agent_proto::ENVD_VERSION;
use ortet_api::{
    HistoryCommand, HistoryEntry, HistoryEvent, HistoryFile, HistoryGap, HistoryOutput,
    HistoryProgram, ListedSandbox, SandboxConnection, SandboxState,
};
use ortet_history::{Command, Entry, Event, File, Gap, Output, Program, Shown, What};
use ortet_node::EndedSandbox;

use crate::App;

pub(super) const KINDS: [&str; 7] =
    ["command", "terminal", "file", "program", "connection", "event", "gap"];

pub(super) fn kind(entry: &Entry) -> &'static str {
    match &entry.what {
        What::Command(command) if command.is_terminal => "terminal",
        What::Command(_) | What::Exit(_) => "command",
        What::File(_) => "file",
        What::Program(_) => "program",
        What::Connection(_) => "connection",
        What::Event(_) | What::Rollback(_) => "event",
        What::Gap(_) => "gap",
    }
}

pub(super) fn entry(Shown { id, sandbox, undone_by, entry }: Shown) -> HistoryEntry {
    let (time, ended_at) = (entry.time, entry.ended_at);
    let source = if matches!(entry.what, What::Program(_)) { "guest" } else { "host" };
    let mut shown = HistoryEntry {
        id,
        sandbox_id: sandbox,
        time,
        ended_at,
        kind: kind(&entry).into(),
        source: source.into(),
        undone_by,
        ..HistoryEntry::default()
    };
    match entry.what {
        What::Command(it) => shown.command = Some(command(*it)),
        What::File(File { operation, path, destination, user, service, bytes, error }) => {
            shown.file =
                Some(HistoryFile { operation, path, destination, user, service, bytes, error });
        }
        What::Program(Program { argv, pid, parent_pid, uid, cwd }) => {
            shown.program = Some(HistoryProgram { argv, uid, pid, parent_pid, cwd });
        }
        What::Connection(it) => {
            shown.connection = Some(SandboxConnection {
                protocol: it.protocol,
                address: it.address,
                port: it.port,
                name: it.name,
                outcome: it.outcome,
                reason: it.reason,
                count: it.count,
                first_at: time,
                last_at: ended_at.unwrap_or(time),
                sent_bytes: it.sent_bytes,
                received_bytes: it.received_bytes,
            });
        }
        What::Event(Event { kind, blame, detail }) => {
            shown.event = Some(HistoryEvent { kind, blame, detail });
        }
        What::Gap(Gap { reason, entries, .. }) => shown.gap = Some(HistoryGap { reason, entries }),
        What::Exit(_) | What::Rollback(_) => {}
    }
    shown
}

fn command(it: Command) -> HistoryCommand {
    let state = match (it.exit_code, &it.error) {
        (Some(_), _) => "exited",
        (None, Some(_)) => "failed",
        _ if it.is_followed => "running",
        _ => "detached",
    };
    let output = |Output { bytes, head, omitted_bytes, tail }| {
        let (omitted_bytes, tail) = (omitted_bytes > 0).then_some((omitted_bytes, tail)).unzip();
        HistoryOutput { bytes, head, omitted_bytes, tail }
    };
    HistoryCommand {
        text: text(&it.argv),
        argv: it.argv,
        state: state.into(),
        user: it.user,
        cwd: it.cwd,
        service: it.service,
        pid: it.pid,
        exit_code: it.exit_code,
        error: it.error,
        stdout: it.stdout.map(output),
        stderr: it.stderr.map(output),
    }
}

fn text(argv: &[String]) -> String {
    let words = Vec::from_iter(argv.iter().map(String::as_str));
    match words[..] {
        [shell, "-l", "-c", script] | [shell, "-c" | "-lc", script]
            if ["/bin/bash", "/bin/sh", "bash", "sh"].contains(&shell) =>
        {
            script.into()
        }
        _ => words.join(" "),
    }
}

pub(super) fn ended(app: &App, ended: EndedSandbox) -> ListedSandbox {
    let (expires_at, it) = (Some(app.node.histories.expiry(&ended)), ended.summary);
    ListedSandbox {
        template_id: it.template_id,
        sandbox_id: it.id,
        client_id: it.node,
        started_at: it.started_at,
        end_at: it.ended_at.unwrap_or(it.written_at),
        cpu_count: it.vcpus,
        memory_mb: it.memory_mib,
        disk_size_mb: it.disk_mib,
        runtime: it.runtime.parse().unwrap_or_default(),
        state: SandboxState::Ended,
        envd_version: ENVD_VERSION.to_owned(),
        paused_retention_seconds: None,
        expires_at,
        alias: it.alias,
        metadata: Some(it.metadata),
        envd_unresponsive_at_pause: None,
        unavailable: None,
        volume_mounts: Vec::new(),
    }
}
