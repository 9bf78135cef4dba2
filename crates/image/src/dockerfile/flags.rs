//! The `--name[=value]` words at the start of an instruction.

use std::collections::BTreeMap;

use super::lines::{Line, words};

/// Flags that need no value.
const SWITCHES: [&str; 2] = ["link", "parents"];

/// The values of each flag, in their order.
#[derive(Default)]
pub(super) struct Flags(BTreeMap<String, Vec<String>>);

impl Flags {
    /// The flag's last value.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)?.pop()
    }

    /// All of the flag's values, without their quotes.
    pub(super) fn take_all(&mut self, name: &str) -> Vec<String> {
        self.0.remove(name).into_iter().flatten().map(|it| it.replace(['"', '\''], "")).collect()
    }

    pub(super) fn is_on(&mut self, name: &str) -> Result<bool, String> {
        let value = self.take(name).map_or(Ok(false), |it| it.to_ascii_lowercase().parse());
        value.map_err(|_| format!("--{name} is either true or false"))
    }
}

/// The line's flags, and what follows them.
pub(super) fn flags<'a>(line: &'a Line, known: &[&str]) -> Result<(Flags, &'a str), String> {
    let (mut flags, mut rest) = (Flags::default(), line.rest.as_str());
    for word in words(rest, '\\') {
        let Some(flag) = word.strip_prefix("--") else { break };
        rest = rest[word.len()..].trim_start();
        let (name, value) = assignment(flag);
        if !known.contains(&name.as_str()) {
            return Err(format!("{:.100} --{name:.100} is not supported", line.keyword));
        }
        let value = value.or_else(|| SWITCHES.contains(&&*name).then(|| "true".into()));
        let value = value.ok_or_else(|| format!("--{name} needs a value, as in --{name}=value"))?;
        flags.0.entry(name).or_default().push(value);
    }
    Ok((flags, rest))
}

pub(super) fn assignment(word: &str) -> (String, Option<String>) {
    let split = word.split_once('=');
    split.map_or((word.into(), None), |(name, value)| (name.into(), Some(value.into())))
}
