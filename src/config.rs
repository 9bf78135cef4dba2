//! Reads the node's TOML config. Each table belongs to the crate that uses it.

#[cfg(test)]
mod page;
mod unknown_key;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use toml::de::{DeTable, Deserializer, ValueDeserializer};

use self::unknown_key::UnknownKey;

const DEFAULT_PATH: &str = "/etc/ortet/config.toml";
const MAX_BYTES: u64 = 4 << 20;

/// The whole file. The node's tables are listed once, in [`ortet_node::Config`].
#[derive(Debug, Default)]
pub struct Config {
    /// The HTTP listener of a node or a gateway. See `docs/clients.md#a-domain-and-tls`.
    pub server: ortet_server::Config,
    /// All the tables that only a node reads.
    pub node: ortet_node::Config,
    /// How a node, a gateway or a scheduler joins a cluster. See `docs/cluster.md`.
    pub cluster: ortet_cluster::Config,
    /// The settings of `ortet scheduler`. See `docs/cluster.md`.
    pub scheduler: ortet_cluster::SchedulerConfig,
    /// The text that it was read from.
    pub text: String,
}

impl Config {
    /// Reads `path`, or else the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let default = Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists());
        let Some(path) = path.or(default) else { return Ok(Self::default()) };
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_BYTES {
                bail!("it is over the limit of {} MiB", MAX_BYTES >> 20);
            }
            Self::parse(&bytes)
        };
        read().with_context(|| format!("cannot use the config {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
        let config = Self::from_toml(text).map_err(|error| explain(text, &error))?;
        config.server.validate()?;
        config.node.validate()?;
        if config.cluster.schedulers.is_empty() {
            config.node.runtime.check_default_is_allowed()?;
        }
        config.cluster.validate()?;
        config.scheduler.validate()?;
        Ok(config)
    }

    /// Takes out the tables that are not the node's, and gives the node the rest. Serde's `flatten`
    /// would do the same, but it loses line numbers and lets unknown tables pass.
    fn from_toml(text: &str) -> Result<Self, toml::de::Error> {
        let mut file = DeTable::parse(text)?;
        let server = take(file.get_mut(), "server")?;
        let cluster = take(file.get_mut(), "cluster")?;
        let scheduler = take(file.get_mut(), "scheduler")?;
        let mut node = ortet_node::Config::deserialize(Deserializer::from(file))?;
        node.image.network = node.network.clone();
        Ok(Self { server, node, cluster, scheduler, text: text.into() })
    }

    /// Whether the file gives a value for this key.
    pub fn sets(&self, table: &str, key: &str) -> bool {
        let all = self.text.parse::<toml::Table>().unwrap_or_default();
        all.get(table).is_some_and(|table| table.get(key).is_some())
    }

    /// Whether a node with this config joins a cluster, if it can.
    pub fn joins_cluster(&self) -> Result<bool> {
        let joins = !self.cluster.schedulers.is_empty();
        let shares = self.node.snapshot.repository_backend != ortet_store::Backend::PosixFs
            || self.node.backend.posix_fs.snapshot_store.is_some();
        if joins && !shares {
            bail!("a cluster's nodes need one repository: set one of the tables under [backend]");
        }
        if self.node.peers.enabled && !joins {
            bail!("peers.enabled needs a cluster: set cluster.schedulers");
        }
        if self.node.peers.enabled {
            ortet_peers::check_built()?;
        }
        Ok(joins)
    }
}

/// Removes the table `name` from the file and reads it. An absent table has its defaults.
fn take<'de, T: Deserialize<'de> + Default>(
    file: &mut DeTable<'de>,
    name: &str,
) -> Result<T, toml::de::Error> {
    let table = file.remove(name).map(ValueDeserializer::from);
    table.map_or_else(|| Ok(T::default()), T::deserialize)
}

