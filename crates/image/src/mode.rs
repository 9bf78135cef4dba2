//! The value of `--chmod`: an octal number, or changes such as `u+x,go=rX`.

use serde::Serialize;

use crate::error::{Error, Result};

const EXECUTE: u32 = 0o111;
const STICKY: u32 = 0o1000;
/// The bits of `a`. As in Docker, only a `t` changes the sticky bit.
const ALL: u32 = 0o6777;

/// Changes to a mode in the words of `chmod`, with no umask.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct ModeChanges(Vec<Change>);

#[derive(Clone, Debug, Serialize)]
struct Change {
    /// The bits of the classes that it names.
    who: u32,
    operator: char,
    letters: String,
}

/// Reads an octal mode.
pub(crate) fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| Error::Invalid(format!("the mode {text:?} is not octal, as 0755 is")))
}

impl ModeChanges {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        const OPERATORS: [char; 3] = ['+', '-', '='];
        let invalid =
            || Error::Invalid(format!("the mode {text:.100} is not like 0755 or u+x,go=rX"));
        if text.len() > 100 {
            return Err(invalid());
        }
        let mut changes = Vec::new();
        for clause in text.split(',') {
            let (classes, actions) = clause.split_at(clause.find(OPERATORS).ok_or_else(invalid)?);
            let bits = |who, class| match class {
                'u' => Some(who | 0o4700),
                'g' => Some(who | 0o2070),
                'o' => Some(who | 0o0007),
                'a' => Some(ALL),
                _ => None,
            };
            let who =
                if classes.is_empty() { Some(ALL) } else { classes.chars().try_fold(0, bits) };
            let operators = actions.chars().filter(|it| OPERATORS.contains(it));
            for (operator, letters) in operators.zip(actions.split(OPERATORS).skip(1)) {
                let copies_a_class = matches!(letters, "u" | "g" | "o");
                if !copies_a_class && !letters.chars().all(|letter| "rwxXst".contains(letter)) {
                    return Err(invalid());
                }
                changes.push(Change {
                    who: who.ok_or_else(invalid)?,
                    operator,
                    letters: letters.into(),
                });
            }
        }
        Ok(Self(changes))
    }

    pub(crate) fn apply(&self, original: u32, is_folder: bool) -> u32 {
        self.0.iter().fold(original, |mode, Change { who, operator, letters }| {
            let bits = |letter| match letter {
                'r' => who & 0o444,
                'w' => who & 0o222,
                'x' => who & EXECUTE,
                'X' if is_folder || original & EXECUTE != 0 || *operator == '-' => who & EXECUTE,
                's' => who & 0o6000,
                't' if *who != 0o007 => STICKY,
                'u' => who & (EXECUTE * (mode >> 6 & 7)),
                'g' => who & (EXECUTE * (mode >> 3 & 7)),
                'o' => who & (EXECUTE * (mode & 7)),
                _ => 0,
            };
            let bits = letters.chars().map(bits).fold(0, |all, bits| all | bits);
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !who | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn what_is_no_mode_is_refused() {
        for text in ["", "x", "u", "z+x", "u+q", "u+x,", "+ug", "64a"] {
            assert!(ModeChanges::parse(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        // Docker follows BSD's chmod. That differs from the host's in `t`, in `s` on a folder, and
        // in an `X` after other changes, so these are left out.
        #[test]
        fn a_mode_changes_as_the_hosts_chmod_changes_it(
            text in "[ugoa]{0,2}[+=][rwX]{0,3}(,[ugoa]{0,2}([-+=]([rwxs]{0,3}|[ugo])){1,2}){0,2}",
            original in 0..0o1000u32,
            is_folder: bool,
        ) {
            let text = if is_folder { text.replace('s', "") } else { text };
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("it");
            if is_folder { fs::create_dir(&path) } else { fs::write(&path, "") }.unwrap();
            fs::set_permissions(&path, Permissions::from_mode(original)).unwrap();
            let mut chmod = Command::new("sh");
            chmod.args(["-c", r#"umask 0 && chmod -- "$0" "$1""#, &text]).arg(&path);
            prop_assert!(chmod.status().unwrap().success());
            let expected = fs::metadata(&path).unwrap().permissions().mode() & 0o7777;
            prop_assert_eq!(ModeChanges::parse(&text).unwrap().apply(original, is_folder), expected);
        }
    }
}
