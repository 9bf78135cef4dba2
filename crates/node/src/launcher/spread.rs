//! The children of a fork that do not fit on their parent's node. The capture is published for a
//! moment, and other nodes start them from that.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use ortet_store::Kind::Claim as CLAIM;

use super::Launcher;
use crate::error::{Error, Result};
use crate::model::Provenance;
use crate::model::snapshot::Snapshot;
use crate::records::{ForkRecord, Record, Versioned};
use crate::sandbox::NewSandboxes;
use crate::{Child, Needs, SandboxInfo, StartingState, random};

/// After this a collection removes a published capture whose node has died.
const RECORD_LIFE: Duration = Duration::from_secs(3600);

impl Launcher {
    /// Tries elsewhere for each child that this node had no room for.
    pub(super) async fn spread(
        &self,
        NewSandboxes { provenance, from, settings, timeout, .. }: &NewSandboxes,
        children: &mut [Result<Child>],
    ) {
        let refused =
            |child: &&mut Result<Child>| child.as_ref().is_err_and(Error::is_about_this_node);
        let refused: Vec<_> = children.iter_mut().filter(refused).collect();
        let (Some(cluster), Some(repository), false) =
            (self.cluster.get(), self.repository.as_ref(), refused.is_empty())
        else {
            return;
        };
        if let Some(parent) = &provenance.parent {
            self.history.upload_soon(&provenance.team, parent, &provenance.ancestors);
        }
        let snapshot = match Snapshot::clone(from).stored(&self.layers).await {
            Ok(snapshot) => snapshot,
            Err(error) => return tracing::warn!(%error, "cannot spread a fork"),
        };
        let record = Versioned(ForkRecord {
            provenance: Record::of(provenance),
            settings: Record::of(settings),
            timeout: *timeout,
            snapshot: snapshot.record(),
        });
        let (name, Provenance { team, start, .. }) = (format!("fork{}", random::id()), provenance);
        snapshot.mark_memory();
        let stacks = snapshot.stacks().chain(start.iter().flat_map(StartingState::stacks));
        let (record_name, stacks) = (name.clone(), stacks.cloned().collect::<Vec<_>>());
        let expiry = Some(SystemTime::now() + RECORD_LIFE);
        let version = repository
            .call_priority(move |to| to.put(CLAIM, &record_name, None, &record, &stacks, expiry));
        let version = match version.await {
            Ok(version) => version,
            Err(error) => return tracing::warn!(%error, "cannot spread a fork"),
        };
        let spread = refused.iter().map(|_| cluster.spread(&name, Needs::of(team, &snapshot)));
        let spread = join_all(spread.collect::<Vec<_>>()).await;
        refused.into_iter().zip(spread).for_each(|(child, elsewhere)| *child = elsewhere);
        if let Some(version) = version
            && let Err(error) =
                repository.call(move |from| from.delete(CLAIM, &name, &version)).await
        {
            tracing::warn!(%error, "a fork's capture is left for a collection");
        }
    }

    /// Starts one child of a fork that another node has spread.
    pub async fn start_spread_child(&self, name: String) -> Result<Arc<SandboxInfo>> {
        let missing = || Error::NotFound("the fork's capture is not in the repository".into());
        let repository = self.repository.as_ref().ok_or_else(missing)?;
        let found = repository
            .call(move |repository| repository.get::<Versioned<ForkRecord>>(CLAIM, &name))
            .await?;
        let ortet_store::Record { body: Versioned(body), layers: _layers, .. } =
            found.ok_or_else(missing)?;
        let from = Arc::new(body.snapshot.load(&self.layers)?);
        let mut provenance = body.provenance.value();
        provenance.start.iter_mut().for_each(|start| start.hold(&self.layers));
        let (settings, timeout) = (body.settings.value(), body.timeout);
        self.sandboxes
            .launch(NewSandboxes { provenance, from, settings, timeout, idempotency_key: None })
            .await
    }
}
