//! Each team's secrets: values that clients write, that the egress proxy adds to requests, and that
//! histories leave out.
//!
//! ```text
//!  API, proxy ─► Secrets ─► copies ─► vaults ─► the repository, or else the node's records
//!                                        │
//!               ProxyAuthority ────► keyring
//! ```

mod authority;
mod copies;
mod keyring;
mod limits;
mod masks;
#[cfg(test)]
mod tests;
mod vaults;
mod webhooks;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use ortet_egress::{SecretError, SecretValue, Unavailable};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

pub(crate) use self::authority::ProxyAuthority;
use self::copies::Copies;
pub(crate) use self::keyring::Keyring;
use self::keyring::Unopened;
use self::vaults::Vaults;
use crate::error::{Error, Result};
use crate::lifetime::Lifetime;
use crate::random;
use crate::records::{Records, SecretRecord, VaultRecord};
use crate::repository::RepositoryClient;

/// How long a starting node waits before it tries again to bring stored secrets up to date.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

const REMEDY: &str = "If that cannot be mended, give the secret its value again, or delete it";

/// All that is told of a secret.
#[derive(Clone)]
pub struct SecretInfo {
    /// Starts with `sec_`.
    pub id: String,
    /// Unique in its team.
    pub name: String,
    /// How many values it has had.
    pub version: u32,
    /// The user's own labels.
    pub metadata: BTreeMap<String, String>,
    /// When it got its first value.
    pub created_at: Timestamp,
    /// When it got its current value.
    pub updated_at: Timestamp,
    /// What stands for its value in a rule.
    pub placeholder: String,
    /// Whether that is random, and not made from the name.
    pub is_randomized: bool,
}

impl SecretRecord {
    /// The part of its placeholder that names it.
    fn reference(&self) -> &str {
        self.random_reference.as_ref().unwrap_or(&self.name)
    }

    fn info(&self) -> SecretInfo {
        SecretInfo {
            id: self.id.clone(),
            name: self.name.clone(),
            version: self.version,
            metadata: self.metadata.clone(),
            created_at: self.created_at,
            updated_at: self.updated_at,
            placeholder: format!("${{e2b.secrets.{}}}", self.reference()),
            is_randomized: self.random_reference.is_some(),
        }
    }
}

/// Requests about secrets. Each finds a secret by its id or its name.
pub struct Secrets {
    copies: Arc<Copies>,
    lookups: Family<[(&'static str, &'static str); 1], Counter>,
    masks: parking_lot::Mutex<HashMap<String, masks::TeamMask>>,
}

impl Secrets {
    pub(crate) fn new(
        records: &Records,
        repository: Option<&RepositoryClient>,
        keyring: &Arc<Keyring>,
        lifetime: &Lifetime,
    ) -> Arc<Self> {
        let (records, repository) = (records.clone(), repository.cloned());
        let vaults = Vaults { records, repository, keyring: keyring.clone() };
        let (lookups, masks) = Default::default();
        Arc::new(Self { copies: Copies::new(vaults, lifetime), lookups, masks })
    }

    /// Stores a new secret.
    pub async fn create(
        &self,
        team: &str,
        name: &str,
        value: &str,
        metadata: BTreeMap<String, String>,
        is_randomized: bool,
    ) -> Result<SecretInfo> {
        let name = limits::canonical(name);
        limits::check_name(&name)?;
        limits::check_value(value)?;
        limits::check_metadata(&metadata)?;
        let (id, now) = ([limits::ID_PREFIX, &random::id()].concat(), Timestamp::now());
        let secret = SecretRecord {
            value: self.copies.vaults.seal(team, (&id, 1), value)?,
            id,
            name,
            version: 1,
            metadata,
            created_at: now,
            updated_at: now,
            random_reference: is_randomized.then(|| format!("v2.{}", &random::token()[..32])),
        };
        let info = secret.info();
        self.copies.edit(team, move |vaults, vault| add(&secret, vault, &vaults.keyring)).await?;
        self.add_to_mask(team, value);
        Ok(info)
    }

