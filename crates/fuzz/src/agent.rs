//! A guest's answer to the host's calls. The first byte chooses the call and the version, and the rest is all that
//! the guest sends before it hangs up.

use std::io;
use std::sync::{Arc, LazyLock};

use ortet_agent_client::{Agent, Command, Dial, Identity};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

static LOOPBACK: LazyLock<(Runtime, TcpListener)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("no runtime");
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).expect("no loopback");
    (runtime, listener)
});

struct Guest(Vec<u8>);

#[async_trait::async_trait]
impl Dial for Guest {
    async fn dial(&self, _: u16) -> io::Result<TcpStream> {
        let host = TcpStream::connect(LOOPBACK.1.local_addr()?).await?;
        let ((mut guest, _), answer) = (LOOPBACK.1.accept().await?, self.0.clone());
        tokio::spawn(async move {
            guest.read_u8().await?;
            guest.write_all(&answer).await?;
            guest.shutdown().await?;
            tokio::io::copy(&mut guest, &mut tokio::io::sink()).await
        });
        Ok(host)
    }
}

pub fn read(input: &[u8]) -> bool {
    let Some((call, answer)) = input.split_first() else { return false };
    let agent = Agent::new(Arc::new(Guest(answer.to_vec())), 1 + u32::from(call / 4 % 2));
    let command = Command { argv: vec!["true".into()], ..Command::default() };
    LOOPBACK.0.block_on(async move {
        match call % 4 {
            0 => agent.init(&Identity::default()).await.is_ok(),
            1 => agent.metrics().await.is_ok(),
            2 => agent.tunnel(80, true).await.is_ok(),
            _ => agent.run(command, |_, _| {}).await.is_ok(),
        }
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let reply = |call: u8, body: &[u8]| {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
        [&[call], head.as_bytes(), body].concat()
    };
    let frame = |event: &str| {
        let message = format!(r#"{{"event":{event}}}"#);
        [&[0], &(message.len() as u64).to_be_bytes()[4..], message.as_bytes()].concat()
    };
    let events = [r#"{"start":{"pid":2}}"#, r#"{"data":{"stdout":"aGk="}}"#, r#"{"end":{}}"#];
    let metrics = br#"{"cpu_count":1,"cpu_used_pct":0.5,"mem_total":9,"mem_used":1,"mem_cache":1,
        "disk_used":1,"disk_total":9,"incidents":{"oom_kills":1,"forks_refused":0,"disk_filled":true}}"#;
    vec![
        reply(1, metrics),
        b"\x02HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n"
            .into(),
        reply(3, &events.map(frame).concat()),
    ]
}
