//! `ortet template share` and `unshare`, and the same for snapshots.

use anyhow::Result;
use ortet_api::TemplateUpdate;
use ortet_api::client::Client;

use crate::output::note;

#[derive(Debug, clap::Args)]
pub struct Share {
    /// Its name or id. All that is under this name is shared, and so are later builds
    name: String,
    /// A team that may start from it, beside those that already may. Repeat it for several
    #[arg(long, required_unless_present = "all", conflicts_with = "all")]
    team: Vec<String>,
    /// Let every team start from it
    #[arg(long)]
    all: bool,
    /// Share even a snapshot's RAM and deleted files, which may hold its sandbox's secrets
    #[arg(long)]
    with_memory: bool,
}

impl Share {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let teams = [client.template(&self.name).await?.shared_with, self.team].concat();
        let update = TemplateUpdate {
            public: self.all.then_some(true),
            shared_with: Some(teams),
            share_memory: Some(self.with_memory),
        };
        change(client, &self.name, &update).await
    }
}

#[derive(Debug, clap::Args)]
pub struct Unshare {
    /// Its name or id
    name: String,
    /// Only this team loses it; by default all others do. Repeat it for several
    #[arg(long)]
    team: Vec<String>,
}

impl Unshare {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let (before, from_all) = (client.template(&self.name).await?, self.team.is_empty());
        anyhow::ensure!(
            from_all || !before.public,
            "{} is shared with all teams; unshare it without --team, and then name those that keep it",
            self.name
        );
        let keeps = |team: &String| !from_all && !self.team.contains(team);
        let shared_with = Some(before.shared_with.into_iter().filter(keeps).collect());
        let update = TemplateUpdate { public: Some(false), shared_with, share_memory: None };
        change(client, &self.name, &update).await
    }
}

async fn change(client: &Client, name: &str, update: &TemplateUpdate) -> Result<()> {
    client.share(name, update).await?;
    let now = client.template(name).await?;
    let teams = match (now.public, &now.shared_with[..]) {
        (true, _) => "every team".into(),
        (false, []) => "no other team".into(),
        (false, teams) => teams.join(", "),
    };
    note(&format!("{} is shared with {teams}", now.names.first().unwrap_or(&now.template_id)));
    Ok(())
}
