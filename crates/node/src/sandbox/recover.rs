//! Takes up the sandboxes of the server that ran before, and clears away what it left half-made.

use std::sync::Arc;

use futures_util::future::join_all;
use ortet_blockd::Holding;

use super::actor::{Actor, State};
use crate::db::{Change, Kind};
use crate::error::{Doing, Result};
use crate::events::{Blame, Event, EventKind};
use crate::machine::Machine;
use crate::records::{Record, SandboxInfoRecord, SandboxRecord, StateRecord};
use crate::{Node, Quota, Retention};

impl Node {
    /// Gives the step that sets the sandboxes going, to be taken once unused layers are swept:
    /// a sandbox that captures itself makes layers that the sweep would not know.
    pub(crate) async fn recover_sandboxes(&self) -> Result<impl FnOnce() + use<'_>> {
        let host = &self.0.host;
        let mut records: Vec<SandboxRecord> = self.0.db.all(Kind::Sandbox)?;
        let lift = |record: &mut SandboxRecord| {
            let lifted = self.lift_default_expiry(&mut record.info);
            lifted.then(|| Change::put(Kind::Sandbox, &record.info.id, record))
        };
        let lifted = records.iter_mut().filter_map(lift).collect();
        self.0.db.write(lifted).await?;
        let holdings =
            host.blockd.holders().await.doing("ask the storage daemon for its images")?;

        let states = join_all(records.iter().map(|record| self.recover(record, &holdings))).await;
        // From here on an error would drop, and so kill, the machines just adopted.
        let warn = |what: &str, error: &dyn std::fmt::Display| {
            tracing::warn!(%error, "cannot remove orphaned {what}");
        };
        let mut recovered = Vec::new();
        for (SandboxRecord { info, .. }, state) in records.into_iter().zip(states) {
            let info = info.value().holding_start(&host.layers);
            match state {
                Ok(state) => recovered.push((Arc::new(info), state)),
                Err(error) => {
                    let event = Event::now(EventKind::NodeLost, Blame::Platform, error.to_string());
                    let ended = self.record(&info, &State::Gone, Some(event)).await;
                    ended.unwrap_or_else(|error| warn("records", &error));
                }
            }
        }

        let machines = recovered.iter().filter_map(|(_, state)| match state {
            State::Running(machine, _) => Some(machine.record()),
            _ => None,
        });
        let (holders, instances): (Vec<_>, Vec<_>) =
            machines.map(|m| (m.holder, m.instance)).unzip();
        host.runtimes.reap(&instances).unwrap_or_else(|error| warn("machines", &error));
        for orphan in holdings.iter().filter(|holding| !holders.contains(&holding.holder)) {
            host.blockd.release(&orphan.holder).await.unwrap_or_else(|e| warn("images", &e));
        }

        Ok(move || {
            for (info, state) in recovered {
                let adopted = matches!(state, State::Running(..));
                Actor::spawn(self, info, state, adopted);
            }
        })
    }

    /// Takes away an expiry that neither the sandbox nor this node's config asks for. The first
    /// release gave one to every sandbox that paused at its deadline. Gives whether there was one.
    pub(super) fn lift_default_expiry(&self, info: &mut SandboxInfoRecord) -> bool {
        let is_unasked = self.0.host.config.auto_pause_retention_seconds.is_none()
            && info.pauses_at_deadline
            && info.settings.retention.value() == Retention::Default;
        is_unasked && info.paused.as_mut().and_then(|paused| paused.expires_at.take()).is_some()
    }

    async fn recover(
        &self,
        SandboxRecord { info, state }: &SandboxRecord,
        holdings: &[Holding],
    ) -> Result<State> {
        let host = &self.0.host;
        match state {
            StateRecord::Paused(snapshot) => {
                Ok(State::Paused(Box::new(snapshot.hold(&host.layers))))
            }
            StateRecord::Running(machine) => {
                let holding = holdings.iter().find(|holding| holding.holder == machine.holder);
                // The host or the storage daemon went down, which no guest can cause. If only the
                // instance has ended, the machine is adopted and then reports how.
                let holding = holding.ok_or("it ended while no server ran").doing("find its VM")?;
                let egress = &info.settings.egress.value();
                let machine = Machine::adopt(host, machine.clone(), holding, egress).await?;
                // It runs already, whatever the quota has become.
                let lease = self.0.ledger.lease(&info.team, info.size.value(), Quota::default())?;
                Ok(State::Running(Box::new(machine), Arc::new(lease)))
            }
        }
    }
}
