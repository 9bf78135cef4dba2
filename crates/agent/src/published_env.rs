//! Keeps the sandbox's variables in a file, for a server that started before the template's
//! snapshot and so was given none of them.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Context, on_file};
use crate::guest::Guest;

/// Only a sandbox that has this variable gets the file, so other starts take no longer.
const SWITCH: &str = "ORTET_PUBLISH_ENV";

/// It is in memory, so no disk ever holds the variables.
const FILE: &str = "/dev/.ortet/env.json";

/// No start is refused for what its guest has done to `/dev`. The file is then missing.
pub fn publish(guest: &Guest) {
    let identity = guest.identity();
    if !identity.env.contains_key(SWITCH) {
        return;
    }
    let mut env = identity.env.clone();
    if guest.processes.trust.borrow().is_some() {
        crate::trust::name_certificates(&mut env);
    }
    let write = || -> io::Result<()> {
        let draft = Path::new(FILE).with_added_extension("new");
        let _ = fs::remove_file(&draft);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&env)?)?;
        fs::rename(&draft, FILE)
    };
    if let Err(error) = write().doing(on_file("write", FILE)) {
        let _ = fs::remove_file(FILE);
        error.report();
    }
}
