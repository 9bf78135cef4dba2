//! The patterns of `.dockerignore` and `COPY --exclude`. Their meaning is Docker's, and not git's: a
//! pattern starts at the root, it also covers all beneath what it matches, and the last one that
//! matches decides.

use std::path::Path;

use regex_lite::Regex;

const WILDCARDS: [char; 4] = ['*', '?', '[', '\\'];

/// Why a text is no pattern.
#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    /// It is only a `!`.
    #[error("a ! needs a pattern after it")]
    Empty,
    /// It has a `[` that does not end, or the like.
    #[error("it is not a valid pattern")]
    Invalid,
}

/// A line of a `.dockerignore` that is no pattern.
#[derive(Debug, thiserror::Error)]
#[error("line {number}, {line:?}: {why}")]
pub struct BadLine {
    number: usize,
    line: String,
    why: PatternError,
}

/// One pattern.
pub struct Pattern {
    text: String,
    regex: Regex,
    /// Whether it starts with `!`, and so takes back what earlier ones matched.
    exception: bool,
}

/// Patterns in their order.
#[derive(Default)]
pub struct Patterns(pub Vec<Pattern>);

impl Pattern {
    /// Reads a pattern. White space around it does not count.
    pub fn parse(text: &str) -> Result<Self, PatternError> {
        let exception = text.trim().strip_prefix('!');
        let text = exception.unwrap_or(text).trim();
        if text.is_empty() {
            return Err(PatternError::Empty);
        }
        let text = clean(text);
        let regex = Regex::new(&format!("(?s)^{}(/.*)?$", translate(&text)));
        Ok(Self {
            regex: regex.or(Err(PatternError::Invalid))?,
            text,
            exception: exception.is_some(),
        })
    }

    fn may_match_under(&self, folder: &str) -> bool {
        match self.text.split_once(WILDCARDS) {
            Some((fixed, _)) => fixed.starts_with(folder) || folder.starts_with(fixed),
            None => self.text.starts_with(folder),
        }
    }
}

impl Patterns {
    /// Reads the text of a `.dockerignore`.
    pub fn of_ignore_file(text: &str) -> Result<Self, BadLine> {
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let rules = lines.filter(|(line, _)| !line.starts_with('#') && !line.trim().is_empty());
        let parse = |(line, number): (&str, usize)| {
            Pattern::parse(line).map_err(|why| BadLine { number, line: line.into(), why })
        };
        rules.map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// Whether they match `path`, which is relative to their root.
    pub fn matches(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        self.0.iter().rfind(|it| it.regex.is_match(&path)).is_some_and(|last| !last.exception)
    }

    /// Whether an exception might take back something under `folder`, which they match.
    pub fn may_spare_under(&self, folder: &Path) -> bool {
        let folder = folder.to_string_lossy();
        let inside = format!("{folder}/");
        let mut later = self.0.iter().rev().take_while(|it| !it.regex.is_match(&folder));
        later.any(|it| it.exception && it.may_match_under(&inside))
    }
}

/// Drops `.`, `..` and spare slashes.
fn clean(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            ".." if pattern.starts_with('/') => {}
            part => parts.push(part),
        }
    }
    if parts.is_empty() { ".".to_owned() } else { parts.join("/") }
}

fn translate(pattern: &str) -> String {
    // Docker takes `**name` for "ends in name", also in the middle of a file's name.
    if let Some(end) =
        pattern.strip_prefix("**").filter(|end| !end.starts_with('/') && !end.contains(WILDCARDS))
    {
        return format!(".*{}", regex_lite::escape(end));
    }
    let literal = |c: char| regex_lite::escape(c.encode_utf8(&mut [0; 4]));
    let (mut regex, mut in_class) = (String::new(), false);
    let mut chars = pattern.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\\' => regex += &literal(chars.next().unwrap_or('\\')),
            '[' if !in_class => {
                in_class = true;
                regex.push(c);
            }
            ']' if in_class => {
                in_class = false;
                regex.push(c);
            }
            '^' | '-' if in_class => regex.push(c),
            _ if in_class => regex += &literal(c),
            '*' if chars.next_if_eq(&'*').is_some() => {
                chars.next_if_eq(&'/');
                regex += if chars.peek().is_none() { ".*" } else { "(.*/)?" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            _ => regex += &literal(c),
        }
    }
    regex
}
