//! One client of the node, who remembers what it was promised.
//!
//! A guest's state is a list of words. Each is written as one block of a file on its disk and of
//! one in its RAM, so writing it again does no harm, and any loss changes a checksum.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ortet_api::client::{Client, Error, Exec, metadata_filter};
use ortet_api::{
    ConnectRequest, ForkRequest, NewSandbox, PauseRequest, Sandbox, SandboxEvent, SandboxOptions,
    SandboxQuery, SandboxState, SnapshotRequest,
};

use super::faults::{Moment, Weather};
use crate::harness::{PATIENCE, TEMPLATE, in_time, sha256, until};

const LIFETIME: Option<u32> = Some(86_400);
/// What the event of a read or write that failed says.
const IO_ERROR: &str = "of the guest's disk failed";
const MOST_SNAPSHOTS: usize = 3;
const BUSY: &str = "until [ -e /stop ]; do date >/busy; sleep 1; done; exit 7";
const CHECKSUMS: &str = "dd if=/words bs=1M iflag=direct status=none | sha256sum; \
                         sha256sum </dev/shm/words";

/// What a guest must hold.
#[derive(Clone, Default)]
struct Content {
    words: Vec<u32>,
    /// The pid of [`BUSY`].
    busy: Option<u32>,
}

struct Held {
    info: Sandbox,
    content: Content,
    /// From before it last started. `None` while it is paused, when no fault may end it.
    running_since: Option<Moment>,
}

/// A fault has ended the sandbox, as it was entitled to.
struct Ended;

pub struct User<'a> {
    label: BTreeMap<String, String>,
    client: &'a Client,
    weather: &'a Weather,
    rng: Rng,
    sandboxes: Vec<Held>,
    snapshots: Vec<(String, Content)>,
    pub done: u32,
    pub lost: u32,
    /// How many failures it has held against the faults.
    pub blames: Cell<u32>,
}

impl<'a> User<'a> {
    pub fn new(number: usize, client: &'a Client, weather: &'a Weather, rng: Rng) -> Self {
        let (label, (sandboxes, snapshots)) =
            ([("user".into(), number.to_string())].into(), Default::default());
        Self {
            label,
            client,
            weather,
            rng,
            sandboxes,
            snapshots,
            done: 0,
            lost: 0,
            blames: Cell::new(0),
        }
    }

    /// Works until the faults end, and keeps up to `most` sandboxes.
    pub async fn work(&mut self, most: usize) {
        while !self.weather.is_over() {
            if self.sandboxes.is_empty() {
                self.create().await;
                continue;
            }
            let mut held = self.sandboxes.swap_remove(self.rng.usize(..self.sandboxes.len()));
            let outcome = self.step(&mut held).await;
            self.keep_unless_ended(held, outcome).await;
            if self.sandboxes.len() > most {
                self.kill(&self.sandboxes[0].info.sandbox_id).await;
                self.sandboxes.remove(0);
            }
            self.done += 1;
        }
    }

    async fn keep_unless_ended(&mut self, held: Held, outcome: Result<(), Ended>) {
        if outcome.is_ok() && self.check_unspoiled(&held).await.is_ok() {
            return self.sandboxes.push(held);
        }
        self.lost += 1;
        self.kill(&held.info.sandbox_id).await;
    }

    /// What has happened to a sandbox that no client asked for.
    async fn failures(&self, id: &str) -> Vec<SandboxEvent> {
        let mut events = None;
        until("the node answers", async || {
            events = self.client.events(id).await.ok();
            events.is_some()
        })
        .await;
        events.into_iter().flatten().filter(|event| event.blame != "client").collect()
    }

    /// A guest that has had an I/O error runs on, and its events tell its owner to discard it.
    async fn check_unspoiled(&self, held: &Held) -> Result<(), Ended> {
        let failures = self.failures(&held.info.sandbox_id).await;
        let is_io_error = |event: &SandboxEvent| event.detail.contains(IO_ERROR);
        if failures.iter().any(is_io_error) { Err(Ended) } else { Ok(()) }
    }

    async fn step(&mut self, held: &mut Held) -> Result<(), Ended> {
        match self.rng.u8(..12) {
            0..4 => self.write(held).await,
            4..6 => self.check(held).await,
            6..8 => self.pause(held).await,
            8 => self.fork(held).await,
            9 => self.snapshot(held).await,
            10 => self.walk_away(held).await,
            _ => {
                self.create().await;
                Ok(())
            }
        }
    }

