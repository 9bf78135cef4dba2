//! Decides, from its path, which nodes an API request is for.

use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Method, Request, StatusCode};
use ortet_api::NodeQuery;
use ortet_api::header::API_KEY;
use percent_encoding::percent_decode_str;

use super::forward::ApiRequest;
use super::{Dispatcher, Result};
use crate::cluster::{DOMAIN, URL, vouch};
use crate::error::ApiError;
use crate::extract::{Origin, api_key, read_body};
use crate::keys::Caller;
use crate::{idempotency, proxy, routes};

/// Whether sending this request twice has the same effect as sending it once.
fn is_repeatable(head: &Parts, segments: &[&str]) -> bool {
    let sets_a_state = matches!(
        (head.method.as_str(), segments.strip_prefix(&["v2"]).unwrap_or(segments)),
        ("DELETE", ["sandboxes", _])
            | ("PUT", ["sandboxes", _, _])
            | ("PATCH", [_, _, "metadata"])
            | ("POST", ["sandboxes", _, "connect" | "resume" | "pause" | "timeout" | "refreshes"])
    );
    head.method.is_safe()
        || sets_a_state
        || idempotency::key(&head.headers).is_ok_and(|key| key.is_some())
}

impl Dispatcher {
    pub(super) async fn api(self: &Arc<Self>, request: Request<Body>) -> Result<Response> {
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let segments: Vec<_> = request.uri().path().split('/').skip(1).map(decode).collect();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        match (request.method(), &segments[..]) {
            (&Method::GET | &Method::HEAD, ["health"]) => {
                Ok(StatusCode::NO_CONTENT.into_response())
            }
            (&Method::GET, ["openapi.json"]) => Ok(routes::get_openapi().await.into_response()),
            (&Method::PUT, ["uploads", _]) => self.upload(request).await,
            (_, ["volumecontent", _, _]) => self.volume_content(request).await,
            (&Method::POST, ["snapshots", "import"]) => self.import(request).await,
            (&Method::GET, ["services", _, "forward"]) => self.offer_forward(request).await,
            (&Method::GET, ["services", _, "calls", id]) => self.answer_call(request, id).await,
            _ => {
                let call = self.accept(request).await?;
                self.dispatch(&call, &segments).await.map_err(|mut error| {
                    error.unsafe_to_retry &= !is_repeatable(&call.head, &segments);
                    error
                })
            }
        }
    }

    /// Checks the key, and only then reads the body.
    pub(super) async fn accept(&self, request: Request<Body>) -> Result<ApiRequest> {
        let (mut head, body) = request.into_parts();
        let caller = self.vouch_for(&mut head).await?;
        let body = read_body(&self.config, body).await?;
        Ok(ApiRequest { caller, head, body })
    }

    /// Checks a request's key, and makes its head one that a node takes.
    pub(super) async fn vouch_for(&self, head: &mut Parts) -> Result<Caller> {
        let caller = self.identify(api_key(&head.headers)?).await?;
        let (origin, headers) = (Origin::of(&head.headers), &mut head.headers);
        proxy::remove_hop_by_hop(headers);
        for name in
            [API_KEY, AUTHORIZATION.as_str(), CONTENT_LENGTH.as_str(), TRANSFER_ENCODING.as_str()]
        {
            headers.remove(name);
        }
        vouch(&self.node_client.secret, &caller, headers);
        let known_as =
            [(URL, Some(origin.url(&self.config))), (DOMAIN, origin.domain(&self.config))];
        for (name, value) in known_as {
            value.and_then(|value| headers.insert(name, value.parse().ok()?));
        }
        Ok(caller)
    }

