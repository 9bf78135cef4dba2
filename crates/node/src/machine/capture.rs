//! Capturing a running machine as a snapshot.
//!
//! ```text
//! copy ahead ─ freeze ─ stop ─┬─ cut the disks ─┬─ run, thaw ─┬─ seal the disks ───┬─►
//!                             └─ copy memory ───┘             └─ write a RAM layer ┘
//! ```
//!
//! A frozen guest is only copied. Files are written while it runs, and flushed by the caller: the
//! RAM layer is begun ahead if much was written, and all else follows the thaw.
//! If any step fails, the guest runs on and the next capture holds what this one would have.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use ortet_blockd::Urgency;
use ortet_store::{MAX_LAYERS, NextUse, Stack};

use super::{Machine, disk_slots};
use crate::CaptureCost;
use crate::capacity::releasing_turn_if_slow;
use crate::error::{Context, Error, Result, blocking};
use crate::events::Blame;
use crate::meters::Operation;
use crate::model::snapshot::{DeviceState, Memory, RamLayer, Snapshot};
use crate::runtime::{Copied, HeadStart, Scope};

#[derive(Clone, Copy)]
pub(crate) struct Capture {
    /// Leave RAM out, and have the guest flush its disks instead.
    pub disk_only: bool,
    pub freezing: Freezing,
    pub afterwards: Afterwards,
    pub operation: Operation,
}

impl Capture {
    /// One that the node takes of a machine of its own.
    pub(crate) fn of_builder(disk_only: bool, afterwards: Afterwards) -> Self {
        Self { disk_only, freezing: Freezing::Required, afterwards, operation: Operation::Build }
    }

    fn scope(self) -> Scope {
        if self.disk_only { Scope::Disks } else { Scope::DisksAndMemory }
    }

    fn next_use(self) -> NextUse {
        if matches!(self.operation, Operation::Fork) { NextUse::Read } else { NextUse::Sync }
    }
}

/// Whether the guest is asked to keep still first, under a runtime that needs its help.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freezing {
    Required,
    /// A guest that does not freeze is captured as it is.
    Tried,
    /// The guest is known not to answer.
    Skipped,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Afterwards {
    Run,
    /// The caller stops the machine, or calls [`Machine::resume_after_capture`].
    Hold,
}

pub(crate) struct Captured {
    pub snapshot: Snapshot,
    /// Whether the guest froze when asked.
    pub frozen: bool,
    pub cost: CaptureCost,
}

impl Machine {
    pub(crate) async fn capture(&mut self, how: Capture) -> Result<Captured> {
        let (machines, holder) = (self.machines.clone(), self.images.holder.clone());
        machines.services.capacity.disk.check_not_full()?;
        machines
            .without_waiting_for_room(&holder, Urgency::Capture, Box::pin(self.try_capture(how)))
            .await
    }

    async fn try_capture(&mut self, how: Capture) -> Result<Captured> {
        self.make_room().await?;
        let machines = self.machines.clone();
        let mut stopwatch = machines.services.meters.stopwatch(how.operation);
        let turn = match how.disk_only {
            true => None,
            false => Some(machines.services.capacity.capture_turn().await?),
        };
        stopwatch.lap("queue");
        // The copy is given up with the turn, which is what bounds the memory that copies take.
        let mut begun = None;
        let mut ahead = match turn {
            Some(turn) => Some((turn, self.copy_ahead(how, &mut begun).await?)),
            None => None,
        };
        let stopped = ahead.as_ref().map_or(Duration::ZERO, |(_, head_start)| head_start.stopped);
        stopwatch.lap("ahead");
        if !how.disk_only {
            self.hold_volumes().await;
        }
        let began = Instant::now();
        let scope = how.scope();
        // A guest that must flush its disks may have all of its RAM to write.
        let config = &self.machines.services.config;
        let limit = Duration::from_secs(match how.disk_only {
            true => config.boot_timeout_seconds,
            false => config.agent_timeout_seconds,
        });
        let freezing = async {
            if how.freezing == Freezing::Skipped {
                return Ok(false);
            }
            let freeze = self.instance.freeze(self.agent(), scope);
            self.within(limit, "freeze", freeze).await.map(|()| true)
        };
        let frozen = match releasing_turn_if_slow(&mut ahead, freezing).await {
            Ok(frozen) => frozen,
            Err(error) if how.freezing == Freezing::Required => {
                self.release_volumes();
                self.await_thaw(self.instance.thaw(self.agent(), scope)).await;
                return Err(error);
            }
            Err(error) => {
                tracing::warn!(vm = self.images.holder, %error, "capturing an unfrozen guest");
                false
            }
        };
        let (mut turn, mut head_start) = ahead.unzip();
        if turn.is_none() && !how.disk_only {
            head_start = Some(HeadStart::default());
            turn = machines.services.capacity.capture_turn().await.ok();
        }
        stopwatch.lap("freeze");
        let copied = self.copy(head_start).await;
        stopwatch.lap("copy");
        let held = copied.is_ok() && how.afterwards == Afterwards::Hold;
        if !held {
            self.resume_after_capture(how).await?;
            stopwatch.lap("thaw");
        }
        let mut cost = CaptureCost { frozen: stopped + began.elapsed(), ..CaptureCost::default() };
        let is_fork = matches!(how.operation, Operation::Fork);
        let mut stored = self.store(copied?, begun, frozen, how.next_use(), &mut cost).await;
        stopwatch.lap("store");
        // A fork's children are its trial, and their parent runs on.
        if let (Ok(snapshot), false) = (&stored, is_fork) {
            stored = self.prove_restorable(snapshot, &mut turn).await.and(stored);
        }
        drop(turn);
        if stored.is_err() && held {
            self.resume_after_capture(how).await?;
        }
        Ok(Captured { snapshot: stored?, frozen, cost })
    }

