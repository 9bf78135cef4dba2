//! Fetches the sources of a `COPY --from` from another stage's guest.

use std::path::Path;
use std::sync::Arc;

use http_body_util::BodyExt;
use ortet_agent_client::{Agent, Error as AgentError};
use tokio::io::AsyncWriteExt;

use super::{Filter, Part, components, has_wildcard, wildcard};
use crate::archive::{Blob, Tarball};
use crate::error::{Error, Result, blocking};
use crate::guest;
use crate::job::Job;
use crate::oci::absolute;

/// The most paths that the wildcards of one `COPY --from` source may match.
const MAX_MATCHES: usize = 100_000;

/// Fetches what `sources` name in a guest.
pub(super) async fn export(job: &Job, agent: &Agent, sources: &[String]) -> Result<Vec<Part>> {
    let part = |(path, tar): (String, Arc<Tarball>)| {
        let name = Path::new(path.trim_start_matches('/'));
        let missing = || AgentError::Reply(format!("its export lacks {path}")).into();
        Part::at(&tar, name, name).ok_or_else(missing)
    };
    export_tars(job, agent, sources).await?.into_iter().map(part).collect()
}

/// Each path that `sources` match, with a tar that has it under that path.
async fn export_tars(
    job: &Job,
    agent: &Agent,
    sources: &[String],
) -> Result<Vec<(String, Arc<Tarball>)>> {
    let (budget, spool) = (job.budget(), job.scratch_file()?);
    let mut writer = tokio::fs::File::from_std(spool.try_clone()?);
    let (mut stretches, mut end) = (Vec::new(), 0);
    for source in sources {
        for path in matches_in(agent, source).await? {
            let mut tar = match agent.export(&path).await {
                Err(AgentError::NotFound(_)) if has_wildcard(source) => continue,
                outcome => outcome?,
            };
            let start = end;
            while let Some(frame) = tar.frame().await {
                let frame = frame.map_err(|error| AgentError::Transport(error.to_string()))?;
                let data = frame.into_data().unwrap_or_default();
                budget.spend(data.len() as u64)?;
                writer.write_all(&data).await?;
                end += data.len() as u64;
            }
            stretches.push((path, start, end - start));
        }
    }
    writer.flush().await?;
    let spool = Blob::whole(spool)?;
    blocking(move || {
        let index = |(path, start, len): (String, u64, u64)| {
            Ok((path, Arc::new(Tarball::plain(&spool.slice(start, len), &budget)?)))
        };
        stretches.into_iter().map(index).collect::<Result<_>>()
    })
    .await
}

/// The same under `--parents`. The export of a folder holds none of its parents, and the agent
/// makes those that are missing.
pub(super) async fn export_with_parents(
    job: &Job,
    agent: &Agent,
    sources: &[String],
    filter: &Filter,
) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for source in sources {
        let plain = components(source).into_iter().take_while(|name| !has_wildcard(name));
        let top = format!("/{}", Vec::from_iter(plain).join("/"));
        let tars = match export_tars(job, agent, &[top]).await {
            Err(Error::Agent(AgentError::NotFound(_))) if has_wildcard(source) => continue,
            outcome => outcome?,
        };
        for (_, tar) in tars {
            let (filter, sources) = (filter.clone(), [source.clone()]);
            parts.extend(blocking(move || filter.with_parents(&tar, &sources)).await?);
        }
    }
    Ok(parts)
}

async fn matches_in(agent: &Agent, source: &str) -> Result<Vec<String>> {
    let mut paths = vec!["/".to_owned()];
    for component in components(source) {
        let pattern = wildcard(&component)?;
        for path in std::mem::take(&mut paths) {
            let Some(pattern) = &pattern else {
                paths.push(absolute(&path, &component));
                continue;
            };
            let names = guest::list(agent, &path).await?;
            let names = names.iter().filter(|name| pattern.matches(name));
            paths.extend(names.map(|name| absolute(&path, name)));
            if paths.len() > MAX_MATCHES {
                return Err(Error::Invalid(format!("{source:?} has over {MAX_MATCHES} matches")));
            }
        }
    }
    Ok(paths)
}
