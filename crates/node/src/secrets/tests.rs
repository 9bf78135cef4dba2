use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use futures_util::future::join_all;
use ortet_egress::Secrets as _;
use ring::hmac;
use tempfile::TempDir;

use super::*;
use crate::config::SecretsConfig;
use crate::records::{Change, Kind};
use crate::testing::{Parts, TEAM};

const CLUSTER_SECRET: &str = "0123456789abcdef0123456789abcdef";

struct Server {
    secrets: Arc<Secrets>,
    authority: Arc<ProxyAuthority>,
}

impl Server {
    fn start(parts: &Parts, config: &SecretsConfig, repository: Option<&Path>) -> Self {
        let repository = repository.map(|folder| parts.repository_in(folder, &random::id()));
        let keyring = Arc::new(Keyring::open(config, parts.dir.path()).unwrap());
        let (records, repository) = (&parts.records, repository.as_ref());
        Self {
            secrets: Secrets::new(records, repository, &keyring, &Lifetime::default()),
            authority: ProxyAuthority::new(records, repository, &keyring),
        }
    }

    async fn create(&self, name: &str, value: &str) -> Result<SecretInfo> {
        self.secrets.create(TEAM, name, value, BTreeMap::new(), false).await
    }

    /// The value, or else the error's text.
    async fn value(&self, reference: &str) -> Result<String, String> {
        let value = self.secrets.value(TEAM, reference).await;
        value.map(|value| value.expose().into()).map_err(|error| error.to_string())
    }

    async fn await_value(&self, reference: &str, expected: Result<String, String>) {
        let wait = async {
            while self.value(reference).await != expected {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), wait).await.unwrap();
    }

    async fn certificate(&self) -> String {
        self.authority.get().await.unwrap().certificate_pem().into()
    }
}

fn in_cluster() -> SecretsConfig {
    let (mut config, key) =
        (SecretsConfig::default(), hmac::Key::new(hmac::HMAC_SHA256, CLUSTER_SECRET.as_bytes()));
    config.use_cluster_secret(|claim| hex::encode(hmac::sign(&key, claim.as_bytes())));
    config
}

fn missing() -> Result<String, String> {
    Err(SecretError::Missing.to_string())
}

fn holds(folder: &Path, text: &str) -> bool {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).any(|path| {
        match path.is_dir() {
            true => holds(&path, text),
            false => String::from_utf8_lossy(&fs::read(path).unwrap()).contains(text),
        }
    })
}

