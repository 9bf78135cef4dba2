//! Reads records, with their layers or without.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::records::Envelope;
use super::{REQUESTS_AT_ONCE, Repository};
use crate::pointer::Pointer;
use crate::{Fault, Kind, Layer, LayerId, Result, Version, parallel};

/// How many names one request of a listing brings.
const NAMES_PER_LISTING: usize = 1000;

/// A record as it was read.
pub struct Record<T> {
    /// What its writer gave.
    pub body: T,
    /// What a write must name to replace it.
    pub version: Version,
    /// Its layers. While they are held, [`Layers::load`](crate::Layers::load) finds them.
    pub layers: Vec<Layer>,
}

impl<T> Record<T> {
    /// The same record, with its body converted.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Record<U> {
        Record { body: convert(self.body), version: self.version, layers: self.layers }
    }
}

/// A record that was read without its layers. A collection may delete those at any time.
pub struct Peeked<T> {
    /// What its writer gave.
    pub body: T,
    /// What a write must name to replace it.
    pub version: Version,
    /// The [stored size](Layer::stored_bytes) of each of its layers.
    pub layer_sizes: HashMap<LayerId, u64>,
}

impl Repository {
    /// The names and versions of the records of one kind. Some may be on their way out.
    pub fn list(&self, kind: Kind) -> Result<BTreeMap<String, Version>> {
        self.id()?;
        let entries = self.entries(kind.folder())?;
        self.check_still_there()?;
        Ok(entries.into_iter().map(|entry| (entry.name, entry.version)).collect())
    }

    /// The same for these names only. It lists the folder only if that is likely to be cheaper.
    pub fn versions(&self, kind: Kind, names: &[String]) -> Result<BTreeMap<String, Version>> {
        let found = if names.len() > NAMES_PER_LISTING {
            let mut all = self.list(kind)?;
            names.iter().map(|name| all.remove(&Kind::listed_name(name))).collect()
        } else {
            self.id()?;
            let version = |name: &String| {
                let key = kind.key(name);
                Ok(self.request("read", &key, || self.bucket.get(&key))?.map(|found| found.1))
            };
            let found = parallel::try_map(names, REQUESTS_AT_ONCE, version)?;
            if found.contains(&None) {
                self.check_still_there()?;
            }
            found
        };
        Ok(names.iter().zip(found).filter_map(|(name, it)| Some((name.clone(), it?))).collect())
    }

    /// Reads a record, and neither holds nor pins its layers.
    pub fn peek<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<Option<Peeked<T>>> {
        self.id()?;
        let found = self.peek_key(&kind.key(name))?;
        if found.is_none() {
            self.check_still_there()?;
        }
        Ok(found)
    }

    /// The same for many records at once. One that is damaged gives an error in its own place.
    pub fn peek_all<T: DeserializeOwned + Send>(
        &self,
        kind: Kind,
        names: &[String],
    ) -> Result<Vec<Result<Option<Peeked<T>>>>> {
        self.id()?;
        let peek = |name: &String| match self.peek_key(&kind.key(name)) {
            Err(error) if error.fault() != Fault::Damaged => Err(error),
            peeked => Ok(peeked),
        };
        let found = parallel::try_map(names, REQUESTS_AT_ONCE, peek)?;
        if found.iter().any(|record| matches!(record, Ok(None))) {
            self.check_still_there()?;
        }
        Ok(found)
    }

    fn peek_key<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Peeked<T>>> {
        let Some((Envelope { body: Some(body), layers, .. }, version)) = self.read(key)? else {
            return Ok(None);
        };
        let layer_sizes = layers.into_iter().map(|(id, pointer)| (id, pointer.bytes)).collect();
        Ok(Some(Peeked { body: self.decode_body(key, body)?, version, layer_sizes }))
    }

    fn decode_body<T: DeserializeOwned>(&self, key: &str, body: Value) -> Result<T> {
        serde_json::from_value(body).map_err(|error| {
            self.error(format!("read {key}"), io::Error::new(io::ErrorKind::InvalidData, error))
        })
    }

    /// Reads a record, and makes its layers usable on this node without fetching them.
    pub fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<Option<Record<T>>> {
        self.id()?;
        let key = kind.key(name);
        let mut found = self.read::<Envelope>(&key)?;
        loop {
            let Some((Envelope { body: Some(body), layers: pointers, .. }, version)) = found else {
                return self.check_still_there().map(|()| None);
            };
            let digests: BTreeSet<_> = pointers.values().map(Pointer::name).collect();
            let _needs: Vec<_> = digests.iter().map(|&it| self.layers.ledger.need(it)).collect();
            if !digests.iter().all(|&digest| self.is_confirmed(digest)) {
                self.pin(&digests)?;
                found = self.read(&key)?;
                if found.as_ref().is_none_or(|(_, now)| *now != version) {
                    continue;
                }
                self.confirm(digests);
            }
            let layers =
                pointers.iter().map(|(&id, pointer)| self.layers.get_or_reserve(id, pointer.bytes));
            let layers: Vec<_> = layers.collect();
            let new =
                layers.iter().zip(pointers.values()).filter(|(layer, _)| layer.pointer().is_none());
            let point =
                |&(layer, pointer): &(_, &Pointer)| self.layers.set_pointer(layer, pointer.clone());
            parallel::try_map(&new.collect::<Vec<_>>(), REQUESTS_AT_ONCE, point)?;
            return Ok(Some(Record { body: self.decode_body(&key, body)?, version, layers }));
        }
    }
}