    /// Lets a captured guest run again. One that cannot is killed, so that its owner learns of
    /// it like any other death rather than keeping a sandbox that only seems to run.
    pub(crate) async fn resume_after_capture(&mut self, after: Capture) -> Result<()> {
        self.release_volumes();
        if self.suspended {
            return self.suspend().await;
        }
        // Sent at once, so that it is waiting for the guest when its CPUs start.
        let mut thawing = pin!(maybe_done(self.instance.thaw(self.agent(), after.scope())));
        thawing.as_mut().now_or_never();
        let resumed = self.instance.resume().await;
        self.link.entry.held.store(false, Relaxed);
        let thawed = async {
            thawing.as_mut().await;
            thawing.take_output().unwrap_or(Ok(()))
        };
        match resumed {
            Ok(()) => self.await_thaw(thawed).await,
            Err(_) => self.kill().await,
        }
        resumed
    }

    /// The disks of a machine that has ended, with every write that reached them.
    pub(crate) async fn last_disks(&mut self) -> Result<Snapshot> {
        let holder = &self.images.holder;
        self.machines
            .without_waiting_for_room(holder, Urgency::End, self.instance.kill_and_flush())
            .await;
        self.machines.blockd.cut(holder).await.doing("cut the disks")?;
        self.store(None, None, false, NextUse::Sync, &mut CaptureCost::default()).await
    }

    /// Stacks reach the format's limit only while merges fail, as on a full volume. A capture on
    /// top of one could never be restored.
    async fn make_room(&mut self) -> Result<()> {
        let full = |this: &Self| this.stacks().any(|stack| stack.layers.len() >= MAX_LAYERS - 1);
        if !full(self) {
            return Ok(());
        }
        self.seal_disks().await?;
        let (layers, ram) = (self.machines.services.layers.clone(), self.own.ram.clone());
        self.own.ram = blocking(move || Ok(ram.map(|ram| layers.compacted(&ram)))).await?;
        if full(self) {
            let why = "cannot merge the sandbox's layers; the node's volume may be full";
            return Err(Error::Platform(why.into()));
        }
        Ok(())
    }

    async fn await_thaw(&self, thaw: impl Future<Output = ortet_agent_client::Result<()>>) {
        if let Err(error) = self.ask("thaw", thaw).await {
            tracing::warn!(vm = self.images.holder, %error);
        }
    }

    /// If the guest has written much, this stores that at once, in a layer that it leaves in `begun`.
    async fn copy_ahead(
        &mut self,
        how: Capture,
        begun: &mut Option<RamLayer>,
    ) -> Result<HeadStart> {
        let mut ahead = self.copy_further(how, HeadStart::default()).await?;
        let Some(bulk) = ahead.bulk.take() else { return Ok(ahead) };
        let (layers, below) = (self.machines.services.layers.clone(), self.own.ram.clone());
        let stored = blocking(move || {
            let below = below.ok_or("it has no RAM image").doing("store the guest's RAM")?;
            RamLayer::new(&layers, &below, how.next_use())?.with(&*bulk)
        })
        .await;
        // First, since the store may have failed because the VMM has ended, and this says why.
        let ahead = self.copy_further(how, ahead).await?;
        *begun = Some(stored?);
        Ok(ahead)
    }

    async fn copy_further(&mut self, how: Capture, so_far: HeadStart) -> Result<HeadStart> {
        let copied = self.instance.copy_ahead(so_far).await;
        if copied.is_err() {
            self.resume_after_capture(how).await?;
        }
        copied
    }

