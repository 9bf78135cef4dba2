//! Parsers for the values of flags.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::{Span, SpanRelativeTo};
use ortet_api::{Init, Runtime};

/// A runtime, by a name that help and completions list.
pub fn runtime() -> impl TypedValueParser<Value = Runtime> {
    PossibleValuesParser::new(["vm", "process"]).try_map(|name| name.parse::<Runtime>())
}

/// What a template starts when it boots.
pub fn init() -> impl TypedValueParser<Value = Init> {
    PossibleValuesParser::new(["none", "entrypoint", "systemd"])
        .try_map(|name| serde_json::from_value(name.into()))
}

/// Whole seconds, from `300`, `90s`, `10m`, `1h30m` or `7d`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let with_units = || {
        let time = text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours());
        u32::try_from(time.ok()?.as_secs()).ok()
    };
    text.parse()
        .ok()
        .or_else(with_units)
        .ok_or_else(|| "give seconds, or a time such as 90s, 10m, 1h30m or 7d".into())
}

/// `KEY=VALUE`; the value may hold anything.
pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("give KEY=VALUE".into()),
    }
}

/// `NAME=VALUE`, or `NAME` for this process's own value, which keeps a secret out of process lists.
pub fn variable(text: &str) -> Result<(String, String), String> {
    if text.contains('=') || text.is_empty() {
        return pair(text);
    }
    let value =
        std::env::var(text).map_err(|_| format!("{text} is not set here; give {text}=VALUE"))?;
    Ok((text.to_owned(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_units_and_cannot_be_negative() {
        assert_eq!(seconds("300"), Ok(300));
        assert_eq!(seconds("1h30m"), Ok(5400));
        assert_eq!(seconds("7d"), Ok(604_800));
        for bad in ["-5", "-5m", "soon", "", "99999999999"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_value_keeps_its_own_equals_signs() {
        assert_eq!(variable("A=b=c"), Ok(("A".into(), "b=c".into())));
        assert!(variable("=c").is_err());
    }
}
