//! API keys: the admin's, and the teams'.
//!
//! A team key is shown once and stored only as its SHA-256. It has 160 random bits, so a slow hash
//! would add latency to every request and no safety.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use ortet_cluster::protocol::{Key as KeyRecord, MAX_KEYS};
use ortet_node::ADMIN_TEAM;
use ortet_util::Digest;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::secret::random;

/// Older SDKs refuse a key without it.
pub(crate) const KEY_PREFIX: &str = "e2b_";
const FORMAT_VERSION: u32 = 1;
const MAX_NAME_BYTES: usize = 128;
const MAX_TEAM_BYTES: usize = 64;

/// A failure to load or change keys. No message holds a key.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    /// A key file cannot be read or written.
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, io::Error),
    /// A key file is not what this server wrote.
    #[error("{0} is damaged ({1}); restore it, or delete it to start with new keys")]
    Damaged(PathBuf, String),
    /// A newer server wrote the file.
    #[error("{0} has format version {1} and this server reads {FORMAT_VERSION}; upgrade ortet")]
    Version(PathBuf, u32),
    /// The team's name cannot be part of a template's name.
    #[error("team must be 1 to {MAX_TEAM_BYTES} of a-z, 0-9, '-' and '_'")]
    Team,
    /// The key's label is too long or is not plain text.
    #[error("name must be at most {MAX_NAME_BYTES} bytes, without control characters")]
    Name,
    /// The node has all the keys it can have.
    #[error("this node has {MAX_KEYS} keys, which is the limit; revoke some")]
    Full,
}

/// Who a request comes from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Caller {
    pub team: Arc<str>,
    /// True for the admin key alone, not for other keys of its team.
    pub is_admin: bool,
}

impl Caller {
    pub fn admin() -> Self {
        Self { team: ADMIN_TEAM.into(), is_admin: true }
    }
}

#[derive(Deserialize, Serialize)]
struct KeyFile {
    version: u32,
    keys: Vec<KeyRecord>,
}

impl KeyFile {
    /// The version is checked first, because a later one may have another shape.
    fn parse(path: &Path, text: &str) -> Result<Self, KeyError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |error: serde_json::Error| KeyError::Damaged(path.into(), error.to_string());
        match serde_json::from_str::<Versioned>(text).map_err(damaged)?.version {
            FORMAT_VERSION => serde_json::from_str(text).map_err(damaged),
            other => Err(KeyError::Version(path.into(), other)),
        }
    }
}

pub(crate) struct Keys {
    path: PathBuf,
    admin: Digest,
    /// Held across a write to disk, which is why requests look at `callers` instead.
    records: Mutex<Vec<KeyRecord>>,
    callers: RwLock<HashMap<Digest, Caller>>,
}

impl Keys {
    /// Loads the keys. Without `admin_key`, it is read from `api-key`, which is made if missing.
    pub fn open(data_dir: &Path, admin_key: Option<String>) -> Result<Self, KeyError> {
        let admin_key =
            admin_key.map_or_else(|| stored_admin_key(&data_dir.join("api-key")), Ok)?;
        let path = data_dir.join("keys.json");
        let records = match read(&path)? {
            None => Vec::new(),
            Some(text) => KeyFile::parse(&path, &text)?.keys,
        };
        Ok(Self {
            admin: Digest::of(admin_key.trim()),
            callers: RwLock::new(index(&path, &records)?),
            records: Mutex::new(records),
            path,
        })
    }

    pub fn identify(&self, key: &[u8]) -> Option<Caller> {
        let digest = Digest::of(key);
        if digest == self.admin {
            return Some(Caller::admin());
        }
        self.callers.read().get(&digest).cloned()
    }

    /// Makes a key and gives it with its record, once that is on disk. Blocks.
    pub fn create(
        &self,
        team: &str,
        name: Option<String>,
    ) -> Result<(String, KeyRecord), KeyError> {
        let (key, record) = mint(team, name)?;
        let mut records = self.records.lock();
        if records.len() >= MAX_KEYS {
            return Err(KeyError::Full);
        }
        *records = self.store(records.iter().chain([&record]))?;
        Ok((key, record))
    }

    /// Oldest first. Blocks.
    pub fn list(&self) -> Vec<KeyRecord> {
        self.records.lock().clone()
    }

    /// False if there is no such key. Blocks.
    pub fn revoke(&self, id: &str) -> Result<bool, KeyError> {
        let mut records = self.records.lock();
        let found = records.iter().any(|record| record.id == id);
        if found {
            *records = self.store(records.iter().filter(|record| record.id != id))?;
        }
        Ok(found)
    }

    fn store<'a>(
        &self,
        records: impl Iterator<Item = &'a KeyRecord>,
    ) -> Result<Vec<KeyRecord>, KeyError> {
        let file = KeyFile { version: FORMAT_VERSION, keys: records.cloned().collect() };
        let json = serde_json::to_vec_pretty(&file).expect("records are plain data");
        write(&self.path, &json)?;
        *self.callers.write() = index(&self.path, &file.keys)?;
        Ok(file.keys)
    }
}

