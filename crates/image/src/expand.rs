//! Variables and quotes in the arguments of build steps. No command is ever substituted.

use std::iter::Peekable;
use std::str::Chars;

use glob::Pattern;

/// The longest result. Linux passes a program no longer variable.
const MAX_WORD_BYTES: usize = 128 << 10;

/// The longest file that a here-document may expand to.
const MAX_TEXT_BYTES: usize = 4 << 20;

/// The longest value that a pattern is matched against, which takes quadratic time.
const MAX_MATCHED_BYTES: usize = 4096;

const MAX_DEPTH: usize = 32;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum ExpandError {
    #[error("a closing {0} is missing")]
    Unclosed(char),
    #[error("the substitution ${{{0}...}} is not supported")]
    Unsupported(String),
    #[error("{name}: {message}")]
    Required { name: String, message: String },
    #[error("a value is longer than {0} bytes")]
    TooLong(usize),
    #[error("substitutions are nested more than {MAX_DEPTH} deep")]
    TooDeep,
}

/// What is special in a text, apart from `$`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    /// A Dockerfile's word: quotes, and this escape character.
    Word(char),
    /// A here-document: a backslash escapes any character.
    Document,
    /// An argument of an E2B step, whose quotes the client has resolved: only `\$`.
    Plain,
}

/// Looks a variable up.
pub(crate) type Lookup<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

pub(crate) fn expand(text: &str, syntax: Syntax, lookup: Lookup) -> Result<String, ExpandError> {
    let most = if syntax == Syntax::Document { MAX_TEXT_BYTES } else { MAX_WORD_BYTES };
    Expander { input: text.chars().peekable(), syntax, lookup, most, depth: 0 }.until(None)
}

struct Expander<'a> {
    input: Peekable<Chars<'a>>,
    syntax: Syntax,
    lookup: Lookup<'a>,
    most: usize,
    depth: usize,
}

impl Expander<'_> {
    /// Expands up to `stop`, which is consumed, or to the end.
    fn until(&mut self, stop: Option<char>) -> Result<String, ExpandError> {
        let (mut output, mut quote) = (String::new(), None);
        while let Some(letter) = self.input.next() {
            match (letter, self.syntax) {
                _ if quote == Some(letter) => quote = None,
                _ if quote == Some('\'') => output.push(letter),
                _ if quote.is_none() && stop == Some(letter) => return Ok(output),
                ('\'' | '"', Syntax::Word(_)) if quote.is_none() => quote = Some(letter),
                ('$', _) => output += &self.variable()?,
                ('\\', Syntax::Plain) => output.push(self.input.next_if_eq(&'$').unwrap_or('\\')),
                ('\\', Syntax::Document) => output.extend(self.input.next()),
                (_, Syntax::Word(escape)) if letter == escape && quote.is_none() => {
                    output.extend(self.input.next());
                }
                (_, Syntax::Word(escape)) if letter == escape => {
                    let escaped = self.input.next_if(|next| ['"', '$', escape].contains(next));
                    output.push(escaped.unwrap_or(escape));
                }
                _ => output.push(letter),
            }
            if output.len() > self.most {
                return Err(ExpandError::TooLong(self.most));
            }
        }
        quote.or(stop).map_or(Ok(output), |open| Err(ExpandError::Unclosed(open)))
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String, ExpandError> {
        let braced = self.input.next_if_eq(&'{').is_some();
        let numeric = self.input.peek().is_some_and(char::is_ascii_digit);
        let in_name = |letter: &char| {
            letter.is_ascii_digit() || !numeric && (letter.is_alphabetic() || *letter == '_')
        };
        let name: String = std::iter::from_fn(|| self.input.next_if(in_name)).collect();
        let value = (self.lookup)(&name);
        match (braced, name.is_empty()) {
            (false, true) => Ok("$".into()),
            (false, false) => Ok(value.unwrap_or_default()),
            (true, true) => Err(ExpandError::Unsupported(name)),
            (true, false) if self.depth == MAX_DEPTH => Err(ExpandError::TooDeep),
            (true, false) => {
                self.depth += 1;
                let modified = self.modify(name, value);
                self.depth -= 1;
                modified
            }
        }
    }

    /// What follows `${name`.
    fn modify(&mut self, name: String, value: Option<String>) -> Result<String, ExpandError> {
        let colon = self.input.next_if_eq(&':').is_some();
        let value = value.filter(|value| !colon || !value.is_empty());
        let operator = self.input.next().ok_or(ExpandError::Unclosed('}'))?;
        let doubled = "#%/".contains(operator) && self.input.next_if_eq(&operator).is_some();
        let unsupported = || {
            ExpandError::Unsupported(format!("{name}{}{operator}", if colon { ":" } else { "" }))
        };
        match operator {
            '-' => self.until(Some('}')).map(|default| value.unwrap_or(default)),
            '+' => self.until(Some('}')).map(|other| value.and(Some(other)).unwrap_or_default()),
            '?' => {
                let message = Some(self.until(Some('}'))?).filter(|message| !message.is_empty());
                let message = message.unwrap_or_else(|| "it must be set".into());
                value.ok_or(ExpandError::Required { name, message })
            }
            _ if colon => Err(unsupported()),
            '}' => Ok(value.unwrap_or_default()),
            '#' | '%' | '/' if value.as_ref().is_some_and(|v| v.len() > MAX_MATCHED_BYTES) => {
                Err(ExpandError::TooLong(MAX_MATCHED_BYTES))
            }
            '#' | '%' => {
                let pattern = self.until(Some('}'))?.replace('[', "[[]").replace("**", "*");
                let pattern = Pattern::new(&pattern).map_err(|_| unsupported())?;
                Ok(trim(&value.unwrap_or_default(), &pattern, operator == '#', doubled).into())
            }
            '/' => {
                let (old, new) = (self.until(Some('/'))?, self.until(Some('}'))?);
                if old.is_empty() || old.contains(['*', '?']) {
                    return Err(unsupported());
                }
                if new.len() > MAX_MATCHED_BYTES {
                    return Err(ExpandError::TooLong(MAX_MATCHED_BYTES));
                }
                let count = if doubled { usize::MAX } else { 1 };
                Ok(value.unwrap_or_default().replacen(&old, &new, count))
            }
            _ => Err(unsupported()),
        }
    }
}

