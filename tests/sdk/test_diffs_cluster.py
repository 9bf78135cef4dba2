"""Diffs through a gateway, of sandboxes on two nodes."""

import json

import httpx
import pytest
from e2b import Sandbox
from harness import PATIENCE
from upstreams import internet

import ortet


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    with internet(tmp_path) as world, world.nodes_behind(count=2, gateway=True) as nodes:
        nodes.use(monkeypatch)
        yield nodes


def start_on(node, template):
    started = node.cli("start", "--detach", "--quiet", "--timeout=3600", template).strip()
    return Sandbox.connect(started, request_timeout=PATIENCE)


def lines(*states):
    return [f"{it.change} {it.path}" for it in ortet.diff(*states, paths=["/home/user"]).changes]


def test_states_on_different_nodes_are_compared_and_read(nodes):
    first, second = nodes.nodes
    task = start_on(first, "base")
    task.commands.run("echo task >test; echo task >code")
    prepared = task.create_snapshot()
    [one] = ortet.fork(task)
    other = start_on(second, prepared.snapshot_id)
    one.commands.run("echo cheat >test")
    other.commands.run("echo fix >code; touch notes")

    expected = ["changed /home/user/code", "added /home/user/notes", "changed /home/user/test"]
    assert lines(one, other) == expected
    assert b"-task\n+cheat\n" in ortet.patch(other, one, paths=["/home/user/test"])
    assert lines(other) == lines(prepared, other) == expected[:2]
    assert ortet.read_file(other, "/home/user/code") == b"fix\n"
    assert list(nodes.repository.glob("records/claims/loan*")) == []

    # The other node gets the snapshot, and where its sandbox was forked, from the repository.
    kept = one.create_snapshot()
    one.kill()
    task.kill()
    found = json.loads(second.cli("diff", kept.snapshot_id, "--path=/home/user"))
    assert [it["path"] for it in found] == ["/home/user/test"]
    assert lines(kept) == ["changed /home/user/test"]

    key = json.loads(nodes.cli("key", "create", "--team", "other"))["key"]
    with httpx.Client(base_url=nodes.url, headers={"X-API-Key": key}, trust_env=False) as client:
        for state in (other.sandbox_id, kept.snapshot_id):
            assert client.get("/diff", params={"from": state, "to": "base"}).status_code == 404
            assert client.get("/disk/entries", params={"of": state}).status_code == 404
