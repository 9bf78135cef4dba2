//! Finds out whether a config was refused for a key that its table does not have.
//!
//! A TOML error has only a message and a position. So the key at that position is offered to the
//! config structs once more, alone, through a deserializer whose error keeps what serde reports.

use std::ops::Range;
use std::{fmt, iter};

use serde::de::value::MapDeserializer;
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};
use toml::de::DeTable;

pub struct UnknownKey {
    pub name: String,
    /// The keys that its table does have.
    pub known: Vec<&'static str>,
}

impl UnknownKey {
    /// The unknown key in `text` that `error` points at, if it points at one.
    pub fn find(text: &str, error: &toml::de::Error) -> Option<Self> {
        let file = DeTable::parse(text).ok()?;
        let path = path_to(file.get_ref(), &error.span()?)?;
        let refusal = match &path[..] {
            ["server", rest @ ..] => ortet_server::Config::deserialize(LoneKey(rest)).err(),
            ["cluster", rest @ ..] => ortet_cluster::Config::deserialize(LoneKey(rest)).err(),
            ["scheduler", rest @ ..] => {
                ortet_cluster::SchedulerConfig::deserialize(LoneKey(rest)).err()
            }
            path => ortet_node::Config::deserialize(LoneKey(path)).err(),
        };
        let Refusal::UnknownKey { known } = refusal? else { return None };
        let known = match path.len() {
            1 => [&["server"], known, &["cluster", "scheduler"]].concat(),
            _ => known.to_vec(),
        };
        Some(Self { name: (*path.last()?).into(), known })
    }

    /// The known key that is spelled most like this one.
    pub fn nearest(&self) -> Option<&'static str> {
        let name = self.name.to_lowercase();
        let likeness = |key: &str| strsim::jaro_winkler(key, &name);
        self.known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
    }
}

/// The names that lead from `table` to the key that is written at `span`, ending with that key.
fn path_to<'a>(table: &'a DeTable<'_>, span: &Range<usize>) -> Option<Vec<&'a str>> {
    table.iter().find_map(|(key, value)| {
        let mut path =
            if key.span() == *span { vec![] } else { path_to(value.get_ref().as_table()?, span)? };
        path.insert(0, &**key.get_ref());
        Some(path)
    })
}

/// Nested tables that hold nothing but this path. Its last key has no value.
struct LoneKey<'a>(&'a [&'a str]);

impl<'de> Deserializer<'de> for LoneKey<'_> {
    type Error = Refusal;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        let (key, rest) = self.0.split_first().ok_or(Refusal::Other)?;
        visitor.visit_map(MapDeserializer::new(iter::once((*key, LoneKey(rest)))))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Refusal> {
        visitor.visit_some(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Refusal> for LoneKey<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Why a struct did not accept a [`LoneKey`].
#[derive(Debug)]
enum Refusal {
    UnknownKey { known: &'static [&'static str] },
    Other,
}

impl de::Error for Refusal {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self::Other
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> Self {
        Self::UnknownKey { known }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl std::error::Error for Refusal {}
