"""Webhooks on one node. test_webhooks_cluster.py runs these through a gateway too."""

import json
import secrets
import threading
import uuid
from contextlib import ExitStack

import pytest
from e2b import SandboxException
from harness import PATIENCE, until
from receivers import OPENED_PORT, WAIT, Receiver, kill_server, nodes_with_receivers, start
from trainer import api, new_key
from upstreams import Site, WebServer, inside, serving

import ortet
import ortet.aio

CREATED, KILLED = "sandbox.lifecycle.created", "sandbox.lifecycle.killed"


@pytest.fixture(scope="module")
def running_nodes(tmp_path_factory):
    with nodes_with_receivers(tmp_path_factory.mktemp("webhooks")) as nodes:
        yield nodes


@pytest.fixture
def nodes(running_nodes, monkeypatch):
    """With the key of a new team in the environment, and in the client `nodes.api`."""
    running_nodes.use(monkeypatch)
    key = new_key(running_nodes, secrets.token_hex(4))["key"]
    for variable in ("E2B_API_KEY", "ORTET_API_KEY"):
        monkeypatch.setenv(variable, key)
    running_nodes.api = api(running_nodes, key)
    yield running_nodes
    for webhook in ortet.webhooks():
        ortet.delete_webhook(webhook)
    for sandbox in running_nodes.api.get("/v2/sandboxes").json():
        running_nodes.api.delete(f"/sandboxes/{sandbox['sandboxID']}")


def settled(webhook, delivered):
    def status():
        now = ortet.webhook_status(webhook)
        return now.pending == 0 and now.delivered >= delivered and now

    return until("nothing is pending", status)


def test_a_receiver_gets_each_step_of_a_life_signed_and_in_e2bs_form(nodes):
    before = start()
    everything = Receiver().register(nodes.world)
    ends = Receiver().register(nodes.world, events=[KILLED])
    strangers = start(api_key=nodes.key)
    sandbox = start(metadata={"job": "é<7>"}, envs={"TOKEN": "not for receivers"})
    sandbox.set_timeout(1000)
    policy = {"allowOut": ["a.test", "203.0.113.0/28"], "denyOut": ["0.0.0.0/0"]}
    nodes.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=policy).raise_for_status()
    sandbox.create_snapshot(**WAIT)
    [child] = ortet.fork(sandbox, timeout=1000)
    sandbox.pause(**WAIT)
    sandbox.connect(**WAIT)
    sandbox.kill()
    strangers.kill()

    steps = ["created", "updated", "updated", "checkpointed", "paused", "resumed", "killed"]
    created, timeout, network, _, paused, resumed, killed = events = everything.await_steps(
        sandbox, steps
    )
    assert all(it["event_data"]["sandbox_metadata"] == {"job": "é<7>"} for it in events)
    assert {(it["version"], it["blame"]) for it in events} == {("v2", "client")}
    assert "not for receivers" not in json.dumps(events)
    assert timeout["event_data"]["set_timeout"] > timeout["timestamp"]
    assert network["event_data"]["network_egress"]["allowed_domains"] == ["a.test"]
    assert killed["event_data"]["kill_reason"] == "request"
    for ending in (paused, killed):
        run = ending["event_data"]["execution"]
        assert (run["vcpu_count"], run["memory_mb"], run["execution_time"] > 0) == (1, 256, True)
    runs = [uuid.UUID(it["sandbox_execution_id"]) for it in (created, paused, resumed, killed)]
    assert runs[0] == runs[1] != runs[2] == runs[3]
    template = nodes.api.get(f"/templates/{created['sandbox_template_id']}").json()
    assert created["sandbox_build_id"] == template["buildID"]
    [born] = everything.await_steps(child, ["created"])
    assert born["event_data"]["parent_sandbox_id"] == sandbox.sandbox_id
    assert ends.await_steps(sandbox, ["killed"]) == [killed]

    status = settled(everything.webhook, 8)
    assert (status.delivered, status.dropped, status.last_failure) == (8, 0, None)
    assert everything.of(before) == everything.of(strangers) == everything.forged == []
    headers = [headers for _, headers in everything.tried]
    named = {(it["e2b-webhook-id"], it["e2b-signature-version"]) for it in headers}
    assert named == {(everything.webhook.id, "v1")}
    listed = nodes.api.get(f"/events/sandboxes/{sandbox.sandbox_id}?orderAsc=true").json()
    assert [(it["id"], it["eventData"]) for it in listed] == [
        (it["id"], it["event_data"]) for it in events
    ]


