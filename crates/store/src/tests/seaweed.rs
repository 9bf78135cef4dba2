//! A real S3 server on loopback: SeaweedFS. The end-to-end tests include this file too.

#[path = "port.rs"]
mod port;

use std::io::Write;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use self::port::Port;

/// Its key is `key`, with the secret `secret`. It makes a bucket at the first write to it.
pub struct Seaweed {
    process: Child,
    pub port: u16,
    _ports: [Port; 8],
    _dir: TempDir,
}

impl Seaweed {
    pub fn start() -> Option<Self> {
        let program = std::env::var("ORTET_WEED").unwrap_or_else(|_| "weed".into());
        let dir = TempDir::new().unwrap();
        let ports = [(); 8].map(|()| Port::reserve());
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
            Ok(process) => {
                Some(Self { process, port: ports[0].number(), _ports: ports, _dir: dir })
            }
            Err(error) => {
                let why = "SeaweedFS is not on PATH as `weed`, or named by ORTET_WEED";
                // Straight to stderr, which the test harness does not swallow.
                let mut stderr = std::io::stderr();
                writeln!(stderr, "SKIPPED: an S3 test, since {why} ({error})").unwrap();
                None
            }
        }
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
