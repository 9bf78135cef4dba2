//! envd's process service.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig, STANDARD};
use base64::{Engine, alphabet};
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Call, Empty, Int64, envelope, unary};
use super::{Caller, Located};
use crate::error::{Code, Result, invalid};
use crate::guest::Guest;
use crate::places::Purpose;
use crate::process::log::{Piece, Stream};
use crate::process::{Attachment, Config, Process, Processes, Selector, Size, Start, StdioSetup};
use crate::web::{self, Request, Response};

/// How long the start of a terminal's shell waits for its first output, which is usually the prompt.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a SIGKILL's reply waits for the process to be gone.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Protobuf's JSON allows bytes with or without padding.
const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StartRequest {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
    contained: bool,
    output_grace_ms: Option<u32>,
    kill_group: bool,
    by_host: bool,
}

#[derive(Deserialize)]
struct Pty {
    size: Option<Size>,
}

/// The request of any method that names a process.
#[derive(Deserialize)]
struct ProcessRequest {
    process: Selector,
    offset: Option<Int64>,
    input: Option<Input>,
    signal: Option<Value>,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub(super) async fn call(
    guest: &Guest,
    caller: Caller,
    method: &str,
    request: Request,
) -> Result<Response> {
    let (all, place) = (guest.processes.clone(), caller.place_name.clone());
    match method {
        "Start" => {
            connect::stream(request, async move |call| start(&all, caller, call).await).await
        }
        "Connect" => {
            connect::stream(request, async move |call| {
                let ProcessRequest { process, offset, .. } = call.only_message().await?;
                let attachment = all
                    .find_running_or_ended(&place, &process)?
                    .attach(offset.map(Int64::value).transpose()?)?;
                send_end(call, follow(call, attachment).await?).await
            })
            .await
        }
        "StreamInput" => {
            connect::stream(request, async move |call| stream_input(&all, &place, call).await).await
        }
        "List" => {
            let Empty {} = unary(request).await?;
            let describe = |(process, config): (Rc<Process>, Config)| {
                let mut info = json!({"config": config, "pid": process.pid});
                if let Some(tag) = &process.tag {
                    info["tag"] = tag.as_str().into();
                }
                info
            };
            Ok(web::json(
                &json!({"processes": all.list(&place).into_iter().map(describe).collect::<Value>()}),
            ))
        }
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            let request: ProcessRequest = unary(request).await?;
            let process = all.find(&place, &request.process)?;
            match method {
                "SendInput" => {
                    write(
                        &process,
                        request.input.ok_or_else(|| invalid("the request holds no input"))?,
                        request.offset.map(Int64::value).transpose()?,
                    )
                    .await?
                }
                "CloseStdin" => process.close_stdin().await?,
                "SendSignal" => signal(&process, &request.signal.unwrap_or_default()).await?,
                _ => request
                    .pty
                    .and_then(|pty| pty.size)
                    .map_or(Ok(()), |size| process.resize(size))?,
            }
            Ok(web::json(&Empty {}))
        }
        _ => Err(super::no_method(method)),
    }
}

async fn start(all: &Rc<Processes>, caller: Caller, call: &mut Call) -> Result<()> {
    let StartRequest {
        process: config,
        pty,
        tag,
        stdin,
        contained,
        output_grace_ms,
        kill_group,
        by_host,
    } = call.only_message().await?;
    let prompts = pty.is_some() && config.args == ["-i", "-l"];
    let stdio_setup = match pty {
        Some(pty) => StdioSetup::Terminal(pty.size.unwrap_or_default()),
        None => StdioSetup::Pipes { stdin: stdin.unwrap_or(true) },
    };
    // For this call, the client's timeout limits the process. The stream lasts until the process
    // has ended.
    call.deadline = None;
    let Located { user, identity, place } = caller.located_for(Purpose::Command).await?;
    let attachment = all
        .start(Start {
            config,
            user,
            identity,
            place,
            place_name: caller.place_name,
            stdio_setup,
            tag,
            lifetime: call.timeout,
            contained,
            output_grace: output_grace_ms.map(|it| Duration::from_millis(it.into())),
            kill_group,
        })
        .await?;
    let process = attachment.process.clone();
    process.is_service.set(by_host && call.timeout.is_none());
    if prompts {
        // Clients send keys as soon as they have the pid. Keys that arrive before the shell reads
        // its terminal are echoed twice and answered late.
        let _ = tokio::time::timeout(PROMPT_TIMEOUT, attachment.next()).await;
    }
    match follow(call, attachment).await {
        Ok(_) if process.timed_out() => {
            Err(Code::DeadlineExceeded.error("the command's timeout has passed, and it was killed"))
        }
        Ok(status) => send_end(call, status).await,
        Err(error) => {
            if contained {
                process.signal(Signal::KILL);
            }
            Err(error)
        }
    }
}

