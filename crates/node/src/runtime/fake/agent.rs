//! An agent that tells its version, obeys every order, and runs no command.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use ortet_agent_client::{Dial, full};
use ortet_agent_proto::control::route;
use ortet_agent_proto::hold::Answer;
use ortet_agent_proto::{HOLD_PORT, VERSION};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(super) struct FakeAgent;

#[async_trait::async_trait]
impl Dial for FakeAgent {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let client = TcpStream::connect(listener.local_addr()?).await?;
        let (server, _) = listener.accept().await?;
        if port == HOLD_PORT {
            tokio::spawn(obey(server));
        } else {
            let calls = service_fn(async |request| Ok::<_, Infallible>(answer(&request)));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(server), calls));
        }
        Ok(client)
    }
}

async fn obey(mut host: TcpStream) -> io::Result<()> {
    loop {
        let mut order = vec![0; host.read_u32_le().await? as usize];
        host.read_exact(&mut order).await?;
        host.write_u8(Answer::Done as u8).await?;
    }
}

fn answer<B>(request: &Request<B>) -> Response<ortet_agent_client::Body> {
    let (status, body) = match request.uri().path() {
        route::VERSION => (StatusCode::OK, VERSION.to_string()),
        _ => (StatusCode::NOT_IMPLEMENTED, r#"{"message":"not in a fake"}"#.into()),
    };
    Response::builder().status(status).body(full(body)).unwrap()
}
