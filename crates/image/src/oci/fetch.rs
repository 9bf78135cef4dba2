//! Downloads a plain file for a build.

use http::header::{LAST_MODIFIED, LOCATION};
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::Url;
use tokio::time::timeout;

use super::Registries;
use super::transport::failure;
use crate::error::{Error, RegistryError, Result};

const MAX_REDIRECTS: usize = 10;

impl Registries {
    /// Passes on the body at `url`, and gives the Unix time of its last change, or 0. The node sends the
    /// request, so no team may reach more with it than one of its sandboxes could.
    pub(crate) async fn fetch(
        &self,
        mut url: Url,
        team: &str,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        let transport = self.transport_for_files(team)?;
        for _ in 0..MAX_REDIRECTS {
            let host = url.host_str().unwrap_or_default().to_owned();
            let stalled = |_| RegistryError::Stalled {
                host: host.clone(),
                seconds: transport.stall.as_secs(),
            };
            let failed = |error| explain(failure(host.clone(), error));
            let request = transport.client(&url).map_err(explain)?.get(url.clone()).send();
            let mut response =
                timeout(transport.stall, request).await.map_err(stalled)?.map_err(failed)?;
            let (status, headers) = (response.status(), response.headers());
            let header = |name| headers.get(name)?.to_str().ok();
            if let Some(next) = header(LOCATION)
                .filter(|_| status.is_redirection())
                .and_then(|it| url.join(it).ok())
            {
                url = next;
                continue;
            }
            if !status.is_success() {
                let error = RegistryError::Status {
                    host: host.clone(),
                    status,
                    detail: String::new(),
                    retry_after: None,
                };
                return Err(if error.is_outage() {
                    error.into()
                } else {
                    Error::Invalid(format!("{host} answered {status}"))
                });
            }
            let modified =
                header(LAST_MODIFIED).and_then(|it| DateTimeParser::new().parse_timestamp(it).ok());
            while let Some(bytes) = timeout(transport.stall, response.chunk())
                .await
                .map_err(stalled)?
                .map_err(failed)?
            {
                write(&bytes)?;
            }
            return Ok(modified.and_then(|it| it.as_second().try_into().ok()).unwrap_or(0));
        }
        Err(Error::Invalid(format!("the URL redirects over {MAX_REDIRECTS} times")))
    }
}

fn explain(error: RegistryError) -> Error {
    match error {
        RegistryError::Closed(place) => Error::Invalid(format!(
            "{place} is the node's own or a private address, which teams' builds cannot fetch from"
        )),
        other => other.into(),
    }
}
