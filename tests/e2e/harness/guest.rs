//! A sandbox whose methods must succeed. For requests that may fail, use the client itself.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use ortet_api::client::{Client, Envd, Exec};
use ortet_api::{
    ConnectRequest, ForkRequest, NewColdSandbox, NewSandbox, PauseRequest, Sandbox, SandboxOptions,
    SandboxState, SnapshotInfo, SnapshotRequest,
};

use super::{Node, TEMPLATE, in_containers, in_time, until};

/// Far enough that no test meets a deadline that it did not set.
const LIFETIME: Option<u32> = Some(3600);

pub struct Guest {
    client: Client,
    pub info: Sandbox,
}

impl Node {
    /// Starts a sandbox from [`TEMPLATE`].
    pub async fn sandbox(&self) -> Guest {
        self.sandbox_from(TEMPLATE).await
    }

    /// Boots an image without making a template of it.
    pub async fn cold(&self, mut request: NewColdSandbox) -> Guest {
        let client = self.client();
        request.options.timeout = LIFETIME;
        Guest { info: in_time("a cold start", client.create_cold(&request)).await.unwrap(), client }
    }

    /// Starts a sandbox from a template or snapshot.
    pub async fn sandbox_from(&self, template: &str) -> Guest {
        Guest::create(self.client(), template, SandboxOptions::default()).await
    }
}

impl Guest {
    pub async fn create(client: Client, template: &str, mut options: SandboxOptions) -> Self {
        options.timeout = options.timeout.or(LIFETIME);
        let request = NewSandbox { template_id: template.to_owned(), options };
        Self { info: in_time("a create", client.create(&request)).await.unwrap(), client }
    }

    /// A sandbox that was created some other way.
    pub fn of(client: Client, info: Sandbox) -> Self {
        Self { client, info }
    }

    /// The same sandbox, as another node is asked about it.
    pub fn on(&self, node: &Node) -> Self {
        Self::of(node.client(), self.info.clone())
    }

    pub fn id(&self) -> &str {
        &self.info.sandbox_id
    }

    pub fn envd(&self) -> Envd {
        self.client.envd(&self.info)
    }

    /// Runs a script, and gives its output without the last newline.
    pub async fn sh(&self, script: &str) -> String {
        let output = in_time(script, self.envd().run(&Exec::shell(script))).await.unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.exit.code, 0, "{script}: {}\n{stdout}{stderr}", output.exit.status);
        stdout.trim_end().to_owned()
    }

    /// Runs each script, and compares its output, with line breaks as spaces, to the text beside it.
    pub async fn expect(&self, cases: &[(&str, &str)]) {
        for (script, expected) in cases {
            assert_eq!(self.sh(script).await.replace('\n', " "), *expected, "{script}");
        }
    }

    /// Leaves a script running, and gives its pid.
    pub async fn spawn(&self, script: &str) -> u32 {
        in_time(script, self.envd().start(&Exec::shell(script))).await.unwrap().pid()
    }

    /// Compiles a C program, puts it in the guest as `/NAME`, and gives its path on the host.
    pub async fn install(&self, node: &Node, name: &str, source: &str) -> PathBuf {
        let (program, file) = (node.path(name), node.path(&format!("{name}.c")));
        fs::write(&file, source).unwrap();
        let compiled = Command::new("gcc").args(["-static", "-o"]).args([&program, &file]).status();
        assert!(compiled.unwrap().success());
        self.envd().write_file(&format!("/{name}"), fs::read(&program).unwrap()).await.unwrap();
        self.sh(&format!("chmod +x /{name}")).await;
        program
    }

    /// What its agent has open. Under `process`, that of the node's other agents too.
    pub async fn agents_files(&self, node: &Node) -> Vec<String> {
        if !in_containers() {
            let listed = self.sh("for fd in /proc/1/fd/*; do readlink $fd; done; true").await;
            return listed.lines().map(Into::into).collect();
        }
        // Root in a container may not look.
        let all = node.machines().into_iter().flat_map(|it| fs::read_dir(it.proc("fd")));
        let all = all.flatten().flatten();
        all.flat_map(|fd| fs::read_link(fd.path())).map(|it| it.display().to_string()).collect()
    }

    /// Unplugs the network cards of the node's only VM, which is then as silent as one that hangs.
    pub async fn unplug(&self, node: &Node) {
        // The sleep lets the reply to this start out. Only the disk can tell the host of the end,
        // and ext4 does not use its first bytes.
        let script = "sleep 1; cd /sys/bus/virtio/drivers/virtio_net
            for card in virtio*; do echo $card >unbind; done
            echo unplugged | dd of=/dev/vda conv=notrunc,fsync status=none";
        self.spawn(script).await;
        let [vmm] = &node.vmms()[..] else { panic!("there is not one VMM") };
        let mut read = Command::new("dd");
        read.arg(format!("if={}", vmm.proc("root/disk0"))).args([
            "bs=4k",
            "count=1",
            "iflag=nocache",
        ]);
        until("the cards are gone", async || {
            read.output().unwrap().stdout.starts_with(b"unplugged")
        })
        .await;
    }

    pub async fn state(&self) -> SandboxState {
        self.client.sandbox(self.id()).await.unwrap().listed.state
    }

    /// The kind and blame of each of its events, such as `created client`.
    pub async fn events(&self) -> Vec<String> {
        let events = self.client.events(self.id()).await.unwrap();
        events.iter().map(|event| format!("{} {}", event.kind, event.blame)).collect()
    }

    /// Checks that it answers, and that nothing has happened to it since it was created.
    pub async fn assert_untouched(&self) {
        assert_eq!(self.sh("echo alive").await, "alive");
        assert_eq!(self.events().await, ["created client"]);
    }

    pub async fn last_event(&self) -> String {
        self.events().await.pop().unwrap()
    }

    pub async fn pause(&self) {
        in_time("a pause", self.client.pause(self.id(), &PauseRequest::default())).await.unwrap();
    }

    pub async fn resume(&self) {
        let request = ConnectRequest { timeout: LIFETIME, ..ConnectRequest::default() };
        in_time("a resume", self.client.connect(self.id(), &request)).await.unwrap();
    }

    pub async fn snapshot(&self, name: Option<&str>) -> SnapshotInfo {
        let request = SnapshotRequest { name: name.map(str::to_owned), memory: None };
        in_time("a snapshot", self.client.snapshot(self.id(), &request)).await.unwrap()
    }

    pub async fn fork(&self, count: u32) -> Vec<Guest> {
        let request =
            ForkRequest { timeout: LIFETIME, count: Some(count), ..ForkRequest::default() };
        let results = in_time("a fork", self.client.fork(self.id(), &request)).await.unwrap();
        assert_eq!(results.len(), count as usize);
        let child = |result: ortet_api::ForkResult| Guest {
            client: self.client.clone(),
            info: result.sandbox.unwrap_or_else(|| panic!("{:?}", result.error)),
        };
        results.into_iter().map(child).collect()
    }

    pub async fn kill(&self) {
        in_time("a kill", self.client.kill(self.id())).await.unwrap();
    }
}
