//! Counts the connections into and out of a guest that pass through this server.
//!
//! They all end with the server, even one that is killed, and its successor must be able to say so.
//! So the count is also kept in the sandbox's network namespace, which lives as long as the guest.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

/// A number that the kernel keeps for anyone's use.
const NOTE: &str = "/proc/sys/net/ipv4/conf/lo/tag";

pub(crate) struct OpenConnections {
    /// The count, and the note for as long as that follows it.
    state: Mutex<(u32, Option<File>)>,
    /// What the last server had open when it ended.
    pub left_open: u32,
}

/// One open connection, until it is dropped.
pub struct OpenConnection(Arc<OpenConnections>);

impl OpenConnections {
    /// Takes over the note of the calling thread's namespace.
    pub fn start() -> io::Result<Arc<Self>> {
        let note = File::options().read(true).write(true).open(NOTE)?;
        let left_open = io::read_to_string(&note)?.trim().parse().map_err(io::Error::other)?;
        note.write_at(b"0", 0)?;
        Ok(Arc::new(Self { state: Mutex::new((0, Some(note))), left_open }))
    }

    pub fn count(&self) -> u32 {
        self.state.lock().0
    }

    pub fn add(self: &Arc<Self>) -> OpenConnection {
        self.change(1);
        OpenConnection(self.clone())
    }

    /// Leaves the note as it is now, for the next server.
    pub fn stop_noting(&self) {
        self.state.lock().1 = None;
    }

    fn change(&self, by: i32) {
        let (count, note) = &mut *self.state.lock();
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
