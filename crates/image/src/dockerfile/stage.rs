//! What each instruction of a Dockerfile does.

use super::Variables;
use super::lines::{Heredoc, opener, with_heredocs, words};
use super::parse::{Copy, Form, Instruction};
use super::scope::{BuildState, Expansion};
use crate::ImageConfig;
use crate::command::{Run, SCRIPT_PATH, set_variables};
use crate::copy::{Filter, Part, Target};
use crate::draft::DraftDisk;
use crate::error::{Error, Result, blocking};
use crate::expand::Syntax;
use crate::job::Job;
use crate::mode::{ModeChanges, parse_mode};
use crate::oci::absolute;

/// Build arguments that reach `RUN` without an `ARG`, in either case.
const PROXY_ARGS: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// What one stage knows beyond its image's config.
pub(super) struct Scope {
    index: usize,
    /// The `ARG`s that no later `ENV` has replaced. They hide the variables of the config.
    pub(super) args: Variables,
    has_own_cmd: bool,
}

impl Scope {
    pub(super) fn new(index: usize) -> Self {
        Self { index, args: Variables::new(), has_own_cmd: false }
    }

    pub(super) async fn perform(
        &mut self,
        draft: &mut DraftDisk<'_>,
        state: &mut BuildState<'_, '_>,
        instruction: &Instruction,
    ) -> Result<()> {
        let config = &mut draft.built.config;
        let variables = config.env.clone().into_iter().chain(self.args.clone()).collect();
        let mut expansion = Expansion { variables, escape: state.plan.file.escape };
        match instruction {
            Instruction::Run(form, heredocs, mounts) => {
                let mut env = state.given.args.clone();
                env.retain(|name, _| {
                    PROXY_ARGS.contains(&&*name.to_ascii_lowercase())
                        && !config.env.contains_key(name)
                });
                env.extend(self.args.clone());
                let mut run = command(config, form, heredocs, env);
                for mount in mounts {
                    mount.prepare(draft, state, (self.index, &expansion), &mut run).await?;
                }
                // As in Docker, a mount never hides one below it.
                run.mounts.sort_by(|a, b| a.target.cmp(&b.target));
                draft.run(run).await?;
            }
            Instruction::Copy(copy) => self.copy(draft, state, copy, &expansion).await?,
            Instruction::Workdir(path) => draft.change_folder(&expansion.word(path)?).await?,
            Instruction::Env(pairs) => {
                expansion.pairs(pairs, &mut config.env)?;
                for (name, _) in pairs {
                    self.args.remove(&expansion.word(name)?);
                }
            }
            Instruction::Label(pairs) => expansion.pairs(pairs, &mut config.labels)?,
            Instruction::Arg(names) => {
                for (name, default) in names {
                    let value = match (state.given.args.get(name), default) {
                        (Some(given), _) => given.clone(),
                        (None, Some(default)) => expansion.word(default)?,
                        (None, None) => match state.plan.globals.get(name) {
                            Some(global) => global.clone(),
                            None => continue,
                        },
                    };
                    set_variables(&mut self.args, [Ok((name.clone(), value.clone()))])?;
                    expansion.variables.insert(name.clone(), value);
                }
            }
            Instruction::User(user) => {
                config.user = Some(expansion.flag(Some(user))?.unwrap_or_else(|| "root".into()));
            }
            Instruction::Shell(argv) => config.shell = argv.clone(),
            Instruction::Cmd(form) => (config.cmd, self.has_own_cmd) = (argv(config, form), true),
            Instruction::Entrypoint(form) => {
                config.entrypoint = argv(config, form);
                if !self.has_own_cmd {
                    config.cmd.clear();
                }
            }
            Instruction::Expose(ports) => {
                for port in expansion.word(&ports.join(" "))?.split_whitespace() {
                    let protocol = if port.contains('/') { "" } else { "/tcp" };
                    config.ports.insert(format!("{}{protocol}", port.to_ascii_lowercase()));
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    config.volumes.insert(absolute("/", &expansion.word(path)?));
                }
            }
            Instruction::OnBuild(trigger) => config.on_build.push(trigger.clone()),
            Instruction::Healthcheck(check) => config.healthcheck = Some(check.clone()),
            Instruction::StopSignal(signal) => config.stop_signal = expansion.flag(Some(signal))?,
            Instruction::NoEffect => draft.warn("This instruction has no effect on a sandbox"),
        }
        Ok(())
    }

