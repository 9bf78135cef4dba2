//! Turns the body that starts a build into the node's plan.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use ortet_api::{
    BuildStep, ComposeSource, DockerfileSource, NamedRegistryLogin, RegistryLogin, Secret,
    StartBuild,
};
use ortet_image::{
    AwsKey, Credentials, DOCKER_TEMPLATE, Dockerfile, INTERPRETER_TEMPLATE, Init, Login, Logins,
    Project, Recipe, Secrets, Source, Step,
};
use ortet_net::Downloads;
use ortet_node::{BuildPlan, InitPlan};

use super::Result;
use crate::error::ApiError;
use crate::limits;

/// As in Docker.
const MAX_SECRET_BYTES: usize = 500 << 10;
const MAX_COMPOSE_FILES: usize = 32;
const MAX_LOGINS: usize = 64;
/// For a user name and its password together.
const MAX_LOGIN_BYTES: usize = 32 << 10;

/// `upload` finds a team's uploaded file by its hash: no client ever names a path.
pub(super) fn plan(
    body: StartBuild,
    upload: impl Fn(&str) -> Result<PathBuf>,
) -> Result<BuildPlan> {
    let command = |what, text: Option<String>| {
        let text = text.filter(|text| !text.trim().is_empty());
        text.map(|text| limits::argument(what, &text).map(|()| text)).transpose()
    };
    let (start_cmd, ready_cmd) =
        (command("startCmd", body.start_cmd)?, command("readyCmd", body.ready_cmd)?);
    let force = body.force == Some(true);
    let steps = body.steps.unwrap_or_default();
    limits::at_most("steps", "entries", steps.len(), limits::BUILD_STEPS)?;
    let given = |name: Option<String>| name.filter(|name| !name.is_empty());
    let login = body.from_image_registry.map(login).transpose()?;
    let from = match (given(body.from_image), given(body.from_template)) {
        (Some(_), Some(_)) => {
            return Err(ApiError::invalid("Give fromImage or fromTemplate, not both"));
        }
        (None, _) if login.is_some() => {
            return Err(ApiError::invalid(
                "fromImageRegistry is the login for a fromImage; give both",
            ));
        }
        (Some(reference), None) => Some(image("fromImage", reference, login)?),
        (None, Some(name)) => {
            limits::reference("fromTemplate", &name)?;
            Some(Source::Template(name))
        }
        (None, None) => None,
    };
    if force && (body.pull.is_some() || body.archive.is_some() || body.files.is_some()) {
        let message = "force runs steps again, and pull, archive and files have none; leave it out";
        return Err(ApiError::invalid(message));
    }
    let has_steps = from.is_some() || !steps.is_empty();
    let others = [
        body.pull.is_some(),
        body.archive.is_some(),
        body.files.is_some(),
        body.dockerfile.is_some(),
    ];
    let starts_itself = [body.compose.is_some(), body.ready_made.is_some()];
    if others.into_iter().chain(starts_itself).chain([has_steps]).filter(|given| *given).count() > 1
    {
        let message = "Give only one of pull, archive, files, dockerfile, compose, readyMade, and a \
            base with steps";
        return Err(ApiError::invalid(message));
    }
    if body.init.is_some() && starts_itself.contains(&true) {
        return Err(ApiError::invalid(
            "This template starts its services by itself, so leave init out",
        ));
    }
    if body.registry_logins.is_some() && body.dockerfile.is_none() && body.compose.is_none() {
        return Err(ApiError::invalid("registryLogins is for a dockerfile or a compose project"));
    }
    let logins = logins(body.registry_logins.unwrap_or_default())?;
    let init_env = body.init_env.unwrap_or_default();
    limits::variables("initEnv", &init_env)?;
    if (body.keep_alive_cmd.is_some() || !init_env.is_empty())
        && body.init != Some(ortet_api::Init::Entrypoint)
    {
        return Err(ApiError::invalid("keepAliveCmd and initEnv need an init of entrypoint"));
    }
    limits::argument(
        "keepAliveCmd",
        &body.keep_alive_cmd.as_deref().unwrap_or_default().join(" "),
    )?;
    let recipe = match (body.pull, body.archive, body.dockerfile, body.compose) {
        _ if body.ready_made.as_deref() == Some(DOCKER_TEMPLATE) => Recipe::Docker,
        _ if body.ready_made.as_deref() == Some(INTERPRETER_TEMPLATE) => Recipe::Interpreter,
        _ if body.ready_made.is_some() => {
            return Err(ApiError::invalid(format!(
                "The ready-made templates are {DOCKER_TEMPLATE} and {INTERPRETER_TEMPLATE}"
            )));
        }
        _ if let Some(files) = &body.files => {
            super::datasets::recipe(upload(&files.files_hash)?, files.owner.as_deref())?
        }
        (None, None, None, None) => Recipe::Steps {
            from: from.map_or_else(|| image("fromImage", "e2bdev/base".to_owned(), None), Ok)?,
            steps: steps.into_iter().map(|one| step(one, &upload)).collect::<Result<_>>()?,
            force,
        },
        (Some(pull), ..) => Recipe::Pull(image(
            "pull.image",
            pull.image,
            credentials(pull.username, pull.password)?,
        )?),
        (_, Some(archive), ..) => {
            Recipe::Pull(Source::Archive { path: upload(&archive.files_hash)?, tag: archive.tag })
        }
        (_, _, Some(file), _) => {
            let context = upload(&file.files_hash)?;
            Recipe::Dockerfile { file: dockerfile(file)?, context, logins, force }
        }
        (.., Some(source)) => {
            let context = upload(&source.files_hash)?;
            Recipe::Compose { project: project(source)?, context, logins, force }
        }
    };
    let init = body.init.map(|init| match init {
        ortet_api::Init::None => Init::None,
        ortet_api::Init::Entrypoint => Init::Entrypoint,
        ortet_api::Init::Systemd => Init::Systemd,
    });
    let downloads = |field: &str, text: Option<String>| {
        let mode = text.map(|text| text.parse::<Downloads>()).transpose();
        mode.map_err(|error| ApiError::invalid(format!("{field}: {error}")))
    };
    Ok(BuildPlan {
        downloads: downloads("downloads", body.downloads)?.unwrap_or_default(),
        default_downloads: downloads("defaultDownloads", body.default_downloads)?,
        recipe,
        start_cmd,
        ready_cmd,
        init: InitPlan { kind: init, keep_alive_cmd: body.keep_alive_cmd, env: init_env },
    })
}

