//! Makes the login shells that E2B's clients ask for behave in any image.

use std::collections::BTreeMap;

/// Restores `PATH` after the profile files.
pub const SCRIPT: &str = include_str!("login.sh");
pub const SCRIPT_PATH: &str = "/dev/.ortet/login";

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

    /// The same for an image without bash. It is no login shell, because `sh` has no way to undo
    /// what a profile does to `PATH`.
    pub fn fall_back(self, argv: &mut Vec<String>) {
        argv[0] = "/bin/sh".into();
        argv.remove(if self == Self::Command { 1 } else { 2 });
    }

    /// Has bash read `script` after its profile files, through a variable that the script removes.
    /// The command's text, and so its line numbers and its place in `ps`, stay as they are.
    pub fn keep_path(self, env: &mut BTreeMap<String, String>, script: &str) {
        let Some(path) = env.get("PATH").cloned() else { return };
        env.insert("ORTET_PATH".into(), path);
        match self {
            Self::Command => {
                // A client may hand back an environment that it read from `/proc`, hook included.
                if let Some(theirs) =
                    env.insert("BASH_ENV".into(), script.into()).filter(|theirs| theirs != script)
                {
                    env.insert("ORTET_BASH_ENV".into(), theirs);
                }
            }
            Self::Terminal => {
                let theirs = env
                    .get("PROMPT_COMMAND")
                    .map(|theirs| format!("\n{theirs}"))
                    .unwrap_or_default();
                env.insert("PROMPT_COMMAND".into(), format!(". {script}{theirs}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    const RESET: &str = "PATH=/usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games";

    /// Runs `text` in a real login shell whose last profile file is `profile`.
    fn run(profile: &str, env: &[(&str, &str)], text: &str) -> String {
        let home = tempfile::tempdir().unwrap();
        let script = home.path().join("login");
        fs::write(&script, SCRIPT).unwrap();
        fs::write(home.path().join("theirs"), "THEIRS=read").unwrap();
        fs::write(home.path().join(".bash_profile"), profile).unwrap();
        let mut env =
            env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Login::Command.keep_path(&mut env, script.to_str().unwrap());
        let mut bash = Command::new(BASH);
        bash.args(["-l", "-c", text])
            .env_clear()
            .envs(env)
            .env("HOME", home.path())
            .current_dir(home.path());
        String::from_utf8(bash.output().unwrap().stdout).unwrap().lines().last().unwrap().into()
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
