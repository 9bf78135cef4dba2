//! A failed request, in the one shape that E2B's clients can read.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::RETRY_AFTER;
use http::{HeaderValue, StatusCode};
use ortet_api::ErrorBody;
use serde::Serialize;

use crate::{Config, KeyError};

#[derive(Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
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

    pub fn into_body(self) -> ErrorBody {
        let error_code = self.code.map(str::to_owned);
        ErrorBody { code: self.status.as_u16(), message: self.message, error_code }
    }

    /// A response whose body is `extend`ed with further keys.
    pub fn respond<T: Serialize>(self, extend: impl FnOnce(ErrorBody) -> T) -> Response {
        let status = self.status;
        let mut response = (status, Json(extend(self.into_body()))).into_response();
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond(|body| body)
    }
}

impl From<ortet_node::Error> for ApiError {
    fn from(error: ortet_node::Error) -> Self {
        use ortet_node::Error;
        let with = |status| Self::new(status, error.to_string());
        match error {
            Error::Invalid(_) => with(StatusCode::BAD_REQUEST),
            Error::NotFound(_) => with(StatusCode::NOT_FOUND),
            Error::Forbidden(_) => with(StatusCode::FORBIDDEN),
            Error::Conflict(_) => with(StatusCode::CONFLICT),
            Error::GuestUnresponsive(_) => {
                with(StatusCode::CONFLICT).with_code("sandbox_snapshot_guest_agent_unresponsive")
            }
            Error::Exhausted(_) => with(StatusCode::TOO_MANY_REQUESTS),
            Error::TooLarge(_) => with(StatusCode::PAYLOAD_TOO_LARGE),
            Error::ShuttingDown | Error::Draining => with(StatusCode::SERVICE_UNAVAILABLE),
            Error::Platform(_) => Self::internal(error),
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