def test_every_event_arrives_through_the_receivers_outage_and_a_kill_of_the_server(nodes):
    receiver = Receiver().register(nodes.world)
    receiver.refuse = lambda _: 503
    first = start()
    until("the receiver has refused", lambda: receiver.tried)
    receiver.site.stop()
    first.pause(**WAIT)
    second = start()
    second.set_timeout(1000)
    for node in nodes.nodes:
        kill_server(node)
        node.serve()
    until("it is back", lambda: nodes.api.delete(f"/sandboxes/{second.sandbox_id}").is_success)
    status = until("it says why", lambda: (it := ortet.webhook_status("test")).last_failure and it)
    assert (status.delivered, status.dropped, status.pending) == (0, 0, 5)

    # The server also dies while the receiver has an event, and has not answered yet.
    arrived, dead = threading.Event(), threading.Event()
    receiver.refuse = lambda _: None if dead.is_set() else (arrived.set(), dead.wait(), 500)[2]
    nodes.world.site(receiver.host, handle=receiver)
    assert arrived.wait(PATIENCE)
    for node in nodes.nodes:
        kill_server(node)
    dead.set()
    for node in nodes.nodes:
        node.serve()
    receiver.await_steps(first, ["created", "paused"])
    receiver.await_steps(second, ["created", "updated", "killed"])
    assert settled(receiver.webhook, 5).dropped == 0
    assert receiver.forged == []
    attempts = [headers["e2b-delivery-id"] for _, headers in receiver.tried]
    assert len(set(attempts)) == len(attempts) > 5
    assert {event["id"] for event, _ in receiver.tried} == {it["id"] for it in receiver.got}


def test_a_webhook_reaches_no_closed_range_by_address_name_or_redirect(nodes):
    world, hidden, opened, sandbox = nodes.world, Receiver(), Receiver(), start()
    hub, closed_port = world.hub.address, OPENED_PORT + 1
    with ExitStack() as stack:
        sites = [Site(hub, hidden, None), Site("127.0.0.1", hidden, None)]
        world.serve(lambda: WebServer(sites[0], closed_port, None), stack)
        world.serve(lambda: WebServer(Site(hub, opened, None), OPENED_PORT, None), stack)
        for node in nodes.nodes:
            on_loopback = inside(node.host, lambda: WebServer(sites[1], closed_port, None))
            stack.enter_context(serving(on_loopback))
        world.dns.addresses |= {"inside.test": hub, "loop.test": "127.0.0.1"}
        for host in (hub, "inside.test", "127.0.0.1", "0x7f.1", "localhost", "loop.test"):
            with pytest.raises(SandboxException, match=r"400.*closed range"):
                ortet.create_webhook("closed", f"http://{host}:{closed_port}", "s")

        world.address_for("turncoat.test")
        ortet.create_webhook("turncoat", f"http://turncoat.test:{closed_port}", "s")
        world.dns.addresses["turncoat.test"] = hub
        elsewhere = {"Location": f"http://{hub}:{closed_port}/"}
        world.site("moved.test", handle=lambda it: (it.body(), it.reply(b"", 307, elsewhere)))
        ortet.create_webhook("moved", "https://moved.test", "s")
        world.dns.addresses["impostor.test"] = world.dns.addresses["moved.test"]
        ortet.create_webhook("impostor", "https://impostor.test", "s")
        with pytest.raises(SandboxException, match="closed range"):
            ortet.update_webhook("moved", url=elsewhere["Location"])
        ortet.create_webhook("opened", f"http://inside.test:{OPENED_PORT}", opened.secret)

        sandbox.kill()
        opened.await_steps(sandbox, ["killed"])
        for name, why in [("turncoat", "closed"), ("moved", "307"), ("impostor", "certificate")]:
            assert why in until("it fails", lambda it=name: ortet.webhook_status(it).last_failure)
        assert [site.seen for site in sites] == [[], []]
