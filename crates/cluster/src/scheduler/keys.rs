//! The cluster's API keys.

use tonic::Status;

use super::records::{self, Record};
use super::{Service, check_name};
use crate::protocol::*;

impl Service {
    pub(super) async fn find_key(&self, FindKey(sha256): FindKey) -> Result<Option<Key>, Status> {
        check_name(&sha256)?;
        Ok(match self.read(records::key(&sha256), false).await? {
            Some(Record::Key(key)) => Some(key),
            _ => None,
        })
    }

    pub(super) async fn list_keys(&self, _: ListKeys) -> Result<Vec<Key>, Status> {
        let mut keys: Vec<_> = self.store.mirror()?.keys().cloned().collect();
        keys.sort_by_key(|key| key.created_at);
        Ok(keys)
    }

    pub(super) async fn add_key(&self, AddKey(key): AddKey) -> Result<(), Status> {
        check_name(&key.sha256)?;
        if self.store.mirror()?.keys().count() >= MAX_KEYS {
            let why = format!("the cluster has {MAX_KEYS} keys, which is the limit; revoke some");
            return Err(Status::failed_precondition(why));
        }
        let name = records::key(&key.sha256);
        self.store.transact(1, move |it| it.put(name.clone(), Record::Key(key.clone()), 0)).await
    }

    pub(super) async fn revoke_key(&self, RevokeKey(id): RevokeKey) -> Result<bool, Status> {
        self.store
            .transact(1, move |draft| {
                let key = draft.mirror.keys().find(|key| key.id == id);
                key.map(|key| records::key(&key.sha256)).map(|name| draft.delete(name)).is_some()
            })
            .await
    }
}
