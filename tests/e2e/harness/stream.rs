//! envd's streaming calls as E2B's clients make them: with timeouts, and without offsets.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, Response};
use serde_json::Value;

use super::{Guest, in_time};

/// The replies to a streaming call.
pub struct Messages {
    response: Response,
    buffer: Vec<u8>,
    ended: bool,
}

impl Guest {
    pub async fn stream(
        &self,
        service: &str,
        method: &str,
        message: &Value,
        timeout_ms: Option<u32>,
    ) -> Messages {
        let text = message.to_string();
        let body =
            [&[0][..], &u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()].concat();
        let mut request = self.envd().request(Method::POST, &[service, method]).unwrap();
        if let Some(timeout_ms) = timeout_ms {
            request = request.header("connect-timeout-ms", timeout_ms);
        }
        let sent = request.header("content-type", "application/connect+json").body(body).send();
        let response = in_time(method, sent).await.unwrap().error_for_status().unwrap();
        Messages { response, buffer: Vec::new(), ended: false }
    }

    /// What a message of a process's stream carries for `stream`, if anything.
    pub fn printed(message: &Value, stream: &str) -> Vec<u8> {
        BASE64_STANDARD
            .decode(message["event"]["data"][stream].as_str().unwrap_or_default())
            .unwrap()
    }
}

impl Messages {
    pub async fn next(&mut self) -> Value {
        loop {
            if let Some(([flags, length @ ..], rest)) = self.buffer.split_first_chunk::<5>()
                && let Some(text) = rest.get(..u32::from_be_bytes(*length) as usize)
            {
                let (message, length) = (serde_json::from_slice(text).unwrap(), 5 + text.len());
                self.ended = *flags == 2;
                self.buffer.drain(..length);
                return message;
            }
            let chunk = in_time("a message", self.response.chunk()).await.unwrap();
            self.buffer.extend(chunk.expect("the stream has no end frame"));
        }
    }

    /// All remaining messages, and then the one that ends the stream.
    pub async fn rest(mut self) -> (Vec<Value>, Value) {
        let mut messages = Vec::new();
        loop {
            let message = self.next().await;
            if self.ended {
                return (messages, message);
            }
            messages.push(message);
        }
    }
}
