//! The version number that goes with every record.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// The version of the records that this node writes.
pub const VERSION: u32 = 1;

/// A record as it is stored or sent.
///
/// Version 1 is the bare record. A later one is `{"format": N, "record": ...}`, which no node
/// can mistake for a record of version 1.
pub struct Versioned<T>(pub T);

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    record: T,
}

impl<T: Serialize> Serialize for Versioned<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write(&self.0, VERSION, serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Versioned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        read(json.get(), VERSION).map(Self).map_err(D::Error::custom)
    }
}

fn write<S: Serializer>(record: &impl Serialize, format: u32, to: S) -> Result<S::Ok, S::Error> {
    match format {
        1 => record.serialize(to),
        _ => Envelope { format, record }.serialize(to),
    }
}

fn read<T: DeserializeOwned>(json: &str, newest: u32) -> serde_json::Result<T> {
    let (format, record) = serde_json::from_str::<Envelope<&RawValue>>(json)
        .map_or((1, json), |envelope| (envelope.format, envelope.record.get()));
    if format > newest {
        return Err(serde_json::Error::custom(format!(
            "the record has format version {format}, and this ortet reads versions up to \
             {newest}; run the newer ortet that wrote it"
        )));
    }
    serde_json::from_str(record)
}

#[cfg(test)]
mod tests {
    use serde_json::value::Serializer;

    use super::*;

    #[test]
    fn earlier_versions_are_read_and_a_later_one_is_refused_by_number() {
        let json = |version| write(&["a"], version, Serializer).unwrap().to_string();
        assert_eq!(json(1), r#"["a"]"#);
        assert_eq!(json(2), r#"{"format":2,"record":["a"]}"#);
        for version in [1, 2] {
            assert_eq!(read::<Vec<String>>(&json(version), 2).unwrap(), ["a"]);
        }
        // The number is checked before the content, whose shape may have changed.
        let error = serde_json::from_str::<Versioned<bool>>(&json(99)).err().unwrap().to_string();
        assert!(error.contains("format version 99"), "{error}");
    }
}
