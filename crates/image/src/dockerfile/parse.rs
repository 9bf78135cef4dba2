//! Reads a Dockerfile's instructions, and refuses what is not implemented before anything runs.
//!
//! No published parser reads `RUN cat <<EOF > file`, the usual form of a here-document.

use super::flags::{assignment, flags};
use super::lines::{Heredoc, Line, opener, split, with_heredocs, words};
use super::mounts::Mount;
use super::{SyntaxError, healthcheck};
use crate::Healthcheck;
use crate::steps::MAX_STEPS;

const MAX_BYTES: usize = 1 << 20;

/// Each source of a `COPY` can cost a pass over the whole context.
const MAX_SOURCES: usize = 1000;

/// The node holds a copy of each secret mount.
const MAX_MOUNTS: usize = 32;

/// Its words still have their quotes and variables.
#[derive(Debug)]
pub(super) struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first stage.
    pub(super) globals: Vec<(String, Option<String>)>,
    /// At least one.
    pub(super) stages: Vec<Stage>,
}

#[derive(Debug)]
pub(super) struct Stage {
    pub(super) from: String,
    pub(super) platform: Option<String>,
    /// In lower case.
    pub(super) name: Option<String>,
    /// With the text of each.
    pub(super) instructions: Vec<(String, Instruction)>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Instruction {
    Run(Form, Vec<Heredoc>, Vec<Mount>),
    Copy(Copy),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Arg(Vec<(String, Option<String>)>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Form),
    Entrypoint(Form),
    Expose(Vec<String>),
    Volume(Vec<String>),
    /// The text of an instruction for the builds that start from this stage.
    OnBuild(String),
    Healthcheck(Healthcheck),
    StopSignal(String),
    /// An instruction that changes nothing that a sandbox can see.
    NoEffect,
}

#[derive(Debug, PartialEq)]
pub(super) enum Form {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Copy {
    /// Whether it is an `ADD`.
    pub(super) unpacks: bool,
    pub(super) from: Option<String>,
    pub(super) owner: Option<String>,
    pub(super) mode: Option<String>,
    pub(super) exclude: Vec<String>,
    pub(super) parents: bool,
    pub(super) checksum: Option<String>,
    pub(super) sources: Vec<String>,
    pub(super) heredocs: Vec<Heredoc>,
    pub(super) destination: String,
}

pub(super) fn parse(text: &str) -> Result<Dockerfile, SyntaxError> {
    let at_start = |problem: &str| SyntaxError { line: 1, problem: problem.into() };
    if text.len() > MAX_BYTES {
        return Err(at_start("the file is larger than 1 MiB"));
    }
    if text.contains('\0') {
        return Err(at_start("the file holds NUL bytes; save it as UTF-8"));
    }
    let (escape, lines) = split(&text.replace("\r\n", "\n").replace('\r', "\n"))?;
    let mut file = Dockerfile { escape, globals: Vec::new(), stages: Vec::new() };
    for (index, line) in lines.into_iter().enumerate() {
        let number = line.number;
        let outcome = match index {
            MAX_STEPS => Err(format!("there are more than {MAX_STEPS} instructions")),
            _ => file.add(line),
        };
        outcome.map_err(|problem| SyntaxError { line: number, problem })?;
    }
    if file.stages.is_empty() {
        return Err(at_start("there is no FROM"));
    }
    Ok(file)
}

/// Reads an image's `ONBUILD` instructions.
pub(super) fn parse_triggers(triggers: &[String]) -> Result<Vec<(String, Instruction)>, String> {
    let file = parse(&format!("FROM scratch\n{}", triggers.join("\n")));
    let stages = file.map_err(|error| format!("ONBUILD: {}", error.problem))?.stages;
    let Ok([Stage { instructions, .. }]) = <[Stage; 1]>::try_from(stages) else {
        return Err("ONBUILD cannot hold FROM".into());
    };
    if instructions.iter().any(|(_, it)| matches!(it, Instruction::OnBuild(_))) {
        return Err("ONBUILD cannot hold ONBUILD".into());
    }
    Ok(instructions.into_iter().map(|(text, it)| (format!("ONBUILD {text}"), it)).collect())
}

impl Dockerfile {
    fn add(&mut self, line: Line) -> Result<(), String> {
        if line.keyword == "FROM" {
            let stage = stage(&line, self.escape)?;
            if let Some(name) = stage.name.as_deref().filter(|name| self.find(name).is_some()) {
                return Err(format!("there is a stage called {name:.100} already"));
            }
            self.stages.push(stage);
            return Ok(());
        }
        let inner = line.rest.split_whitespace().next().unwrap_or_default().to_ascii_uppercase();
        if line.keyword == "ONBUILD" && matches!(&*inner, "ONBUILD" | "FROM" | "MAINTAINER") {
            return Err(format!("ONBUILD cannot hold {inner}"));
        }
        let text = format!("{} {}", line.keyword, line.rest);
        match (instruction(line, self.escape)?, self.stages.last_mut()) {
            (instruction, Some(stage)) => stage.instructions.push((text, instruction)),
            (Instruction::Arg(names), None) => self.globals.extend(names),
            (_, None) => return Err("only ARG may come before the first FROM".into()),
        }
        Ok(())
    }

