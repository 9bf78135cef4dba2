//! How a template's home is found: the one node that knows its builds before they are ready.

use ortet_cluster::protocol::{Home, NodeEndpoint};
use ortet_node::{ADMIN_TEAM, Error, Result};

/// A reference's `team/name`, its bare name or id, and its tag.
pub(crate) fn parts(team: &str, reference: &str) -> (String, String, Option<String>) {
    let text = reference.trim().to_ascii_lowercase();
    let (rest, tag) = text.split_once(':').map_or((&*text, None), |(rest, tag)| (rest, Some(tag)));
    let (team, name) = rest.split_once('/').unwrap_or((team, rest));
    (format!("{team}/{name}"), name.into(), tag.map(Into::into))
}

/// What the scheduler may know the home by, the most exact first.
pub(crate) fn names(team: &str, reference: &str, build: Option<&str>) -> Vec<String> {
    let (full, name, tag) = parts(team, reference);
    let build = build.map(str::to_ascii_lowercase).or(tag);
    let public = format!("{ADMIN_TEAM}/{name}");
    build.into_iter().chain([name, full, public]).collect()
}

pub(crate) fn endpoint(home: Home) -> Result<Option<NodeEndpoint>> {
    match home {
        Home::At(endpoint) => Ok(Some(endpoint)),
        Home::Away(node) => {
            Err(Error::Unavailable(format!("Only node {node} knows, and it is away")))
        }
        Home::Unknown => Ok(None),
    }
}
