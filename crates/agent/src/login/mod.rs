//! Makes the login shells that E2B's clients ask for behave in any image.
//!
//! A command's shell is no login shell, because that would read `.bash_logout` at `exit`, which can
//! print and, under `set -e`, replace the exit code. `command.sh` reads the profile files in its
//! place, but only in a child of the agent: another shell may have been given the same variables
//! from `/proc`. Bash parses that script for every command, so it is short and has no comments, and
//! it restores Debian's `PATH` without reading `path.sh`.

use std::collections::BTreeMap;

/// The scripts' names and texts. They must be in one folder.
pub const SCRIPTS: [(&str, &str); 3] = [
    ("command.sh", include_str!("command.sh")),
    ("terminal.sh", include_str!("terminal.sh")),
    ("path.sh", include_str!("path.sh")),
];

pub const BASH: &str = "/bin/bash";

/// The two forms in which clients start a shell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Login {
    /// `/bin/bash -l -c TEXT`
    Command,
    /// `/bin/bash -i -l`
    Terminal,
}

impl Login {
    pub fn of(argv: &[String]) -> Option<Self> {
        match argv {
            [bash, l, c, _] if bash == BASH && l == "-l" && c == "-c" => Some(Self::Command),
            [bash, i, l] if bash == BASH && i == "-i" && l == "-l" => Some(Self::Terminal),
            _ => None,
        }
    }

    /// Rewrites the command line for an image without bash. The shell is not a login shell, because
    /// `sh` has no way to undo what a profile does to `PATH`.
    pub fn fall_back(self, argv: &mut Vec<String>) {
        argv[0] = "/bin/sh".into();
        argv.remove(if self == Self::Command { 1 } else { 2 });
    }

    /// Has bash read a script in `folder` before the command's text or the first prompt, through
    /// variables that the script removes. The text, and so its line numbers, stay as they are.
    pub fn hook(
        self,
        argv: &mut [String],
        env: &mut BTreeMap<String, String>,
        folder: &str,
        parent: u32,
    ) {
        env.insert("ORTET_PATH".into(), env.get("PATH").cloned().unwrap_or_default());
        match self {
            Self::Command => {
                let script = format!("{folder}/command.sh");
                argv[1] = "--norc".into();
                env.insert("ORTET_LOGIN".into(), parent.to_string());
                // A client may hand back an environment that it read from `/proc`, hook included.
                if let Some(theirs) =
                    env.insert("BASH_ENV".into(), script.clone()).filter(|theirs| *theirs != script)
                {
                    env.insert("ORTET_BASH_ENV".into(), theirs);
                }
            }
            Self::Terminal => {
                let theirs = env
                    .get("PROMPT_COMMAND")
                    .map(|theirs| format!("\n{theirs}"))
                    .unwrap_or_default();
                env.insert("PROMPT_COMMAND".into(), format!(". {folder}/terminal.sh{theirs}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::{Command, Output};

    use super::*;

    const RESET: &str = "PATH=/usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games";

    /// Runs `text` in a real bash, in a home that has `files`, with or without the hook.
    fn output(files: &[(&str, &str)], env: &[(&str, &str)], text: &str, hooked: bool) -> Output {
        let home = tempfile::tempdir().unwrap();
        for (name, content) in files.iter().chain(&SCRIPTS).chain(&[("theirs", "THEIRS=read")]) {
            fs::write(home.path().join(name), content).unwrap();
        }
        let mut env =
            env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let mut argv = [BASH, "-l", "-c", text].map(String::from);
        if hooked {
            Login::Command.hook(
                &mut argv,
                &mut env,
                home.path().to_str().unwrap(),
                std::process::id(),
            );
        }
        let mut bash = Command::new(BASH);
        bash.args(&argv[1..]).env_clear().envs(env).env("HOME", home.path());
        bash.current_dir(home.path()).output().unwrap()
    }

    /// The last line that `text` prints, when the last profile file is `profile`.
    fn run(profile: &str, env: &[(&str, &str)], text: &str) -> String {
        let printed = output(&[(".bash_profile", profile)], env, text, true).stdout;
        String::from_utf8(printed).unwrap().lines().last().unwrap().into()
    }

    #[test]
    fn a_logout_file_changes_neither_the_output_nor_the_exit_code() {
        for (text, code) in [("set -e; echo done; exit 0", 0), ("set -e; echo done; exit 3", 3)] {
            let ran = output(&[(".bash_logout", "echo bye; false")], &[], text, true);
            assert!(ran.stdout.ends_with(b"done\n"), "{ran:?}");
            assert_eq!(ran.status.code(), Some(code));
        }
    }

    #[test]
    fn the_same_profile_is_read_as_by_a_login_shell() {
        let files = [
            (".bash_profile", "A=1; f() { echo first; }; export BASH_ENV=./theirs"),
            (".bash_login", "A=2; f() { bash -c 'echo $A $LINENO'; }; return; A=never"),
            (".profile", "A=3; f() { echo $0; }"),
        ];
        for first in 0..=files.len() {
            let text = "echo $A $THEIRS $LINENO $SHLVL $-; f";
            let [ours, real] = [true, false].map(|it| output(&files[first..], &[], text, it));
            assert_eq!(ours, real);
        }
    }

    #[test]
    fn path_survives_a_profile_that_resets_it() {
        for path in ["/opt/a b/*:/usr/bin:/bin", "/usr/bin:/bin"] {
            assert_eq!(run(RESET, &[("PATH", path)], r#"echo "$PATH""#), path);
        }
    }

    #[test]
    fn what_a_profile_adds_to_path_is_kept() {
        for base in [RESET, "PATH=/opt/x:/bin"] {
            let profile = format!("{base}; PATH=/first:$PATH:/last");
            assert_eq!(
                run(&profile, &[("PATH", "/opt/x:/bin")], "echo $PATH"),
                "/first:/opt/x:/bin:/last"
            );
        }
    }

    #[test]
    fn the_hook_leaves_no_variable_behind() {
        assert_eq!(
            run(RESET, &[("PATH", "/bin")], "echo ${!ORTET_*} ${!__*} ${BASH_ENV-} none"),
            "none"
        );
    }

    #[test]
    fn the_users_own_bash_env_still_works() {
        assert_eq!(
            run(RESET, &[("PATH", "/bin"), ("BASH_ENV", "./theirs")], "echo $BASH_ENV $THEIRS"),
            "./theirs read"
        );
    }
}
