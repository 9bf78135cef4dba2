//! The default of each key, taken from [`Config::default`] and written as TOML.
//!
//! The values are read from the `Debug` output, which the structs have already. Deriving
//! `Serialize` for them would add to the product's build.

use std::collections::BTreeMap;

use super::source::{self, Field, Kind};
use crate::config::Config;

/// By the key's full name. A key that is unset by default is absent.
pub fn all() -> BTreeMap<String, String> {
    let config = Config::default();
    let mut values = debug_values(&format!("{config:#?}"));
    // `[backend.oss]` hides its fields from `Debug`, since some of them are secrets.
    for (key, value) in toml::Table::try_from(&config.node.backend.oss).unwrap() {
        values.insert(format!("backend.oss.{key}"), value.to_string());
    }
    let keys = key_names("", &source::tables());
    values.retain(|key, _| keys.contains(key));
    values
}

fn key_names(prefix: &str, fields: &[Field]) -> Vec<String> {
    let names = fields.iter().flat_map(|Field { name, kind, .. }| match kind {
        Kind::Value { .. } => vec![format!("{prefix}{name}")],
        Kind::Table(fields) => key_names(&format!("{prefix}{name}."), fields),
        Kind::NamedTables(_) => vec![],
    });
    names.collect()
}

/// Reads what `{:#?}` prints: one field or list item on each line.
fn debug_values(text: &str) -> BTreeMap<String, String> {
    let (mut path, mut values) = (Vec::new(), BTreeMap::new());
    let mut lines = text.lines().map(|line| line.trim().trim_end_matches(','));
    while let Some(line) = lines.next() {
        let Some((name, value)) = line.split_once(": ") else {
            path.pop();
            continue;
        };
        let mut until = |end| lines.by_ref().take_while(|it| *it != end).map(as_toml).collect();
        let items: Vec<_> = match value {
            "[" => until("]"),
            "Some(" => until(")"),
            _ => vec![],
        };
        let value = match value {
            "None" => continue,
            "[" => format!("[{}]", items.join(", ")),
            "Some(" => items.concat(),
            _ if value.ends_with('{') => {
                path.push(name);
                continue;
            }
            _ => as_toml(value),
        };
        let key = format!("{}.{name}", path.join("."));
        values.insert(key.strip_prefix("node.").unwrap_or(&key).to_owned(), value);
    }
    values
}

/// Numbers, booleans and strings are TOML already. Addresses and enum variants become strings.
fn as_toml(value: &str) -> String {
    match value.parse::<toml::Value>() {
        Ok(_) => value.into(),
        Err(_) => format!("{:?}", source::snake_case(value)),
    }
}
