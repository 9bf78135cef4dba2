//! Reads the stream in which the guest agent tells of a command. The guest may be hostile.

use serde::Deserialize;

/// A message starts with a byte of flags and its length in four.
pub(crate) const PREFIX_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;
/// Far above what an agent sends. A longer message is passed over.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// What a message says.
#[derive(Debug, PartialEq)]
pub(crate) enum Message<'a> {
    Started { pid: u32 },
    Printed { is_stderr: bool, base64: &'a [u8], offset: Option<u64> },
    Exited { code: i64, status: &'a str },
    Failed { why: &'a str },
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    event: Fields,
    error: Option<Fields>,
}

/// The fields of all objects in a message.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    start: Option<Box<Fields>>,
    data: Option<Box<Fields>>,
    end: Option<Box<Fields>>,
    pid: u32,
    stdout: Option<String>,
    stderr: Option<String>,
    offset: String,
    exit_code: i64,
    status: String,
    message: String,
}

/// Puts messages together from pieces of any size.
#[derive(Default)]
pub(crate) struct Messages {
    /// The start of a message that the last piece ended in.
    partial: Vec<u8>,
    to_pass_over: usize,
}

fn whole_length(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = bytes.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(*length) as usize)
}

impl Messages {
    pub(crate) fn read(&mut self, mut piece: &[u8], on_message: &mut dyn FnMut(Message<'_>)) {
        while !piece.is_empty() {
            if self.to_pass_over > 0 {
                let passed = self.to_pass_over.min(piece.len());
                (self.to_pass_over, piece) = (self.to_pass_over - passed, &piece[passed..]);
            } else if self.partial.is_empty()
                && let Some(length) = whole_length(piece).filter(|it| *it <= MAX_MESSAGE_BYTES)
                && let Some((message, rest)) = piece.split_at_checked(length)
            {
                parse(message, on_message);
                piece = rest;
            } else {
                let wanted = whole_length(&self.partial).unwrap_or(PREFIX_BYTES);
                let (taken, rest) = piece.split_at((wanted - self.partial.len()).min(piece.len()));
                self.partial.extend_from_slice(taken);
                piece = rest;
                match whole_length(&self.partial) {
                    Some(length) if length > MAX_MESSAGE_BYTES => {
                        self.to_pass_over = length - PREFIX_BYTES;
                    }
                    Some(length) if length == self.partial.len() => {
                        parse(&self.partial, on_message)
                    }
                    _ => continue,
                }
                self.partial.clear();
            }
        }
    }
}

/// Output as the agent writes it, found by the message's two ends. Nearly all bytes are in these.
fn plain_output(json: &[u8]) -> Option<Message<'_>> {
    let rest = json.strip_prefix(br#"{"event":{"data":{"std"#)?.strip_suffix(br#""}}}"#)?;
    let (name, rest) = rest.split_at_checked(6)?;
    let digits = rest.iter().rev().take(20).take_while(|letter| letter.is_ascii_digit()).count();
    let (rest, offset) = rest.split_at(rest.len() - digits);
    let base64 = rest.strip_suffix(br#"","offset":""#)?;
    let offset = Some(str::from_utf8(offset).ok()?.parse().ok()?);
    let is_stderr = name == br#"err":""#;
    (is_stderr || name == br#"out":""#).then_some(Message::Printed { is_stderr, base64, offset })
}

fn parse(message: &[u8], on_message: &mut dyn FnMut(Message<'_>)) {
    let json = &message[PREFIX_BYTES..];
    if let Some(output) = plain_output(json) {
        return on_message(output);
    }
    // A terminal's output is not kept.
    if json.starts_with(br#"{"event":{"data":{"pty":"#) {
        return;
    }
    let Ok(Envelope { event, error }) = serde_json::from_slice(json) else { return };
    if let Some(error) = error.filter(|_| message[0] & END_OF_STREAM != 0) {
        on_message(Message::Failed { why: &error.message });
    } else if let Some(start) = event.start {
        on_message(Message::Started { pid: start.pid });
    } else if let Some(end) = event.end {
        on_message(Message::Exited { code: end.exit_code, status: &end.status });
    } else if let Some(data) = event.data
        && let Some(base64) = data.stdout.as_ref().or(data.stderr.as_ref())
    {
        let (is_stderr, offset) = (data.stdout.is_none(), data.offset.parse().ok());
        on_message(Message::Printed { is_stderr, base64: base64.as_bytes(), offset });
    }
}