    /// Without a head start, RAM is left out.
    async fn copy(&mut self, head_start: Option<HeadStart>) -> Result<Option<Copied>> {
        self.link.entry.held.store(true, Relaxed);
        let (blockd, holder) = (&self.machines.blockd, &self.images.holder);
        let cut = async { blockd.cut(holder).await.doing("cut the disks") };
        let mut copied = self.instance.copy(head_start, Box::pin(cut)).await;
        // A process that waits for its disk does not stop, and that need not be its own doing.
        if let Err(Error::NotCapturable { blame: blame @ Blame::Guest, .. }) = &mut copied
            && blockd.is_waiting(holder).await.unwrap_or(true)
        {
            *blame = Blame::Unknown;
        }
        copied
    }

    async fn store(
        &mut self,
        copied: Option<Copied>,
        begun: Option<RamLayer>,
        frozen: bool,
        next_use: NextUse,
        cost: &mut CaptureCost,
    ) -> Result<Snapshot> {
        let whole_size = copied.as_ref().and_then(|copied| copied.pages.whole_size());
        let empty = whole_size.map(|size| Stack { layers: Vec::new(), size });
        let (layers, below) =
            (self.machines.services.layers.clone(), empty.or_else(|| self.own.ram.clone()));
        let write_ram = blocking(move || {
            let Some(Copied { state, pages }) = copied else { return Ok(None) };
            let below = below.ok_or("it has no RAM image").doing("store the guest's RAM")?;
            // No later capture builds on a whole copy, so a fork's need never reach a layer.
            let is_whole = whole_size.is_some();
            let unstored = (is_whole && next_use == NextUse::Read).then(|| pages.clone());
            let (read_bytes, ram) = match unstored {
                Some(_) => (pages.bytes_read(), below.clone()),
                None => {
                    // A whole copy is restored on trial next.
                    let next_use = if is_whole { NextUse::ReadAndSync } else { next_use };
                    let layer =
                        begun.map_or_else(|| RamLayer::new(&layers, &below, next_use), Ok)?;
                    let layer = layer.with(&*pages)?;
                    (layer.bytes_read, layer.finish()?)
                }
            };
            let cost = (read_bytes, added_bytes(&below, &ram));
            Ok(Some((layers.compacted(&ram), unstored, DeviceState::pack(&state)?, cost)))
        });
        let (disk_bytes, written) = tokio::join!(self.seal_disks(), write_ram);
        cost.stored_bytes = disk_bytes?;
        let memory = written?.map(|(ram, unstored, devices, (read_bytes, stored_bytes))| {
            self.instance.commit();
            if whole_size.is_none() {
                self.own.ram = Some(ram.clone());
            }
            cost.read_bytes = read_bytes;
            cost.stored_bytes += stored_bytes;
            let (modules, origin) = (self.own.modules.clone(), self.origin.clone());
            Memory { ram, unstored, modules, devices, origin, frozen }
        });
        Ok(Snapshot { layout: self.layout.captured(), disks: self.disks.clone(), memory })
    }

    /// Brings `self.disks` up to the last cut, and gives the bytes that this added.
    async fn seal_disks(&mut self) -> Result<u64> {
        let (blockd, holder) = (&self.machines.blockd, &self.images.holder);
        let sealed = blockd.seal(holder).await.doing("seal the disks")?;
        self.link.entry.unsealed_bytes.store(0, Relaxed);
        let record_of = |slot| sealed.iter().find(|(s, _)| *s == slot).map(|(_, record)| record);
        // The daemon no longer deletes the new layers. So every disk takes its handles before
        // anything can fail or be cancelled, or the layers of the later disks would leak.
        let mut added = 0;
        for (slot, disk) in disk_slots().zip(&mut self.disks) {
            let Some(record) = record_of(slot) else { continue };
            let stack = self.machines.services.layers.hold(record);
            added += added_bytes(disk, &stack);
            *disk = stack;
        }
        for (slot, disk) in disk_slots().zip(&mut self.disks) {
            let Some(record) = record_of(slot) else { continue };
            let (layers, stack) = (self.machines.services.layers.clone(), disk.clone());
            layers.check_present(&stack).doing("open a sealed disk")?;
            let compact = blocking(move || Ok(layers.compacted(&stack))).await?;
            if compact.record() != *record {
                blockd.restack(holder, slot, &compact.record()).await.doing("compact a disk")?;
                *disk = compact;
            }
        }
        Ok(added)
    }
}

fn added_bytes(before: &Stack, after: &Stack) -> u64 {
    after.stored_bytes().saturating_sub(before.stored_bytes())
}
