//! The fuzzer's entry point.

use std::io::{self, Write};
use std::path::Path;

use super::{Blob, Tarball, UnpackBudget, write_members};

/// Reads `bytes` as a tar from a guest or an upload, passes its entries on as a `COPY` would, and
/// says whether that worked.
#[doc(hidden)]
pub fn fuzz_archive(bytes: &[u8]) -> bool {
    let read = || {
        let mut file = tempfile::tempfile().ok()?;
        file.write_all(bytes).ok()?;
        let tarball = Tarball::plain(&Blob::whole(file).ok()?, &UnpackBudget::new(1 << 20)).ok()?;
        tarball.resolve(Path::new("a/file"));
        write_members(tarball.under(Path::new("")), &mut io::sink()).ok()
    };
    read().is_some()
}
