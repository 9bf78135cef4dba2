//! `ortet history`.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::Result;
use console::style;
use indicatif::HumanBytes;
use ortet_api::client::Client;
use ortet_api::{HistoryCommand, HistoryEntry, HistoryOutput, HistoryQuery};

use crate::output::{printable, printable_json};

/// How many lines of each end of an output are shown without `--full`.
const END_LINES: usize = 4;
/// The width of what comes before an entry's text.
const INDENT: &str = "                        ";

#[derive(Debug, clap::Args)]
pub struct History {
    /// A sandbox, which may have ended, or a snapshot
    id: String,
    /// Only entries of these kinds
    #[arg(long, value_delimiter = ',',
        value_parser = ["command", "terminal", "file", "program", "connection", "event", "gap"])]
    kind: Vec<String>,
    /// Leave out what it inherits from its ancestors
    #[arg(long)]
    own: bool,
    /// Begin where it parted from this other sandbox
    #[arg(long, value_name = "ID")]
    apart_from: Option<String>,
    /// Show all the output that is kept, and not only a few lines
    #[arg(long)]
    full: bool,
    /// Print JSON Lines even on a terminal
    #[arg(long, conflicts_with_all = ["text", "full"])]
    json: bool,
    /// Print text even into a pipe
    #[arg(long)]
    text: bool,
}

impl History {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let query = HistoryQuery {
            kind: (!self.kind.is_empty()).then(|| self.kind.join(",")),
            inherited: self.own.then_some(false),
            apart_from: self.apart_from,
            ..HistoryQuery::default()
        };
        let entries = client.history(&self.id, &query).await?;
        let is_text = self.text || self.full || !self.json && io::stdout().is_terminal();
        let (mut out, mut last) = (BufWriter::new(io::stdout()), None);
        for entry in &entries {
            if !is_text {
                writeln!(out, "{}", printable_json(&serde_json::to_string(entry)?))?;
                continue;
            }
            let place =
                (&entry.sandbox_id, entry.time.strftime("%F").to_string(), &entry.undone_by);
            if last.as_ref() != Some(&place) {
                let undone = if place.2.is_some() { ", taken back by a rollback" } else { "" };
                let heading = format!("In {}, on {} (UTC){undone}:", printable(place.0), place.1);
                writeln!(out, "{}", style(heading).bold())?;
            }
            last = Some(place);
            write_entry(&mut out, entry, self.full)?;
        }
        Ok(out.flush()?)
    }
}

/// Every line of a guest's text has a mark before it, so that none can pass for an entry.
fn write_entry(out: &mut impl Write, entry: &HistoryEntry, is_full: bool) -> io::Result<()> {
    let (text, facts) = describe(entry);
    let mut lines = text.split('\n').map(printable);
    let (time, kind) = (entry.time.strftime("%T%.3f"), printable(&entry.kind));
    write!(out, "{} {kind:<10} {}", style(time).dim(), lines.next().unwrap_or_default())?;
    lines.try_for_each(|line| write!(out, "\n{INDENT}> {line}"))?;
    match facts.is_empty() {
        true => writeln!(out)?,
        false => writeln!(out, "  {}", style(format!("({})", printable(&facts.join(", ")))).dim())?,
    }
    let Some(HistoryCommand { stdout, stderr, .. }) = &entry.command else { return Ok(()) };
    for (mark, output) in [("|", stdout), ("!", stderr)] {
        for line in output.iter().flat_map(|output| output_lines(output, is_full)) {
            match line {
                Some(line) => writeln!(out, "{INDENT}{mark} {}", printable(line))?,
                None => {
                    let all = HumanBytes(output.as_ref().map_or(0, |output| output.bytes));
                    writeln!(out, "{INDENT}{}", style(format!("… {all} in all")).dim())?;
                }
            }
        }
    }
    Ok(())
}

/// `None` stands for what is left out.
fn output_lines(output: &HistoryOutput, is_full: bool) -> Vec<Option<&str>> {
    let tail = output.tail.iter().flat_map(|tail| [None].into_iter().chain(tail.lines().map(Some)));
    let mut lines = Vec::from_iter(output.head.lines().map(Some).chain(tail));
    if !is_full && lines.len() > 2 * END_LINES + 1 {
        lines.splice(END_LINES..lines.len() - END_LINES, [None]);
        lines.dedup_by(|a, b| a.is_none() && b.is_none());
    }
    lines
}

/// What was done, and the facts to show after that.
fn describe(entry: &HistoryEntry) -> (String, Vec<String>) {
    let named =
        |name: &str, value: &Option<String>| value.as_ref().map(|it| format!("{name} {it}"));
    let (text, facts) = if let Some(it) = &entry.command {
        let state = it.exit_code.map_or_else(|| it.state.clone(), |code| format!("exit {code}"));
        let seconds = entry.ended_at.map(|end| end.duration_since(entry.time).as_secs_f64());
        let took = seconds.map(|seconds| format!("{seconds:.2} s"));
        let (user, cwd) = (named("as", &it.user), named("in", &it.cwd));
        (
            it.text.clone(),
            vec![Some(state), it.error.clone(), took, user, cwd, named("on", &it.service)],
        )
    } else if let Some(it) = &entry.file {
        let to = it.destination.as_ref().map_or(String::new(), |to| format!(" to {to}"));
        let size = it.bytes.map(|bytes| HumanBytes(bytes).to_string());
        let facts = vec![named("failed:", &it.error), size, named("on", &it.service)];
        (format!("{} {}{to}", it.operation, it.path), facts)
    } else if let Some(it) = &entry.program {
        (it.argv.join(" "), vec![Some("says the guest".into()), named("in", &it.cwd)])
    } else if let Some(it) = &entry.connection {
        let host = it.name.as_ref().unwrap_or(&it.address);
        let times = (it.count > 1).then(|| format!("{} times", it.count));
        let facts = vec![Some(it.outcome.clone()), it.reason.clone(), times];
        (format!("{} {host}:{}", it.protocol, it.port), facts)
    } else if let Some(it) = &entry.event {
        (format!("{}: {}", it.kind, it.detail), vec![Some(format!("blame: {}", it.blame))])
    } else if let Some(it) = &entry.gap {
        (it.reason.clone(), vec![it.entries.map(|count| format!("{count} entries missing"))])
    } else {
        Default::default()
    };
    (text, facts.into_iter().flatten().collect())
}
