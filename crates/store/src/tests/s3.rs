//! The repository in a real S3 server: SeaweedFS, on loopback.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use super::repository::{
    a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it,
    racing_writers_leave_one_winner,
};
use super::*;
use crate::bucket::{self, If};
use crate::{Backend, Config, OssConfig, Repository};

struct Server {
    process: Child,
    port: u16,
    _dir: TempDir,
}

impl Server {
    fn start() -> Option<Self> {
        let program = std::env::var("ORTET_WEED").unwrap_or_else(|_| "weed".into());
        let dir = TempDir::new().unwrap();
        let free = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = free.map(|listener| listener.local_addr().unwrap().port());
        let services = ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2));
        let mut command = Command::new(program);
        command.args([
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=.",
            "-master.telemetry=false",
        ]);
        command.args(["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]);
        for (service, ports) in services {
            command
                .arg(format!("-{service}.port={}", ports[0]))
                .arg(format!("-{service}.port.grpc={}", ports[1]));
        }
        command.env("AWS_ACCESS_KEY_ID", "key").env("AWS_SECRET_ACCESS_KEY", "secret");
        match command.current_dir(&dir).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
            Ok(process) => Some(Self { process, port: ports[0], _dir: dir }),
            Err(error) => {
                let why = "SeaweedFS is not on PATH as `weed`, or named by ORTET_WEED";
                // Straight to stderr, which the test harness does not swallow.
                writeln!(std::io::stderr(), "SKIPPED: the S3 test, since {why} ({error})").unwrap();
                None
            }
        }
    }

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

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
fn an_s3_store_is_a_repository_like_a_directory() {
    let Some(server) = Server::start() else { return };
    // SeaweedFS makes a bucket at the first write.
    let bucket = bucket::open(&server.config("", "secret")).unwrap().unwrap();
    eventually(|| bucket.put("ready", vec![1; 100_000].into(), If::Always).is_ok());

    // Large enough to be uploaded in parts.
    a_parents_deletion_spares_its_child_and_the_last_deletion_empties_it(
        &server.config("one/two", "secret"),
        20 << 20,
    );
    racing_writers_leave_one_winner(&server.config("race", "secret"));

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
