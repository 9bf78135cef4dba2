//! Which files of a build's context `.dockerignore` leaves out.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ortet_util::patterns::Patterns;

use crate::files::pack::Choice;

#[derive(Default)]
pub struct Ignore(Patterns);

impl Ignore {
    /// Reads `<dockerfile>.dockerignore`, or else the context's `.dockerignore`.
    pub fn load(context: &Path, dockerfile: &Path) -> Result<Self> {
        let candidates =
            [dockerfile.with_added_extension("dockerignore"), context.join(".dockerignore")];
        let Some(path) = candidates.iter().find(|path| path.exists()) else {
            return Ok(Self::default());
        };
        let read = || Self::parse(&fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        Ok(Self(Patterns::of_ignore_file(text)?))
    }

    /// What to do with `path`, which is relative to the context.
    pub fn choose(&self, path: &Path) -> Choice {
        match self.0.matches(path) {
            false => Choice::Take,
            true if self.0.may_spare_under(path) => Choice::Search,
            true => Choice::Skip,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::files::pack::Packer;

    fn taken(rules: &str, path: &str) -> bool {
        Ignore::parse(rules).unwrap().choose(Path::new(path)) == Choice::Take
    }

    #[test]
    fn patterns_mean_what_they_mean_to_docker() {
        for (rules, ignored, kept) in [
            ("*.log", "a.log", "sub/a.log"),
            ("**/*.log", "sub/deep/a.log", "a.logs"),
            ("**.log", "sub/a.log", "log"),
            ("*/temp*", "a/temporary/x", "temp"),
            ("temp?", "tempa", "temp"),
            ("/./a/../build/", "build/x", "a"),
            ("dir/**", "dir/a/b", "dir"),
            ("a/**/z", "a/z", "a/bz"),
            ("[^a-c]x", "dx", "bx"),
            ("a\\*+(b)", "a*+(b)", "ax+(b)"),
            ("*.md\n!README*.md\nREADME-secret.md", "README-secret.md", "README-x.md"),
            ("*\n! src", "target/x", "src/main.rs"),
            ("#a\n #b", "#b", "#a"),
            ("\u{feff}first\r\n\r\nsecond\r\n", "first", "third"),
            (".\n.git", ".git/HEAD", "x"),
        ] {
            assert!(!taken(rules, ignored), "{rules:?} should ignore {ignored}");
            assert!(taken(rules, kept), "{rules:?} should keep {kept}");
        }
    }

    #[test]
    fn a_bad_pattern_is_refused_by_its_line() {
        for rules in ["ok\n[abc", "ok\n!"] {
            assert!(Ignore::parse(rules).err().unwrap().to_string().starts_with("line 2"));
        }
    }

    #[test]
    fn an_exception_brings_its_folders_along_and_no_others() {
        let context = tempfile::tempdir().unwrap();
        for file in ["a/b/keep", "a/b/other", "a/c/other", "z"] {
            let path = context.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let (ignore, mut tar) = (Ignore::parse("a\n!**/keep").unwrap(), Vec::new());
        Packer::new(&mut tar)
            .choosing(&|path| ignore.choose(path))
            .tree(context.path(), Path::new(""))
            .unwrap();
        let mut archive = tar::Archive::new(&tar[..]);
        let names: Vec<_> =
            archive.entries().unwrap().map(|e| e.unwrap().path().unwrap().into_owned()).collect();
        assert_eq!(names, ["a", "a/b", "a/b/keep", "z"].map(Path::new));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_in_a_skipped_folder_would_have_been_taken(
            rules in r"(!?[ab*?/.\[\]\\]{1,5}\n){1,4}", folder in "[ab]{1,2}(/[ab])?", rest in "[ab](/[ab])?",
        ) {
            if let Ok(ignore) = Ignore::parse(&rules) && ignore.choose(Path::new(&folder)) == Choice::Skip {
                prop_assert_ne!(ignore.choose(&Path::new(&folder).join(rest)), Choice::Take);
            }
        }
    }
}
