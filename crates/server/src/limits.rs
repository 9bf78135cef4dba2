//! Bounds on what a request may hold. `docs/api.md` lists them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::error::ApiError;

/// A template's or an image's name.
const REFERENCE_BYTES: usize = 1024;
const MAP_ENTRIES: usize = 4096;
const MAP_KEY_BYTES: usize = 1024;
/// Linux runs no program with an argument or a variable of 128 KiB.
const ARGUMENT_BYTES: usize = 126 * 1024;
const METADATA_BYTES: usize = 256 * 1024;
const VARIABLES_BYTES: usize = 512 * 1024;
pub(crate) const BUILD_STEPS: usize = 1000;
pub(crate) const HTTPS_PORTS: usize = 256;
pub(crate) const HOST_BYTES: usize = 260;
pub(crate) const LOG_ENTRIES: u32 = 1000;
pub(crate) const PATH_BYTES: usize = 4096;
/// Bytes or operations a second, which is far beyond any disk and within what both VMMs take.
pub(crate) const DISK_RATE: RangeInclusive<u64> = 1..=1_000_000_000_000;
pub(crate) const TEAMS: usize = 1000;
pub(crate) const PAGE: u32 = 100;
/// From an hour to a hundred years, as on E2B.
pub(crate) const RETENTION_SECONDS: RangeInclusive<u64> = 3600..=100 * 366 * 24 * 3600;
pub(crate) const TAGS: usize = 100;

pub(crate) fn within<T: PartialOrd + Display>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, ApiError> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(ApiError::invalid(format!("{what} is {value}; it must be {least} to {most}")))
}

pub(crate) fn at_most(what: &str, unit: &str, count: usize, most: usize) -> Result<(), ApiError> {
    if count <= most {
        return Ok(());
    }
    Err(ApiError::invalid(format!("{what} has {count} {unit}; the limit is {most}")))
}

pub(crate) fn reference(what: &str, text: &str) -> Result<(), ApiError> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err(ApiError::invalid(format!("{what} is empty or holds a control character")));
    }
    at_most(what, "bytes", text.len(), REFERENCE_BYTES)
}

/// Text that becomes one argument or variable of a program.
pub(crate) fn argument(what: &str, text: &str) -> Result<(), ApiError> {
    if text.contains('\0') {
        return Err(ApiError::invalid(format!("{what} holds a NUL character")));
    }
    at_most(what, "bytes", text.len(), ARGUMENT_BYTES)
}

pub(crate) fn metadata(map: &BTreeMap<String, String>) -> Result<(), ApiError> {
    bounded_map("metadata", map, METADATA_BYTES)
}

/// The messages name a variable, and never quote its value.
pub(crate) fn variables(what: &str, map: &BTreeMap<String, String>) -> Result<(), ApiError> {
    bounded_map(what, map, VARIABLES_BYTES)?;
    for (name, value) in map {
        if name.is_empty() || name.contains(['=', '\0']) {
            let message = format!("{what} has a name that is empty, or holds '=' or NUL");
            return Err(ApiError::invalid(message));
        }
        argument(&format!("{what}.{name}"), value)?;
    }
    Ok(())
}

fn bounded_map(what: &str, map: &BTreeMap<String, String>, bytes: usize) -> Result<(), ApiError> {
    at_most(what, "entries", map.len(), MAP_ENTRIES)?;
    let longest_key = map.keys().map(String::len).max().unwrap_or_default();
    at_most(what, "bytes in one key", longest_key, MAP_KEY_BYTES)?;
    at_most(what, "bytes", map.iter().map(|(key, value)| key.len() + value.len()).sum(), bytes)
}
