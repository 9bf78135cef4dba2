//! A client for QEMU's control protocol: one JSON object a line.

use std::io;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::error::Context;
use crate::process::{Handle, printable};
use crate::{Error, Result};

const MAX_LINE_BYTES: usize = 64 << 10;

pub(crate) struct Qmp {
    stream: BufReader<UnixStream>,
    /// Kept here, like `last_id`, so that a cancelled call does not confuse the next.
    partial_line: Vec<u8>,
    last_id: u64,
    /// Whether QEMU has sent its `RESUME` event on this connection.
    resumed: bool,
}

#[derive(Deserialize)]
struct Message {
    id: Option<u64>,
    event: Option<String>,
    error: Option<Refusal>,
    #[serde(default, rename = "return")]
    value: Value,
}

#[derive(Deserialize)]
struct Refusal {
    desc: String,
}

impl Qmp {
    pub(super) async fn connect(vmm: &Handle) -> Result<Self> {
        Self::over(vmm.connect().await.doing("connect to QEMU")?).await
    }

    pub(crate) fn socket(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    pub(crate) async fn over(stream: UnixStream) -> Result<Self> {
        let stream = BufReader::new(stream);
        let mut qmp = Self { stream, partial_line: Vec::new(), last_id: 0, resumed: false };
        qmp.receive().await.doing("read QEMU's greeting")?;
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub(crate) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let id = self.send(command, arguments).await?;
        self.reply(command, id).await
    }

    /// Gives the id of the reply. Commands run in order, whether or not their replies are read.
    pub(super) async fn send(&mut self, command: &str, arguments: Value) -> Result<u64> {
        self.last_id += 1;
        let mut request = json!({"execute": command, "id": self.last_id});
        // QEMU reads a request one byte at a time.
        if arguments != json!({}) {
            request["arguments"] = arguments;
        }
        let sent = self.stream.write_all(request.to_string().as_bytes()).await;
        sent.doing(format!("send {command} to QEMU")).map(|()| self.last_id)
    }

    pub(super) async fn reply(&mut self, command: &str, id: u64) -> Result<Value> {
        let exchange = async {
            loop {
                let message = self.receive().await?;
                if message.id == Some(id) {
                    return io::Result::Ok(message);
                }
            }
        };
        let reply = exchange.await.doing(format!("send {command} to QEMU"))?;
        match reply.error {
            Some(Refusal { desc }) => {
                Err(Error::Refused { request: command.into(), reason: printable(&desc) })
            }
            None => Ok(reply.value),
        }
    }

    /// Waits until the guest of a QEMU that has just started runs.
    pub(crate) async fn running(&mut self) -> Result<()> {
        if self.call("query-status", json!({})).await?["running"] != true {
            while !self.resumed {
                self.receive().await.doing("wait for QEMU to load the snapshot")?;
            }
        }
        Ok(())
    }

    async fn receive(&mut self) -> io::Result<Message> {
        let room = (MAX_LINE_BYTES - self.partial_line.len()) as u64;
        (&mut self.stream).take(room).read_until(b'\n', &mut self.partial_line).await?;
        let line = std::mem::take(&mut self.partial_line);
        if !line.ends_with(b"\n") {
            return Err(io::Error::other("its reply is cut short or too long"));
        }
        let message: Message = serde_json::from_slice(&line)?;
        self.resumed |= message.event.as_deref() == Some("RESUME");
        Ok(message)
    }
}
