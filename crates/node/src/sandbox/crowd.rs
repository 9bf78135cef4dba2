//! Fills a node with paused sandboxes, for the benchmark.

use std::path::Path;

use crate::db::{Change, Db, Kind};
use crate::error::{Error, Result};
use crate::random;
use crate::records::SandboxRecord;

/// Adds `count` copies of a paused sandbox to the records of a node that is not running. They
/// share its layers and its tokens.
#[doc(hidden)]
pub async fn multiply_paused(data_dir: &Path, id: &str, count: usize) -> Result<()> {
    let db = Db::open(&data_dir.join("node.db"))?;
    let mut record: SandboxRecord =
        db.get(Kind::Sandbox, id)?.ok_or_else(|| Error::no_sandbox(id))?;
    let copy = |_| {
        record.info.id = format!("i{}", random::id());
        Change::put(Kind::Sandbox, &record.info.id, &record)
    };
    db.write((0..count).map(copy).collect()).await
}
