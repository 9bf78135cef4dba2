//! The repository in a real S3 server.

use super::repository::{
    a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it,
    racing_writers_leave_one_winner,
};
use super::seaweed::Seaweed;
use super::*;
use crate::bucket::{self, If};
use crate::{Backend, Config, OssConfig, Repository};

impl Seaweed {
    fn config(&self, prefix: &str, secret: &str) -> Config {
        let mut config = Config::default();
        config.snapshot.repository_backend = Backend::Oss;
        config.backend.oss = OssConfig {
            endpoint: Some(format!("http://127.0.0.1:{}", self.port)),
            bucket: "snapshots".into(),
            prefix: prefix.into(),
            access_key_id: Some("key".into()),
            access_key_secret: Some(secret.into()),
            ..OssConfig::default()
        };
        config
    }
}

#[test]
fn an_s3_store_is_a_repository_like_a_directory() {
    let Some(server) = Seaweed::start() else { return };
    let bucket = bucket::open(&server.config("", "secret")).unwrap().unwrap();
    eventually(|| bucket.put("ready", vec![1; 100_000].into(), If::Always).is_ok());

    // Large enough to be uploaded in parts.
    a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it(
        &server.config("one/two", "secret"),
        20 << 20,
    );
    racing_writers_leave_one_winner(&server.config("race", "secret"));
    super::feed::a_reader_ends_with_what_many_writers_wrote(&server.config("feed", "secret"));

    let refused = Repository::open(&server.config("", "wrong"), &folder().1, "a").unwrap().unwrap();
    let error = refused.id().unwrap_err().to_string();
    assert!(error.contains("s3://snapshots") && !error.contains("wrong"), "{error}");
}

#[test]
fn a_store_without_credentials_is_refused_before_any_request() {
    let mut config = Config::default();
    config.snapshot.repository_backend = Backend::Oss;
    let error = bucket::open(&config).err().unwrap().to_string();
    assert!(error.contains("access_key_id"), "{error}");
}
