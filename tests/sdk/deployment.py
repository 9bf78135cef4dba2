"""A node, alone or behind a gateway, on a host with no route out. Its clients run there too, and
get only the set-up that the server has printed.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from harness import BINARY, PATIENCE, ROOT, Node, fill_cache, toml, until
from hosts import Host

DOMAIN = "sandboxes.test"
KINDS = ("node", "gateway")
CONTAINERS = {"runtime.default": "process", "runtime.allowed": ["process"]}

# A wildcard record: every name under the domain has the address 127.0.0.1.
NAME_SERVER = r"""
import socket, sys
zone = b"".join(bytes([len(it)]) + it.encode() for it in sys.argv[1].split(".")) + b"\0"
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print(flush=True)
while True:
    query, client = server.recvfrom(512)
    end = query.index(0, 12) + 1
    known = query[12:end].lower().endswith(zone)
    found = known and query[end : end + 2] == b"\0\1"
    head = query[:2] + bytes([0x85, 0x80 if known else 0x83, 0, 1, 0, found, 0, 0, 0, 0])
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4\x7f\0\0\1"
    server.sendto(head + query[12 : end + 4] + record * found, client)
"""


class Deployment:
    """`kind` is what clients talk to. Call `serve` to start that."""

    def __init__(self, folder, kind, settings=None):
        self.folder, self.kind = Path(folder).resolve(), kind
        self._settings = CONTAINERS | (settings or {})
        self.setup = self._gateway = self._node = None

    def __enter__(self):
        fill_cache(True, CONTAINERS)
        with ExitStack() as self._stack:
            self._host = Host("127.0.0.1")
            self._stack.callback(self._host.close)
            names = self._start("dns", [sys.executable, "-c", NAME_SERVER, DOMAIN])
            assert names.stdout.readline(), self.log()
            (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
            (self.folder / "bin").mkdir()
            (self.folder / "bin/ortet").symlink_to(BINARY)
            # The tests are root already.
            (self.folder / "bin/sudo").symlink_to(shutil.which("env"))
            self._env = {
                "HOME": str(self.folder),
                "PATH": f"{self.folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
                "PYTHONPATH": str(ROOT / "python"),
                "PYTHONDONTWRITEBYTECODE": "1",
            }
            if self.kind == "gateway":
                self._start_cluster()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()
        assert "panicked at" not in self.log(), self.log()

    def _start(self, name, command, env=None):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*self._host.launcher, *command],
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _start_cluster(self):
        (self.folder / "secret").write_text(secrets.token_hex(32))
        (self.folder / "repository").mkdir()
        (self.folder / "volumes").mkdir()
        settings = {
            "cluster.schedulers": ["http://127.0.0.1:9090"],
            "cluster.secret_file": str(self.folder / "secret"),
            "scheduler.etcd": ["http://127.0.0.1:2379"],
            "backend.posix_fs.snapshot_store": str(self.folder / "repository"),
            "volumes.dir": str(self.folder / "volumes"),
        }
        (self.folder / "cluster.toml").write_text(toml(settings))
        self._env["ORTET_API_KEY"] = f"e2b_{secrets.token_hex(20)}"
        self._start("etcd", ["etcd", "--data-dir=etcd", "--unsafe-no-fsync"])
        self._start("scheduler", [BINARY, "scheduler", "--config=cluster.toml"])
        url = "http://127.0.0.1:8000"
        node = Node(self.folder / "node", self._settings | settings, url, self._host.launcher)
        self._stack.enter_context(node)

    def serve(self, *flags):
        """Starts or restarts the server with these flags, and waits until it can start `base`."""
        printed = self._serve_gateway(flags) if self.kind == "gateway" else self._serve_node(flags)
        listening, _, self.setup = printed.partition("\n")
        assert listening.startswith("listening on "), self.log()
        ready = "ortet template ls | grep -q base && ortet rm $(ortet start -dq base)"
        until("base starts", lambda: self.attempt("sh", "-c", ready).returncode == 0)

    def serve_domain(self):
        # A gateway has no data directory of the test's.
        own = ["--tls-dir", self.folder / "tls"] if self.kind == "gateway" else []
        self.serve("--domain", DOMAIN, *own)

    def _serve_gateway(self, flags):
        if self._gateway:
            self._gateway.terminate()
            self._gateway.wait()
        command = [BINARY, "gateway", "--config=cluster.toml", *flags]
        self._gateway = self._start("gateway", command, self._env)
        return self._gateway.stdout.read1().decode()

    def _serve_node(self, flags):
        if self._node:
            self._node.stop(signal.SIGTERM)
            self._node.flags = flags
            self._node.serve()
        else:
            node = Node(self.folder / "node", self._settings, launcher=self._host.launcher)
            node.flags = flags
            self._node = self._stack.enter_context(node)
        return self._node.printed

    def attempt(self, *command, then="", cwd=None):
        """Runs a client in a shell with the usual limit of files, after the set-up and `then`."""
        script = f"mount --bind {self.folder}/resolv.conf /etc/resolv.conf; ulimit -Sn 1024\n"
        script += f'{self.setup}\n{then}\nexec "$@"'
        return subprocess.run(
            [*self._host.launcher, "unshare", "--mount", "sh", "-ec", script, "sh", *command],
            env=self._env,
            cwd=cwd or self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )

    def run(self, *command, **options):
        """The same. It must succeed, and this gives its output."""
        ran = self.attempt(*command, **options)
        assert ran.returncode == 0, f"{ran.stdout}{ran.stderr}\n{self.log()}"
        return ran.stdout

    def log(self):
        paths = [*self.folder.glob("*.log"), *self.folder.glob("node/*.log")]
        return "".join(it.read_text(errors="replace") for it in paths if it.stem != "etcd")


# After this, the SDKs have their own limits, and find the server by its domain alone.
DOMAIN_ONLY = "unset $(env | grep -oE '^(E2B|ORTET)_\\w+' | grep -vxE 'E2B_(DOMAIN|API_KEY)')"
