//! Options that come as metadata. The stock SDKs cannot send new fields, so the key `ortet.<name>`
//! stands for the field `<name>`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use ortet_node::HISTORY_KEY;

use crate::error::ApiError;

const PREFIX: &str = "ortet.";

pub(crate) const RUNTIME: &str = "ortet.runtime";
pub(crate) const DOWNLOADS: &str = "ortet.downloads";
pub(crate) const SERVICES: &str = "ortet.services";
pub(crate) const BANDWIDTH: &str = "ortet.bandwidth";
pub(crate) const DATASETS: &str = "ortet.datasets";

/// Every key that has a meaning.
const KEYS: &[&str] = &[RUNTIME, DOWNLOADS, SERVICES, BANDWIDTH, DATASETS, HISTORY_KEY];

/// How much of a key or a value an error repeats.
const SHOWN_CHARS: usize = 64;

type Metadata = BTreeMap<String, String>;

/// Refuses a key that looks like an option and is none, since it would be ignored.
pub(crate) fn check_keys(metadata: &Metadata) -> Result<(), ApiError> {
    if let Some(other) = metadata.get(HISTORY_KEY).filter(|it| *it != "on" && *it != "off") {
        let why =
            format!("metadata key {HISTORY_KEY:?} is {:?}; use \"on\" or \"off\"", shown(other));
        return Err(ApiError::invalid(why));
    }
    let is_unknown = |key: &&String| key.starts_with(PREFIX) && !KEYS.contains(&key.as_str());
    metadata.keys().find(is_unknown).map_or(Ok(()), |key| {
        Err(ApiError::invalid(format!(
            "unknown metadata key {:?}; keys that begin with {PREFIX:?} set options, and these \
             exist: {}",
            shown(key),
            KEYS.join(", ")
        )))
    })
}

/// Refuses to change a key that has set an option, since the option would stay as it is.
pub(crate) fn check_is_no_option(key: &str) -> Result<(), ApiError> {
    if !key.starts_with(PREFIX) {
        return Ok(());
    }
    Err(ApiError::invalid(format!(
        "the label {:?} cannot be changed; keys that begin with {PREFIX:?} set options when a \
         sandbox is created",
        shown(key)
    )))
}

/// An option's value, from its `field` or from its `key`. If both are given, they must agree.
pub(crate) fn option<T>(
    metadata: Option<&Metadata>,
    key: &str,
    field: Option<T>,
) -> Result<Option<T>, ApiError>
where
    T: FromStr<Err: Display> + Display + PartialEq,
{
    let Some(text) = metadata.and_then(|metadata| metadata.get(key)) else { return Ok(field) };
    let value = text.parse().map_err(|error: T::Err| {
        let why = error.to_string().replacen(text, &shown(text), 1);
        ApiError::invalid(format!("metadata key {key:?}: {why}"))
    })?;
    match field {
        Some(field) if field != value => Err(ApiError::invalid(format!(
            "the field {:?} is \"{field}\", and the metadata key {key:?} is \"{value}\"; give one \
             of them",
            key.trim_start_matches(PREFIX)
        ))),
        _ => Ok(Some(value)),
    }
}

fn shown(text: &str) -> String {
    text.chars().take(SHOWN_CHARS).collect()
}
