"""Webhooks through a gateway with two nodes, and under their faults."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import manual
import pytest
import test_webhook_settings
import test_webhooks
from harness import PATIENCE, ROOT, until
from receivers import WAIT, Receiver, nodes_with_receivers, start
from test_webhooks import settled

import ortet

nodes = test_webhooks.nodes
for module in (test_webhooks, test_webhook_settings):
    globals().update(it for it in vars(module).items() if it[0].startswith("test_"))


@pytest.fixture(scope="module")
def running_nodes(tmp_path_factory):
    with nodes_with_receivers(tmp_path_factory.mktemp("webhooks"), count=2, gateway=True) as nodes:
        yield nodes


def home_of(nodes, sandbox):
    [home] = [it for it in nodes.nodes if f'sandbox="{sandbox.sandbox_id}"' in it.log()]
    return home


def test_a_sandbox_that_moves_is_paused_and_resumed_and_never_killed(nodes):
    receiver, sandbox = Receiver().register(nodes.world), start()
    home = home_of(nodes, sandbox)
    home.cli("drain")
    try:
        # The node could be switched off now.
        assert {"create", "pause"} <= {it["event_label"] for it in receiver.of(sandbox)}
    finally:
        home.cli("drain", "--undo")
    sandbox.kill()
    events = receiver.await_steps(sandbox, ["created", "paused", "resumed", "killed"])
    assert settled(receiver.webhook, 4).delivered == 4
    run = nodes.api.get(f"/unstable/sandboxes/{sandbox.sandbox_id}/record").json()
    assert run["startedAt"] == events[3]["event_data"]["execution"]["started_at"]


def test_a_burst_on_both_nodes_arrives_whole_and_is_listed_in_one_order(nodes):
    receiver, sandboxes = Receiver().register(nodes.world), [start()]
    while len({home_of(nodes, it) for it in sandboxes}) < 2:
        sandboxes.append(start())

    def update(number):
        path = f"/sandboxes/{sandboxes[-(number % 2)].sandbox_id}/timeout"
        nodes.api.post(path, json={"timeout": 1000 + number}).raise_for_status()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(update, range(300)))
    count = 300 + len(sandboxes)
    assert settled(receiver.webhook, count).delivered == count
    for ascending in (True, False):
        queries = ({"orderAsc": ascending, "offset": at, "limit": 70} for at in range(0, 400, 70))
        listed = [it for q in queries for it in nodes.api.get("/events/sandboxes", params=q).json()]
        assert sorted(it["id"] for it in listed) == sorted(it["id"] for it in receiver.got)
        for sandbox in sandboxes:
            own = [it["id"] for it in listed if it["sandboxId"] == sandbox.sandbox_id]
            assert own == [it["id"] for it in receiver.of(sandbox)][:: 1 if ascending else -1]
    ids = ",".join(it.sandbox_id for it in sandboxes)
    samples = nodes.api.get("/sandboxes/metrics", params={"sandbox_ids": ids}).json()
    assert len(samples["sandboxes"]) == len(sandboxes)


def test_the_platforms_failure_comes_with_its_blame(nodes):
    receiver = Receiver().register(nodes.world)
    before = {pid for node in nodes.nodes for pid in node.machines()}
    sandbox = start()
    [machine] = home_of(nodes, sandbox).machines() - before
    os.kill(machine, signal.SIGKILL)
    until("it has got all", lambda: len(receiver.of(sandbox)) == 4)
    assert sorted((it["event_label"], it["kind"], it["blame"]) for it in receiver.of(sandbox)) == [
        ("create", "created", "client"),
        ("pause", "paused", "platform"),
        ("platform_failure", "paused", "platform"),
        ("platform_failure", "vmm_exit", "platform"),
    ]
    sandbox.kill()
    until("it has got the end", lambda: len(receiver.of(sandbox)) == 5)
    # Its run was told of at the pause.
    assert "execution" not in receiver.of(sandbox)[-1]["event_data"]


def test_a_deadline_is_the_reason_and_deliveries_go_on_without_the_repository(nodes):
    receiver, sandbox = Receiver().register(nodes.world), start(lifecycle={"on_timeout": "kill"})
    receiver.await_steps(sandbox, ["created"])
    away = nodes.repository.rename(nodes.repository.with_name("away"))
    try:
        sandbox.set_timeout(1, **WAIT)
        *_, killed = receiver.await_steps(sandbox, ["created", "updated", "killed"])
        assert killed["event_data"]["kill_reason"] == "timeout"
    finally:
        away.rename(nodes.repository)
    until("the repository is back", lambda: nodes.api.get("/events/webhooks").is_success)


def test_the_manuals_example_runs(nodes, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    block = next(it for it in manual.blocks(ROOT / "docs/webhooks.md") if it.language == "python")
    code = block.code.replace("Sandbox.create(", "Sandbox.create('busybox', ")
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE)
    assert printed.splitlines() == list(manual.promised_output([block])) != []
    assert ortet.webhooks() == []
