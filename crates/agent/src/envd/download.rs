//! `GET /files`.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::StatusCode;
use http::header::{self, HeaderValue};
use httpdate::HttpDate;

use super::entry::{name_of, stat};
use super::{Located, query};
use crate::error::{Code, Context, Result, blocking, invalid, on_file};
use crate::web::{self, Body, CHUNK_BYTES, Request, Response};

/// The last second that an HTTP date can name.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

struct Opened {
    path: PathBuf,
    file: File,
    /// The file's first chunk.
    head: Bytes,
    /// Unknown for a long file under `/proc`, where sizes mean nothing.
    size: Option<u64>,
    modified: Option<HttpDate>,
}

impl Opened {
    fn new(path: PathBuf) -> Result<Self> {
        // Opening a FIFO must not wait for a writer.
        let file = stat(
            &path,
            OpenOptions::new()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(&path),
        )?;
        let found = file.metadata().doing(on_file("read", &path))?;
        if !found.is_file() {
            let kind = if found.is_dir() { "a directory" } else { "not a regular file" };
            return Err(invalid(format!("path '{}' is {kind}", path.display())));
        }
        let mut head = Vec::with_capacity(
            usize::try_from(found.len()).map_or(CHUNK_BYTES, |size| size.min(CHUNK_BYTES)),
        );
        (&file).take(CHUNK_BYTES as u64).read_to_end(&mut head).doing(on_file("read", &path))?;
        let size = if head.len() < CHUNK_BYTES {
            Some(head.len() as u64)
        } else {
            Some(found.len()).filter(|size| *size >= CHUNK_BYTES as u64)
        };
        let in_range = |time: &SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|age| age <= LAST_DATE)
        };
        Ok(Self {
            path,
            file,
            head: head.into(),
            size,
            modified: found.modified().ok().filter(in_range).map(HttpDate::from),
        })
    }

    fn body(mut self, range: Range<u64>) -> Body {
        match (usize::try_from(range.start), usize::try_from(range.end)) {
            (Ok(start), Ok(end)) if end <= self.head.len() => {
                Body::Whole(self.head.slice(start..end))
            }
            _ => Body::written_by(move |out| {
                let mut send = || {
                    let mut left = range.end - range.start;
                    if range.start == 0 {
                        out.write_all(&self.head)?;
                        left -= self.head.len() as u64;
                    } else {
                        self.file.seek(SeekFrom::Start(range.start))?;
                    }
                    io::copy(
                        &mut io::BufReader::with_capacity(CHUNK_BYTES, (&self.file).take(left)),
                        out,
                    )
                };
                send().map(drop).doing(on_file("send", &self.path))
            }),
        }
    }
}

pub(super) async fn download(caller: Located, request: Request) -> Result<Response> {
    let path = query(&request, "path").unwrap_or_default();
    let opened = blocking(move || {
        let view = caller.view()?;
        Opened::new(view.resolve(&path)?)
    })
    .await?;
    let date = |name| web::header(&request, name).map(|text| text.parse::<HttpDate>().ok());
    if let (Some(Some(since)), Some(modified)) = (date("if-modified-since"), opened.modified)
        && modified <= since
    {
        return Ok(web::empty(StatusCode::NOT_MODIFIED));
    }
    let unchanged = date("if-range").is_none_or(|date| date.is_some() && date == opened.modified);
    let asked = web::header(&request, "range").filter(|_| unchanged).zip(opened.size);
    let name: String = form_urlencoded::byte_serialize(name_of(&opened.path).as_bytes()).collect();
    let mut response = http::Response::builder()
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header(
            header::CONTENT_DISPOSITION,
            format!("inline; filename*=UTF-8''{}", name.replace('+', "%20")),
        )
        .header(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if let Some(modified) = opened.modified {
        response = response.header(header::LAST_MODIFIED, modified.to_string());
    }
    let mut range = 0..opened.size.unwrap_or(u64::MAX);
    if let Some((part, size)) =
        asked.and_then(|(text, size)| Some((parse_range(text, size)?, size)))
    {
        let (status, span) = match part.is_empty() {
            true => (StatusCode::RANGE_NOT_SATISFIABLE, "*".into()),
            false => (StatusCode::PARTIAL_CONTENT, format!("{}-{}", part.start, part.end - 1)),
        };
        response =
            response.status(status).header(header::CONTENT_RANGE, format!("bytes {span}/{size}"));
        range = if part.is_empty() { 0..0 } else { part };
    }
    if opened.size.is_some() {
        response = response.header(header::CONTENT_LENGTH, range.end - range.start);
    }
    response.body(opened.body(range)).map_err(|error| Code::Internal.error(error.to_string()))
}

/// The bytes that a `Range` header asks for, which are none if it lies beyond the file. Anything
/// but one well-formed range is ignored, as HTTP allows.
fn parse_range(text: &str, size: u64) -> Option<Range<u64>> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => Some(size.saturating_sub(number(length)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(size))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::parse_range;

    #[test]
    fn ranges_are_cut_to_the_file() {
        for (text, range) in [
            ("2-4", 2..5),
            ("2-", 2..10),
            ("-3", 7..10),
            ("-30", 0..10),
            ("8-18446744073709551615", 8..10),
        ] {
            assert_eq!(parse_range(&format!("bytes={text}"), 10), Some(range), "{text}");
        }
    }

    #[test]
    fn a_range_beyond_the_file_is_empty_and_a_malformed_one_is_ignored() {
        for text in ["bytes=10-", "bytes=11-20", "bytes=-0"] {
            assert!(parse_range(text, 10).unwrap().is_empty(), "{text}");
        }
        for text in ["bytes=4-2", "bytes=-", "bytes=0-1,3-4", "lines=1-2"] {
            assert_eq!(parse_range(text, 10), None, "{text}");
        }
    }
}
