"""A gateway, a scheduler and a node on loopback, with a link to the node that can lose replies."""

import asyncio
import json
import re
import secrets
import shutil
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from cluster import TEMPLATE, Service, reserved_address, write_context
from harness import BINARY, Endpoint, Node, toml, until

# The node tells the cluster that it is here, where the link listens.
LINK_IP = "127.0.0.2"


class Link:
    """Passes connections on to a port of 127.0.0.1."""

    def __init__(self, stack, port):
        self._port, self._lose, self.seen = port, None, []
        self._loop = loop = asyncio.new_event_loop()
        self._connections = set()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        stack.callback(lambda: self._server.close())
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        asyncio.run_coroutine_threadsafe(self._listen(), loop).result()

    async def _listen(self):
        self._server = await asyncio.start_server(self._pass_on, LINK_IP, self._port)

    @contextmanager
    def down(self):
        """Refuses connections, as a node does whose server has crashed."""

        async def close():
            for each in (self._server, *self._connections):
                each.close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        yield
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    @contextmanager
    def losing_a_reply(self, pattern):
        """Hangs up in place of passing on the reply to the first request whose first line matches.
        Gives the list of all requests that match meanwhile.
        """
        self._lose, self.seen = re.compile(pattern.encode()), []
        try:
            yield self.seen
        finally:
            self._lose = None

    async def _pass_on(self, from_gateway, to_gateway):
        from_node, to_node = await asyncio.open_connection("127.0.0.1", self._port)
        self._connections.add(to_gateway)
        doomed = False

        async def requests():
            nonlocal doomed
            while data := await from_gateway.read(1 << 16):
                if self._lose and (found := self._lose.match(data)):
                    doomed = not self.seen
                    self.seen.append(found[0])
                to_node.write(data)

        async def replies():
            while (data := await from_node.read(1 << 16)) and not doomed:
                to_gateway.write(data)

        async def until_either_ends(direction):
            with suppress(OSError):
                await direction
            to_gateway.close()
            to_node.close()

        await asyncio.gather(until_either_ends(requests()), until_either_ends(replies()))


class SmallCluster(Endpoint):
    def __init__(self, stack, folder):
        def start(name, command, address, env=None):
            service = Service(folder, name, command, address, env)
            stack.callback(lambda: service.kill())
            service.start()
            return service

        def start_part(kind, address):
            command = [BINARY, kind, "--config=config.toml", "--listen={}:{}".format(*address)]
            return start(kind, command, address, {"ORTET_API_KEY": self.key})

        etcd, etcd_peers, scheduler, gateway, node = (reserved_address(stack) for _ in range(5))
        url = "http://{}:{}".format
        flags = [f"--listen-client-urls={url(*etcd)}", f"--advertise-client-urls={url(*etcd)}"]
        flags += [f"--listen-peer-urls={url(*etcd_peers)}", "--unsafe-no-fsync"]
        start("etcd", ["etcd", "--data-dir=etcd", *flags], etcd)
        (folder / "secret").write_text(secrets.token_hex(32))
        (folder / "shared").mkdir()
        # A link, so that a test can take the repository away.
        self.repository = folder / "repository"
        self.repository.symlink_to("shared")
        self.settings = settings = {
            "cluster.schedulers": [url(*scheduler)],
            "cluster.secret_file": str(folder / "secret"),
            "cluster.advertise_ip": LINK_IP,
            "scheduler.etcd": [url(*etcd)],
            "scheduler.node_timeout_seconds": 600,
            "backend.posix_fs.snapshot_store": str(self.repository),
            "templates.build_base": False,
            "sandbox.memory_mb": 256,
        }
        (folder / "config.toml").write_text(toml(settings))
        self.link = Link(stack, node[1])
        self.node = stack.enter_context(Node(folder / "node", settings, url(*node)))
        self.key = self.node.key
        self.scheduler = start_part("scheduler", scheduler)
        self.gateway = start_part("gateway", gateway)
        self.url = self.gateway.url
        until("the node has joined", lambda: "the cluster has this node" in self.node.log())
        assert len(json.loads(self.cli("nodes"))) == 1
        self.cli("build", "--name", TEMPLATE, write_context(folder / "context"))

    def log(self):
        paths = [it.log_path for it in (self.gateway, self.scheduler, self.node)]
        return "".join(path.read_text(errors="replace") for path in paths)


@contextmanager
def small_cluster(folder):
    if not shutil.which("etcd"):
        pytest.skip("THE GATEWAY WAS NOT TESTED: it needs etcd; see docs/testing.md")
    with ExitStack() as stack:
        cluster = SmallCluster(stack, folder)
        yield cluster
        assert "panicked at" not in cluster.log(), cluster.log()
