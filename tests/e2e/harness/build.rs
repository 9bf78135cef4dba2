//! Template builds, as E2B's SDKs ask for them.

use ortet_api::client::Client;
use ortet_api::{
    BuildInfo, BuildStatus, BuildStatusQuery, BuildStep, CreatedBuild, NewBuild, StartBuild,
};

use super::{Layer, Node, sha256, until};

/// What to build.
#[derive(Clone, Default)]
pub struct Plan {
    pub request: StartBuild,
    uploads: Vec<Vec<u8>>,
}

impl Plan {
    pub fn from_template(name: &str) -> Self {
        let request = StartBuild { from_template: Some(name.into()), ..StartBuild::default() };
        Self { request, uploads: Vec::new() }
    }

    pub fn from_image(name: &str) -> Self {
        let request = StartBuild { from_image: Some(name.into()), ..StartBuild::default() };
        Self { request, uploads: Vec::new() }
    }

    pub fn step(self, kind: &str, args: &[&str]) -> Self {
        self.push(kind, args, None)
    }

    /// A `COPY`, with the files that the client uploads for it.
    pub fn copy(mut self, args: &[&str], files: Layer) -> Self {
        let tar = files.tar();
        let hash = sha256(&tar);
        self.uploads.push(tar);
        self.push("COPY", args, Some(hash))
    }

    fn push(mut self, kind: &str, args: &[&str], files_hash: Option<String>) -> Self {
        let args = args.iter().map(|&arg| arg.into()).collect();
        let step = BuildStep { kind: kind.into(), args, files_hash, force: None };
        self.request.steps.get_or_insert_default().push(step);
        self
    }
}

/// A build that has started.
pub struct Build {
    client: Client,
    created: CreatedBuild,
}

impl Node {
    pub async fn start_build(&self, name: &str, plan: &Plan) -> Build {
        let client = self.client();
        let request = NewBuild { name: Some(name.into()), ..NewBuild::default() };
        let created = client.new_build(&request).await.unwrap();
        for tar in &plan.uploads {
            let (hash, length) = (sha256(tar), tar.len() as u64);
            client.upload(&created, &hash, tar.clone().into(), length).await.unwrap();
        }
        client.start_build(&created, &plan.request).await.unwrap();
        Build { client, created }
    }

    /// Runs a build that must succeed, and gives its log.
    pub async fn build(&self, name: &str, plan: &Plan) -> Vec<String> {
        self.start_build(name, plan).await.ready().await
    }
}

impl Build {
    pub async fn status(&self) -> BuildInfo {
        self.client.build_status(&self.created, &BuildStatusQuery::default()).await.unwrap()
    }

    pub async fn log(&self) -> Vec<String> {
        self.status().await.log_entries.into_iter().map(|entry| entry.message).collect()
    }

    pub async fn ended(&self) -> BuildInfo {
        let over =
            async || matches!(self.status().await.status, BuildStatus::Ready | BuildStatus::Error);
        until("the build ends", over).await;
        self.status().await
    }

    /// Waits for it to succeed, and gives its log.
    pub async fn ready(&self) -> Vec<String> {
        let info = self.ended().await;
        assert_eq!(info.status, BuildStatus::Ready, "{:?}\n{:#?}", info.reason, self.log().await);
        self.log().await
    }
}