    async fn dispatch(&self, call: &ApiRequest, segments: &[&str]) -> Result<Response> {
        let unversioned = segments.strip_prefix(&["v2"]).unwrap_or(segments);
        let answer = match (call.head.method.as_str(), segments, unversioned) {
            (_, ["cluster", ..], _) => return Err(routes::no_route()),
            (_, ["keys"], _) => return self.manage_keys(call, None).await,
            (_, ["keys", id], _) => return self.manage_keys(call, Some(id)).await,
            ("GET", ["nodes"], _) => return self.list_nodes(call).await,
            ("GET", ["overview"], _) => return self.overview(call).await,
            ("GET", ["services"], _) => return self.list_services(call).await,
            ("GET", ["metrics"], _) if call.query::<NodeQuery>()?.node.is_none() => {
                call.caller.check_admin()?;
                return Ok(self.metrics.page());
            }
            (_, ["drain" | "metrics"], _) => self.on_named_node(call, true).await,
            (_, ["storage", ..], _) => self.on_named_node(call, false).await,

            ("GET", _, ["sandboxes"]) => {
                return self.list_sandboxes(call, segments.len() > 1).await;
            }
            ("GET", _, ["templates"]) => {
                return self.list_templates(call, segments.len() > 1).await;
            }
            ("GET", ["events", "sandboxes"], _) => return self.lifecycle(call, None).await,
            ("GET", ["events", "sandboxes", id], _) => return self.lifecycle(call, Some(id)).await,
            ("GET", ["events", "webhooks", _, "status"], _) => {
                return self.webhook_status(call).await;
            }
            ("GET", ["sandboxes", "metrics"], _) => return self.latest_metrics(call).await,
            ("GET", ["unstable", "sandboxes", id, "record"], _) => {
                return self.latest_run(call, id).await;
            }
            ("GET", ["lineage"], _) => return self.lineage(call, None).await,
            ("GET", ["sandboxes", id, "lineage"], _) => return self.lineage(call, Some(id)).await,
            ("GET", ["sandboxes", id, "events"], _) => return self.events(call, id).await,
            ("GET", ["sandboxes", id, "history"], _) => {
                return self.sandbox_history(call, id).await;
            }
            ("GET", ["snapshots", id, "history"], _) => {
                return self.snapshot_history(call, id).await;
            }
            (_, ["sandboxes", id, "summary" | "metadata"], _) => self.on_last_node(call, id).await,
            ("GET", _, ["sandboxes", id, "logs"]) => self.logs(call, id).await,
            ("GET", ["sandboxes", id, "diff"], _) => return self.diff(call, Some(id)).await,
            ("GET", ["diff"] | ["diff", "patch"], _) => return self.diff(call, None).await,
            ("GET", ["disk", "entries" | "content"], _) => return self.browse(call).await,
            ("POST", ["sandboxes", id, "download"], _) => return self.download(call, id).await,
            ("POST", ["templates", name, "export" | "push"], _) => {
                return self.export(call, name).await;
            }
            ("POST", _, ["sandboxes" | "sandboxes-cold"]) => self.create(call).await,
            (_, _, ["sandboxes", id, ..]) => self.on_sandbox(call, id).await,

            ("POST", ["v3", "templates"] | ["datasets"], _) => self.create_build(call).await,
            ("POST" | "DELETE", ["templates", "tags"], _) => {
                self.on_template(call, &call.text(&["name", "target"]).unwrap_or_default(), None)
                    .await
            }
            (_, _, ["templates", "aliases", name]) => self.on_template(call, name, None).await,
            (_, _, ["templates", name, "builds", build, ..]) => {
                self.on_template(call, name, Some(build)).await
            }
            (_, _, ["templates", name, ..]) => self.on_template(call, name, None).await,
            _ => self.on_any_node(call).await,
        };
        Ok(answer?.into_response())
    }

    async fn on_named_node(
        &self,
        call: &ApiRequest,
        required: bool,
    ) -> Result<crate::cluster::NodeResponse> {
        call.caller.check_admin()?;
        let Some(node) = call.query::<NodeQuery>()?.node else {
            let advice = "This is a gateway: name one of `ortet nodes` with --node, or with ?node=";
            return if required {
                Err(ApiError::invalid(advice))
            } else {
                self.on_any_node(call).await
            };
        };
        let found = self.nodes().await?.into_iter().find(|remote| remote.endpoint.node == node);
        let unknown = || ApiError::new(StatusCode::NOT_FOUND, "No such node, or it is away");
        Ok(self.on_node(&found.ok_or_else(unknown)?, call).await?)
    }
}
