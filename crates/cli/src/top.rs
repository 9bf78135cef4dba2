//! `ortet top`: the console's overview, in a terminal.

use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::Result;
use console::{Term, style, truncate_str};
use ortet_api::client::Client;
use ortet_api::{HostLoad, Overview, OverviewPeriod, OverviewQuery, start_percentile};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::output::{mebibytes, printable, printable_json, relative};
use crate::shell::terminal::RawMode;

const INTERVAL: Duration = Duration::from_secs(2);
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const NAME_WIDTH: usize = 12;
const FIGURE_WIDTH: usize = 32;
/// `q`, Ctrl-C and Ctrl-D.
const QUIT_KEYS: [u8; 3] = [b'q', 3, 4];

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Press q to quit. Without a terminal, it prints the overview once, as JSON."
)]
pub struct Top {
    /// How far back to look, from 1 to 60
    #[arg(long, default_value_t = 15)]
    minutes: u32,
    /// Draw it once, and exit
    #[arg(long)]
    once: bool,
    /// Print it once as JSON, even on a terminal
    #[arg(long, conflicts_with = "once")]
    json: bool,
}

impl Top {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let query = OverviewQuery { minutes: Some(self.minutes) };
        let overview = client.overview(&query).await?;
        let is_live = io::stdout().is_terminal() && io::stdin().is_terminal();
        if self.once {
            let lines = self.lines(&overview, Term::stdout().size().1.into());
            return Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?);
        }
        if self.json || !is_live {
            let json = printable_json(&serde_json::to_string_pretty(&overview)?);
            return Ok(writeln!(io::stdout(), "{json}")?);
        }
        let mut terminated = signal(SignalKind::terminate())?;
        let _screen = Screen::enter()?;
        tokio::select! {
            failed = self.keep_drawing(client, &query, overview) => failed,
            _ = quit_key() => Ok(()),
            _ = terminated.recv() => Ok(()),
        }
    }

    /// A node that restarts does not end it.
    async fn keep_drawing(
        &self,
        client: &Client,
        query: &OverviewQuery,
        mut overview: Overview,
    ) -> Result<()> {
        let (mut resized, mut trouble) = (signal(SignalKind::window_change())?, None::<String>);
        loop {
            let (rows, columns) = Term::stdout().size();
            let mut lines = self.lines(&overview, columns.into());
            if let Some(trouble) = &trouble {
                let line = format!("Not up to date: {}", printable(trouble));
                lines[1] = style(truncate_str(&line, columns.into(), "…")).red().to_string();
            }
            lines.truncate(rows.into());
            write!(io::stdout(), "\x1b[H{}\x1b[J", lines.join("\x1b[K\r\n"))?;
            io::stdout().flush()?;
            let _ = tokio::time::timeout(INTERVAL, resized.recv()).await;
            match client.overview(query).await {
                Ok(newer) => (overview, trouble) = (newer, None),
                Err(error) => trouble = Some(error.to_string()),
            }
        }
    }

    fn lines(&self, overview: &Overview, columns: usize) -> Vec<String> {
        let Overview { team, load, periods, .. } = overview;
        let room = columns.saturating_sub(NAME_WIDTH + FIGURE_WIDTH + 1).max(1);
        let row = |name: &str, figure: String, value: &dyn Fn(&[OverviewPeriod]) -> f64, top| {
            let chunks = periods.rchunks(periods.len().div_ceil(room).max(1)).rev();
            let chart = style(bars(&chunks.map(value).collect::<Vec<_>>(), top)).cyan();
            format!("{name:NAME_WIDTH$}{figure:FIGURE_WIDTH$}{chart}")
        };
        let counted = |name: &str, count: fn(&OverviewPeriod) -> u64| {
            let sum = |periods: &[OverviewPeriod]| periods.iter().map(count).sum::<u64>();
            row(name, sum(periods).to_string(), &|it| sum(it) as f64, None)
        };
        let timed = |name: &str, percent| {
            let figure = start_percentile(periods, percent).map_or("-".into(), duration);
            row(name, figure, &|it| start_percentile(it, percent).unwrap_or(0) as f64, None)
        };
        let most = |periods: &[OverviewPeriod], value: fn(&OverviewPeriod) -> f64| {
            periods.iter().map(value).fold(0.0, f64::max)
        };

        let title = format!("Team {}, last {} minutes", printable(team), self.minutes);
        let missing = match overview.missing_nodes {
            0 => String::new(),
            count => format!("Nodes that do not answer, and are left out: {count}"),
        };
        let size = format!("{} vCPUs, {}", load.cpu_count, mebibytes(load.memory_mb));
        let running = format!("{} ({size})", load.running);
        let mut lines = vec![
            style(title).bold().to_string(),
            style(missing).yellow().to_string(),
            row("Running", running, &|it| most(it, |it| it.load.running as f64), None),
            row(
                "Paused",
                load.paused.to_string(),
                &|it| most(it, |it| it.load.paused as f64),
                None,
            ),
            counted("Starts", |period| period.starts.iter().map(|it| it.count).sum()),
            timed("Start p50", 50),
            timed("Start p99", 99),
            counted("Refused", |period| period.refusals),
            counted("Failures", |period| period.failures),
        ];
        if let Some(host) = periods.last().and_then(|period| period.host) {
            let HostLoad { cpu_count, busy_cpus, memory_mb, used_memory_mb } = host;
            let cpus = format!("{busy_cpus:.1} of {cpu_count} busy");
            let busy = |it: &OverviewPeriod| it.host.unwrap_or_default().busy_cpus;
            lines.push(row("Host CPUs", cpus, &|it| most(it, busy), Some(cpu_count as f64)));
            let memory = format!("{} of {}", mebibytes(used_memory_mb), mebibytes(memory_mb));
            let used = |it: &OverviewPeriod| it.host.unwrap_or_default().used_memory_mb as f64;
            lines.push(row("Host RAM", memory, &|it| most(it, used), Some(memory_mb as f64)));
        }
        if !overview.failures.is_empty() {
            lines.extend([String::new(), style("Platform failures").bold().to_string()]);
        }
        lines.extend(overview.failures.iter().map(|failure| {
            let (when, id) = (relative(failure.time), failure.sandbox_id.as_deref().unwrap_or("-"));
            printable(&format!("{when:NAME_WIDTH$}{id}  {}  {}", failure.kind, failure.detail))
        }));
        lines.iter().map(|line| truncate_str(line, columns, "…").into_owned()).collect()
    }
}

