//! Says which node is doing a piece of work, so that the others can wait for its result.
//!
//! A claim is a record without layers. It only saves work: nothing breaks if two nodes hold one.

use std::time::{Duration, SystemTime};

use super::Repository;
use super::records::Envelope;
use crate::{Kind, Result, Version};

impl Repository {
    /// Claims `name` for `time`, or renews this node's claim. `None` while another node has it.
    /// Deleting the [`Kind::Claim`] record gives it up.
    pub fn claim(&self, name: &str, time: Duration) -> Result<Option<Version>> {
        let expected = match self.read::<Envelope>(&Kind::Claim.key(name))? {
            Some((claim @ Envelope { body: Some(_), .. }, version)) => {
                if claim.body.as_ref().is_some_and(|node| *node != self.node) && !claim.is_expired()
                {
                    return Ok(None);
                }
                Some(version)
            }
            _ => None,
        };
        let expires_at = Some(SystemTime::now() + time);
        self.put(Kind::Claim, name, expected.as_ref(), &self.node, &[], expires_at)
    }
}
