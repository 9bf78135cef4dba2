//! Secrets, and the authority of the egress proxy. No record holds a value or a private key in the clear.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Encrypted text.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SealedRecord {
    /// The id of the key that opens it.
    pub key_id: String,
    /// The nonce, the ciphertext and the tag, in base64.
    pub data: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SecretRecord {
    pub id: String,
    pub name: String,
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// `v2.<random>`, if rules must call it that and not by its name.
    pub random_reference: Option<String>,
    /// The current version's. Earlier values are not kept.
    pub value: SealedRecord,
}

/// All of a team's secrets. They are one record, so that one conditional write keeps their names
/// unique and their number limited.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct VaultRecord {
    pub team: String,
    pub secrets: Vec<SecretRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub webhooks: Vec<super::WebhookRecord>,
}

/// Both parts are in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AuthorityRecord {
    pub certificate: String,
    pub private_key: SealedRecord,
}

/// A node's copy of its authority.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnAuthorityRecord {
    pub authority: AuthorityRecord,
    /// The folder or bucket of the repository that has the same one.
    pub shared_in: Option<String>,
}
