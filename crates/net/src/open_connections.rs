//! Counts the connections into and out of a guest that pass through this server.
//!
//! They all end with the server, even one that is killed, and its successor must be able to say so.
//! So the count is also kept in a network namespace that lives as long as the guest: the sandbox's
//! for a VM, and a container's own.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// A sysctl that the kernel keeps for each namespace. The count is stored in it.
const NOTE: &str = "/proc/sys/net/ipv4/conf/lo/tag";

#[derive(Default)]
pub(crate) struct OpenConnections(Mutex<State>);

#[derive(Default)]
struct State {
    count: u32,
    /// The sysctl's file, for as long as the count is written to it.
    note: Option<File>,
    left_open: u32,
    last_change: Option<Instant>,
}

/// One open connection, until it is dropped.
pub struct OpenConnection(Arc<OpenConnections>);

impl OpenConnections {
    /// Takes over the note of the calling thread's namespace.
    pub fn take_note(&self) -> io::Result<()> {
        let note = File::options().read(true).write(true).open(NOTE)?;
        let left_open = io::read_to_string(&note)?.trim().parse().map_err(io::Error::other)?;
        let state = &mut *self.0.lock();
        note.write_at(state.count.to_string().as_bytes(), 0)?;
        (state.note, state.left_open) = (Some(note), left_open);
        Ok(())
    }

    pub fn count(&self) -> u32 {
        self.0.lock().count
    }

    /// When one last began or ended.
    pub fn last_change(&self) -> Option<Instant> {
        self.0.lock().last_change
    }

    /// What the last server had open when it ended.
    pub fn left_open(&self) -> u32 {
        self.0.lock().left_open
    }

    pub fn add(self: &Arc<Self>) -> OpenConnection {
        self.change(1);
        OpenConnection(self.clone())
    }

    /// Leaves the note as it is now, for the next server.
    pub fn stop_noting(&self) {
        self.0.lock().note = None;
    }

    fn change(&self, by: i32) {
        let State { count, note, last_change, .. } = &mut *self.0.lock();
        *last_change = Some(Instant::now());
        *count = count.saturating_add_signed(by);
        // It is a number in the kernel's memory, so this neither waits nor fails.
        let _ = note.as_ref().map(|note| note.write_at(count.to_string().as_bytes(), 0));
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.change(-1);
    }
}