    /// Repeats a request until it is answered. It may fail only during a fault, because one has
    /// ended the sandbox that it is about, or because the host is too busy to admit it.
    async fn insist<T>(
        &self,
        about: Option<&Held>,
        what: &str,
        request: impl AsyncFn() -> Result<T, Error>,
    ) -> Result<T, Ended> {
        let began = Instant::now();
        loop {
            let moment = self.weather.now();
            let error = match in_time(what, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if let Some(held) = about {
                self.check_unspoiled(held).await?;
            }
            let id = about.map_or("", |held| &held.info.sandbox_id);
            let since = about.and_then(|held| held.running_since);
            let mortal = || since.is_some_and(|since| self.weather.may_have_ended(id, since));
            let is_busy = error.to_string().contains("maximum number of concurrent");
            let excused = is_busy || mortal() || self.weather.stormed_since(moment);
            assert!(excused && began.elapsed() < PATIENCE, "{what} of {id} failed: {error}");
            self.weather.calm().await;
            if about.is_some()
                && let Some(end) = self.end_of(id).await
            {
                assert!(mortal() && end.blame == "platform", "{id} was lost in {what}: {end:?}");
                return Err(Ended);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// The last failure of a sandbox that is gone, or of which only the disk is left.
    async fn end_of(&self, id: &str) -> Option<SandboxEvent> {
        let is_gone = self.client.sandbox(id).await.is_err_and(|error| is(404, &error));
        let mut failures = self.client.events(id).await.ok()?;
        failures.retain(|event| event.blame != "client");
        assert!(!is_gone || !failures.is_empty(), "{id} is gone, and no event says why");
        failures.into_iter().rfind(|event| is_gone || event.kind == "paused")
    }

    async fn must<T>(&self, what: &str, request: impl AsyncFn() -> Result<T, Error>) -> T {
        self.insist(None, what, request).await.unwrap_or_else(|Ended| unreachable!())
    }

    async fn sh(&self, held: &mut Held, script: &str) -> Result<String, Ended> {
        if held.running_since.is_none() {
            let id = &held.info.sandbox_id;
            let get = async || self.client.sandbox(id).await;
            assert_eq!(
                self.insist(Some(held), "a get", get).await?.listed.state,
                SandboxState::Paused
            );
            held.running_since = Some(self.weather.now());
        }
        // A pause that was never acknowledged may have happened all the same.
        let (id, envd) = (&held.info.sandbox_id, self.client.envd(&held.info));
        let run = async || {
            self.client
                .connect(id, &ConnectRequest { timeout: LIFETIME, ..Default::default() })
                .await?;
            envd.run(&Exec::shell(script)).await
        };
        let output = self.insist(Some(held), script, run).await?;
        if output.exit.code != 0 {
            // A guest whose disk has just died can still answer, until the node ends it.
            let failed = format!("{output:?}");
            let again = async || Err::<(), _>(Error::Protocol(failed.clone()));
            self.insist(Some(held), script, again).await?;
        }
        Ok(String::from_utf8(output.stdout).unwrap())
    }

    async fn write(&mut self, held: &mut Held) -> Result<(), Ended> {
        let (word, block) = (self.rng.u32(..), held.content.words.len());
        let script = format!(
            "set -eo pipefail; for file in /words /dev/shm/words; do printf '%4096s' {word} | \
             dd of=$file bs=4096 seek={block} conv=notrunc iflag=fullblock status=none; done"
        );
        self.sh(held, &script).await?;
        held.content.words.push(word);
        Ok(())
    }

    async fn check(&self, held: &mut Held) -> Result<(), Ended> {
        let blocks: String = held.content.words.iter().map(|word| format!("{word:4096}")).collect();
        let found = self.sh(held, &format!("set -eo pipefail; {CHECKSUMS}")).await?;
        let id = &held.info.sandbox_id;
        assert_eq!(found, format!("{}  -\n", sha256(blocks)).repeat(2), "{id} holds other data");
        Ok(())
    }

    async fn pause(&self, held: &mut Held) -> Result<(), Ended> {
        let id = &held.info.sandbox_id;
        let pause = async || match self.client.pause(id, &PauseRequest::default()).await {
            Err(error) if error.to_string().contains("already paused") => Ok(()),
            other => other,
        };
        self.insist(Some(held), "a pause", pause).await?;
        held.running_since = None;
        Ok(())
    }

    async fn fork(&mut self, held: &mut Held) -> Result<(), Ended> {
        let (id, running_since) = (&held.info.sandbox_id, Some(self.weather.now()));
        let fork = async || {
            let request = ForkRequest { timeout: LIFETIME, ..ForkRequest::default() };
            let child = self.client.fork(id, &request).await?.remove(0);
            child.sandbox.ok_or_else(|| Error::Protocol(format!("{:?}", child.error)))
        };
        let info = self.insist(Some(held), "a fork", fork).await?;
        self.check_unspoiled(held).await?;
        self.adopt(Held { info, content: held.content.clone(), running_since }).await;
        Ok(())
    }

    async fn snapshot(&mut self, held: &mut Held) -> Result<(), Ended> {
        let id = &held.info.sandbox_id;
        let take = async || self.client.snapshot(id, &SnapshotRequest::default()).await;
        let taken = self.insist(Some(held), "a snapshot", take).await?;
        self.check_unspoiled(held).await?;
        self.snapshots.push((taken.snapshot_id, held.content.clone()));
        if self.snapshots.len() > MOST_SNAPSHOTS {
            let (old, _) = self.snapshots.swap_remove(self.rng.usize(..self.snapshots.len()));
            self.must("a deletion", async || gone(self.client.delete_template(&old).await)).await;
        }
        Ok(())
    }

    /// Hangs up on a request, and then deletes the sandboxes that it never heard of.
    async fn walk_away(&mut self, held: &mut Held) -> Result<(), Ended> {
        let (id, patience) = (&held.info.sandbox_id, Duration::from_millis(self.rng.u64(..200)));
        let request = ForkRequest { timeout: LIFETIME, ..ForkRequest::default() };
        let _ = tokio::time::timeout(patience, self.client.fork(id, &request)).await;
        let query =
            SandboxQuery { metadata: Some(metadata_filter(&self.label)), ..Default::default() };
        for listed in self.must("a list", async || self.client.sandboxes(&query).await).await {
            let mut known = self.sandboxes.iter().chain([&*held]);
            if !known.any(|known| known.info.sandbox_id == listed.sandbox_id) {
                self.kill(&listed.sandbox_id).await;
            }
        }
        self.check(held).await
    }

    /// Starts a sandbox from one of its snapshots, if it has any.
    pub async fn create(&mut self) {
        let from = self.rng.choice(&self.snapshots).cloned();
        let held = self.start(from.unwrap_or((TEMPLATE.into(), Content::default()))).await;
        self.adopt(held).await;
    }

    async fn start(&self, (template_id, content): (String, Content)) -> Held {
        let metadata = Some(self.label.clone());
        let options = SandboxOptions { timeout: LIFETIME, metadata, ..SandboxOptions::default() };
        let (request, running_since) =
            (NewSandbox { template_id, options }, Some(self.weather.now()));
        let info = self.must("a create", async || self.client.create(&request).await).await;
        Held { info, content, running_since }
    }

    async fn adopt(&mut self, mut held: Held) {
        let prepare = async {
            if held.content.busy.is_none() {
                let envd = self.client.envd(&held.info);
                let start = async || Ok(envd.start(&Exec::shell(BUSY)).await?.pid());
                held.content.busy = Some(self.insist(Some(&held), "a start", start).await?);
                self.write(&mut held).await?;
            }
            self.check(&mut held).await
        };
        let outcome = prepare.await;
        self.keep_unless_ended(held, outcome).await;
    }

    async fn kill(&self, id: &str) {
        self.must("a kill", async || gone(self.client.kill(id).await)).await;
        for event in self.failures(id).await {
            assert!(self.weather.explains(&event), "no fault explains this of {id}: {event:?}");
            self.blames.update(|count| count + 1);
        }
    }

    /// Checks every sandbox and snapshot, and the command that was started before all the faults.
    pub async fn check_everything(&mut self) {
        for held in std::mem::take(&mut self.sandboxes) {
            self.lost += u32::from(self.finish(held).await.is_err());
        }
        for snapshot in self.snapshots.clone() {
            assert!(self.finish(self.start(snapshot).await).await.is_ok());
        }
    }

    async fn finish(&self, mut held: Held) -> Result<(), Ended> {
        self.check(&mut held).await?;
        self.sh(&mut held, "touch /stop").await?;
        let (envd, pid) = (self.client.envd(&held.info), held.content.busy.unwrap());
        let wait = async || envd.attach(pid, 0).await?.output().await;
        assert_eq!(self.insist(Some(&held), "a reattach", wait).await?.exit.code, 7);
        self.kill(&held.info.sandbox_id).await;
        Ok(())
    }
}

fn is(status: u16, error: &Error) -> bool {
    error.status() == Some(status)
}

/// A deletion that is repeated finds nothing.
fn gone(outcome: Result<(), Error>) -> Result<(), Error> {
    outcome.or_else(|error| if is(404, &error) { Ok(()) } else { Err(error) })
}
