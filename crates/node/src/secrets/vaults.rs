//! Where each team's secrets are stored: in the repository if the node has one, and else in its
//! records. Two calls for one team must not run at once.

use std::sync::Arc;

use ortet_egress::SecretValue;
use ortet_store::Version;
use uuid::Uuid;

use super::keyring::{Keyring, Unopened};
use super::limits::NAME_CHARS;
use crate::error::Result;
use crate::records::{
    Change, Kind, Records, SealedRecord, SecretRecord, VaultRecord, Versioned, WebhookRecord,
};
use crate::repository::RepositoryClient;

const SHARED: ortet_store::Kind = ortet_store::Kind::Secrets;

pub(super) struct Vaults {
    pub records: Records,
    pub repository: Option<RepositoryClient>,
    pub keyring: Arc<Keyring>,
}

impl Vaults {
    /// Encrypts a value, so that it opens only as this version of this team's secret.
    pub(super) fn seal(
        &self,
        team: &str,
        (id, version): (&str, u32),
        value: &str,
    ) -> Result<SealedRecord> {
        self.keyring.seal(&["secret", team, id, &version.to_string()], value)
    }

    pub(super) fn unseal(&self, team: &str, it: &SecretRecord) -> Result<SecretValue, Unopened> {
        self.keyring.unseal(&["secret", team, &it.id, &it.version.to_string()], &it.value)
    }

    pub(super) fn seal_for_webhook(
        &self,
        team: &str,
        id: Uuid,
        text: &str,
    ) -> Result<SealedRecord> {
        self.keyring.seal(&["webhook", team, &id.to_string()], text)
    }

    pub(super) fn unseal_for_webhook(
        &self,
        team: &str,
        it: &WebhookRecord,
    ) -> Result<SecretValue, Unopened> {
        self.keyring.unseal(&["webhook", team, &it.id.to_string()], &it.secret)
    }

    pub(super) async fn read(&self, team: &str) -> Result<VaultRecord> {
        match (&self.repository, self.records.get(Kind::Secrets, team)?) {
            (None, own) => Ok(own.unwrap_or_else(|| empty(team))),
            (Some(repository), None) => Ok(read_shared(repository, team).await?.0),
            (Some(_), Some(_)) => Ok(self.edit(team, |_| Ok(())).await?.0),
        }
    }

    /// Gives the vault as `change` has left it, once that is durable. If another node writes first,
    /// `change` runs again.
    ///
    /// This also encrypts again what an earlier key has encrypted, and moves to the repository
    /// what the node stored before it had one.
    pub(super) async fn edit<T>(
        &self,
        team: &str,
        change: impl Fn(&mut VaultRecord) -> Result<T>,
    ) -> Result<(VaultRecord, T)> {
        let own: Option<VaultRecord> = self.records.get(Kind::Secrets, team)?;
        let Some(repository) = &self.repository else {
            let mut vault = own.unwrap_or_else(|| empty(team));
            self.use_current_key(team, &mut vault)?;
            let outcome = change(&mut vault)?;
            self.write_own(Change::put(Kind::Secrets, team, &vault)).await?;
            return Ok((vault, outcome));
        };
        loop {
            let (before, version) = read_shared(repository, team).await?;
            let mut vault = before.clone();
            own.iter().for_each(|own| merge(own, &mut vault));
            self.use_current_key(team, &mut vault)?;
            let outcome = change(&mut vault)?;
            if vault == before || write_shared(repository, team, &vault, version).await? {
                if own.is_some() {
                    self.write_own(Change::Delete(Kind::Secrets, team.into())).await?;
                }
                return Ok((vault, outcome));
            }
        }
    }

