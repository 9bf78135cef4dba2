"""Runs a real `ortet serve` for the SDK tests. It reads the variables in docs/testing.md."""

import hashlib
import json
import os
import re
import resource
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ORTET_TEST_BINARY", ROOT / "target/debug/ortet")).resolve()
CACHE = Path(os.environ.get("ORTET_TEST_CACHE", "/var/cache/ortet-test"))
RUNTIME = os.environ.get("ORTET_TEST_RUNTIME", "vm")

# Seconds that anything may take. It only ends a test that hangs, so it suits the slowest host.
PATIENCE = 300

# Linux has long ignored this limit, and every descendant inherits it, so its value serves as a tag.
RLIMIT_LOCKS = 10

SETTINGS = {
    "runtime.default": RUNTIME,
    "runtime.allowed": [RUNTIME],
    "network.egress": False,
    "sandbox.pool_size": 0,
    "sandbox.cpu_count": 1,
    "sandbox.memory_mb": 512,
    "sandbox.agent_timeout_seconds": PATIENCE,
    "sandbox.frozen_after_seconds": PATIENCE,
    "guest.cache_dir": str(CACHE / "kernel"),
    "image.base.cache_dir": str(CACHE / "base"),
    "vmm.backend": os.environ.get("ORTET_TEST_VMM", "auto"),
    "storage.frontend": os.environ.get("ORTET_TEST_FRONTEND", "auto"),
}


def toml(settings):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def until(what, condition):
    """Waits until `condition()` is true, and gives its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


class Endpoint:
    """What clients talk to. It has a `url`, a `key` and a `log()`."""

    @property
    def env(self):
        """The variables that point E2B's SDKs and the CLI here, and nowhere else."""
        return {
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_DOMAIN": "localhost",
            "E2B_API_KEY": self.key,
            "ORTET_URL": self.url,
            "ORTET_API_KEY": self.key,
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def cli(self, *args):
        """Runs the CLI, which must succeed, and gives its output."""
        env = os.environ | self.env
        ran = subprocess.run(
            [BINARY, *args], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert ran.returncode == 0, f"{ran.stderr}\n{self.log()}"
        return ran.stdout

    def await_base(self):
        """Waits for as long as `base` takes to make, where the SDK would give up."""
        self.cli("rm", self.cli("start", "--detach", "--quiet", "base").strip())


class Node(Endpoint):
    """A node whose files are in `folder`. As a context manager, it leaves no process or mount.

    `settings` maps dotted config keys to values, over the usual ones. `launcher` is a command that
    the server's is added to.
    """

    def __init__(self, folder, settings=None, url="http://127.0.0.1:0", launcher=()):
        assert os.geteuid() == 0, "these tests start VMs, which needs root; run `make test`"
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = self.folder / "data"
        self.log_path = self.folder / "node.log"
        self.url = url
        self.flags = None
        """If set, `serve` gets these in place of `--listen`."""
        self._launcher = launcher
        self._tag = secrets.randbits(56)
        self._server = None
        (self.folder / "config.toml").write_text(toml(SETTINGS | (settings or {})))
        self.log_path.write_text("")
        if "process" in (SETTINGS | (settings or {}))["runtime.allowed"]:
            fetch_criu()

    def __enter__(self):
        try:
            self.serve()
        except BaseException:
            self._remove_leftovers()
            raise
        return self

    def __exit__(self, *_):
        try:
            # Only a server knows how to take down what an earlier one left.
            if self._server.poll() is not None and self.processes():
                self.serve()
            if self._server.poll() is None:
                self.stop(signal.SIGINT)
        finally:
            left = self._remove_leftovers()
        assert not left, f"the node left {left}"
        assert "panicked at" not in self.log(), self.log()

    def serve(self):
        """Starts the server: after `stop`, at the address that it had."""
        flags = ["--listen", self.url.rpartition("/")[2]] if self.flags is None else self.flags
        command = [*self._launcher, BINARY, "serve", *flags]
        command += ["--config", self.folder / "config.toml", "--data-dir", self.data_dir]
        env = {name: value for name, value in os.environ.items() if name != "ORTET_API_KEY"}
        with self.log_path.open("a") as log:
            self._server = subprocess.Popen(
                command,
                env=env | {"DOCKER_CONFIG": str(self.folder / "no-docker")},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                preexec_fn=lambda: resource.setrlimit(RLIMIT_LOCKS, (self._tag, -1)),
            )
        with self._server.stdout as output:
            # It prints all that it has to say in one write.
            self.printed = output.buffer.read1().decode()
        line = self.printed.partition("\n")[0]
        assert line.startswith("listening on "), f"the node did not start:\n{self.log()}"
        self.url = line.split()[-1]

    def stop(self, how):
        """SIGTERM leaves sandboxes running. SIGINT pauses them, and ends every process."""
        self._server.send_signal(how)
        assert self._server.wait(PATIENCE) == 0, self.log()
        if how == signal.SIGINT:
            until("all of the node's processes end", lambda: not self.processes())

    def kill(self):
        """Kills the server alone."""
        self._server.kill()
        self._server.wait()

    def crash(self):
        """Ends it as the loss of its host would."""
        self._remove_leftovers()
        self._server.wait()
        until("all of the node's processes end", lambda: not self._remove_leftovers())

    @property
    def key(self):
        return (self.data_dir / "api-key").read_text().strip()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def processes(self):
        """The program of the server and of each of its live descendants, by pid."""
        # A restored container has the limits that it was captured with, so it goes by its cgroup.
        own = hashlib.sha256(bytes(self.data_dir / "containers")).hexdigest()[:12]
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                tagged = str(self._tag) in (folder / "limits").read_text().split()
                if "/ortet-p" in (cgroups := (folder / "cgroup").read_text()):
                    tagged = f"/ortet-p{own}-" in cgroups
                if tagged and (arguments := (folder / "cmdline").read_text()):
                    found[int(folder.name)] = Path(arguments.split("\0")[0]).name
        return found

    def machines(self):
        """The pid of the VMM, or of the container's first process, of each sandbox that runs."""
        programs = self.processes().items()
        return {pid for pid, name in programs if re.search("qemu|firecracker|^init$", name)}

    def _remove_leftovers(self):
        processes = self.processes()
        for pid in processes:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        mounts = [point for point in points if point.startswith(f"{self.folder}/")]
        for point in reversed(mounts):
            subprocess.run(["umount", "--lazy", point], check=False)
        return [*processes.values(), *mounts]


@cache
def fetch_criu():
    with tempfile.TemporaryDirectory(prefix="ortet-cache-") as folder:
        config = Path(folder, "config.toml")
        only = {"runtime.default": "process", "runtime.allowed": ["process"]}
        config.write_text(toml(SETTINGS | only))
        subprocess.run([BINARY, "setup", "--config", config, "--data-dir", folder], check=True)


def fill_cache(base, settings=None):
    """Fetches the guest's kernel, QEMU and perhaps `base`, for nodes that have no route out."""
    with (
        tempfile.TemporaryDirectory(prefix="ortet-cache-") as folder,
        Node(folder, {"templates.build_base": base} | (settings or {})) as node,
    ):
        if base:
            node.await_base()
