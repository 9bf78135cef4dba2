"""Managing webhooks on one node. test_webhooks_cluster.py runs these through a gateway too."""

import asyncio
import json
import os
import secrets
import subprocess
import threading

import pytest
import test_webhooks
from e2b import NotFoundException
from harness import BINARY, PATIENCE, until
from receivers import Receiver, start
from test_webhooks import CREATED, KILLED, settled
from trainer import api

import ortet
import ortet.aio

nodes, running_nodes = test_webhooks.nodes, test_webhooks.running_nodes


def test_neither_a_silent_receiver_nor_one_refused_event_holds_up_others(nodes):
    silent, picky, over = Receiver().register(nodes.world), Receiver(), threading.Event()
    silent.refuse = lambda _: over.wait(PATIENCE) and None
    picky.refuse = lambda event: 400 if event["type"] == CREATED else None
    picky.register(nodes.world)
    try:
        sandbox = start()
        until("the silent one has an event", lambda: silent.tried)
        sandbox.kill()
        picky.await_steps(sandbox, ["killed"])
        assert silent.got == []
    finally:
        over.set()
    silent.await_steps(sandbox, ["created", "killed"])
    assert "400" in until("it says why", lambda: ortet.webhook_status(picky.webhook).last_failure)

    # What is pending follows a new URL and a new secret.
    mended = Receiver()
    ortet.update_webhook(picky.webhook, url=mended.listen(nodes.world), secret=mended.secret)
    mended.await_steps(sandbox, ["created"])


def test_webhooks_are_their_teams_and_their_secrets_are_stored_only_encrypted(nodes):
    secret, url = secrets.token_hex(16), "https://later.test/hook"
    body = {"name": "a", "url": url, "events": [KILLED], "signatureSecret": secret}
    made = nodes.api.post("/events/webhooks", json=body | {"enabled": False})
    assert made.status_code == 201
    assert made.json().keys() == {"id", "teamId", "name", "createdAt", "enabled", "url", "events"}
    path = f"/events/webhooks/{made.json()['id']}"
    assert nodes.api.get("/events/webhooks").json() == [nodes.api.get(path).json()] == [made.json()]
    change = {"name": "b", "enabled": True}
    assert nodes.api.patch(path, json=change).json() == made.json() | change

    stranger = api(nodes)
    refused = [stranger.get(path), stranger.get(f"{path}/status"), stranger.delete(path)]
    assert {it.status_code for it in [*refused, stranger.patch(path, json=change)]} == {404}
    assert stranger.get("/events/webhooks").json() == []
    files = [*nodes.folder.glob("*/data/node.db*"), *nodes.repository.glob("records/secrets/*")]
    stored = b"".join(it.read_bytes() for it in files if it.is_file())
    assert url.encode() in stored
    assert secret.encode() not in stored + nodes.log().encode()

    for wrong, words in [
        ({"events": ["killed"]}, KILLED),
        ({"events": []}, "events is empty"),
        ({"url": "ftp://later.test"}, "https://"),
        ({"url": url + "x" * 2048}, "2048"),
        ({"url": "http://nobody.ortet.internal"}, "no service"),
        ({"name": "n" * 129}, "128 bytes"),
        ({"signatureSecret": ""}, "1 to 1024"),
    ]:
        for reply in (
            nodes.api.post("/events/webhooks", json=body | wrong),
            nodes.api.patch(path, json=wrong),
        ):
            assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
    statuses = [nodes.api.post("/events/webhooks", json=body).status_code for _ in range(16)]
    assert statuses == [201] * 15 + [409]
    assert nodes.api.delete("/events/webhooks/a").status_code == 409
    assert [nodes.api.delete(path).status_code for _ in range(2)] == [200, 404]


def test_the_command_line_and_aio_manage_a_webhook_which_gets_nothing_while_disabled(nodes):
    def webhook(*args, text=""):
        command = [BINARY, "webhook", *args]
        return subprocess.check_output(command, input=text, env=os.environ, text=True)

    receiver, sandbox = Receiver(), start()
    url = receiver.listen(nodes.world, "http")
    made = json.loads(webhook("create", "mine", url, "--event", KILLED, text=receiver.secret))
    assert json.loads(webhook("ls")) == [made]
    webhook("update", "mine", "--enabled", "false", "--event", KILLED, "--event", CREATED)
    unseen = start()
    assert asyncio.run(ortet.aio.update_webhook("mine", enabled=True)).events == [KILLED, CREATED]
    sandbox.kill()
    receiver.await_steps(sandbox, ["killed"])
    settled("mine", 1)
    assert (json.loads(webhook("status", "mine"))["delivered"], receiver.of(unseen)) == (1, [])
    webhook("rm", "mine")
    with pytest.raises(NotFoundException):
        asyncio.run(ortet.aio.webhook_status(made["id"]))
