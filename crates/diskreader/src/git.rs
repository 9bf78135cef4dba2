//! The parts of git's patch format: names, hunks of text, and binary data.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

const CONTEXT_LINES: usize = 3;
/// The bytes in one line of binary data.
const LINE_BYTES: usize = 52;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A path as git writes it, which is always printable ASCII.
pub(crate) fn quoted(prefix: &str, path: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' | b'\t' | b'\n' | b'\r' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = path.iter().map(escape).collect();
    if text.len() == path.len() { format!("{prefix}{text}") } else { format!("\"{prefix}{text}\"") }
}

/// Whether `git apply` refuses a patch with this path, as one that could change a repository's
/// settings. By default it also refuses what Windows would take for such a path.
pub(crate) fn refuses(path: &[u8], is_link: bool) -> bool {
    path.split(|byte| matches!(byte, b'/' | b'\\')).any(|name| {
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        match name.split(':').next().unwrap_or_default().trim_end_matches([' ', '.']) {
            ".git" | "git~1" => true,
            name => is_link && (name == ".gitmodules" || name.starts_with("gitmod~")),
        }
    })
}

/// After `deadline` the hunks are still right, but may be longer than they need be.
pub(crate) fn write_hunks(
    to: &mut dyn Write,
    texts: [&[u8]; 2],
    deadline: Instant,
) -> io::Result<()> {
    let [old, new] = texts.map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
    let operations = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline));
    // Each operation's own index for the side that it has no lines of is not relied on.
    let (mut old_at, mut new_at) = (0, 0);
    let operations = operations.into_iter().map(|operation| {
        let (tag, was, is) = operation.as_tag_tuple();
        let (old_index, new_index, old_len, new_len) = (old_at, new_at, was.len(), is.len());
        (old_at, new_at) = (old_at + old_len, new_at + new_len);
        match tag {
            DiffTag::Equal => similar::DiffOp::Equal { old_index, new_index, len: old_len },
            _ => similar::DiffOp::Replace { old_index, old_len, new_index, new_len },
        }
    });
    for hunk in group_diff_ops(operations.collect(), CONTEXT_LINES) {
        let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
        let was = lines(first.old_range().start..last.old_range().end);
        let is = lines(first.new_range().start..last.new_range().end);
        writeln!(to, "@@ -{was} +{is} @@")?;
        for operation in &hunk {
            match operation.as_tag_tuple() {
                (DiffTag::Equal, same, _) => write_lines(to, b" ", &old[same])?,
                (_, removed, added) => {
                    write_lines(to, b"-", &old[removed])?;
                    write_lines(to, b"+", &new[added])?;
                }
            }
        }
    }
    Ok(())
}

fn lines(range: Range<usize>) -> String {
    match range.len() {
        0 => format!("{},0", range.start),
        1 => range.end.to_string(),
        count => format!("{},{count}", range.start + 1),
    }
}

fn write_lines(to: &mut dyn Write, sign: &[u8], lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        to.write_all(sign)?;
        to.write_all(line)?;
        if !line.ends_with(b"\n") {
            to.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

/// Writes bytes as lines of base 85, each after a letter that gives its length.
pub(crate) struct BinaryLines<'a> {
    to: &'a mut dyn Write,
    line: Vec<u8>,
}

impl<'a> BinaryLines<'a> {
    pub fn new(to: &'a mut dyn Write) -> Self {
        Self { to, line: Vec::new() }
    }

    /// Writes the last line, and the empty one that ends the data.
    pub fn finish(mut self) -> io::Result<()> {
        self.write_line()?;
        self.to.write_all(b"\n")
    }

    fn write_line(&mut self) -> io::Result<()> {
        let Some(last) = self.line.len().checked_sub(1) else { return Ok(()) };
        // The letters follow the ten digits.
        let mut text = vec![BASE_85[10 + last]];
        self.line.resize(self.line.len().next_multiple_of(4), 0);
        for word in self.line.as_chunks::<4>().0 {
            let word = u32::from_be_bytes(*word) as usize;
            text.extend([4, 3, 2, 1, 0].map(|place| BASE_85[word / 85_usize.pow(place) % 85]));
        }
        text.push(b'\n');
        self.line.clear();
        self.to.write_all(&text)
    }
}

impl Write for BinaryLines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(LINE_BYTES - self.line.len());
        self.line.extend(&bytes[..taken]);
        if self.line.len() == LINE_BYTES {
            self.write_line()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
