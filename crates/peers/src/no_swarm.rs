//! What stands for the swarm in a build without iroh. The type has no values, so only `join` can run.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ortet_store::{Provider, SharedBlob};

use crate::{Counters, Error, Holder, Options, PeerDirectory};

/// A node among its peers, which this build cannot be.
///
/// The field is private, because callers that could see that it has no values would get warnings.
#[derive(Clone)]
pub struct Swarm(Infallible);

#[allow(missing_docs, reason = "the real `Swarm` documents them")]
impl Swarm {
    pub async fn join(
        _: Options<'_>,
        _: Provider,
        _: Arc<dyn PeerDirectory>,
    ) -> Result<Self, Error> {
        Err(Error::NotBuilt)
    }

    pub fn report(&self, _: &[(u64, u64)]) -> Holder {
        match self.0 {}
    }

    pub async fn read(&self, _: SharedBlob, _: Range<u64>) -> Vec<Option<Bytes>> {
        match self.0 {}
    }

    pub fn counters(&self) -> Counters {
        match self.0 {}
    }

    pub async fn close(&self) {
        match self.0 {}
    }
}
