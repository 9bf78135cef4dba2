//! An agent that obeys every order on its hold port, and has no other port.

use std::io;
use std::net::Ipv4Addr;

use ortet_agent_client::Dial;
use ortet_agent_proto::HOLD_PORT;
use ortet_agent_proto::hold::Answer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub(super) struct FakeAgent;

#[async_trait::async_trait]
impl Dial for FakeAgent {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        if port != HOLD_PORT {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let client = TcpStream::connect(listener.local_addr()?).await?;
        let (server, _) = listener.accept().await?;
        tokio::spawn(obey(server));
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
