//! Describes a client's operation on files. No content is recorded.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde::Deserialize;

use crate::File;
use crate::exchange::Caller;

/// The most files of one upload that are listed.
const MAX_FILES: usize = 10_000;

/// A part of a form has at least its delimiter and a `Content-Disposition` with a file name.
const LEAST_PART_BYTES: u64 = 48;

/// The paths in a call of the filesystem service, or of a file that an upload has written.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Paths {
    path: String,
    source: String,
    destination: Option<String>,
}

pub(crate) struct Transfer {
    operation: &'static str,
    /// From the query.
    path: Option<String>,
    is_multipart: bool,
    is_compressed: bool,
}

/// The start of a body, and its whole length.
#[derive(Default)]
pub(crate) struct Passed {
    pub start: Vec<u8>,
    pub bytes: u64,
}

impl Passed {
    pub(crate) fn push(&mut self, piece: &[u8], most_kept: usize) {
        let room = most_kept.saturating_sub(self.start.len());
        self.start.extend_from_slice(&piece[..room.min(piece.len())]);
        self.bytes += piece.len() as u64;
    }
}

impl Transfer {
    pub(crate) fn new(operation: &'static str, path: Option<String>, headers: &HeaderMap) -> Self {
        let kind = headers.get(CONTENT_TYPE).map(|it| it.as_bytes()).unwrap_or_default();
        let is_compressed = headers.get(CONTENT_ENCODING).is_some_and(|it| it != "identity");
        Self { operation, path, is_multipart: kind.starts_with(b"multipart/"), is_compressed }
    }

    /// How much of the request and of the reply it takes to describe it.
    pub(crate) fn bytes_needed(&self) -> (usize, usize) {
        match self.operation {
            "read" => (0, 0),
            "write" => (if self.is_multipart { 8 << 10 } else { 0 }, 4 << 20),
            _ => (64 << 10, 0),
        }
    }

    pub(crate) fn files(
        self,
        caller: Caller,
        (request, reply): (&Passed, &Passed),
        error: Option<String>,
    ) -> Vec<File> {
        let Caller { user, service, .. } = caller;
        let (operation, path) = (self.operation.into(), self.path.clone().unwrap_or_default());
        let file = File { operation, path, user, service, error, ..File::default() };
        match self.operation {
            "read" => vec![File { bytes: file.error.is_none().then_some(reply.bytes), ..file }],
            "write" => {
                let written: Vec<Paths> = serde_json::from_slice(&reply.start).unwrap_or_default();
                let bytes = self.uploaded_bytes(request).filter(|_| file.error.is_none());
                // The guest says where it has written. That counts only where the request leaves it open.
                if written.is_empty() || file.path.starts_with('/') {
                    return vec![File { bytes, ..file }];
                }
                let bytes = bytes.filter(|_| written.len() == 1);
                // Otherwise a guest could fill its history with files that nobody sent.
                let parts = if self.is_multipart { request.bytes / LEAST_PART_BYTES } else { 1 };
                let most = usize::try_from(parts).unwrap_or(MAX_FILES).clamp(1, MAX_FILES);
                let written = written.into_iter().take(most);
                written.map(|it| File { path: it.path, bytes, ..file.clone() }).collect()
            }
            _ => {
                let Paths { path, source, destination } =
                    serde_json::from_slice(&request.start).unwrap_or_default();
                let is_move = self.operation == "move";
                let (path, destination) =
                    if is_move { (source, destination) } else { (path, None) };
                vec![File { path, destination, ..file }]
            }
        }
    }

    /// The size of an upload's only file.
    fn uploaded_bytes(&self, request: &Passed) -> Option<u64> {
        if self.is_compressed || !self.is_multipart {
            return (!self.is_compressed).then_some(request.bytes);
        }
        // The form's first line is its delimiter, which comes again at the end with 6 more bytes.
        let find = |text: &[u8]| memchr::memmem::find(&request.start, text);
        request.bytes.checked_sub((find(b"\r\n\r\n")? + 4 + find(b"\r\n")? + 6) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_cannot_list_more_files_than_the_upload_had_room_for() {
        let start = serde_json::to_vec(&vec![serde_json::json!({"path": "/a"}); 100]).unwrap();
        let (request, reply) = (Passed { start: vec![], bytes: 200 }, Passed { start, bytes: 0 });
        for (kind, most) in [("application/octet-stream", 1), ("multipart/form-data", 4)] {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
            let upload = Transfer::new("write", Some("a".into()), &headers);
            assert_eq!(upload.files(Caller::default(), (&request, &reply), None).len(), most);
        }
    }
}