    /// The teams for which an edit that changes nothing has work to do.
    pub(super) async fn outdated(&self) -> Result<Vec<String>> {
        let is_outdated = |vault: &VaultRecord| {
            let webhooks = vault.webhooks.iter().map(|it| &it.secret);
            vault.secrets.iter().map(|it| &it.value).chain(webhooks).any(|it| self.is_old(it))
        };
        let mut vaults: Vec<VaultRecord> = self.records.all(Kind::Secrets)?;
        match &self.repository {
            None => vaults.retain(is_outdated),
            Some(repository) if self.keyring.has_earlier_keys() => {
                let all = repository.call_bulk(|it| {
                    let names = Vec::from_iter(it.list(SHARED)?.into_keys());
                    it.peek_all::<Versioned<VaultRecord>>(SHARED, &names)
                });
                // One that is damaged gives its error to its own team.
                let readable = all.await?.into_iter().flatten().flatten();
                vaults.extend(readable.map(|found| found.body.0).filter(is_outdated));
            }
            Some(_) => {}
        }
        Ok(vaults.into_iter().map(|vault| vault.team).collect())
    }

    fn is_old(&self, sealed: &SealedRecord) -> bool {
        sealed.key_id != self.keyring.current_id() && self.keyring.has_key_for(sealed)
    }

    fn use_current_key(&self, team: &str, vault: &mut VaultRecord) -> Result<()> {
        for secret in vault.secrets.iter_mut().filter(|it| self.is_old(&it.value)) {
            if let Ok(value) = self.unseal(team, secret) {
                secret.value = self.seal(team, (&secret.id, secret.version), value.expose())?;
            }
        }
        for webhook in vault.webhooks.iter_mut().filter(|it| self.is_old(&it.secret)) {
            if let Ok(value) = self.unseal_for_webhook(team, webhook) {
                webhook.secret = self.seal_for_webhook(team, webhook.id, value.expose())?;
            }
        }
        Ok(())
    }

    async fn write_own(&self, change: Change) -> Result<()> {
        self.records.write(vec![change]).await?;
        self.records.sync().await
    }
}

fn empty(team: &str) -> VaultRecord {
    VaultRecord { team: team.into(), secrets: Vec::new(), webhooks: Vec::new() }
}

/// The store hashes a name with a slash, so a team's name cannot pose as the hash of another's.
fn record_name(team: &str) -> String {
    format!("team/{team}")
}

async fn read_shared(
    repository: &RepositoryClient,
    team: &str,
) -> Result<(VaultRecord, Option<Version>)> {
    let name = record_name(team);
    let found = repository.call(move |it| it.peek::<Versioned<VaultRecord>>(SHARED, &name)).await?;
    Ok(found.map_or_else(|| (empty(team), None), |found| (found.body.0, Some(found.version))))
}

/// Gives false if another node has written since `version`.
async fn write_shared(
    repository: &RepositoryClient,
    team: &str,
    vault: &VaultRecord,
    version: Option<Version>,
) -> Result<bool> {
    let (name, body) = (record_name(team), Versioned(vault.clone()));
    let write =
        repository.call(move |it| it.put(SHARED, &name, version.as_ref(), &body, &[], None));
    Ok(write.await?.is_some())
}

/// Adds a node's own secrets to the shared ones. One whose name is taken gets its id as a suffix.
fn merge(own: &VaultRecord, shared: &mut VaultRecord) {
    for webhook in &own.webhooks {
        if shared.webhooks.iter().all(|it| it.id != webhook.id) {
            shared.webhooks.push(webhook.clone());
        }
    }
    for mut secret in own.secrets.iter().cloned() {
        if shared.secrets.iter().any(|it| it.id == secret.id) {
            continue;
        }
        if shared.secrets.iter().any(|it| it.name == secret.name) {
            let SecretRecord { name, id, .. } = &secret;
            let renamed = format!("{name:.*}-{id}", NAME_CHARS.saturating_sub(id.len() + 1));
            tracing::warn!(
                team = own.team,
                "the repository has another secret named {name}, so this node's is now {renamed}"
            );
            secret.name = renamed;
        }
        shared.secrets.push(secret);
    }
}
