//! `Idempotency-Key`: a repeated create or fork gets the first one's sandboxes instead of new ones.
//!
//! [`Answers`] has a repeat wait for a request that is under way. The node's receipts outlive a restart.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use ortet_node::{Child, Node, Repeat};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::ApiError;
use crate::secret::Digest;

const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);
/// For each team, so that one cannot push out another's.
const MAX_KEPT: usize = 50_000;

/// The request's key, if it has one.
pub(crate) fn key(headers: &HeaderMap) -> Result<Option<Digest>, ApiError> {
    let Some(key) = headers.get("idempotency-key") else {
        return Ok(None);
    };
    if !(1..=255).contains(&key.len()) {
        return Err(ApiError::invalid("Idempotency-Key must be 1 to 255 characters"));
    }
    Ok(Some(Digest::of(key)))
}

fn mismatch() -> ApiError {
    let message = "This Idempotency-Key was used with a different request; use a new key";
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message)
        .with_code("idempotency_request_mismatch")
}

/// How the node knows a request by its key and its own hash.
pub(crate) fn repeat((key, request): (Digest, Digest)) -> Repeat {
    Repeat { key: hex::encode(key.0), request: hex::encode(request.0) }
}

/// The sandboxes that this request has made already.
pub(crate) fn made_earlier(
    node: &Node,
    team: &str,
    repeat: Option<&Repeat>,
) -> Result<Option<Vec<Child>>, ApiError> {
    let Some(Repeat { key, request }) = repeat else { return Ok(None) };
    match node.receipt(team, key)? {
        Some(receipt) if receipt.request != *request => Err(mismatch()),
        receipt => Ok(receipt.map(|receipt| receipt.sandboxes)),
    }
}

struct Attempt<T> {
    request: Digest,
    answer: OnceCell<T>,
    /// The last refusal that sent a gateway to another node, and when.
    redirected: Mutex<Option<(Instant, ApiError)>>,
}

struct Ledger<T> {
    attempts: HashMap<Digest, Arc<Attempt<T>>>,
    oldest_first: VecDeque<(Instant, Digest)>,
}

/// The answers given to each team's recent keys.
pub(crate) struct Answers<T>(Mutex<HashMap<Arc<str>, Ledger<T>>>);

impl<T: Clone> Answers<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Runs `work` unless this key has succeeded. A repeat waits for a run that is in progress, and
    /// takes over if that one fails, unless that one is now being tried on another node.
    pub async fn once(
        &self,
        team: &Arc<str>,
        key: Digest,
        request: Digest,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let attempt = self.attempt(team, key, request);
        if attempt.request != request {
            return Err(mismatch());
        }
        let came = Instant::now();
        let work = async {
            let redirected = attempt.redirected.lock().clone().filter(|(when, _)| *when > came);
            redirected.map_or(Ok(()), |(_, refusal)| Err(refusal))?;
            work.await.inspect_err(|error| {
                *attempt.redirected.lock() =
                    error.hint.is_some().then(|| (Instant::now(), error.clone()));
            })
        };
        attempt.answer.get_or_try_init(|| work).await.cloned()
    }

    fn attempt(&self, team: &Arc<str>, key: Digest, request: Digest) -> Arc<Attempt<T>> {
        let mut teams = self.0.lock();
        let Ledger { attempts, oldest_first } = teams
            .entry(Arc::clone(team))
            .or_insert_with(|| Ledger { attempts: HashMap::new(), oldest_first: VecDeque::new() });
        while let Some((since, oldest)) = oldest_first.front()
            && (since.elapsed() > KEPT_FOR || oldest_first.len() > MAX_KEPT)
        {
            attempts.remove(oldest);
            oldest_first.pop_front();
        }
        Arc::clone(attempts.entry(key).or_insert_with(|| {
            oldest_first.push_back((Instant::now(), key));
            Arc::new(Attempt { request, answer: OnceCell::new(), redirected: Mutex::default() })
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_gives_its_first_success_to_its_own_team_only() {
        let answers = Answers::new();
        let (red, blue) = ("red".into(), "blue".into());
        let (key, request) = (Digest::of("key"), Digest::of("request"));
        let slow = |answer| async move {
            tokio::task::yield_now().await;
            answer
        };
        let (failed, first, second, other) = tokio::join!(
            biased;
            answers.once(&red, key, request, slow(Err(ApiError::invalid("no")))),
            answers.once(&red, key, request, slow(Ok(1))),
            answers.once(&red, key, request, slow(Ok(2))),
            answers.once(&blue, key, request, slow(Ok(3))),
        );
        assert!(failed.is_err());
        assert_eq!([first, second, other].map(Result::unwrap), [1, 1, 3]);

        let changed = answers.once(&red, key, Digest::of("another"), slow(Ok(4))).await;
        assert_eq!(changed.unwrap_err().status, StatusCode::UNPROCESSABLE_ENTITY);
    }
}
