//! Plain HTTP requests, for tests of the wire itself.

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Guest, Node, PATIENCE, TEMPLATE};

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, text: response.text().await.unwrap() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The string at `key` of a successful reply.
    #[track_caller]
    pub fn field(&self, key: &str) -> String {
        self.json()[key].as_str().unwrap_or_else(|| panic!("no {key} in {self:?}")).to_owned()
    }

    /// Checks for an error in E2B's shape whose message holds `words`.
    #[track_caller]
    pub fn assert_error(&self, status: u16, words: &str) {
        assert_eq!((self.status, &self.json()["code"]), (status, &json!(status)), "{self:?}");
        assert!(self.field("message").contains(words), "{self:?}");
    }
}

impl Node {
    /// A request with no key.
    pub fn http(&self, method: Method, path: &str) -> RequestBuilder {
        // Making the API's client sets up the TLS library, without which no other can be made.
        drop(self.client());
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE);
        client.build().unwrap().request(method, format!("{}{path}", self.url()))
    }

    /// Sends `body`, unless it is null, with `key`.
    pub async fn call(&self, key: &str, method: Method, path: &str, body: Value) -> Reply {
        let request = self.http(method, path).header("x-api-key", key);
        Reply::to(if body.is_null() { request } else { request.json(&body) }).await
    }

    /// Starts a sandbox from [`TEMPLATE`], with options as they are on the wire.
    pub async fn sandbox_with(&self, options: Value) -> Guest {
        Guest::create(self.client(), TEMPLATE, serde_json::from_value(options).unwrap()).await
    }
}