#[tokio::test]
async fn a_value_is_found_by_its_own_team_and_placeholder_only_and_is_stored_encrypted() {
    let (parts, config) = (Parts::new(), SecretsConfig::default());
    let node = Server::start(&parts, &config, None);
    let plain = node.create(" Plain ", "first-value").await.unwrap();
    let hidden = node.secrets.create(TEAM, "hidden", "other", BTreeMap::new(), true).await.unwrap();
    let reference = &hidden.placeholder["${e2b.secrets.".len()..hidden.placeholder.len() - 1];
    assert_eq!(node.value("plain").await.unwrap(), "first-value");
    assert_eq!(node.value(reference).await.unwrap(), "other");
    assert_eq!([node.value("hidden").await, node.value(&plain.id).await], [missing(), missing()]);
    assert_eq!(node.secrets.value("stranger", reference).await, Err(SecretError::Missing));

    node.secrets.update(TEAM, &plain.id, "second-value", None).await.unwrap();
    assert_eq!(node.value("plain").await.unwrap(), "second-value");
    node.secrets.delete(TEAM, "hidden").await.unwrap();
    assert_eq!(node.value(reference).await, missing());

    let (certificate, dir) = (node.certificate().await, parts.dir.path());
    let restarted = Server::start(&parts, &config, None);
    assert_eq!(restarted.value("plain").await.unwrap(), "second-value");
    assert_eq!(restarted.certificate().await, certificate);
    assert!(holds(dir, &plain.id) && !holds(dir, "-value") && !holds(dir, "PRIVATE KEY"));
    assert_eq!(dir.join("secrets-key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_value_that_is_moved_to_another_secret_or_team_does_not_open() {
    let parts = Parts::new();
    let node = Server::start(&parts, &SecretsConfig::default(), None);
    node.create("a", "one").await.unwrap();
    node.create("b", "two").await.unwrap();
    let mut vault: VaultRecord = parts.records.get(Kind::Secrets, TEAM).unwrap().unwrap();
    vault.secrets[1].value = vault.secrets[0].value.clone();
    let changes = [TEAM, "stranger"].map(|team| Change::put(Kind::Secrets, team, &vault));
    parts.records.write(changes.into()).await.unwrap();
    assert_eq!(node.value("a").await.unwrap(), "one");
    assert!(node.value("b").await.unwrap_err().contains("damaged or swapped"));
    assert!(matches!(node.secrets.value("stranger", "a").await, Err(SecretError::Unavailable(_))));
}

#[tokio::test]
async fn a_lost_key_is_named_and_a_new_value_mends_the_secret() {
    let (parts, config) = (Parts::new(), SecretsConfig::default());
    let before = Server::start(&parts, &config, None);
    before.create("a", "one").await.unwrap();
    let certificate = before.certificate().await;
    fs::remove_file(parts.dir.path().join("secrets-key")).unwrap();
    let node = Server::start(&parts, &config, None);
    assert!(node.value("a").await.unwrap_err().contains("which this node lacks"));
    assert!(matches!(node.create("b", "two").await, Err(Error::Conflict(_))));
    assert_ne!(node.certificate().await, certificate);
    node.secrets.update(TEAM, "a", "again", None).await.unwrap();
    node.create("b", "two").await.unwrap();
    assert_eq!(node.value("a").await.unwrap(), "again");
}

#[tokio::test]
async fn nodes_share_secrets_and_one_authority_and_lose_no_write() {
    let (shared, parts) = (TempDir::new().unwrap(), [Parts::new(), Parts::new()]);
    let nodes = parts.each_ref().map(|it| Server::start(it, &in_cluster(), Some(shared.path())));
    let [one, other] = &nodes;
    let (first, second) = tokio::join!(one.certificate(), other.certificate());
    assert_eq!(first, second);
    let made = join_all(nodes.iter().map(|node| node.create("a", "first-value"))).await;
    assert_eq!(made.iter().flatten().count(), 1);
    assert_eq!(other.value("a").await.unwrap(), "first-value");

    // A copy that lacks a secret is read again at once.
    one.create("b", "new").await.unwrap();
    assert_eq!(other.value("b").await.unwrap(), "new");
    let updates = nodes.iter().cycle().take(10).map(|it| it.secrets.update(TEAM, "a", "x", None));
    assert!(join_all(updates).await.iter().all(Result::is_ok));
    assert_eq!(one.secrets.update(TEAM, "a", "last-value", None).await.unwrap().version, 12);
    one.secrets.delete(TEAM, "b").await.unwrap();
    other.await_value("a", Ok("last-value".into())).await;
    other.await_value("b", missing()).await;
    let folder = shared.path();
    assert!(holds(folder, "CERTIFICATE") && !holds(folder, "-value") && !holds(folder, "PRIVATE"));
}

#[tokio::test]
async fn a_nodes_own_secrets_and_authority_move_to_the_cluster_that_it_joins() {
    let (shared, [old, new]) = (TempDir::new().unwrap(), [Parts::new(), Parts::new()]);
    let alone = Server::start(&old, &SecretsConfig::default(), None);
    let clash = alone.create("taken", "mine").await.unwrap();
    alone.create("free", "kept").await.unwrap();
    let certificate = alone.certificate().await;
    let member = Server::start(&new, &in_cluster(), Some(shared.path()));
    member.create("taken", "theirs").await.unwrap();

    let joined = Server::start(&old, &in_cluster(), Some(shared.path()));
    joined.secrets.clone().bring_up_to_date().await;
    assert_eq!(member.value("free").await.unwrap(), "kept");
    assert_eq!(member.value("taken").await.unwrap(), "theirs");
    assert_eq!(member.value(&format!("taken-{}", clash.id)).await.unwrap(), "mine");
    assert_eq!(joined.certificate().await, certificate);
    assert_eq!(member.certificate().await, certificate);
    member.secrets.delete(TEAM, "free").await.unwrap();
    assert_eq!(joined.secrets.list(TEAM).await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_new_key_takes_over_from_a_clusters_old_secret() {
    let (shared, parts) = (TempDir::new().unwrap(), Parts::new());
    let start = |config: &SecretsConfig| Server::start(&parts, config, Some(shared.path()));
    start(&in_cluster()).create("a", "one").await.unwrap();
    let [old, new] = ["old", "new"].map(|name| parts.dir.path().join(name));
    fs::write(&old, format!("{CLUSTER_SECRET}\n")).unwrap();
    fs::write(&new, "short").unwrap();
    let only_new = SecretsConfig { key_file: Some(new.clone()), ..SecretsConfig::default() };
    let refusal = Keyring::open(&only_new, parts.dir.path()).err().unwrap();
    assert!(refusal.to_string().contains("must have 32 to 4096 bytes"));

    fs::write(&new, random::token()).unwrap();
    assert!(start(&only_new).value("a").await.is_err());
    let mut both = only_new.clone();
    both.other_key_files.push(old);
    start(&both).secrets.bring_up_to_date().await;
    assert_eq!(start(&only_new).value("a").await.unwrap(), "one");
}

#[tokio::test]
async fn a_webhook_moves_to_the_repository_and_its_secret_to_the_new_key() {
    let (shared, parts) = (TempDir::new().unwrap(), [Parts::new(), Parts::new()]);
    let alone = Server::start(&parts[0], &SecretsConfig::default(), None).secrets;
    let (id, (name, url, types, created_at, enabled_at)) =
        (uuid::Uuid::new_v4(), Default::default());
    let secret = alone.seal_for_webhook(TEAM, id, "signs").unwrap();
    let webhook =
        crate::records::WebhookRecord { id, name, url, types, created_at, enabled_at, secret };
    let add = move |all: &mut Vec<_>| {
        all.push(webhook.clone());
        Ok(())
    };
    alone.edit_webhooks(TEAM, add).await.unwrap();
    let [joined, other] =
        parts.each_ref().map(|it| Server::start(it, &in_cluster(), Some(shared.path())).secrets);
    joined.bring_up_to_date().await;
    let found = &other.webhooks(TEAM).await.unwrap()[0];
    assert_eq!(other.of_webhook(TEAM, found).unwrap().expose(), "signs");
    assert!(other.of_webhook("another", found).is_err());
}

#[tokio::test]
async fn a_copy_serves_during_an_outage_but_not_for_ever() {
    let (parts, shared) = (Parts::new(), TempDir::new().unwrap());
    let link = parts.dir.path().join("link");
    symlink(shared.path(), &link).unwrap();
    let node = Server::start(&parts, &in_cluster(), Some(&link));
    node.create("a", "one").await.unwrap();
    assert_eq!(node.value("a").await.unwrap(), "one");

    fs::remove_file(&link).unwrap();
    assert_eq!(node.value("a").await.unwrap(), "one");
    node.secrets.copies.age(TEAM, copies::OLDEST_COPY);
    assert!(node.secrets.copies.recent(TEAM).is_none());
    symlink(shared.path(), &link).unwrap();
    node.await_value("a", Ok("one".into())).await;
}

#[tokio::test]
async fn a_full_vault_refuses_a_new_secret_and_still_rotates() {
    let parts = Parts::new();
    let node = Server::start(&parts, &SecretsConfig::default(), None);
    node.create("a", "one").await.unwrap();
    let fill = |_: &Vaults, vault: &mut VaultRecord| {
        vault.secrets.resize(limits::TEAM_SECRETS, vault.secrets[0].clone());
        Ok(())
    };
    node.secrets.copies.edit(TEAM, fill).await.unwrap();
    assert!(node.create("b", "two").await.err().unwrap().to_string().contains("1000 secrets"));
    node.secrets.update(TEAM, "a", "a longer value", None).await.unwrap();
}
