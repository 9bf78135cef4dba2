//! Cuts a Dockerfile into instructions: directives, comments, continued lines and here-documents.

use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;
use std::str::Lines;

use super::SyntaxError;

/// One instruction, with its continued lines joined.
pub(super) struct Line {
    /// Where it starts, counted from 1.
    pub(super) number: usize,
    /// In upper case.
    pub(super) keyword: String,
    pub(super) rest: String,
    pub(super) heredocs: Vec<Heredoc>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Heredoc {
    pub(super) name: String,
    /// Without the leading tabs that `<<-` removes.
    pub(super) body: String,
    /// Whether its name was not quoted.
    pub(super) expands: bool,
}

type Numbered<'a> = Peekable<Zip<RangeFrom<usize>, Lines<'a>>>;

/// The file's escape character, and its instructions.
pub(super) fn split(text: &str) -> Result<(char, Vec<Line>), SyntaxError> {
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines()).peekable();
    let escape = directives(&mut lines)?;
    let mut instructions = Vec::new();
    let is_void = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    while let Some((number, mut part)) = lines.find(|(_, line)| !is_void(line)) {
        let mut joined = String::new();
        while let Some(start) = continued(part, escape) {
            joined += start;
            part = lines.find(|(_, line)| !is_void(line)).map_or("", |(_, line)| line);
        }
        joined += part;
        let joined = joined.trim();
        let (keyword, rest) = joined.split_once(char::is_whitespace).unwrap_or((joined, ""));
        let (keyword, rest) = (keyword.to_ascii_uppercase(), rest.trim_start().to_owned());
        let mut heredocs = Vec::new();
        let inner = rest.split_whitespace().next().filter(|_| keyword == "ONBUILD");
        if matches!(&*inner.unwrap_or(&keyword).to_ascii_uppercase(), "RUN" | "COPY" | "ADD") {
            let fail = |problem| SyntaxError { line: number, problem };
            heredocs = read_heredocs(&rest, &mut lines).map_err(fail)?;
        }
        instructions.push(Line { number, keyword, rest, heredocs });
    }
    Ok((escape, instructions))
}

fn directives(lines: &mut Numbered) -> Result<char, SyntaxError> {
    let mut escape = '\\';
    while let Some(&(line, text)) = lines.peek() {
        let directive = text.trim().strip_prefix('#').and_then(|text| text.split_once('='));
        let Some((name, value)) = directive else { break };
        let fail = |problem| Err(SyntaxError { line, problem });
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", other) => return fail(format!("the escape {other:.20} is not \\ or `")),
            ("syntax", frontend) if frontend.contains("docker/dockerfile") => {}
            ("syntax", other) => return fail(format!("the syntax {other:.200} is not supported")),
            _ => break,
        }
        lines.next();
    }
    Ok(escape)
}

/// The line without its final escape character, if it has one that is not itself escaped.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

/// Splits at white space that is neither quoted nor escaped. The quotes stay.
pub(super) fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let parts = text.split(|letter: char| {
        match quote {
            _ if escaped => escaped = false,
            Some(open) if letter == open => quote = None,
            Some('\'') => {}
            _ if letter == escape => escaped = true,
            None if matches!(letter, '"' | '\'') => quote = Some(letter),
            None => return letter.is_whitespace(),
            Some(_) => {}
        }
        false
    });
    parts.filter(|word| !word.is_empty()).collect()
}

/// What follows the `<<` of a word that opens a here-document.
pub(super) fn opener(word: &str) -> Option<&str> {
    let rest =
        word.trim_start_matches(|letter: char| letter.is_ascii_digit()).strip_prefix("<<")?;
    (!rest.contains('<')).then_some(rest)
}

/// An instruction's text, followed by its here-documents as a shell reads them.
pub(super) fn with_heredocs(line: &str, heredocs: &[Heredoc]) -> String {
    heredocs
        .iter()
        .fold(line.into(), |text, Heredoc { name, body, .. }| format!("{text}\n{body}{name}"))
}

fn read_heredocs(instruction: &str, lines: &mut Numbered) -> Result<Vec<Heredoc>, String> {
    let words = words(instruction, '\\');
    let mut heredocs = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let Some(rest) = opener(word) else { continue };
        let (chomps, attached) = rest.strip_prefix('-').map_or((false, rest), |name| (true, name));
        let spelled =
            if attached.is_empty() { words.get(index + 1).copied() } else { Some(attached) };
        let Some(spelled) = spelled else { continue };
        let name = spelled.replace(['"', '\'', '\\'], "");
        // `$((1 << 4))` is a shift.
        if attached.is_empty() && words[..index].iter().any(|word| word.contains("((")) {
            continue;
        }
        let mut body = String::new();
        loop {
            let Some((_, line)) = lines.next() else {
                return Err(format!("the here-document {name:.100} does not end"));
            };
            let line = if chomps { line.trim_start_matches('\t') } else { line };
            if line == name {
                break;
            }
            body.extend([line, "\n"]);
        }
        heredocs.push(Heredoc { expands: name == spelled, name, body });
    }
    Ok(heredocs)
}
