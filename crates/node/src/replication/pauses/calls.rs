//! Turns the protocol's calls into requests to the repository, and their results into its answers.

use std::time::UNIX_EPOCH;

use ortet_ownership::{Answer, Call, Goal, Offer, PauseId, Record, RepositoryId, Stage};
use ortet_store::{Kind, Layer, Repository, Version};

use super::PauseServices;
use crate::error::Result;
use crate::ownership::PausedSandbox;
use crate::records::{Offered, Versioned};

/// The calls that one goal makes about one sandbox.
pub(super) struct Calls<'a> {
    services: &'a PauseServices,
    id: &'a str,
    /// Whether a read makes the record's layers usable here, which costs further requests.
    needs_layers: bool,
    last_read: Option<Offered>,
    /// Keeps the layers of the last read usable.
    _layers: Vec<Layer>,
}

impl<'a> Calls<'a> {
    pub(super) fn new(services: &'a PauseServices, id: &'a str, goal: Goal) -> Self {
        let needs_layers = goal == Goal::TakeOver;
        Self { services, id, needs_layers, last_read: None, _layers: Vec::new() }
    }

    /// The record that the last read found.
    pub(super) fn take_last_read(&mut self) -> Option<Offered> {
        self.last_read.take()
    }

    /// `pause` is what the call writes, if it is a write.
    pub(super) async fn make(
        &mut self,
        call: Call<Version>,
        pause: Option<&PausedSandbox>,
    ) -> Result<Answer<Version>> {
        let pause = || pause.expect("only a pause is written");
        match call {
            Call::Read => self.read().await,
            Call::Write(stage, expected) => self.write(pause(), stage, expected).await,
            Call::Take(expected) => self.write(pause(), Stage::Open, Some(expected)).await,
            Call::Delete(expected) => {
                let id = self.id.to_owned();
                let delete = move |store: &Repository| store.delete(Kind::Sandbox, &id, &expected);
                let is_deleted = self.services.repository.call(delete).await?;
                Ok(if is_deleted { Answer::Deleted } else { Answer::Refused })
            }
        }
    }

    async fn read(&mut self) -> Result<Answer<Version>> {
        let (id, needs_layers) = (self.id.to_owned(), self.needs_layers);
        let read = move |store: &Repository| {
            let found = if needs_layers {
                store.get(Kind::Sandbox, &id)?.map(|it| (it.body, it.version, it.layers))
            } else {
                store.peek(Kind::Sandbox, &id)?.map(|it| (it.body, it.version, Vec::new()))
            };
            Ok((id_of(store)?, found))
        };
        let (repository, found) = self.services.repository.call(read).await?;
        let Some((Versioned::<Offered>(body), version, layers)) = found else {
            return Ok(Answer::Read(repository, None));
        };
        let record = Record {
            names_this_node: body.node == self.services.node_id,
            stage: match body {
                Offered { held: false, .. } => Stage::Open,
                Offered { reserved: true, .. } => Stage::Reserved,
                Offered { .. } => Stage::Withdrawn,
            },
            pause: PauseId(body.sandbox.info.end_at.as_nanosecond()),
            version,
        };
        (self.last_read, self._layers) = (Some(body), layers);
        Ok(Answer::Read(repository, Some(record)))
    }

    async fn write(
        &self,
        sandbox: &PausedSandbox,
        stage: Stage,
        expected: Option<Version>,
    ) -> Result<Answer<Version>> {
        let (layers, pause) = (&self.services.layers, sandbox.pause_id());
        sandbox.snapshot.mark_memory();
        let mut stacks = sandbox.stacks(layers);
        if stage == Stage::Withdrawn {
            // A pause that has lost a layer can still be killed.
            stacks.retain(|stack| layers.check_present(stack).is_ok());
        }
        // The retention may be extended while the record is not open. If a collection then deleted
        // the record at the old time, the pause would look taken.
        let expires_at = sandbox.info.paused.and_then(|paused| paused.expires_at);
        let expires_at = expires_at.filter(|_| stage == Stage::Open);
        let expires_at = expires_at.map(|time| UNIX_EPOCH + time.as_duration().unsigned_abs());
        let body = Versioned(Offered {
            node: self.services.node_id.clone(),
            sandbox: sandbox.record(),
            held: stage != Stage::Open,
            reserved: stage == Stage::Reserved,
        });
        let id = self.id.to_owned();
        let write = move |store: &Repository| {
            let repository = id_of(store)?;
            let written =
                store.put(Kind::Sandbox, &id, expected.as_ref(), &body, &stacks, expires_at)?;
            Ok(written.map_or(Answer::Refused, |version| {
                Answer::Written(stage, Offer { repository, pause, version })
            }))
        };
        self.services.repository.call(write).await
    }
}

fn id_of(repository: &Repository) -> ortet_store::Result<RepositoryId> {
    repository.id().map(|id| RepositoryId(id.as_u128()))
}
