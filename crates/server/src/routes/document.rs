//! The OpenAPI document.

use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use ortet_api::{ErrorBody, LogLevel, LogsDirection, Order, TagOrder};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "ortet",
        description = "The control plane of an ortet node: E2B's API, with extensions. The same \
                       listener proxies requests into sandboxes, as docs/api.md describes."
    ),
    components(schemas(ErrorBody, LogLevel, LogsDirection, Order, TagOrder)),
    security(("apiKey" = []))
)]
struct Frame;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_openapi))
}

/// Get this document.
#[utoipa::path(get, path = "/openapi.json", tag = "node", security(()),
    responses((status = 200, description = "The document", body = Object)))]
pub(crate) async fn get_openapi() -> impl IntoResponse {
    static JSON: std::sync::LazyLock<String> = std::sync::LazyLock::new(openapi_json);
    ([(CONTENT_TYPE, "application/json")], JSON.as_str())
}

/// The OpenAPI document of the control plane, as it is served.
pub fn openapi_json() -> String {
    openapi().to_pretty_json().expect("the document is plain data") + "\n"
}

pub(crate) fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = Frame::openapi().merge_from(super::documented().into_openapi());
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    let failure = ResponseBuilder::new()
        .description(
            "A failure. A 429 or 503 has a Retry-After header, unless it has Should-Retry: false.",
        )
        .content("application/json", Content::new(Some(Ref::from_schema_name("ErrorBody"))));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("apiKey", key);
    components.add_security_scheme(
        "volumeToken",
        SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
    );
    components.responses.insert("Failure".to_owned(), failure.build().into());
    for path in document.paths.paths.values_mut() {
        let all = [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in all.into_iter().flatten() {
            let failure = Ref::from_response_name("Failure").into();
            operation.responses.responses.insert("default".to_owned(), failure);
        }
    }
    document
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checked_in_document_is_the_generated_one() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../openapi.json");
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(path, openapi_json()).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == openapi_json(),
            "openapi.json is out of date: run UPDATE_OPENAPI=1 cargo test -p ortet-server"
        );
    }

    #[test]
    fn every_reference_in_the_document_resolves() {
        let text = openapi_json();
        let document: serde_json::Value = serde_json::from_str(&text).unwrap();
        let targets: Vec<_> = text.split("\"$ref\": \"#").skip(1).collect();
        assert!(!targets.is_empty());
        for target in targets.iter().filter_map(|rest| rest.split('"').next()) {
            assert!(document.pointer(target).is_some(), "{target}");
        }
    }
}
