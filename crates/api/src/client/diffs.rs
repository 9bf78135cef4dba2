//! Diffs, patches, and the files on sealed disks.

use std::path::{Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use reqwest::{RequestBuilder, Response};

use super::{Client, Result, call, send};
use crate::{Diff, DiskListing};

/// What to compare. A state is a sandbox's id, or the name of a snapshot or template.
#[derive(Clone, Debug, Default)]
pub struct DiffOf {
    /// The earlier state. Without it, that is where `to` was forked or created.
    pub from: Option<String>,
    /// The later state.
    pub to: String,
    /// Only these files and folders, unless there are none.
    pub paths: Vec<PathBuf>,
}

type Pair<'a> = (&'static str, &'a [u8]);

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

impl DiffOf {
    fn pairs(&self) -> Vec<Pair<'_>> {
        let mut pairs = vec![("to", self.to.as_bytes())];
        pairs.extend(self.from.iter().map(|from| ("from", from.as_bytes())));
        pairs.extend(self.paths.iter().map(|path| ("path", bytes(path))));
        pairs
    }
}

impl Client {
    /// Lists the files in which two states differ.
    pub async fn diff(&self, of: &DiffOf) -> Result<Diff> {
        call(self.get_with(&["diff"], &of.pairs())?).await
    }

    /// The same as a patch for `folder`. Without `binary` it is only for reading.
    pub async fn patch(&self, of: &DiffOf, folder: &Path, binary: bool) -> Result<Response> {
        let (mut pairs, binary) = (of.pairs(), binary.to_string());
        pairs.extend([("relative", bytes(folder)), ("binary", binary.as_bytes())]);
        send(self.get_with(&["diff", "patch"], &pairs)?).await
    }

    /// Says what is at a path of a state.
    pub async fn disk_entries(&self, state: &str, path: &Path) -> Result<DiskListing> {
        let pairs = [("of", state.as_bytes()), ("path", bytes(path))];
        call(self.get_with(&["disk", "entries"], &pairs)?).await
    }

    /// Reads a regular file of a state.
    pub async fn disk_content(&self, state: &str, path: &Path) -> Result<Response> {
        let pairs = [("of", state.as_bytes()), ("path", bytes(path))];
        send(self.get_with(&["disk", "content"], &pairs)?).await
    }

    /// A request whose query need not be UTF-8.
    fn get_with(&self, route: &[&str], pairs: &[Pair<'_>]) -> Result<RequestBuilder> {
        let encode =
            |(key, value): &Pair<'_>| format!("{key}={}", percent_encode(value, NON_ALPHANUMERIC));
        let (http, request) = self.get(route)?.build_split();
        let mut request = request?;
        request.url_mut().set_query(Some(&Vec::from_iter(pairs.iter().map(encode)).join("&")));
        Ok(RequestBuilder::from_parts(http, request))
    }
}
