//! Takes up the sandboxes of the server that ran before, and clears away what it left half-made.

use std::sync::Arc;

use futures_util::future::join_all;
use ortet_blockd::Holding;

use super::Sandboxes;
use super::actor::{Actor, State};
use super::aside::Aside;
use crate::error::{Context, Result};
use crate::events::{Blame, Event, EventKind};
use crate::machine::Machine;
use crate::records::{Change, Kind, Record, SandboxRecord, StateRecord};

impl Sandboxes {
    /// Gives the step that sets the sandboxes going, to be taken once unused layers are swept:
    /// a sandbox that captures itself makes layers that the sweep would not know.
    pub(crate) async fn recover_all(&self) -> Result<impl FnOnce() + use<'_>> {
        let machines = &self.services.machines;
        let mut records: Vec<SandboxRecord> = self.services.journal.records.all(Kind::Sandbox)?;
        let lift = |record: &mut SandboxRecord| {
            let lifted =
                record.info.lift_default_expiry(self.services.config.auto_pause_retention_seconds);
            lifted.then(|| Change::put(Kind::Sandbox, &record.info.id, record))
        };
        let lifted = records.iter_mut().filter_map(lift).collect();
        self.services.journal.records.write(lifted).await?;
        let holdings =
            machines.blockd.holders().await.doing("ask the storage daemon for its images")?;

        let states = join_all(records.iter().map(|record| self.recover(record, &holdings))).await;
        // From here on an error would drop, and so kill, the machines just adopted.
        let warn = |what: &str, error: &dyn std::fmt::Display| {
            tracing::warn!(%error, "cannot remove orphaned {what}");
        };
        let mut recovered = Vec::new();
        for (SandboxRecord { info, .. }, state) in records.into_iter().zip(states) {
            let info = info.value().holding_start(&self.services.layers);
            match state {
                Ok(state) => recovered.push((Arc::new(info), state)),
                Err(error) => {
                    let event = Event::now(EventKind::NodeLost, Blame::Platform, error.to_string());
                    let ended = self.services.journal.record(&info, None, Some(event)).await;
                    ended.unwrap_or_else(|error| warn("records", &error));
                    self.services.history.end(&info);
                }
            }
        }

        let adopted = recovered.iter().filter_map(|(_, state)| match state {
            State::Running(machine, _) => Some(machine.record()),
            _ => None,
        });
        let (holders, instances): (Vec<_>, Vec<_>) =
            adopted.map(|m| (m.holder, m.instance)).unzip();
        machines.runtimes.reap(&instances).unwrap_or_else(|error| warn("machines", &error));
        for orphan in holdings.iter().filter(|holding| !holders.contains(&holding.holder)) {
            machines.blockd.release(&orphan.holder).await.unwrap_or_else(|e| warn("images", &e));
        }

        Ok(move || {
            for (info, state) in recovered {
                let adopted = matches!(state, State::Running(..));
                Actor::spawn(&self.services, info, state, adopted);
            }
        })
    }

    async fn recover(
        &self,
        SandboxRecord { info, state }: &SandboxRecord,
        holdings: &[Holding],
    ) -> Result<State> {
        let machines = &self.services.machines;
        match state {
            StateRecord::Paused(snapshot) => {
                Ok(State::Paused(Arc::new(snapshot.hold(&self.services.layers))))
            }
            StateRecord::Aside(aside) => {
                let aside = Aside::recover(aside, &self.services.layers)?;
                let lease = self.services.capacity.lease_adopted(&info.team, info.size.value())?;
                Ok(State::Aside(Box::new(aside), lease))
            }
            StateRecord::Running(machine) => {
                let holding = holdings.iter().find(|holding| holding.holder == machine.holder);
                // The host or the storage daemon went down, which no guest can cause. If only the
                // instance has ended, the machine is adopted and then reports how.
                let holding = holding.ok_or("it ended while no server ran").doing("find its VM")?;
                let egress = &info.settings.egress.value();
                let machine = Machine::adopt(machines, machine.clone(), holding, egress).await?;

                let lease = self.services.capacity.lease_adopted(&info.team, info.size.value())?;
                Ok(State::Running(Box::new(machine), lease))
            }
        }
    }
}
