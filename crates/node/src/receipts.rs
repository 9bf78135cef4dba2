//! What a request with an `Idempotency-Key` did. The receipt of a create or fork is stored in one
//! transaction with the sandboxes, so a repeat finds them whenever the server died.

use std::sync::Arc;

use jiff::Timestamp;

use crate::error::Result;
use crate::records::{Change, Kind, ReceiptRecord, Record, Records, SandboxInfoRecord};
use crate::{Child, IdempotencyKey, SandboxInfo, Settings};

/// What the request with some key made.
#[derive(Clone, Debug)]
pub struct Receipt {
    /// The request, hashed.
    pub request: String,
    /// Its sandboxes as they began, without their settings and their past.
    pub sandboxes: Vec<Child>,
    /// The answer to a request that makes no sandbox.
    pub reply: Option<Reply>,
}

/// A status and a body.
pub type Reply = (u16, String);

impl IdempotencyKey {
    pub(crate) fn receipt<'a>(&self, team: &str, made: impl Iterator<Item = &'a Child>) -> Change {
        let brief = |Child { info, node }: &Child| {
            let (settings, ancestors) = (Settings::default(), Vec::new());
            let info = SandboxInfo {
                settings,
                ancestors,
                start: None,
                fork_point: None,
                ..SandboxInfo::clone(info)
            };
            (node.clone(), Record::of(&info))
        };
        self.stored(team, made.map(brief).collect(), None)
    }

    fn stored(
        &self,
        team: &str,
        sandboxes: Vec<(String, SandboxInfoRecord)>,
        reply: Option<Reply>,
    ) -> Change {
        let made_at = Timestamp::now().as_second();
        let receipt = ReceiptRecord { request: self.request.clone(), sandboxes, reply, made_at };
        Change::put(Kind::Receipt, &format!("{team}/{}", self.key), &receipt)
    }
}

/// The receipts in the node's records.
pub struct Receipts(pub(crate) Records);

impl Receipts {
    /// What the team's request with this key made, for a day.
    pub fn get(&self, team: &str, key: &str) -> Result<Option<Receipt>> {
        let found = self.0.get(Kind::Receipt, &format!("{team}/{key}"))?;
        Ok(found.map(|ReceiptRecord { request, sandboxes, reply, .. }| {
            let children = sandboxes.into_iter();
            let children =
                children.map(|(node, info)| Child { info: Arc::new(info.value()), node });
            Receipt { request, sandboxes: children.collect(), reply }
        }))
    }

    /// Keeps the answer to a request that made no sandbox.
    pub async fn keep_reply(
        &self,
        team: &str,
        idempotency_key: &IdempotencyKey,
        reply: Reply,
    ) -> Result<()> {
        self.0.write(vec![idempotency_key.stored(team, Vec::new(), Some(reply))]).await
    }
}
