//! The node's database ([`Records`]), and the formats of all that a node stores or sends to another
//! node: rows of `node.db`, records in the repository, and requests between nodes.
//!
//! The formats are apart from the structs in memory, which cannot be serialized, so that no change
//! to those alters a format by accident. A record holds only plain values, other records, and the
//! few types that their own crates declare as stored forms, such as
//! [`StackRecord`](ortet_store::StackRecord) and [`VmRecord`](ortet_vmm::VmRecord). The tests pin
//! every format as it was released.
//!
//! # Changing a format
//!
//! A node reads every version up to [`VERSION`], and refuses a later one by its number.
//!
//! - To add a field, give it `#[serde(default)]`, because stored records lack it. A new variant
//!   needs nothing more than its line.
//! - Raise [`VERSION`] if an older node would do harm by ignoring what is new.
//! - Never rename or remove what a release has written, nor change its meaning.

mod checkpoints;
mod convert;
mod database;
mod event;
mod lifecycle;
mod loan;
mod offer;
mod pruning;
mod sandbox;
mod secret;
mod setting;
mod snapshot;
mod template;
#[cfg(test)]
mod tests;
mod version;
mod webhook;

pub use self::convert::Record;
pub(crate) use self::database::{Change, Kind, Records};
pub(crate) use self::event::EventRecord;
pub(crate) use self::lifecycle::LIFECYCLE_KEPT_FOR;
pub use self::lifecycle::LifecycleQuery;
pub(crate) use self::loan::LoanRecord;
pub use self::offer::AdoptionRecord;
pub(crate) use self::offer::{OfferRecord, Offered, OwnershipRecord};
pub use self::sandbox::SandboxInfoRecord;
pub(crate) use self::sandbox::{
    AsideRecord, ForkRecord, ReceiptRecord, SandboxRecord, StateRecord,
};
pub(crate) use self::secret::{
    AuthorityRecord, OwnAuthorityRecord, SealedRecord, SecretRecord, VaultRecord,
};
pub(crate) use self::setting::ModuleDiskRecord;
pub(crate) use self::snapshot::{InstanceRecord, MachineRecord, SnapshotRecord};
#[cfg(test)]
pub(crate) use self::template::WarmRecord;
pub(crate) use self::template::{
    BuildRecord, BuildStateRecord, CachedDiskRecord, ExportRecord, HeadRecord, LogEntryRecord,
    PublishedTemplateRecord, TemplateRecord,
};
pub use self::version::{VERSION, Versioned};
pub(crate) use self::webhook::{
    Delivery, ProgressRecord, Retry, Round, Subscription, WebhookRecord,
};
