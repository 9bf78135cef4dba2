//! The children of a fork that do not fit on their parent's node. The capture is published for a
//! moment as a seed, from which other nodes start them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use ortet_store::Kind::Claim as CLAIM;

use super::Descent;
use super::launch::Order;
use crate::error::{Error, Result};
use crate::records::{Record, Seed, Versioned};
use crate::snapshot::Snapshot;
use crate::{Child, Needs, Node, SandboxInfo, StartingState, random};

/// After this a collection removes a seed whose node has died.
const SEED_LIFE: Duration = Duration::from_secs(3600);

impl Node {
    /// Tries elsewhere for each child that this node had no room for.
    pub(super) async fn spread(
        &self,
        Order { descent, from, settings, timeout, .. }: &Order,
        children: &mut [Result<Child>],
    ) {
        let homeless =
            |child: &&mut Result<Child>| child.as_ref().is_err_and(Error::is_about_this_node);
        let homeless: Vec<_> = children.iter_mut().filter(homeless).collect();
        let (Some(cluster), Some(sharing), false) =
            (self.cluster(), self.sharing(), homeless.is_empty())
        else {
            return;
        };
        let snapshot = match Snapshot::clone(from).stored(&self.0.host.layers).await {
            Ok(snapshot) => snapshot,
            Err(error) => return tracing::warn!(%error, "cannot spread a fork"),
        };
        let seed = Versioned(Seed {
            descent: Record::of(descent),
            settings: Record::of(settings),
            timeout: *timeout,
            snapshot: snapshot.record(),
        });
        let (name, Descent { team, start, .. }) = (format!("fork{}", random::id()), descent);
        let stacks = snapshot.stacks().chain(start.iter().flat_map(StartingState::stacks));
        let (sown, stacks) = (name.clone(), stacks.cloned().collect::<Vec<_>>());
        let expiry = Some(SystemTime::now() + SEED_LIFE);
        let version = sharing.call(move |to| to.put(CLAIM, &sown, None, &seed, &stacks, expiry));
        let version = match version.await {
            Ok(version) => version,
            Err(error) => return tracing::warn!(%error, "cannot spread a fork"),
        };
        let spread = homeless.iter().map(|_| cluster.spread(&name, Needs::of(team, &snapshot)));
        let spread = join_all(spread.collect::<Vec<_>>()).await;
        homeless.into_iter().zip(spread).for_each(|(child, elsewhere)| *child = elsewhere);
        if let Some(version) = version
            && let Err(error) = sharing.call(move |from| from.delete(CLAIM, &name, &version)).await
        {
            tracing::warn!(%error, "a fork's seed is left for a collection");
        }
    }

    /// Starts one child of a fork that another node has spread.
    pub async fn grow(&self, seed: String) -> Result<Arc<SandboxInfo>> {
        let missing = || Error::NotFound("the fork's capture is not in the repository".into());
        let sharing = self.sharing().ok_or_else(missing)?;
        let found =
            sharing.call(move |repository| repository.get::<Versioned<Seed>>(CLAIM, &seed)).await?;
        let ortet_store::Record { body: Versioned(body), layers: _layers, .. } =
            found.ok_or_else(missing)?;
        let from = Arc::new(body.snapshot.load(&self.0.host.layers)?);
        let mut descent = body.descent.value();
        descent.start.iter_mut().for_each(|start| start.hold(&self.0.host.layers));
        let (settings, timeout) = (body.settings.value(), body.timeout);
        self.launch(Order { descent, from, settings, timeout, repeat: None }).await
    }
}