fn dockerfile(file: DockerfileSource) -> Result<Dockerfile> {
    let args = file.build_args.unwrap_or_default();
    limits::variables("dockerfile.buildArgs", &args)?;
    let decode = |(id, Secret(text)): (String, Secret)| {
        let value = BASE64_STANDARD.decode(text);
        let value = value.map_err(|_| ApiError::invalid("dockerfile.secrets must be in base64"))?;
        limits::at_most("a secret", "bytes", value.len(), MAX_SECRET_BYTES).map(|()| (id, value))
    };
    let secrets = Secrets(file.secrets.into_iter().flatten().map(decode).collect::<Result<_>>()?);
    Ok(Dockerfile { text: file.text, ignore: file.ignore, args, target: file.target, secrets })
}

fn project(source: ComposeSource) -> Result<Project> {
    let ComposeSource { files, env, service, .. } = source;
    let env = env.unwrap_or_default();
    limits::variables("compose.env", &env)?;
    limits::at_most("compose.files", "entries", files.len(), MAX_COMPOSE_FILES)?;
    limits::argument("compose.files", &files.concat())?;
    if files.is_empty() {
        return Err(ApiError::invalid("compose.files must name a compose file"));
    }
    Ok(Project { files, env, service })
}

fn image(what: &str, reference: String, credentials: Option<Credentials>) -> Result<Source> {
    limits::reference(what, &reference)?;
    Ok(Source::Image { reference, credentials })
}

fn step(step: BuildStep, upload: impl Fn(&str) -> Result<PathBuf>) -> Result<Step> {
    let files_hash = step.files_hash.filter(|hash| !hash.is_empty());
    Ok(Step {
        kind: step.kind,
        args: step.args,
        files: files_hash.as_deref().map(upload).transpose()?,
        files_hash,
        force: step.force == Some(true),
    })
}

