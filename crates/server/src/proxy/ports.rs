//! HTTP and WebSocket to a port in a guest, through the agent's tunnel.

use axum::response::Response;
use http::header::HOST;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use ortet_agent_client::Body;
use ortet_node::Route;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Unreachable, body, headers, tls, upgrade};

struct Upstream {
    sandbox_id: String,
    port: u16,
    sender: SendRequest<Body>,
}

/// Keeps a client's last connection into a guest for its next request. So there is no pool to
/// bound or expire: the guest's connection ends with the client's.
#[derive(Default)]
pub(super) struct Ports(Mutex<Option<Upstream>>);

impl Ports {
    pub async fn forward(
        &self,
        route: &Route,
        port: u16,
        scheme: &'static str,
        lacks_token: bool,
        mut request: Request<Body>,
    ) -> Result<Response, Unreachable> {
        let client = upgrade::ready_to_pass(&mut request, scheme);
        let sent = request.headers_mut();
        // Only now, or a client could have it removed by naming it in `Connection`.
        if lacks_token {
            sent.insert(headers::TOKEN_MISSING, HeaderValue::from_static("1"));
        }
        let mask = route.info.settings.ingress.mask_request_host.as_ref();
        if let Some(masked) = mask.and_then(|mask| headers::masked_host(mask, port))
            && let Some(original) = sent.insert(HOST, masked)
        {
            sent.insert("x-forwarded-host", original);
        }
        let response = self.send(route, port, request).await?;
        match client {
            Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                Ok(upgrade::switch(client, response, &route.closed, route.open.clone()))
            }
            _ => body::relay(response, &route.closed),
        }
    }

    async fn send(
        &self,
        route: &Route,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Unreachable> {
        let mut kept = self.0.lock().take().filter(|kept| {
            kept.sandbox_id == route.info.id && kept.port == port && kept.sender.is_ready()
        });
        loop {
            let reused = kept.is_some();
            let mut upstream = match kept.take() {
                Some(kept) => kept,
                None => connect(route, port).await?,
            };
            match upstream.sender.try_send_request(request).await {
                Ok(response) => {
                    *self.0.lock() = Some(upstream);
                    return Ok(response);
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if reused => request = unsent,
                    _ => return Err(Unreachable::broken(error.into_error())),
                },
            }
        }
    }
}

async fn connect(route: &Route, port: u16) -> Result<Upstream, Unreachable> {
    let ingress = &route.info.settings.ingress;
    let loopback = ingress.expose_localhost_ports != Some(false);
    let tunnel = route.agent.tunnel(port, loopback).await.map_err(|error| match error {
        ortet_agent_client::Error::PortClosed(_) => Unreachable::PortClosed,
        error => Unreachable::broken(error),
    })?;
    let sender = if ingress.https_ports.contains(&port) {
        let stream = Box::pin(tls::connect(tunnel)).await.map_err(Unreachable::broken)?;
        speak_http(route, stream).await
    } else {
        speak_http(route, tunnel).await
    };
    let sender = sender.map_err(Unreachable::broken)?;
    Ok(Upstream { sandbox_id: route.info.id.clone(), port, sender })
}

async fn speak_http(
    route: &Route,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> hyper::Result<SendRequest<Body>> {
    let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
    // Its errors reach the client through the response or its body.
    tokio::spawn(route.closed.clone().run_until_cancelled_owned(driver.with_upgrades()));
    Ok(sender)
}
