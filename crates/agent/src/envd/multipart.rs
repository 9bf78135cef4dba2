//! Reads `multipart/form-data` in flat memory.
//!
//! The usual crates are async, bring character set tables, and treat a file name as a name, whereas
//! here it is a whole path.

use std::io::{self, BufRead, ErrorKind, Read};

use memchr::memmem::Finder;

use crate::web::CHUNK_BYTES;

const MAX_HEADER_BYTES: usize = 32 << 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub name: Option<String>,
    pub filename: Option<String>,
}

/// Reading from it gives the content of the current part.
pub struct Multipart<R> {
    source: R,
    delimiter: Finder<'static>,
    buffer: Vec<u8>,
    /// What of `buffer` has been read from the source and not yet consumed.
    start: usize,
    end: usize,
    /// How many bytes from `start` on are known to be content.
    content: usize,
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the multipart body {why}"))
}

impl<R: Read> Multipart<R> {
    pub fn new(source: R, boundary: &str) -> Self {
        let delimiter = Finder::new(format!("\r\n--{boundary}").as_bytes()).into_owned();
        let mut buffer = vec![0; CHUNK_BYTES + delimiter.needle().len()];
        // The first delimiter may come without the line break that belongs to the others.
        buffer[..2].copy_from_slice(b"\r\n");
        Self { source, delimiter, buffer, start: 0, end: 2, content: 0 }
    }

    fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    fn read_more(&mut self) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.source.read(&mut self.buffer[self.end..])? {
            0 => return Err(malformed("ends before its last boundary")),
            length => self.end += length,
        }
        Ok(())
    }

    /// Skips what is left of the current part, and reads the headers of the next.
    pub fn next_part(&mut self) -> io::Result<Option<Part>> {
        io::copy(self, &mut io::sink())?;
        self.start += self.delimiter.needle().len();
        loop {
            if self.unread().starts_with(b"--") {
                return Ok(None);
            }
            if let Some(length) = memchr::memmem::find(self.unread(), b"\r\n\r\n") {
                let headers = std::str::from_utf8(&self.unread()[..length])
                    .map_err(|_| malformed("has a header that is not UTF-8"))?;
                let mut fields = headers.lines().filter_map(|line| line.split_once(':'));
                let (_, value) = fields
                    .find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"))
                    .unwrap_or_default();
                let part = Part {
                    name: parameter(value, "name"),
                    filename: parameter(value, "filename").map(|name| unescaped(&name)),
                };
                self.start += length + 4;
                return Ok(Some(part));
            }
            if self.unread().len() > MAX_HEADER_BYTES {
                return Err(malformed("has over 32 KiB of headers in one part"));
            }
            self.read_more()?;
        }
    }
}

impl<R: Read> BufRead for Multipart<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.content == 0 {
            if let Some(length) = self.delimiter.find(self.unread()) {
                self.content = length;
                break;
            }
            // The last few bytes may turn out to be the beginning of a delimiter.
            self.content = self.unread().len().saturating_sub(self.delimiter.needle().len());
            if self.content == 0 {
                self.read_more()?;
            }
        }
        Ok(&self.unread()[..self.content])
    }

    fn consume(&mut self, length: usize) {
        self.start += length;
        self.content -= length;
    }
}

impl<R: Read> Read for Multipart<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Undoes the three escapes that HTML's forms, and so the SDKs, put in a file's name.
fn unescaped(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r")
}

/// The value of a parameter in a header such as `form-data; name="file"`.
pub fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let mut value = String::new();
        if let Some(quoted) = after.trim_start().strip_prefix('"') {
            let mut letters = quoted.chars();
            loop {
                match letters.next()? {
                    '"' => break,
                    // Some clients escape backslashes and some do not, so a lone one is kept.
                    '\\' if letters.as_str().starts_with(['\\', '"']) => {
                        value.extend(letters.next())
                    }
                    letter => value.push(letter),
                }
            }
            rest = letters.as_str();
        } else {
            value.push_str(after.split(';').next()?.trim());
            rest = after;
        }
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives at most so many bytes at a time.
    struct Trickle<'a>(&'a [u8], u64);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            (&mut self.0).take(self.1).read(buffer)
        }
    }

    fn read_all(body: &[u8], pace: u64) -> io::Result<Vec<Vec<u8>>> {
        let (mut multipart, mut contents) =
            (Multipart::new(Trickle(body, pace), "b-b"), Vec::new());
        while multipart.next_part()?.is_some() {
            let mut content = Vec::new();
            multipart.read_to_end(&mut content)?;
            contents.push(content);
        }
        Ok(contents)
    }

    #[test]
    fn a_file_name_is_a_whole_path() {
        let body = "--b\r\ncontent-disposition: form-data; filename=\"/a; name=x/é\\\\b\\c%22\"; name=file\r\n\r\n\r\n--b--";
        let part = Multipart::new(body.as_bytes(), "b").next_part().unwrap().unwrap();
        assert_eq!(
            part,
            Part { name: Some("file".into()), filename: Some("/a; name=x/é\\b\\c\"".into()) }
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn parts_survive_any_packet_size_and_a_cut_body_is_an_error(
            contents in prop::collection::vec("(\r\n|\r\n--b-x|-|x){0,12}", 0..4),
            pace in 1..40u64,
            cut in any::<prop::sample::Index>(),
        ) {
            let parts: String = contents.iter().map(|content| format!("--b-b\r\nA: b\r\n\r\n{content}\r\n")).collect();
            let body = format!("{parts}--b-b--").into_bytes();
            prop_assert_eq!(read_all(&body, pace).unwrap(), contents.into_iter().map(String::into_bytes).collect::<Vec<_>>());
            prop_assert!(read_all(&body[..cut.index(body.len())], pace).is_err());
        }
    }
}
