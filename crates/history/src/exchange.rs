//! Watches one request to the guest agent and its reply, as they pass the proxy.
//!
//! Input to commands and terminals travels in requests of its own, which are never looked at.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request, StatusCode};
use jiff::Timestamp;
use ortet_agent_proto::control::SERVICE;
use serde::Deserialize;

use crate::command::Reader;
use crate::messages::{Message, Messages};
use crate::transfer::{Passed, Transfer};
use crate::{Entry, Recorder, What};

/// How much of a path or of an error's message is kept.
pub(crate) const TEXT_BYTES: usize = 1024;
const NAME_CHARS: usize = 256;
/// The largest request that the guest agent takes.
const START_BYTES: usize = 33 << 20;
const REFUSAL_BYTES: usize = 16 << 10;

/// Who a request is from, and where it goes.
#[derive(Default)]
pub(crate) struct Caller {
    pub user: Option<String>,
    pub service: Option<String>,
    pub default_cwd: Option<String>,
}

enum Kind {
    /// The request is parsed only once the guest has it, so that the command does not wait for that.
    Start,
    Stream(Reader, Messages),
    Transfer(Transfer),
    Over,
}

/// One request that belongs in a history. Dropping it records it as broken off.
pub struct Exchange {
    recorder: Arc<Recorder>,
    time: Timestamp,
    caller: Caller,
    kind: Kind,
    request: Passed,
    reply: Passed,
    refusal: Option<StatusCode>,
}

/// The user in `Authorization: Basic`, whose password is empty.
fn basic_user(headers: &HeaderMap) -> Option<String> {
    let encoded = headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    Some(text.rsplit_once(':').map_or(&*text, |(user, _)| user).into())
}

impl Exchange {
    /// Gives `None` for a request that a history leaves out.
    pub fn begin<B>(recorder: Arc<Recorder>, request: &Request<B>) -> Option<Self> {
        let query = |name: &str| {
            let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
            pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let headers = request.headers();
        let name = |text: &str| text.chars().take(NAME_CHARS).collect::<String>();
        let service = headers.get(SERVICE).map(|it| name(&String::from_utf8_lossy(it.as_bytes())));
        let transfer = |operation| Kind::Transfer(Transfer::new(operation, query("path"), headers));
        let kind = match (request.method().as_str(), request.uri().path()) {
            ("POST", "/process.Process/Start") => Kind::Start,
            ("POST", "/process.Process/Connect") => {
                Kind::Stream(Reader::Attaching { service: service.clone() }, Messages::default())
            }
            ("GET", "/files" | "/tree") => transfer("read"),
            ("POST", "/files") | ("PUT", "/tree") => transfer("write"),
            ("POST", "/filesystem.Filesystem/MakeDir") => transfer("mkdir"),
            ("POST", "/filesystem.Filesystem/Move") => transfer("move"),
            ("POST", "/filesystem.Filesystem/Remove") => transfer("remove"),
            _ => return None,
        };
        let user = query("username").or_else(|| basic_user(headers)).filter(|it| !it.is_empty());
        let defaults = recorder.defaults.lock().clone().filter(|_| service.is_none());
        let (default_user, default_cwd) = defaults.map(|it| (it.user, it.cwd)).unzip();
        let caller =
            Caller { user: user.map(|it| name(&it)).or(default_user), service, default_cwd };
        let (request, reply, refusal) = Default::default();
        Some(Self { recorder, time: Timestamp::now(), caller, kind, request, reply, refusal })
    }

    /// Takes the next piece of the request's body.
    pub fn sent(&mut self, piece: &[u8]) {
        match &self.kind {
            Kind::Start => self.request.push(piece, START_BYTES),
            Kind::Transfer(transfer) => self.request.push(piece, transfer.bytes_needed().0),
            Kind::Stream(..) | Kind::Over => {}
        }
    }

    /// Takes the reply's status.
    pub fn answered(&mut self, status: StatusCode) {
        self.refusal = (status.as_u16() >= 400).then_some(status);
        self.read_start();
    }

    /// Takes the next piece of the reply's body.
    pub fn received(&mut self, piece: &[u8]) {
        match &mut self.kind {
            _ if self.refusal.is_some() => self.reply.push(piece, REFUSAL_BYTES),
            Kind::Stream(reader, messages) => {
                messages.read(piece, &mut |message| reader.hear(&self.recorder, message));
            }
            Kind::Transfer(transfer) => self.reply.push(piece, transfer.bytes_needed().1),
            Kind::Start | Kind::Over => {}
        }
    }

    /// Records the exchange, whose reply `is_whole` or has broken off. Later calls do nothing.
    pub fn end(&mut self, is_whole: bool) {
        self.read_start();
        let refusal = self.refusal.map(|status| {
            #[derive(Deserialize)]
            struct Failure {
                message: String,
            }
            let failure = serde_json::from_slice::<Failure>(&self.reply.start);
            failure.map_or_else(|_| status.to_string(), |failure| failure.message)
        });
        match std::mem::replace(&mut self.kind, Kind::Over) {
            Kind::Stream(mut reader, _) => {
                if let Some(why) = &refusal {
                    reader.hear(&self.recorder, Message::Failed { why });
                }
                reader.leave(&self.recorder);
            }
            Kind::Transfer(transfer) => {
                let error = refusal.or_else(|| (!is_whole).then(|| "it broke off".into()));
                let (caller, ended_at) = (std::mem::take(&mut self.caller), Some(Timestamp::now()));
                let files = transfer.files(caller, (&self.request, &self.reply), error);
                let entry = |file| Entry { ended_at, ..Entry::at(self.time, What::File(file)) };
                self.recorder.add(files.into_iter().map(entry).collect());
            }
            Kind::Start | Kind::Over => {}
        }
    }

    fn read_start(&mut self) {
        if let Kind::Start = self.kind {
            let (caller, request) =
                (std::mem::take(&mut self.caller), std::mem::take(&mut self.request));
            let reader = Reader::starting(&self.recorder, self.time, caller, &request.start);
            self.kind = Kind::Stream(reader, Messages::default());
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.end(false);
    }
}
