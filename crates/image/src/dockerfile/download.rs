//! `ADD` of a URL.

use std::io::Write;

use ortet_util::Hashing;
use reqwest::Url;

use crate::archive::{Blob, Member};
use crate::copy::Part;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::oci::OciDigest;

/// As in Docker, the file is not unpacked, and only its owner may read it.
pub(super) async fn file(job: &Job, text: &str, checksum: Option<String>) -> Result<Part> {
    let checksum = checksum.map(OciDigest::try_from).transpose()?;
    let is_file =
        |url: &Url| matches!(url.scheme(), "http" | "https") && !url.path().ends_with(".git");
    let url = Url::parse(text).ok().filter(is_file).ok_or_else(|| {
        Error::Invalid(
            "ADD fetches only files over HTTP or HTTPS; clone a repository with RUN".into(),
        )
    })?;
    let name = url.path().rsplit('/').next().filter(|name| !name.is_empty());
    let name = name.unwrap_or("__unnamed__").to_owned();

    let (file, budget) = (job.scratch_file()?, job.budget());
    let mut output = Hashing::new(file.try_clone()?);
    let write = |bytes: &[u8]| {
        budget.spend(bytes.len() as u64)?;
        Ok(output.write_all(bytes)?)
    };
    let modified = job.node.registries.fetch(url, &job.team, write).await?;
    checksum.map_or(Ok(()), |wanted| wanted.check(output.finish().0))?;

    let mut member = Member::file(Blob::whole(file)?, modified);
    member.mode = 0o600;
    Ok(Part::File(name.into(), Box::new(member)))
}
