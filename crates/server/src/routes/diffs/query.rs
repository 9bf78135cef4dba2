//! Queries with paths, which can be repeated and need not be UTF-8.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use percent_encoding::percent_decode_str;

use super::Result;
use crate::error::ApiError;
use crate::limits;

pub(super) struct Parameters(Vec<(&'static str, Vec<u8>)>);

impl Parameters {
    /// A misspelled key would give another diff than was meant, so all must be `known`.
    pub fn parse(uri: &Uri, known: &[&'static str]) -> Result<Self> {
        let decode = |text: &str| Vec::from_iter(percent_decode_str(&text.replace('+', " ")));
        let parse = |pair: &str| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let Some(key) = known.iter().find(|it| it.as_bytes() == decode(key)) else {
                let known = known.join(", ");
                return Err(ApiError::invalid(format!("The query has {key:?}; it takes {known}")));
            };
            Ok((*key, decode(value)))
        };
        let pairs = uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
        pairs.map(parse).collect::<Result<_>>().map(Self)
    }

    fn all(&self, key: &'static str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(other, _)| *other == key).map(|(_, value)| &value[..])
    }

    fn one(&self, key: &'static str) -> Result<Option<&[u8]>> {
        limits::at_most(key, "values", self.all(key).count(), 1)?;
        Ok(self.all(key).next())
    }

    pub fn paths(&self, key: &'static str) -> Vec<PathBuf> {
        self.all(key).map(|path| OsStr::from_bytes(path).into()).collect()
    }

    pub fn path(&self, key: &'static str) -> Result<Option<PathBuf>> {
        Ok(self.one(key)?.map(|path| OsStr::from_bytes(path).into()))
    }

    /// `what` completes the sentence "it must be".
    pub fn parsed<T: FromStr>(&self, key: &'static str, what: &str) -> Result<Option<T>> {
        let parse = |value| str::from_utf8(value).ok().and_then(|text| text.parse().ok());
        let invalid = || ApiError::invalid(format!("{key} must be {what}"));
        self.one(key)?.map(|value| parse(value).ok_or_else(invalid)).transpose()
    }

    pub fn limit(&self) -> Result<usize> {
        Ok(self.parsed("limit", "a whole number, and not negative")?.unwrap_or(usize::MAX))
    }

    pub fn state(&self, key: &'static str) -> Result<Option<String>> {
        let name: Option<String> = self.parsed(key, "UTF-8")?;
        name.iter().try_for_each(|name| limits::reference(key, name))?;
        Ok(name)
    }

    pub fn required_state(&self, key: &'static str) -> Result<String> {
        let missing =
            || ApiError::invalid(format!("{key} must name a sandbox, snapshot or template"));
        self.state(key)?.ok_or_else(missing)
    }
}
