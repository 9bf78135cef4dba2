//! Asks the guest's Docker for the container of a Compose service. All of this blocks.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::Pid;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Code, Context, Result};
use crate::login;
use crate::place::{Defaults, Limits, Place};
use crate::system::mounts::{AGENT_DIR, write_agent_file};

const SOCKET: &str = "/run/docker.sock";
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 8 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    state: State,
    config: Config,
    host_config: Value,
    network_settings: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    pid: i32,
    exit_code: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    env: Option<Vec<String>>,
    user: String,
    working_dir: String,
    hostname: String,
}

impl Listed {
    /// A container of `docker compose run` does not count.
    fn service(&self) -> Option<&str> {
        let is_own = self.labels.get("com.docker.compose.oneoff")? == "False";
        self.labels.get("com.docker.compose.service").filter(|_| is_own).map(String::as_str)
    }
}

pub(super) fn open(service: &str) -> Result<Place> {
    // Not `not_found`, which would seem to be about the request's file.
    let refuse =
        |why: String| Code::FailedPrecondition.error(format!("the service {service:?} {why}"));
    let silent =
        |error| refuse(format!("cannot be found, as no Docker answers in this sandbox: {error}"));
    let all: Vec<Listed> = get("/containers/json?all=1").map_err(silent)?;
    // The oldest comes last. A project that was started later cannot take over the name.
    let Some(listed) = all.iter().rfind(|it| it.service() == Some(service)) else {
        let names = Vec::from_iter(all.iter().filter_map(Listed::service)).join(", ");
        return Err(refuse(format!("does not exist; there are: {names}")));
    };
    let Container { state, config, host_config, network_settings } =
        get(&format!("/containers/{}/json", listed.id)).map_err(silent)?;
    let pid = Pid::from_raw(state.pid.max(0));
    let pid = pid
        .ok_or_else(|| refuse(format!("is not running; it ended with code {}", state.exit_code)))?;
    let ended = |error| refuse(format!("is not running: {error}"));
    let mut place = Place::of(pid).map_err(ended)?;
    let mut limits = Limits::of(pid).map_err(ended)?;
    limits.groups = Vec::deserialize(&host_config["GroupAdd"]).unwrap_or_default();
    place.limits = Some(limits);
    let networks =
        network_settings["Networks"].as_object().into_iter().flat_map(|all| all.values());
    place.addresses = networks.filter_map(|it| it["IPAddress"].as_str()?.parse().ok()).collect();
    let variables = config.env.iter().flatten().filter_map(|it| it.split_once('='));
    let or = |text: String, default: &str| if text.is_empty() { default.into() } else { text };
    place.defaults = Some(Defaults {
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        user: or(config.user, "root"),
        workdir: or(config.working_dir, "/"),
        hostname: config.hostname,
    });
    let _inside = place.enter_files()?;
    fs::create_dir_all(AGENT_DIR).doing("prepare the service for commands")?;
    login::SCRIPTS.into_iter().try_for_each(|(name, text)| write_agent_file(name, text))?;
    Ok(place)
}

/// With HTTP/1.0, the body is all that follows the head.
fn get<T: DeserializeOwned>(path: &str) -> io::Result<T> {
    let (mut socket, mut reply) = (UnixStream::connect(SOCKET)?, String::new());
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    socket.take(MAX_REPLY_BYTES).read_to_string(&mut reply)?;
    Ok(serde_json::from_str(reply.split_once("\r\n\r\n").unwrap_or_default().1)?)
}