/// Sends the start event and all output, and gives the exit status.
async fn follow(call: &Call, attachment: Attachment) -> Result<ExitStatus> {
    call.send(&json!({"event": {"start": {"pid": attachment.process.pid}}})).await?;
    let keepalive = json!({"event": {"keepalive": {}}});
    loop {
        if let Some(status) = call.wait_for(attachment.next(), &keepalive).await? {
            return Ok(status);
        }
        // Output counts as delivered once it is taken, so there must be room for it first.
        let permit = call.reserve().await?;
        attachment
            .take(|piece| permit.send(Ok(data_events(&piece, attachment.process.terminal).into())));
    }
}

/// The event for a piece of output. After a gap, a notice comes first, for clients that know
/// nothing of `lost`. That has no offset, because it is no part of the output.
fn data_events(piece: &Piece<'_>, terminal: bool) -> Vec<u8> {
    let event = |stream, bytes: &[u8], fields: &str| {
        let name = match stream {
            _ if terminal => "pty",
            Stream::Stderr => "stderr",
            _ => "stdout",
        };
        // Written by hand because this is the bulk of all traffic, and base64 needs no escaping.
        let mut text = String::with_capacity(bytes.len() / 3 * 4 + 128);
        text.extend([r#"{"event":{"data":{""#, name, r#"":""#]);
        STANDARD.encode_string(bytes, &mut text);
        text.extend(["\"", fields, "}}}"]);
        envelope(|message| message.extend(text.as_bytes()))
    };
    let Piece { stream, offset, bytes, lost } = *piece;
    if lost == 0 {
        return event(stream, bytes, &format!(r#","offset":"{offset}""#));
    }
    let end = if terminal { "\r\n" } else { "\n" };
    let notice = format!("{end}[ortet: {lost} bytes of output were lost]{end}");
    [
        event(Stream::Stderr, notice.as_bytes(), ""),
        event(stream, bytes, &format!(r#","offset":"{offset}","lost":"{lost}""#)),
    ]
    .concat()
}

async fn send_end(call: &Call, status: ExitStatus) -> Result<()> {
    let text = match status.signal() {
        Some(signal) => format!("signal: {}", signal_name(signal)),
        None => format!("exit status {}", status.code().unwrap_or(-1)),
    };
    let mut end = json!({"exitCode": status.code().unwrap_or(-1), "exited": status.code().is_some(), "status": text});
    if !status.success() {
        end["error"] = text.into();
    }
    call.send(&json!({"event": {"end": end}})).await
}

/// The words that E2B's envd, which is written in Go, has for a signal.
fn signal_name(signal: i32) -> String {
    let name = match signal {
        libc::SIGHUP => "hangup",
        libc::SIGINT => "interrupt",
        libc::SIGQUIT => "quit",
        libc::SIGILL => "illegal instruction",
        libc::SIGABRT => "aborted",
        libc::SIGBUS => "bus error",
        libc::SIGFPE => "floating point exception",
        libc::SIGKILL => "killed",
        libc::SIGSEGV => "segmentation fault",
        libc::SIGPIPE => "broken pipe",
        libc::SIGALRM => "alarm clock",
        libc::SIGTERM => "terminated",
        _ => return format!("signal {signal}"),
    };
    name.into()
}

async fn write(process: &Process, input: Input, offset: Option<u64>) -> Result<()> {
    let (Input::Stdin(text) | Input::Pty(text)) = &input;
    let bytes = LENIENT
        .decode(text)
        .map_err(|error| invalid(format!("the input is not base64: {error}")))?;
    process.write(&bytes, matches!(input, Input::Pty(_)), offset).await
}

async fn stream_input(all: &Processes, place: &str, call: &mut Call) -> Result<()> {
    let mut process = None;
    while let Some(event) = call.receive().await? {
        match (event, &process) {
            (InputEvent::Start { process: selector }, _) => {
                process = Some(all.find(place, &selector)?)
            }
            (InputEvent::Data { input }, Some(process)) => write(process, input, None).await?,
            (InputEvent::Data { .. }, None) => {
                return Err(invalid("input came before the start event"));
            }
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    call.send(&Empty {}).await
}

async fn signal(process: &Process, signal: &Value) -> Result<()> {
    if signal == "SIGNAL_SIGTERM" || signal == libc::SIGTERM {
        process.signal(Signal::TERM);
    } else if signal == "SIGNAL_SIGKILL" || signal == libc::SIGKILL {
        process.signal(Signal::KILL);
        // Clients expect the pid to be gone at once. One that is stuck in the kernel will go later.
        let _ = tokio::time::timeout(KILL_TIMEOUT, process.ended()).await;
    } else {
        return Err(Code::Unimplemented.error("only SIGNAL_SIGKILL and SIGNAL_SIGTERM can be sent"));
    }
    Ok(())
}
