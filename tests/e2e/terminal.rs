//! The CLI on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use tokio::process::Child;
use tokio::sync::mpsc;

use crate::harness::{Node, PATIENCE, TEMPLATE, in_time, needs_container, until};

/// `ortet`, with a pseudo-terminal as its controlling terminal.
struct Terminal {
    master: File,
    slave: OwnedFd,
    ortet: Child,
    output: mpsc::UnboundedReceiver<Vec<u8>>,
    unread: String,
}

impl Terminal {
    fn run(node: &Node, args: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        resize(&master, 30, 100);
        let end = || slave.try_clone().unwrap();
        let mut command = node.command(args);
        command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: `take_terminal` makes two system calls, and neither allocates nor locks.
        let ortet = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();

        let (sender, output) = mpsc::unbounded_channel();
        let mut reader = master.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let _ = sender.send(buffer[..length].to_vec());
            }
        });
        Self { master, slave, ortet, output, unread: String::new() }
    }

    fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text` to appear, and gives what came before it.
    async fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                after.clone_into(&mut self.unread);
                return before.to_owned();
            }
            let more = tokio::time::timeout(PATIENCE, self.output.recv()).await.ok().flatten();
            let more = more.unwrap_or_else(|| panic!("{text:?} did not follow {:?}", self.unread));
            self.unread += &String::from_utf8_lossy(&more);
        }
    }

    fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.slave)
            .unwrap()
            .local_modes
            .intersects(LocalModes::ICANON | LocalModes::ISIG)
    }

    async fn exit_code(&mut self) -> Option<i32> {
        let code = in_time("ortet to exit", self.ortet.wait()).await.unwrap().code();
        assert!(!self.is_raw(), "the terminal was left raw");
        code
    }
}

fn resize(terminal: &File, rows: u16, columns: u16) {
    termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
    .unwrap();
}

#[tokio::test]
async fn the_shell_is_raw_follows_resizes_takes_ctrl_c_and_passes_on_its_exit_code() {
    let node = Node::start().await;
    let mut terminal = Terminal::run(&node, &["start", TEMPLATE, "--rm"]);
    terminal.expect("# ").await;
    assert!(terminal.is_raw());
    terminal.press("stty size\r");
    terminal.expect("30 100").await;

    resize(&terminal.master, 50, 132);
    terminal.press("until [ \"$(stty size)\" = '50 132' ]; do sleep 0.1; done; echo re''sized\r");
    terminal.expect("resized").await;

    terminal.press("sh -c 'echo as\"\"leep; exec sleep 9999'\r");
    terminal.expect("asleep").await;
    terminal.press("\x03");
    terminal.expect("# ").await;
    terminal.press("echo status=$?; exit 7\r");
    terminal.expect("status=130").await;
    assert_eq!(terminal.exit_code().await, Some(7));
    assert_eq!(node.cli(&["ls"]).await.ok(), "[]");
}

#[tokio::test]
async fn a_shell_that_would_lose_its_job_control_is_named_and_keeps_it() {
    if needs_container() {
        return;
    }
    let node = Node::start().await;
    let guest = node.sandbox().await;
    let mut terminal = Terminal::run(&node, &["cn", guest.id()]);
    terminal.expect("# ").await;
    terminal.press("PS1=in'ner ' sh\r");
    terminal.expect("inner ").await;
    node.cli(&["fork", guest.id()]).await.failed_with("(sh) is a shell inside");
    terminal.press("sh -c 'echo as\"\"leep; exec sleep 9999'\r");
    terminal.expect("asleep").await;
    terminal.press("\x03");
    terminal.expect("inner ").await;
    terminal.press("exit\r");
    terminal.expect("# ").await;
    guest.fork(1).await;
}

#[tokio::test]
async fn a_shell_keeps_its_sandbox_alive_waits_out_a_pause_and_ends_with_it() {
    let node = Node::start().await;
    let (client, guest) = (node.client(), node.sandbox().await);
    let mut terminal = Terminal::run(&node, &["cn", guest.id(), "--user", "user"]);
    terminal.expect("$ ").await;
    terminal.press("word=$(id -un); echo se''t\r");
    terminal.expect("set").await;

    let deadline = async || client.sandbox(guest.id()).await.unwrap().listed.end_at;
    client.set_timeout(guest.id(), 59).await.unwrap();
    let shortened = deadline().await;
    until("the deadline is put off", async || deadline().await > shortened).await;

    let mut impatient = Terminal::run(&node, &["cn", guest.id()]);
    impatient.expect("# ").await;
    guest.pause().await;
    impatient.expect("the sandbox is paused").await;
    impatient.press("\x03");
    assert_eq!(impatient.exit_code().await, Some(130));
    terminal.expect("the sandbox is paused").await;
    guest.resume().await;
    terminal.press("echo still $word\r");
    terminal.expect("still user").await;

    let mut list = Terminal::run(&node, &["ls"]);
    assert!(list.expect("\r\n").await.starts_with("ID "));
    let row = list.expect("\r\n").await;
    assert_eq!(
        row.split_whitespace().take(3).collect::<Vec<_>>(),
        [guest.id(), TEMPLATE, "running"]
    );

    guest.kill().await;
    terminal.expect("is gone").await;
    assert_eq!(terminal.exit_code().await, Some(125));
}
