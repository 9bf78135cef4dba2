//! Reads files from a paused sandbox, which stays as it is.
//!
//! They are read in a throwaway copy that has no network and none of its processes. So paths, users,
//! unsynced files and a VM's `/dev/shm` mean just what they would after a resume.

use std::io;

use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use ortet_agent_client::{Body, Error as AgentError, full};
use tokio::sync::mpsc;

use super::Sandboxes;
use super::actor::State;
use crate::Download;
use crate::error::{Context, Error, Result};
use crate::machine::{Launch, Machine};
use crate::meters::Operation;
use crate::model::snapshot::Snapshot;

const MOST_ERROR_BYTES: usize = 64 << 10;

impl Sandboxes {
    /// The tree at `path` as the agent's `GET /tree` gives it.
    pub async fn download(
        &self,
        team: &str,
        id: &str,
        path: &str,
        user: Option<&str>,
    ) -> Result<Download> {
        let paused = self.ask(team, id, |actor| {
            Box::pin(async move {
                let snapshot = match &actor.state {
                    State::Paused(snapshot) => Snapshot::clone(snapshot).files_only(),
                    _ if actor.info.frozen => {
                        actor.clone_source(true, Operation::Download).await?.0
                    }
                    _ => {
                        let why = format!("sandbox {:?} is running; ask its agent", actor.info.id);
                        return Err(Error::Conflict(why));
                    }
                };
                if snapshot.memory.as_ref().is_some_and(|memory| !memory.frozen) {
                    return Err(Error::Conflict(format!(
                        "sandbox {:?} did not answer when it was paused; fork it with memory set \
                         to false to get at its synced files",
                        actor.info.id
                    )));
                }
                Ok((actor.info.clone(), snapshot))
            })
        });
        let (info, snapshot) = paused.await?;
        if snapshot.memory.is_none() && snapshot.layout.config.main_service.is_some() {
            let id = &info.id;
            return Err(Error::Conflict(format!(
                "only Docker can find the files of sandbox {id:?}, and it was paused without its memory; resume it first"
            )));
        }
        let lease = self.services.capacity.lease(&info.team, info.size)?;
        let launch = Launch::sandbox(&info, Operation::Download).inert(&snapshot);
        let machine = Machine::start(&self.services.machines, &snapshot, &launch).await?;
        let body = match open_tree(&machine, path, user).await {
            Ok(body) => body,
            Err(error) => {
                machine.stop().await;
                return Err(error);
            }
        };

        let (sender, mut chunks) = mpsc::channel(4);
        let stopping = self.services.lifetime.stopping.clone();
        let copy = self.services.lifetime.tasks.spawn(async move {
            let copied = stopping.run_until_cancelled(pass_on(&machine, body, sender)).await;
            machine.stop().await;
            drop((lease, snapshot));
            copied.ok_or(Error::ShuttingDown)?
        });
        let failure = stream::once(copy).filter_map(async |copied| {
            copied.doing("read the files").flatten().map_err(io::Error::other).err().map(Err)
        });
        let chunks = stream::poll_fn(move |context| chunks.poll_recv(context)).map(Ok);
        Ok(Download { bytes: None, body: chunks.chain(failure).boxed() })
    }
}

async fn open_tree(machine: &Machine, path: &str, user: Option<&str>) -> Result<Body> {
    let pairs = [("path", path), ("username", user.unwrap_or_default())];
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    let request = Request::get(format!("/tree?{query}")).body(full(""));
    let request = request.map_err(|error| Error::Invalid(format!("path: {error}")))?;
    let reply = machine.ask("find the path", machine.agent().envd(request)).await?;
    if reply.status().is_success() {
        return Ok(reply.into_body());
    }
    // Unboxed, the compiler cannot prove that this future is `Send`.
    let text = futures_util::FutureExt::boxed(Limited::new(reply, MOST_ERROR_BYTES).collect());
    let text = async { text.await.map_err(|error| AgentError::Reply(error.to_string())) };
    let text = machine.ask("say what is wrong", text).await?.to_bytes();
    let refusal: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
    Err(Error::Invalid(refusal["message"].as_str().unwrap_or("cannot read the path").into()))
}

async fn pass_on(machine: &Machine, mut body: Body, to: mpsc::Sender<bytes::Bytes>) -> Result<()> {
    loop {
        let next = async {
            body.frame().await.transpose().map_err(|it| AgentError::Transport(it.to_string()))
        };
        let Some(frame) = machine.ask("send the files", next).await? else { return Ok(()) };
        if to.send(frame.into_data().unwrap_or_default()).await.is_err() {
            return Ok(());
        }
    }
}
