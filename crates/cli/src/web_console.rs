//! `ortet console`, which opens the console in a browser.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use anyhow::Result;
use ortet_api::client::{Client, Method};

use crate::output::note;
use crate::target::Target;

const OPENER: &str = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };

#[derive(Debug, clap::Args)]
pub struct Console {
    /// The sandbox to show; by default the overview
    id: Option<String>,
    /// Only print the URL
    #[arg(long)]
    no_open: bool,
    /// Also print the key to sign in with
    #[arg(long)]
    show_key: bool,
}

impl Console {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        client.check_key().await?;
        let path = match &self.id {
            Some(id) => vec!["console", "sandboxes", id],
            None => vec!["console", "overview"],
        };
        let mut url = client.request(Method::GET, &path)?.build()?.url().clone();
        url.set_query(None);
        writeln!(io::stdout(), "{url}")?;
        // The key stays out of the URL, which the process list and the browser's history would show.
        let Target { key, key_source, .. } = Target::resolve()?;
        if self.show_key {
            writeln!(io::stdout(), "{key}")?;
        } else {
            note(&format!("Sign in with the key from {key_source}. --show-key prints it."));
        }
        if !self.no_open && io::stdout().is_terminal() {
            let mut opener = Command::new(OPENER);
            opener.arg(url.as_str()).stdin(Stdio::null()).stdout(Stdio::null());
            if opener.stderr(Stdio::null()).spawn().is_err() {
                note(&format!("There is no {OPENER} here, so open the URL in a browser yourself."));
            }
        }
        Ok(())
    }
}
