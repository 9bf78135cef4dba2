//! The user's terminal, while a process in a sandbox has the use of it.

use std::io;

use ortet_api::client::{Exec, TerminalSize};
use rustix::termios::{self, OptionalActions, Termios};

/// Makes `exec` run on a terminal like this one.
pub fn lend_to(exec: &mut Exec) {
    // Few images have terminfo entries for the newer terminals, and all of those emulate xterm.
    let common = ["dumb", "linux", "screen", "screen-256color", "tmux-256color", "vt100", "xterm"];
    let kind = std::env::var("TERM").ok().filter(|kind| common.contains(&kind.as_str()));
    exec.env.insert("TERM".into(), kind.unwrap_or_else(|| "xterm-256color".into()));
    exec.terminal = Some(size());
}

/// The terminal's size, or the customary one if it has none.
pub fn size() -> TerminalSize {
    match termios::tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
            TerminalSize { cols: size.ws_col, rows: size.ws_row }
        }
        _ => TerminalSize { cols: 80, rows: 24 },
    }
}

/// While this lives, every key goes to the guest as it is typed, Ctrl-C included.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