/// Removes the shortest or the longest match of `pattern` from one end of `value`.
fn trim<'a>(value: &'a str, pattern: &Pattern, front: bool, longest: bool) -> &'a str {
    let cuts = (0..=value.len()).filter_map(|cut| value.split_at_checked(cut));
    let mut rests = cuts.filter_map(|(start, end)| {
        let (removed, rest) = if front { (start, end) } else { (end, start) };
        pattern.matches(removed).then_some(rest)
    });
    if front == longest { rests.next_back() } else { rests.next() }.unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(name: &str) -> Option<String> {
        let known = [("A", "one two"), ("EMPTY", ""), ("V", "3.11.4")];
        known.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into())
    }

    #[test]
    fn words_expand_as_in_a_dockerfile() {
        for (word, expected) in [
            ("$A/${A}x$Ax", "one two/one twox"),
            (r#"'$A' "$A" \$A "\$A" "\n""#, r"$A one two $A $A \n"),
            ("${EMPTY:-d} ${EMPTY-d} ${NONE-$V}", "d  3.11.4"),
            ("${EMPTY:+x}|${EMPTY+x}|${NONE+x}|${A:+${V:+y}}", "|x||y"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V#x}", "3.11 3 11.4 4 3.11.4"),
            ("${V/./-} ${V//./}", "3-11.4 3114"),
            ("$(id) `id` 5$ $1a", "$(id) `id` 5$ a"),
        ] {
            assert_eq!(expand(word, Syntax::Word('\\'), &lookup).unwrap(), expected, "{word}");
        }
    }

    #[test]
    fn an_e2b_argument_keeps_its_quotes_and_backslashes() {
        let expanded = expand(r#"it's "$V" a\b \$V"#, Syntax::Plain, &lookup).unwrap();
        assert_eq!(expanded, r#"it's "3.11.4" a\b $V"#);
    }

    #[test]
    fn bad_substitutions_are_refused() {
        let error = |word: &str| expand(word, Syntax::Word('\\'), &lookup).unwrap_err();
        assert_eq!(error("${A"), ExpandError::Unclosed('}'));
        assert_eq!(error("\"a"), ExpandError::Unclosed('"'));
        assert_eq!(error("${A:1:2}"), ExpandError::Unsupported("A:1".into()));
        assert_eq!(error("${EMPTY:?say it}").to_string(), "EMPTY: say it");
        assert_eq!(error(&"${A:-".repeat(100)), ExpandError::TooDeep);
        assert_eq!(error(&"$A".repeat(20_000)), ExpandError::TooLong(MAX_WORD_BYTES));
    }
}
