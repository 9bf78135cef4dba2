//! One build on the node: ask for it, upload its archive, start it, and show its log to the end.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use ortet_api::client::{Body, Client};
use ortet_api::{
    BuildFailure, BuildStatus, BuildStatusQuery, CreatedBuild, LogLevel, NewBuild, StartBuild,
};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::output::Progress;

const BUFFER: usize = 256 << 10;
/// The API has no way to wait for a build.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// More than the lines of output that a failure repeats.
const LINES_REMEMBERED: usize = 4096;
/// How long the command waits for a build to be cancelled before it exits.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// A file to upload. Its hash comes first, since the node may have it already.
pub struct Archive {
    file: File,
    length: u64,
    pub hash: String,
}

impl Archive {
    pub async fn open(progress: &Progress, path: &Path) -> Result<Self> {
        let hashed = async { Self::hash(progress, File::open(path)?).await };
        hashed.await.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Has `write` fill a temporary file, which has no name and so cannot be left behind.
    pub async fn write(
        progress: &Progress,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let file = tempfile::tempfile().context("cannot make a temporary file; see TMPDIR")?;
        progress.bytes("Packing", 0, None);
        let mut writer = progress.bar().wrap_write(file.try_clone()?);
        spawn_blocking(move || write(&mut writer)).await??;
        Self::hash(progress, file).await
    }

    async fn hash(progress: &Progress, mut file: File) -> Result<Self> {
        progress.bytes("Hashing", 0, Some(file.metadata()?.len()));
        let bar = progress.bar().clone();
        let hashed = spawn_blocking(move || -> io::Result<Self> {
            let (mut hasher, mut buffer) = (Sha256::new(), vec![0; BUFFER]);
            file.rewind()?;
            while let length @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..length]);
                bar.inc(length as u64);
            }
            let length = file.stream_position()?;
            file.rewind()?;
            Ok(Self { file, length, hash: hex::encode(hasher.finalize()) })
        });
        Ok(hashed.await??)
    }
}

pub struct Job {
    pub template: NewBuild,
    pub recipe: StartBuild,
    pub archive: Option<Archive>,
}

impl Job {
    pub async fn run(self, client: &Client, progress: &Progress) -> Result<CreatedBuild> {
        let build = client.new_build(&self.template).await?;
        run_build(client, &build, &self.recipe, self.archive, progress).await.map(|()| build)
    }
}

/// Takes a build that has been asked for to its end.
pub async fn run_build(
    client: &Client,
    build: &CreatedBuild,
    recipe: &StartBuild,
    archive: Option<Archive>,
    progress: &Progress,
) -> Result<()> {
    let start = async {
        if let Some(Archive { file, length, hash }) = archive {
            progress.bytes("Uploading", 0, Some(length));
            let bar = progress.bar().clone();
            let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), BUFFER);
            let body =
                Body::wrap_stream(chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)));
            client.upload(build, &hash, body, length).await.context("the upload failed")?;
        }
        Ok(client.start_build(build, recipe).await?)
    };
    if let Err(error) = interruptible(start).await {
        // Until it is gone, the build is listed and creates wait for it.
        let unstarted = format!("{}:{}", build.template_id, build.build_id);
        let _ = tokio::time::timeout(CLEANUP_TIMEOUT, client.delete_template(&unstarted)).await;
        return Err(error);
    }
    interruptible(follow(client, build, progress, |line| progress.note(line))).await
}

/// Makes Ctrl-C a failure of `work`, so that the caller can tidy up. From then on Ctrl-C no longer
/// ends the process by itself, so all later waits need this too.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => bail!("interrupted"),
        outcome = work => outcome,
    }
}

/// Shows a build's log to its end, and fails if the build does.
pub async fn follow(
    client: &Client,
    build: &CreatedBuild,
    progress: &Progress,
    show: impl Fn(&str),
) -> Result<()> {
    let (mut seen, mut shown) = (0, VecDeque::new());
    loop {
        let query = BuildStatusQuery { logs_offset: Some(seen), ..BuildStatusQuery::default() };
        let info = client.build_status(build, &query).await?;
        for entry in &info.log_entries {
            seen += 1;
            // An error in the log is the build's failure, which is reported below.
            if matches!(entry.level, LogLevel::Info | LogLevel::Warn) {
                show(&entry.message);
                shown.truncate(LINES_REMEMBERED);
                shown.push_front(entry.message.clone());
            }
        }
        match &info.progress {
            Some(work) => progress.bytes(&work.what, work.done, work.total),
            None => progress.waiting("Building"),
        }
        match (info.status, info.reason) {
            // A page of the log is limited, so more may be waiting.
            _ if !info.log_entries.is_empty() => {}
            (BuildStatus::Waiting | BuildStatus::Building, _) => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            (BuildStatus::Ready, _) => return Ok(()),
            (BuildStatus::Error, Some(BuildFailure { message, .. })) => {
                let new = message.lines().filter(|line| !shown.iter().any(|it| it == line));
                bail!("the build failed: {}", new.collect::<Vec<_>>().join("\n"))
            }
            (BuildStatus::Error, None) => bail!("the build failed"),
        }
    }
}
