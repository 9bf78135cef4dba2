//! Reads a `HEALTHCHECK` instruction.

use std::time::Duration;

use jiff::SignedDuration;

use super::flags::flags;
use super::lines::Line;
use super::parse::json_list;
use crate::Healthcheck;

pub(super) fn parse(line: &Line) -> Result<Healthcheck, String> {
    let (mut flags, rest) =
        flags(line, &["interval", "timeout", "start-period", "start-interval", "retries"])?;
    let (kind, command) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let test = match (&*kind.to_ascii_uppercase(), command.trim()) {
        ("NONE", "") => vec!["NONE".into()],
        ("CMD", text) if !text.is_empty() => match json_list(text) {
            Some(argv) => [vec!["CMD".into()], argv].concat(),
            None => vec!["CMD-SHELL".into(), text.into()],
        },
        _ => return Err("HEALTHCHECK takes NONE, or CMD and a command".into()),
    };
    let mut time = |name| {
        let Some(text) = flags.take_all(name).pop().filter(|text| text != "0") else {
            return Ok(0);
        };
        let time = text.parse::<SignedDuration>().ok().and_then(|it| Duration::try_from(it).ok());
        let nanoseconds = time.and_then(|it| u64::try_from(it.as_nanos()).ok());
        nanoseconds.ok_or_else(|| format!("--{name} needs a time such as 500ms, 30s or 1m30s"))
    };
    let (interval, timeout) = (time("interval")?, time("timeout")?);
    let (start_period, start_interval) = (time("start-period")?, time("start-interval")?);
    let retries = flags.take_all("retries").pop().map_or(Ok(0), |text| text.parse());
    let retries = retries.or(Err("--retries needs a number"))?;
    Ok(Healthcheck { test, interval, timeout, start_period, start_interval, retries })
}
