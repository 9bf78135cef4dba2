//! A failed request, in the one shape that E2B's clients can read.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::RETRY_AFTER;
use http::{HeaderValue, StatusCode};
use ortet_api::ErrorBody;
use ortet_cluster::CallError;
use ortet_node::{Elsewhere, Meaning};
use serde::Serialize;

use crate::cluster::{HINT, Hint};
use crate::{Config, KeyError};

/// Tells E2B's clients that a request may work with `memory: false`.
const UNRESPONSIVE: &str = "sandbox_snapshot_guest_agent_unresponsive";
/// Without `false` in this header, E2B's clients send a request again after a 429, 502, 503 or 504.
const SHOULD_RETRY: &str = "should-retry";

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
    pub hint: Option<Hint>,
    /// The request may have taken effect, and would do so again if it were sent again.
    pub unsafe_to_retry: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None, hint: None, unsafe_to_retry: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(cause: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause.to_string())
    }

    pub fn no_key() -> Self {
        let message = "No key has this id; give a keyID from the list of keys, not the key itself";
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn bad_upload_url() -> Self {
        let message = "This upload URL is invalid or has expired; ask for a new one";
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// A part of E2B that ortet lacks. It is a 400 because sending it again will not help.
    pub fn unsupported(what: &str, instead: &str) -> Self {
        Self::invalid(format!("ortet does not support {what}; {instead}"))
            .with_code("not_supported")
    }

    pub fn stalled(config: &Config) -> Self {
        let message = format!("The body did not arrive in {} s", config.stall_timeout_seconds);
        Self::new(StatusCode::REQUEST_TIMEOUT, message)
    }

    /// A fault of the node's, which its operator needs to hear of too.
    pub fn internal(cause: impl ToString) -> Self {
        let message = cause.to_string();
        tracing::error!("a request failed: {message:?}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Adds a stable name that clients act on.
    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Tells a gateway that another node may do better.
    pub fn with_hint(self, hint: Hint) -> Self {
        Self { hint: Some(hint), ..self }
    }

    /// Tells the client that its request may have taken effect, and must not be sent again blindly.
    pub fn may_have_run(self) -> Self {
        Self { unsafe_to_retry: true, ..self }
    }

    pub fn into_body(self) -> ErrorBody {
        let error_code = self.code.map(str::to_owned);
        ErrorBody { code: self.status.as_u16(), message: self.message, error_code }
    }

    /// A response whose body is `extend`ed with further keys.
    pub fn respond<T: Serialize>(self, extend: impl FnOnce(ErrorBody) -> T) -> Response {
        let (status, hint) = (self.status, self.hint.as_ref().and_then(Hint::header));
        let unsafe_to_retry = self.unsafe_to_retry;
        let mut response = (status, Json(extend(self.into_body()))).into_response();
        if unsafe_to_retry {
            response.headers_mut().insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        } else if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
        {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        hint.and_then(|hint| response.headers_mut().insert(HINT, hint));
        response
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.clone().respond(|body| body);
        response.extensions_mut().insert(self);
        response
    }
}

impl From<ortet_node::Error> for ApiError {
    fn from(error: ortet_node::Error) -> Self {
        let Meaning { status, elsewhere, guest_unresponsive, cause: _ } = error.meaning();
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            return Self::internal(error);
        }
        let hint = elsewhere.map(|elsewhere| match elsewhere {
            Elsewhere::Room => Hint::Full,
            Elsewhere::Class(class) => Hint::Class(class),
            Elsewhere::Runtime(runtime) => Hint::Runtime(runtime.to_string()),
        });
        let code = guest_unresponsive.then_some(UNRESPONSIVE);
        Self { code, hint, ..Self::new(status, error.to_string()) }
    }
}

impl From<ortet_volumes::Error> for ApiError {
    fn from(error: ortet_volumes::Error) -> Self {
        ortet_node::Error::from(error).into()
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unavailable(_) => Self::unavailable(error),
            CallError::Refused(_) => Self::internal(error),
        }
    }
}

impl From<KeyError> for ApiError {
    fn from(error: KeyError) -> Self {
        match error {
            KeyError::Team | KeyError::Name | KeyError::Full => Self::invalid(error.to_string()),
            _ => Self::internal(error),
        }
    }
}