    /// The position of the stage called `name`.
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        let name = name.to_ascii_lowercase();
        self.stages.iter().position(|stage| stage.name.as_ref() == Some(&name))
    }
}

fn stage(line: &Line, escape: char) -> Result<Stage, String> {
    let (mut flags, rest) = flags(line, &["platform"])?;
    let (from, name) = match words(rest, escape)[..] {
        [from] => (from, None),
        [from, word, name] if word.eq_ignore_ascii_case("as") => (from, Some(name)),
        _ => return Err("FROM takes an image, and then perhaps AS and a name".into()),
    };
    let (platform, name) = (flags.take("platform"), name.map(str::to_ascii_lowercase));
    Ok(Stage { from: from.into(), platform, name, instructions: Vec::new() })
}

fn instruction(line: Line, escape: char) -> Result<Instruction, String> {
    let keyword = line.keyword.as_str();
    let known_flags: &[&str] = match keyword {
        "MAINTAINER" => return Ok(Instruction::NoEffect),
        "HEALTHCHECK" => return healthcheck::parse(&line).map(Instruction::Healthcheck),
        "ONBUILD" if line.rest.is_empty() => return Err("ONBUILD needs an instruction".into()),
        "ONBUILD" => return Ok(Instruction::OnBuild(with_heredocs(&line.rest, &line.heredocs))),
        "RUN" => &["mount", "network", "security"],
        "COPY" => &["from", "chown", "chmod", "link", "exclude", "parents"],
        "ADD" => &["chown", "chmod", "link", "exclude", "checksum"],
        _ => &[],
    };
    let (mut flags, rest) = flags(&line, known_flags)?;
    for (flag, default) in [("network", "default"), ("security", "sandbox")] {
        if let Some(value) = flags.take(flag).filter(|value| value != default) {
            return Err(format!("RUN --{flag}={value:.100} is not supported"));
        }
    }
    let split = || words(rest, escape).into_iter().map(String::from).collect::<Vec<_>>();
    let form = || json_list(rest).map_or_else(|| Form::Shell(rest.into()), Form::Exec);
    let instruction = match keyword {
        "RUN" if json_list(rest).is_some_and(|argv| argv.is_empty()) => {
            return Err("RUN needs a command".into());
        }
        "RUN" => {
            let mounts = flags.take_all("mount");
            if mounts.len() > MAX_MOUNTS {
                return Err(format!("RUN has more than {MAX_MOUNTS} mounts"));
            }
            let mounts = mounts.into_iter().map(|text| Mount::parse(&text));
            Instruction::Run(form(), line.heredocs.clone(), mounts.collect::<Result<_, _>>()?)
        }
        "COPY" | "ADD" => {
            let mut sources = json_list(rest).unwrap_or_else(split);
            let destination = sources.pop().filter(|last| opener(last).is_none());
            let Some(destination) = destination.filter(|_| !sources.is_empty()) else {
                return Err(format!("{keyword} needs a source and a destination"));
            };
            if sources.len() > MAX_SOURCES {
                return Err(format!("{keyword} has more than {MAX_SOURCES} sources"));
            }
            let detached = |pair: &[String]| matches!(opener(&pair[0]), Some("" | "-"));
            if sources.windows(2).any(detached) {
                return Err("write a here-document's name right after the <<".into());
            }
            sources.retain(|source| opener(source).is_none());
            Instruction::Copy(Copy {
                unpacks: keyword == "ADD",
                from: flags.take("from"),
                owner: flags.take("chown"),
                mode: flags.take("chmod"),
                exclude: flags.take_all("exclude"),
                parents: flags.is_on("parents")?,
                checksum: flags.take("checksum"),
                sources,
                heredocs: line.heredocs.clone(),
                destination,
            })
        }
        "ENV" => Instruction::Env(pairs(rest, escape)?),
        "LABEL" => Instruction::Label(pairs(rest, escape)?),
        "ARG" => Instruction::Arg(split().iter().map(|word| assignment(word)).collect()),
        "WORKDIR" => Instruction::Workdir(rest.into()),
        "STOPSIGNAL" => Instruction::StopSignal(rest.into()),
        "USER" => Instruction::User(rest.into()),
        "SHELL" => Instruction::Shell(
            json_list(rest).filter(|argv| !argv.is_empty()).ok_or("SHELL needs a JSON list")?,
        ),
        "CMD" => Instruction::Cmd(form()),
        "ENTRYPOINT" => Instruction::Entrypoint(form()),
        "EXPOSE" => Instruction::Expose(split()),
        "VOLUME" => Instruction::Volume(json_list(rest).unwrap_or_else(split)),
        _ => return Err(format!("{keyword:.100} is not an instruction")),
    };
    if rest.is_empty() && !matches!(keyword, "CMD" | "ENTRYPOINT") {
        return Err(format!("{keyword} needs an argument"));
    }
    Ok(instruction)
}

/// `a=1 b=2`, or the older `a 1`.
fn pairs(text: &str, escape: char) -> Result<Vec<(String, String)>, String> {
    let words = words(text, escape);
    if let [name, _, ..] = words[..]
        && !name.contains('=')
    {
        return Ok(vec![(name.into(), text[name.len()..].trim_start().into())]);
    }
    let pair = |word: &&str| match assignment(word) {
        (name, Some(value)) => Ok((name, value)),
        (name, None) => Err(format!("{name:.100} is not of the form name=value")),
    };
    words.iter().map(pair).collect()
}

pub(super) fn json_list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}