pub(super) fn credentials(
    username: Option<String>,
    password: Option<Secret>,
) -> Result<Option<Credentials>> {
    match (username, password) {
        (Some(username), Some(Secret(password))) => with_password(username, password).map(Some),
        (None, None) => Ok(None),
        _ => Err(ApiError::invalid("Give a registry's username and password together")),
    }
}

fn with_password(username: String, password: String) -> Result<Credentials> {
    let bytes = username.len() + password.len();
    limits::at_most("a registry login", "bytes", bytes, MAX_LOGIN_BYTES)?;
    Ok(Credentials::Password(Login { username, password }))
}

fn login(login: RegistryLogin) -> Result<Credentials> {
    match login {
        RegistryLogin::Registry { username, password } => with_password(username, password.0),
        // Google's registries take a service account's key file as this user's password. The node
        // never interprets the file, since some kinds of it name a program to run or a URL to fetch.
        RegistryLogin::Gcp { service_account_json: Secret(file) } => {
            with_password("_json_key".into(), file.trim_start_matches('\u{feff}').into())
        }
        RegistryLogin::Aws { access_key_id, secret_access_key, region } => {
            let key = AwsKey::new(&access_key_id, &secret_access_key.0, &region);
            key.map(Credentials::Aws).map_err(ApiError::invalid)
        }
    }
}

fn logins(given: Vec<NamedRegistryLogin>) -> Result<Logins> {
    limits::at_most("registryLogins", "entries", given.len(), MAX_LOGINS)?;
    let mut all = Logins::default();
    for entry in given {
        limits::at_most("a registry's name", "bytes", entry.registry.len(), limits::HOST_BYTES)?;
        let added = all.add(&entry.registry, login(entry.login)?);
        added.map_err(|problem| ApiError::invalid(format!("registryLogins: {problem}")))?;
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn recipe(body: Value) -> Result<Recipe> {
        let upload = |hash: &str| Ok(PathBuf::from("/uploads").join(hash));
        plan(serde_json::from_value(body).unwrap(), upload).map(|plan| plan.recipe)
    }

    #[test]
    fn a_body_with_two_sources_or_an_option_that_would_do_nothing_is_refused() {
        let pull = json!({"image": "a"});
        let file = json!({"text": "FROM a", "filesHash": "1"});
        let named = |host| json!({"registry": host, "type": "gcp", "serviceAccountJson": "{}"});
        assert!(recipe(json!({"dockerfile": file, "registryLogins": [named("a.test")]})).is_ok());
        for body in [
            json!({"fromImage": "a", "fromTemplate": "b"}),
            json!({"fromImage": "a", "pull": pull}),
            json!({"steps": [{"type": "RUN", "args": ["true"]}], "pull": pull}),
            json!({"archive": {"filesHash": "1"}, "pull": pull}),
            json!({"force": true, "pull": pull}),
            json!({"keepAliveCmd": ["sleep"], "pull": pull}),
            json!({"init": "systemd", "compose": {"filesHash": "1", "files": ["a"]}}),
            json!({"compose": {"filesHash": "1", "files": []}}),
            json!({"readyMade": "other"}),
            json!({"pull": pull, "registryLogins": [named("a.test")]}),
            json!({"dockerfile": file, "registryLogins": [named("https://a.test")]}),
            json!({"dockerfile": file, "registryLogins": [named("a.test"), named("A.test")]}),
            json!({"fromImageRegistry": {"type": "registry", "username": "a", "password": "b"}}),
        ] {
            assert_eq!(recipe(body).unwrap_err().status, 400);
        }
    }

    #[test]
    fn a_copy_step_reads_the_upload_that_its_hash_names() {
        let steps = json!([{"type": "COPY", "filesHash": "1"}, {"type": "RUN", "filesHash": ""}]);
        let Recipe::Steps { steps, .. } = recipe(json!({"steps": steps})).unwrap() else {
            panic!()
        };
        let files: Vec<_> = steps.into_iter().map(|step| step.files).collect();
        assert_eq!(files, [Some("/uploads/1".into()), None]);
    }
}
