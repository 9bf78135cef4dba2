//! `Idempotency-Key`: a repeated request gets the first one's answer, and does nothing.
//!
//! [`Answers`] has a repeat wait for a request that is under way. The node's receipts outlive a restart.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method, StatusCode};
use ortet_node::{Child, IdempotencyKey, Node, Receipt, Reply};
use ortet_util::Digest;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::App;
use crate::error::ApiError;
use crate::extract::read_body;
use crate::keys::Caller;

const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);
/// For each team, so that one cannot push out another's.
const MAX_KEPT: usize = 50_000;

/// Routes that [`answer_once`] leaves alone. They find their own earlier result, or change nothing
/// when they are repeated.
const OTHER_ROUTES: [&str; 8] = [
    "/sandboxes",
    "/v2/sandboxes",
    "/sandboxes-cold",
    "/sandboxes/{sandboxID}/fork",
    "/sandboxes/{sandboxID}/download",
    "/snapshots/import",
    "/templates/{templateID}/export",
    "/uploads/{hash}",
];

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
pub(crate) fn for_node((key, request): (Digest, Digest)) -> IdempotencyKey {
    IdempotencyKey { key: hex::encode(key.0), request: hex::encode(request.0) }
}

/// The sandboxes that this request has made already.
pub(crate) fn made_earlier(
    node: &Node,
    team: &str,
    idempotency_key: Option<&IdempotencyKey>,
) -> Result<Option<Vec<Child>>, ApiError> {
    let Some(idempotency_key) = idempotency_key else { return Ok(None) };
    Ok(receipt(node, team, idempotency_key)?.map(|receipt| receipt.sandboxes))
}

fn receipt(
    node: &Node,
    team: &str,
    idempotency_key: &IdempotencyKey,
) -> Result<Option<Receipt>, ApiError> {
    match node.receipts.get(team, &idempotency_key.key)? {
        Some(receipt) if receipt.request != idempotency_key.request => Err(mismatch()),
        receipt => Ok(receipt),
    }
}

/// The answer to a request for a new API key is that key, which is never stored.
pub(crate) fn refuse_for_new_key(headers: &HeaderMap) -> Result<(), ApiError> {
    let refusal = || ApiError::unsupported("Idempotency-Key on POST /keys", "leave it out");
    key(headers)?.map_or(Ok(()), |_| Err(refusal()))
}

/// Runs a request that has a key to its end, and keeps its answer if it succeeds.
pub(crate) async fn answer_once(
    State(app): State<App>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // A request for a volume's files has no API key, and so no team to keep its answer for.
    let is_ours = !request.method().is_safe()
        && !OTHER_ROUTES.contains(&route.as_str())
        && !route.as_str().starts_with("/volumecontent/");
    let Some(key) = key(request.headers())?.filter(|_| is_ours) else {
        return Ok(next.run(request).await);
    };
    let (mut head, body) = request.into_parts();
    let caller = Caller::from_request_parts(&mut head, &app).await?;
    if head.method == Method::POST && route.as_str() == "/keys" {
        refuse_for_new_key(&head.headers)?;
    }
    let body = read_body(&app.config, body).await?;
    let line = format!("{} {} {}\n", caller.is_admin, head.method, head.uri);
    let hash = Digest::of([line.as_bytes(), &body].concat());
    head.extensions.insert(for_node((key, hash)));
    run_once(app, caller.team, (key, hash), next.run(Request::from_parts(head, body.into()))).await
}

/// Gives the answer that is kept for this key and request, or else runs `handler` for one.
pub(crate) async fn run_once(
    app: App,
    team: Arc<str>,
    (key, hash): (Digest, Digest),
    handler: impl Future<Output = Response> + Send + 'static,
) -> Result<Response, ApiError> {
    let idempotency_key = for_node((key, hash));
    let answer = tokio::spawn(async move {
        let work = async {
            if let Some(reply) =
                receipt(&app.node, &team, &idempotency_key)?.and_then(|it| it.reply)
            {
                return Ok(reply);
            }
            let reply = reply_of(handler.await).await?;
            if let Err(error) =
                app.node.receipts.keep_reply(&team, &idempotency_key, reply.clone()).await
            {
                tracing::warn!(%error, "an answer will be forgotten at a restart");
            }
            Ok(reply)
        };
        app.replies.once(&team, key, hash, work).await
    });
    let (status, body) = answer.await.map_err(ApiError::internal)??;
    let status = StatusCode::from_u16(status).map_err(ApiError::internal)?;
    Ok((status, [(CONTENT_TYPE, "application/json")], body).into_response())
}

async fn reply_of(response: Response) -> Result<Reply, ApiError> {
    let (mut head, body) = response.into_parts();
    head.extensions.remove::<ApiError>().map_or(Ok(()), Err)?;
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    Ok((head.status.as_u16(), String::from_utf8_lossy(&body).into_owned()))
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