/// Names the line, but does not quote it: it may hold a secret.
fn explain(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let line = before.matches('\n').count() + 1;
    if let Some(unknown) = UnknownKey::find(text, error)
        && let Some(nearest) = unknown.nearest()
    {
        let (name, known) = (unknown.name, unknown.known.join(", "));
        return anyhow!(
            "line {line}: unknown key `{name}`; did you mean `{nearest}`? (keys here: {known})"
        );
    }
    anyhow!("line {line}: {}", error.message())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn refusal(text: &str) -> String {
        Config::parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_key_is_refused_with_its_line_and_the_nearest_key() {
        let error = refusal("[sandbox]\ncpu_count = 1\nauto_puase = true\n");
        assert!(error.starts_with("line 3: unknown key `auto_puase`; did you mean `auto_pause`?"));
        assert!(refusal("[netwrok]\n").contains("did you mean `network`?"));
    }

    #[test]
    fn an_unknown_key_is_found_however_it_is_written() {
        for text in [
            "[quotas.teams.evals]\nvcpu = 1",
            "\nquotas.teams.evals.vcpu = 1",
            "[quotas]\nteams = { evals = { 'vcpu' = 1 } }",
            "\u{feff}\r\n[quotas.default.vcpu]\r\n",
        ] {
            let error = refusal(text);
            assert!(
                error.starts_with("line 2: unknown key `vcpu`; did you mean `vcpus`?"),
                "{error}"
            );
        }
        assert!(refusal("sandbox.'a`b' = 1").starts_with("line 1: unknown key `a`b`;"));
    }

    #[test]
    fn a_known_key_with_the_wrong_value_is_not_called_unknown() {
        assert!(refusal("sandbox.cpu_count.max = 1").starts_with("line 1: invalid type: map"));
        assert!(refusal("[sandbox]\n[sandbox]").starts_with("line 2: duplicate key"));
    }

    #[test]
    fn tables_that_are_not_the_nodes_get_the_same_help() {
        assert_eq!(
            refusal("\n[sevrer]\n"),
            "line 2: unknown key `sevrer`; did you mean `server`? (keys here: server, sandbox, \
             runtime, templates, quotas, storage, vmm, guest, network, secrets, downloads, \
             history, volumes, image, snapshot, backend, peers, cluster, scheduler)"
        );
        assert_eq!(
            refusal("[cluster]\n\nscheduler = []\n"),
            "line 3: unknown key `scheduler`; did you mean `schedulers`? (keys here: schedulers, \
             secret_file, advertise_ip)"
        );
        assert!(refusal("[server]\nlisten = 1\n").starts_with("line 2: invalid type: integer"));
    }

    #[test]
    fn pulls_follow_the_network_table() {
        let config = Config::parse(b"network.closed = ['192.0.2.0/24']").unwrap();
        assert_eq!(config.node.image.network.closed, ["192.0.2.0/24"]);
    }

    #[test]
    fn the_shipped_config_sets_nothing_and_shows_only_keys_that_exist() {
        let shipped = include_str!("../dist/config.toml");
        let unchanged = Config { text: shipped.into(), ..Config::default() };
        assert_eq!(
            format!("{:?}", Config::parse(shipped.as_bytes()).unwrap()),
            format!("{unchanged:?}")
        );
        // A setting is commented out with no space after the sign.
        let set = shipped
            .lines()
            .filter(|line| !line.starts_with("# "))
            .map(|it| it.trim_start_matches('#'));
        Config::from_toml(&set.collect::<Vec<_>>().join("\n")).unwrap();
    }

    #[test]
    fn every_config_in_the_manual_is_accepted() {
        let mut examples = 0;
        for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap() {
            let page = page.unwrap().path();
            if page.extension().is_none_or(|it| it != "md") {
                continue;
            }
            for rest in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
                let (example, _) = rest.split_once("```").unwrap();
                Config::parse(example.as_bytes()).with_context(|| format!("{page:?}")).unwrap();
                examples += 1;
            }
        }
        assert!(examples > 0);
    }

    #[test]
    fn a_value_that_cannot_work_is_refused_by_its_key() {
        assert!(refusal("[sandbox]\nmemory_mb = 1\n").starts_with("sandbox.memory_mb is 1"));
    }

    #[test]
    fn runtimes_that_cannot_work_are_refused_by_their_key() {
        assert!(refusal("[runtime]\ndefault = 'process'").contains("not in runtime.allowed"));
        assert!(refusal("[runtime]\nallowed = ['docker']").contains("expected `vm` or `process`"));
        assert!(
            refusal("[runtime.teams.rl]\nallowed = []").starts_with("runtime.teams.rl.allowed")
        );
        let member = "runtime.allowed = ['process']\ncluster.schedulers = ['http://127.0.0.1:1']";
        Config::parse(member.as_bytes()).unwrap();
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let config = Config::parse("\u{feff}[sandbox]\r\ncpu_count = 3\r\n".as_bytes()).unwrap();
        assert_eq!(config.node.sandbox.cpu_count, 3);
        let utf16: Vec<u8> = "[sandbox]".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(Config::parse(&utf16).unwrap_err().to_string().contains("save it as UTF-8"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_bad_line_is_always_refused_by_number(blank in 0..5usize, key in "x\\PC{0,12}") {
            let error = refusal(&format!("{}{key} = 1", "\n".repeat(blank)));
            prop_assert!(error.starts_with(&format!("line {}: ", blank + 1)), "{error}");
        }
    }
}