    /// Gives a secret its next version. Without `metadata`, it keeps what it has.
    pub async fn update(
        &self,
        team: &str,
        id_or_name: &str,
        value: &str,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<SecretInfo> {
        limits::check_value(value)?;
        metadata.iter().try_for_each(limits::check_metadata)?;
        let (owner, wanted) = (team.to_owned(), id_or_name.to_owned());
        let (text, value) = (value, SecretValue::new(value));
        let rotate = move |vaults: &Vaults, vault: &mut VaultRecord| {
            let index = position(vault, &wanted)?;
            let old = &vault.secrets[index];
            let version = old.version.saturating_add(1);
            let new = SecretRecord {
                version,
                value: vaults.seal(&owner, (&old.id, version), value.expose())?,
                metadata: metadata.as_ref().unwrap_or(&old.metadata).clone(),
                updated_at: Timestamp::now(),
                ..old.clone()
            };
            let growth = limits::stored_bytes(&new).saturating_sub(limits::stored_bytes(old));
            limits::check_room(vault, 0, growth)?;
            vault.secrets[index] = new;
            Ok(vault.secrets[index].info())
        };
        self.copies.edit(team, rotate).await.inspect(|_| self.add_to_mask(team, text))
    }

    /// Deletes a secret. Requests that need it fail from then on.
    pub async fn delete(&self, team: &str, id_or_name: &str) -> Result<()> {
        let wanted = id_or_name.to_owned();
        let remove = move |_: &Vaults, vault: &mut VaultRecord| {
            vault.secrets.remove(position(vault, &wanted)?);
            Ok(())
        };
        self.copies.edit(team, remove).await
    }

    /// Describes a secret.
    pub async fn get(&self, team: &str, id_or_name: &str) -> Result<SecretInfo> {
        let vault = self.copies.current(team).await?;
        Ok(vault.secrets[position(&vault, id_or_name)?].info())
    }

    /// Describes all of a team's secrets.
    pub async fn list(&self, team: &str) -> Result<Vec<SecretInfo>> {
        Ok(self.copies.current(team).await?.secrets.iter().map(SecretRecord::info).collect())
    }

    /// Moves the node's own secrets to its repository, and puts all secrets under the current key.
    pub(crate) async fn bring_up_to_date(self: Arc<Self>) {
        let attempt = async || {
            let mut outcome = Ok(());
            for team in self.copies.vaults.outdated().await? {
                let edited = self.copies.edit(&team, |_, _| Ok(())).await;
                let edited = edited.inspect(|()| tracing::info!(team, "stored its secrets again"));
                outcome = outcome.and(edited);
            }
            outcome
        };
        while let Err(error) = attempt().await {
            tracing::warn!(%error, "cannot bring the stored secrets up to date yet");
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub(crate) fn register_in(&self, all: &mut Registry) {
        let failures = self.copies.failed_refreshes.clone();
        all.register("secret_lookups", "Values that the proxy asked for", self.lookups.clone());
        all.register("secret_refresh_failures", "Failures to read secrets again", failures);
    }

    async fn look_up(&self, team: &str, reference: &str) -> Result<SecretValue, SecretError> {
        let find = |vault: &VaultRecord| {
            let secret = vault.secrets.iter().find(|secret| secret.reference() == reference)?;
            Some(self.copies.vaults.unseal(team, secret).map_err(|why| {
                let name = &secret.name;
                Unavailable(format!("cannot read the secret {name:?}: {why}. {REMEDY}")).into()
            }))
        };
        if let Some(found) = self.copies.recent(team).and_then(|vault| find(&vault)) {
            return found;
        }
        // Another node may have made it a moment ago.
        let vault = self.copies.current_for_guest(team).await;
        let vault = vault.map_err(|error| Unavailable(error.to_string()))?;
        find(&vault).unwrap_or(Err(SecretError::Missing))
    }
}

#[async_trait]
impl ortet_egress::Secrets for Secrets {
    async fn value(&self, team: &str, reference: &str) -> Result<SecretValue, SecretError> {
        let found = self.look_up(team, &limits::canonical(reference)).await;
        let outcome = match found {
            Ok(_) => "found",
            Err(SecretError::Missing) => "missing",
            Err(SecretError::Unavailable(_)) => "unavailable",
        };
        self.lookups.get_or_create(&[("outcome", outcome)]).inc();
        found
    }
}

fn position(vault: &VaultRecord, id_or_name: &str) -> Result<usize> {
    let wanted = limits::canonical(id_or_name);
    let found = vault.secrets.iter().position(|it| it.id == wanted || it.name == wanted);
    let shown: String = wanted.chars().take(limits::NAME_CHARS).collect();
    found.ok_or_else(|| Error::NotFound(format!("secret {shown:?} was not found")))
}

fn add(secret: &SecretRecord, vault: &mut VaultRecord, keyring: &Keyring) -> Result<()> {
    // An earlier attempt may have been written although its answer was lost.
    if vault.secrets.iter().any(|it| it.id == secret.id) {
        return Ok(());
    }
    if vault.secrets.iter().any(|it| it.name == secret.name) {
        return Err(Error::Conflict(format!("a secret named {:?} exists already", secret.name)));
    }
    // The nodes that wrote the others could not read this one. It is best to learn that now.
    if let Some(other) = vault.secrets.iter().find(|it| !keyring.has_key_for(&it.value)) {
        let (name, why) = (&other.name, Unopened::NoKey(other.value.key_id.clone()));
        return Err(Error::Conflict(format!(
            "cannot add a secret beside {name:?}: {why}. {REMEDY}"
        )));
    }
    limits::check_room(vault, 1, limits::stored_bytes(secret))?;
    vault.secrets.push(secret.clone());
    Ok(())
}
