//! Generates the tables of `docs/config.md` from the config structs, and tests that the page is
//! current. It is test code, so that it adds nothing to the product's build.
//!
//! A key's doc comment is laid out like this:
//!
//! - The first paragraph is its meaning, in the table.
//! - A paragraph that starts with `Default: ` says what happens while an optional key is unset.
//! - Any other paragraph is a note under the table.
//!
//! The path of a page in backticks, such as `docs/vmm.md#captures`, becomes a link.

mod defaults;
mod source;

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use self::source::{Field, Kind};
use super::{Config, UnknownKey};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PAGE: &str = "docs/config.md";
/// What comes before this line on the page is written by hand.
const MARKER: &str = "<!-- The rest is generated from the config structs' doc comments. To update it, \
                      run: UPDATE_CONFIG_PAGE=1 cargo test --bin ortet config::page -->\n";

/// The sections for the tables among `fields`, and for the tables inside those.
fn sections(prefix: &str, fields: &[Field], defaults: &BTreeMap<String, String>) -> String {
    let mut text = String::new();
    for field in fields {
        let (name, fields) = match &field.kind {
            Kind::Value { .. } => continue,
            Kind::Table(fields) => (format!("{prefix}{}", field.name), fields),
            Kind::NamedTables(fields) => (format!("{prefix}{}.NAME", field.name), fields),
        };
        let keys = keys(&name, fields, defaults);
        if prefix.is_empty() || !keys.is_empty() {
            let level = if prefix.is_empty() { "##" } else { "###" };
            text += &format!("\n{level} `[{name}]`\n\n{}\n{keys}", field.doc.join("\n\n"));
        }
        text += &sections(&format!("{name}."), fields, defaults);
    }
    text
}

/// A row for each key of `table`, followed by the notes.
fn keys(table: &str, fields: &[Field], defaults: &BTreeMap<String, String>) -> String {
    let (mut rows, mut notes) = (String::new(), String::new());
    for Field { name, doc, kind } in fields {
        let Kind::Value { type_name, optional } = kind else { continue };
        let Some((meaning, more)) = doc.split_first() else {
            panic!("{table}.{name} has no doc comment");
        };
        let mut default = match defaults.get(&format!("{table}.{name}")) {
            Some(value) => format!("`{value}`"),
            None if *optional => "unset".into(),
            None => "required".into(),
        };
        for paragraph in more {
            match paragraph.strip_prefix("Default: ").filter(|_| default == "unset") {
                Some(meanwhile) => default = meanwhile.trim_end_matches('.').into(),
                None => notes += &format!("- `{name}`: {paragraph}\n"),
            }
        }
        rows += &format!("| `{name}` | {type_name} | {default} | {meaning} |\n");
    }
    if rows.is_empty() {
        return rows;
    }
    let gap = if notes.is_empty() { "" } else { "\n" };
    format!("\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n{rows}{gap}{notes}")
}

fn link_pages(text: &str) -> String {
    let link = |(index, part): (usize, &str)| match part.strip_prefix("docs/") {
        _ if index % 2 == 0 => part.to_owned(),
        Some(target) => format!("[{}]({target})", target.split('#').next().unwrap_or(target)),
        None => format!("`{part}`"),
    };
    text.split('`').enumerate().map(link).collect()
}

/// The keys that the parser accepts in `table`, as it lists them when it refuses an unknown one.
/// There are none if `table` is not a table with fixed keys.
fn accepted_in(table: &str) -> Vec<&'static str> {
    let text = format!("{table}unknown = 0");
    let unknown = Config::from_toml(&text).err().and_then(|error| UnknownKey::find(&text, &error));
    unknown.map_or_else(Vec::new, |it| it.known)
}

/// The full name of every key under `table` that the parser accepts.
fn accepted_under(table: &str) -> Vec<String> {
    let mut keys = Vec::new();
    for key in accepted_in(table) {
        let mut inner = accepted_under(&format!("{table}{key}."));
        if inner.is_empty() {
            inner = accepted_under(&format!("{table}{key}.NAME."));
        }
        keys.extend(if inner.is_empty() { vec![format!("{table}{key}")] } else { inner });
    }
    keys
}

/// The full name of each key that `page` lists.
fn listed_on(page: &str) -> Vec<String> {
    let (mut table, mut keys) = ("", Vec::new());
    for line in page.lines() {
        let quoted = line.split('`').nth(1).unwrap_or_default();
        if line.starts_with('#') {
            table = quoted.trim_matches(['[', ']']);
        } else if line.starts_with("| `") {
            keys.push(format!("{table}.{quoted}"));
        }
    }
    keys
}

#[test]
fn the_page_is_current_and_lists_exactly_the_keys_that_the_parser_accepts() {
    let generated = link_pages(&sections("", &source::tables(), &defaults::all()));
    let (mut listed, mut accepted) = (listed_on(&generated), accepted_under(""));
    listed.sort();
    accepted.sort();
    assert_eq!(listed, accepted);

    let path = Path::new(ROOT).join(PAGE);
    let page = fs::read_to_string(&path).unwrap();
    let (by_hand, tables) = page.split_once(MARKER).expect("the page has lost its marker");
    if env::var_os("UPDATE_CONFIG_PAGE").is_some() {
        return fs::write(path, format!("{by_hand}{MARKER}{generated}")).unwrap();
    }
    assert!(tables == generated, "{PAGE} is stale.\n{MARKER}");
}

#[test]
fn writing_out_the_listed_defaults_changes_nothing() {
    let file: String =
        defaults::all().iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
    let (written, default) = (Config::parse(file.as_bytes()).unwrap(), Config::default());
    assert_eq!(written.node.backend, default.node.backend);
    assert_eq!(format!("{written:?}"), format!("{:?}", Config { text: file, ..default }));
}
