"""Receivers of webhooks, on the small Internet of `upstreams`."""

import base64
import hashlib
import json
import secrets
from contextlib import contextmanager

from cluster import TEMPLATE, write_context
from e2b import Sandbox
from harness import PATIENCE, until
from upstreams import internet

import ortet

WAIT = {"request_timeout": PATIENCE}
# The operator opens this port of the hub, whose address is in a closed range.
OPENED_PORT = 8081


class Receiver:
    """Checks signatures as E2B's documentation says. `got` has the events that it has accepted, and
    `refuse` gives another status than 200 for those that it should not.
    """

    def __init__(self):
        self.secret, self.got, self.tried, self.forged = secrets.token_hex(16), [], [], []
        self.refuse = lambda event: None

    def __call__(self, request):
        body = request.body()
        digest = hashlib.sha256(self.secret.encode() + body).digest()
        if request.headers["e2b-signature"] != base64.b64encode(digest).decode().rstrip("="):
            self.forged.append(body)
            return request.reply(status=401)
        event = json.loads(body)
        self.tried.append((event, request.headers))
        if not (status := self.refuse(event)):
            self.got.append(event)
        return request.reply(status=status or 200)

    def listen(self, world, scheme="https"):
        """Gives its URL."""
        self.host = f"{secrets.token_hex(4)}.example.test"
        self.site = world.site(self.host, handle=self)
        return f"{scheme}://{self.host}/hook?token=1"

    def register(self, world, **options):
        self.webhook = ortet.create_webhook("test", self.listen(world), self.secret, **options)
        return self

    def of(self, sandbox):
        """Each of the sandbox's events once, oldest first."""
        events = {it["id"]: it for it in list(self.got) if it["sandbox_id"] == sandbox.sandbox_id}
        return sorted(events.values(), key=lambda it: it["timestamp"].rstrip("Z"))

    def await_steps(self, sandbox, steps):
        until(f"it has got {steps}", lambda: len(self.of(sandbox)) >= len(steps))
        assert [it["type"].rpartition(".")[2] for it in self.of(sandbox)] == steps
        return self.of(sandbox)


def start(**options):
    return Sandbox.create(TEMPLATE, timeout=3600, **WAIT, **options)


def kill_server(node):
    node._server.kill()
    node._server.wait()


@contextmanager
def nodes_with_receivers(folder, **options):
    """`Nodes` with the public template `TEMPLATE`, and with their Internet as `world`."""
    with internet(folder) as world:
        settings = {"templates.build_base": False, "sandbox.memory_mb": 256}
        settings["network.open"] = [f"{world.hub.address}:{OPENED_PORT}"]
        with world.nodes_behind(settings=settings, **options) as nodes:
            nodes.world = world
            nodes.cli("build", "--name", TEMPLATE, write_context(folder / "context"))
            nodes.cli("template", "share", TEMPLATE, "--all")
            yield nodes