/// One bar for each value, full at `top` or else at the largest. Only a zero gets no bar.
fn bars(values: &[f64], top: Option<f64>) -> String {
    let top = top.unwrap_or_else(|| values.iter().copied().fold(0.0, f64::max));
    let bar = |value: &f64| {
        let reaches = |(eighths, _): &(u32, char)| *value <= top * f64::from(*eighths) / 8.0;
        (0..).zip(BARS).find(reaches).map_or('█', |(_, bar)| bar)
    };
    values.iter().map(bar).collect()
}

fn duration(micros: u64) -> String {
    match micros {
        ..1_000_000 => format!("{} ms", micros as f64 / 1e3),
        _ => format!("{} s", micros as f64 / 1e6),
    }
}

fn quit_key() -> oneshot::Receiver<()> {
    let (pressed, quit) = oneshot::channel();
    // A read by the runtime could not be cancelled, and would hold up the process's exit.
    std::thread::spawn(move || {
        let _ = io::stdin().lock().bytes().map_while(Result::ok).find(|it| QUIT_KEYS.contains(it));
        let _ = pressed.send(());
    });
    quit
}

/// The terminal's other screen, without a cursor. Dropping it brings the user's own back.
struct Screen {
    _keys: RawMode,
}

impl Screen {
    fn enter() -> io::Result<Self> {
        let screen = Self { _keys: RawMode::enter()? };
        write!(io::stdout(), "\x1b[?1049h\x1b[?25l").map(|()| screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = write!(io::stdout(), "\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
    }
}

#[cfg(test)]
mod tests {
    use ortet_api::PlatformFailure;

    use super::*;

    #[test]
    fn only_a_zero_gets_no_bar() {
        assert_eq!(bars(&[0.0, 0.1, 4.0, 8.0], None), " ▁▄█");
        assert_eq!(bars(&[0.0, 1.0, 3.0], Some(2.0)), " ▄█");
        assert_eq!(bars(&[0.0, 0.0], None), "  ");
    }

    #[test]
    fn a_failures_text_steers_no_terminal_and_every_line_fits() {
        let failure = PlatformFailure {
            time: jiff::Timestamp::now(),
            sandbox_id: None,
            node_id: String::new(),
            kind: "vmm_exit".into(),
            detail: format!("\x1b]0;title\x07{}", "long ".repeat(50)),
        };
        let periods = vec![OverviewPeriod::default(); 360];
        let overview = Overview { periods, failures: vec![failure], ..Overview::default() };
        let lines = Top { minutes: 60, once: true, json: false }.lines(&overview, 80);
        assert!(lines.last().unwrap().contains("\\u{1b}]0;title\\u{7}"), "{lines:?}");
        assert!(lines.iter().all(|line| console::measure_text_width(line) <= 80), "{lines:?}");
    }
}
