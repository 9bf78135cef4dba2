//! What the user sees. Results go to standard output, as a table on a terminal and as JSON
//! elsewhere. Notes, progress and errors go to standard error.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use console::{Alignment, measure_text_width, pad_str, style};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

/// How many requests a command with many arguments has in flight.
const CONCURRENT_REQUESTS: usize = 16;

/// Something that a table can show.
pub trait Row: Serialize {
    const COLUMNS: &[&str];

    /// One cell for each column. The first is what `--quiet` prints.
    fn cells(&self) -> Vec<String>;
}

/// The flags that choose how results are printed.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
    /// Print only ids, one on each line
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Format {
    /// Prints one result: in JSON, an object.
    pub fn one<R: Row>(self, row: &R) -> Result<()> {
        self.print(row, std::slice::from_ref(row))
    }

    /// Prints results: in JSON, an array.
    pub fn many<R: Row>(self, rows: &[R]) -> Result<()> {
        self.print(&rows, rows)
    }

    /// Whether results come as a table.
    pub fn is_table(self) -> bool {
        !(self.quiet || self.json) && io::stdout().is_terminal()
    }

    fn print<R: Row>(self, json: &impl Serialize, rows: &[R]) -> Result<()> {
        let text = if self.quiet {
            rows.iter().map(|row| printable(&row.cells()[0]) + "\n").collect()
        } else if !self.is_table() {
            printable_json(&serde_json::to_string_pretty(json)?) + "\n"
        } else {
            table(R::COLUMNS, rows.iter().map(Row::cells))
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

fn table(columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut lines: Vec<Vec<String>> = vec![columns.iter().map(ToString::to_string).collect()];
    lines.extend(rows.map(|cells| cells.iter().map(|cell| printable(cell)).collect()));
    let widest = |column: usize| lines.iter().map(|line| measure_text_width(&line[column])).max();
    let widths: Vec<usize> = (0..columns.len()).filter_map(widest).collect();
    let render = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths);
        let padded: Vec<_> =
            cells.map(|(cell, &width)| pad_str(cell, width, Alignment::Left, None)).collect();
        format!("{}\n", padded.join("   ").trim_end())
    };
    lines.iter().map(render).collect()
}

/// Text from a guest or another user, with nothing in it that could steer a terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if steers_a_terminal(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// The same JSON, with escapes also for the controls that JSON lets through.
pub fn printable_json(json: &str) -> String {
    let escape = |c: char| format!("\\u{:04x}", u32::from(c));
    json.chars()
        .map(|c| if c != '\n' && steers_a_terminal(c) { escape(c) } else { c.into() })
        .collect()
}

/// Controls, and the marks that reverse the direction of text.
fn steers_a_terminal(c: char) -> bool {
    c.is_control() && c != '\t' || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Tells the user something that is not a result.
pub fn note(text: &str) {
    for line in text.lines() {
        // With standard error gone, there is nobody to tell.
        let _ = writeln!(io::stderr(), "{}", printable(line));
    }
}

/// Tells the user why something failed.
pub fn report(error: &anyhow::Error) {
    let _ = write!(io::stderr(), "{} ", style("error:").for_stderr().red().bold());
    note(&format!("{error:#}"));
}

/// Does `action` for every name, so that one failure does not stop the rest.
pub async fn for_each<T>(names: &[String], action: impl AsyncFn(&str) -> Result<T>) -> Result<()> {
    let results = stream::iter(names).map(|name| action(name)).buffered(CONCURRENT_REQUESTS);
    let results: Vec<_> = results.collect().await;
    let mut errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    if names.len() == 1 {
        return errors.pop().map_or(Ok(()), Err);
    }
    errors.iter().for_each(report);
    if !errors.is_empty() {
        bail!("{} of {} failed", errors.len(), names.len());
    }
    Ok(())
}

/// `5m ago` or `in 2h`.
pub fn relative(time: Timestamp) -> String {
    let ahead = time.as_second() - Timestamp::now().as_second();
    let amount = match ahead.abs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    };
    if ahead > 0 { format!("in {amount}") } else { format!("{amount} ago") }
}

/// A size in MiB, for a table.
pub fn mebibytes(size: impl Into<u64>) -> String {
    match size.into() {
        size if size >= 1024 => format!("{:.1} GiB", size as f64 / 1024.0).replace(".0 ", " "),
        size => format!("{size} MiB"),
    }
}

/// A spinner or bar on standard error, if that is a terminal. Dropping it clears it.
/// The flag says whether its notes are printed.
pub struct Progress(ProgressBar, bool);

impl Progress {
    pub fn new(what: &str) -> Self {
        let progress = Self(ProgressBar::new_spinner(), true);
        progress.waiting(what);
        progress.0.enable_steady_tick(Duration::from_millis(100));
        progress
    }

    /// Shows work that is counted in items.
    pub fn counting(what: &str, total: usize) -> Self {
        let progress = Self::new(what);
        progress.0.set_length(total as u64);
        progress.show(what, "{spinner} {msg} {wide_bar} {pos}/{len} {eta:.dim}");
        progress
    }

    /// For one of many pieces of work, which must show nothing.
    pub fn silent() -> Self {
        Self(ProgressBar::hidden(), false)
    }

    /// Shows work of unknown length.
    pub fn waiting(&self, what: &str) {
        self.show(what, "{spinner} {msg} {elapsed:.dim}");
    }

    /// Shows work that is counted in bytes.
    pub fn bytes(&self, what: &str, done: u64, total: Option<u64>) {
        self.0.update(|state| {
            state.set_len(total.unwrap_or(0));
            state.set_pos(done);
        });
        match total {
            Some(_) => self.show(
                what,
                "{spinner} {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec:.dim}",
            ),
            None => self.show(what, "{spinner} {msg} {bytes} {bytes_per_sec:.dim}"),
        }
    }

    /// The bar, for wrapping a reader or writer in.
    pub fn bar(&self) -> &ProgressBar {
        &self.0
    }

    /// Prints a note above the bar.
    pub fn note(&self, text: &str) {
        if self.1 {
            self.0.suspend(|| note(text));
        }
    }

    fn show(&self, what: &str, template: &str) {
        self.0.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        self.0.set_message(printable(what));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Shows a spinner until `work` is done.
pub async fn waiting<T>(what: &str, work: impl Future<Output = T>) -> T {
    let _progress = Progress::new(what);
    work.await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_aligns_wide_characters_and_defuses_escapes() {
        let rows = [["日本", "\x1b[2J"], ["a", "b"]].map(|row| row.map(String::from).to_vec());
        let text = table(&["ID", "NOTE"], rows.into_iter());
        assert_eq!(text, "ID     NOTE\n日本   \\u{1b}[2J\na      b\n");
    }

    #[test]
    fn json_keeps_its_meaning_and_steers_no_terminal() {
        let text = "\x1b[2J \u{9b}2J \x7f \u{202e} é\n";
        let json = printable_json(&serde_json::to_string(text).unwrap());
        assert!(!json.contains(steers_a_terminal), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