    async fn copy(
        &self,
        draft: &mut DraftDisk<'_>,
        state: &mut BuildState<'_, '_>,
        copy: &Copy,
        expansion: &Expansion,
    ) -> Result<()> {
        let sources = copy.sources.iter().map(|source| expansion.word(source));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let owner = expansion.flag(copy.owner.as_ref())?;
        let mut filter =
            Filter { exclude: copy.exclude.clone(), mode: None, parents: copy.parents };
        let mode = match expansion.flag(copy.mode.as_ref())? {
            Some(text) if !text.starts_with(|first: char| first.is_ascii_digit()) => {
                filter.mode = Some(ModeChanges::parse(&text)?);
                None
            }
            octal => octal.as_deref().map(parse_mode).transpose()?,
        };
        let mut target = Target {
            path: expansion.word(&copy.destination)?,
            archive_owner: owner.clone(),
            owner,
            mode,
            // A parent such as `/etc` must not get the owner and mode that are meant for a file.
            keep_folders: copy.parents,
        };
        if let Some(from) = &copy.from {
            if !copy.heredocs.is_empty() {
                return Err(Error::Invalid("--from cannot go with a here-document".into()));
            }
            let other = state.open(self.index, from, &draft.step).await?;
            return draft.copy_from(other, &sources, filter, &target).await;
        }

        let is_remote = |source: &String| source.contains("://") || source.starts_with("git@");
        let (urls, sources): (Vec<_>, Vec<_>) = sources.into_iter().partition(is_remote);
        let checksum = expansion.flag(copy.checksum.as_ref())?;
        if checksum.is_some() && (urls.len(), sources.len()) != (1, 0) {
            return Err(Error::Invalid("--checksum needs one URL as the only source".into()));
        }
        if !urls.is_empty() && !copy.unpacks {
            return Err(Error::Invalid("COPY cannot fetch a URL; use ADD".into()));
        }
        let inline = copy.heredocs.iter().map(|heredoc| inline_file(draft.job, heredoc, expansion));
        let mut inline = inline.collect::<Result<Vec<_>>>()?;
        let budget = draft.job.budget();
        for url in urls {
            inline.push(super::download::file(draft.job, &url, checksum.clone(), &budget).await?);
        }
        let (context, unpacks, parents) = (state.context.clone(), copy.unpacks, copy.parents);
        let parts = blocking(move || {
            let mut parts = Vec::new();
            if parents {
                parts = filter.with_parents(&context, &sources)?;
            } else {
                for source in &sources {
                    let found = Part::in_context(&context, source)?.into_iter();
                    parts.extend(found.map(|part| if unpacks { part.unpacked() } else { part }));
                }
            }
            parts.extend(inline);
            filter.apply(parts)
        })
        .await?;
        target.owner.get_or_insert_with(|| "0:0".into());
        draft.copy(parts, &target).await
    }
}

fn inline_file(job: &Job, heredoc: &Heredoc, expansion: &Expansion) -> Result<Part> {
    let Heredoc { name, body, expands } = heredoc;
    let body = if *expands { &expansion.of(body, Syntax::Document)? } else { body };
    Part::written(job, name, body.as_bytes())
}

fn argv(config: &ImageConfig, form: &Form) -> Vec<String> {
    match form {
        Form::Exec(argv) => argv.clone(),
        Form::Shell(text) => config.in_shell(text),
    }
}

pub(super) fn command(
    config: &ImageConfig,
    form: &Form,
    heredocs: &[Heredoc],
    env: Variables,
) -> Run {
    let line = match form {
        Form::Exec(argv) => {
            return Run { text: argv.join(" "), argv: argv.clone(), env, ..Run::default() };
        }
        Form::Shell(line) => line,
    };
    let text = match (heredocs, &words(line, '\\')[..]) {
        // A here-document by itself is the script.
        ([only], [word]) if opener(word).is_some() => only.body.clone(),
        ([only], ["<<" | "<<-", _]) => only.body.clone(),
        _ => with_heredocs(line, heredocs),
    };
    let shebang = text.strip_prefix("#!").and_then(|rest| rest.lines().next()).map(str::trim);
    let (argv, script) = match shebang {
        // As the kernel reads it: a program, and at most one argument.
        Some(shebang) => {
            let start = shebang.splitn(2, char::is_whitespace).map(str::trim);
            (start.chain([SCRIPT_PATH]).map(Into::into).collect(), Some(text.clone()))
        }
        None => (argv(config, &Form::Shell(text.clone())), None),
    };
    Run { text, argv, env, script, ..Run::default() }
}