/// A new key, and all that is kept of it.
pub(crate) fn mint(team: &str, name: Option<String>) -> Result<(String, KeyRecord), KeyError> {
    check_team(team)?;
    if let Some(name) = &name
        && (name.len() > MAX_NAME_BYTES || name.contains(char::is_control))
    {
        return Err(KeyError::Name);
    }
    let key = new_key();
    let record = KeyRecord {
        id: format!("key_{}", hex::encode(random::<8>())),
        team: team.to_owned(),
        name,
        created_at: Timestamp::now(),
        sha256: Digest::of(&key).to_string(),
    };
    Ok((key, record))
}

pub(crate) fn view(record: KeyRecord, key: Option<String>) -> ortet_api::Key {
    let KeyRecord { id, team, name, created_at, .. } = record;
    ortet_api::Key { key_id: id, key, team, name, created_at }
}

fn index(path: &Path, records: &[KeyRecord]) -> Result<HashMap<Digest, Caller>, KeyError> {
    let entry = |record: &KeyRecord| {
        let mut digest = Digest([0; 32]);
        hex::decode_to_slice(&record.sha256, &mut digest.0)
            .map_err(|error| KeyError::Damaged(path.to_owned(), error.to_string()))?;
        Ok((digest, Caller { team: record.team.as_str().into(), is_admin: false }))
    };
    records.iter().map(entry).collect()
}

fn new_key() -> String {
    format!("{KEY_PREFIX}{}", hex::encode(random::<20>()))
}

fn stored_admin_key(path: &Path) -> Result<String, KeyError> {
    match read(path)? {
        Some(key) if key.trim().is_empty() => {
            Err(KeyError::Damaged(path.to_owned(), "it is empty".to_owned()))
        }
        Some(key) => Ok(key),
        None => {
            let key = new_key();
            write(path, format!("{key}\n").as_bytes())?;
            tracing::info!("made the admin key in {}", path.display());
            Ok(key)
        }
    }
}

fn read(path: &Path) -> Result<Option<String>, KeyError> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(KeyError::Io(path.to_owned(), error)),
    }
}

/// Replaces a file atomically and durably. Temporary files are made with mode 0600.
fn write(path: &Path, content: &[u8]) -> Result<(), KeyError> {
    let replace = || {
        let dir = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(dir)?.sync_all()
    };
    replace().map_err(|error| KeyError::Io(path.to_owned(), error))
}

pub(crate) fn check_team(name: &str) -> Result<(), KeyError> {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    let is_valid = (1..=MAX_TEAM_BYTES).contains(&name.len()) && name.bytes().all(allowed);
    is_valid.then_some(()).ok_or(KeyError::Team)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_admin_key_is_made_once_and_only_its_owner_can_read_it() {
        let dir = tempfile::tempdir().unwrap();
        Keys::open(dir.path(), None).unwrap();
        let path = dir.path().join("api-key");
        let key = fs::read_to_string(&path).unwrap();
        assert_eq!(key.trim().strip_prefix("e2b_").map(str::len), Some(40));
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        let keys = Keys::open(dir.path(), None).unwrap();
        assert!(keys.identify(key.trim().as_bytes()).unwrap().is_admin);

        let keys = Keys::open(dir.path(), Some("any string".to_owned())).unwrap();
        assert!(keys.identify(b"any string").unwrap().is_admin);
        assert_eq!(keys.identify(key.trim().as_bytes()), None);
        assert_eq!(keys.identify(b""), None);
    }

    #[test]
    fn team_keys_and_revocations_survive_a_restart_and_no_key_is_stored() {
        let dir = tempfile::tempdir().unwrap();
        let keys = Keys::open(dir.path(), None).unwrap();
        let (kept, _) = keys.create(ADMIN_TEAM, None).unwrap();
        let (revoked, record) = keys.create("blue", Some("ci".to_owned())).unwrap();
        assert_eq!(&*keys.identify(revoked.as_bytes()).unwrap().team, "blue");
        assert!(keys.revoke(&record.id).unwrap());
        assert!(!keys.revoke(&record.id).unwrap());

        for keys in [keys, Keys::open(dir.path(), None).unwrap()] {
            assert!(!keys.identify(kept.as_bytes()).unwrap().is_admin);
            assert_eq!(keys.identify(revoked.as_bytes()), None);
        }
        let stored = fs::read_to_string(dir.path().join("keys.json")).unwrap();
        assert!(!stored.contains(&kept[KEY_PREFIX.len()..]));
    }

    #[test]
    fn a_damaged_or_newer_key_file_stops_the_server_and_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("keys.json");
        for (content, cause) in [("{", "damaged"), (r#"{"version": 2, "keys": {}}"#, "version 2")] {
            fs::write(&path, content).unwrap();
            let error = Keys::open(dir.path(), None).err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
            assert_eq!(fs::read_to_string(&path).unwrap(), content);
        }
    }
}
