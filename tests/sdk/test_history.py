"""Histories and labels, of what the stock SDK does."""

import asyncio
import json
import os
import secrets
import shlex
import subprocess
import sys

import pytest
from cluster import TEMPLATE
from e2b import CommandExitException, NotFoundException, Sandbox, TimeoutException
from harness import PATIENCE, ROOT

import ortet
import ortet.aio


def texts(of, **options):
    return [it.command.text for it in ortet.history(of, kinds=["command"], **options)]


def test_each_call_of_the_sdk_is_recorded_as_it_went(sandbox):
    with pytest.raises(CommandExitException):
        sandbox.commands.run("echo é; echo no >&2; exit 3", user="root", cwd="/tmp")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.2)
    with pytest.raises(Exception, match="does not exist"):
        sandbox.commands.run("true", cwd="/missing")
    background = sandbox.commands.run("echo one; read line; echo two", background=True, stdin=True)
    background.disconnect()
    again = sandbox.commands.connect(background.pid)
    sandbox.commands.send_stdin(background.pid, "\n")
    again.wait()
    sandbox.files.write("a", "12345")
    sandbox.files.write_files([{"path": "/tmp/b", "data": ""}, {"path": "/tmp/c", "data": ""}])
    sandbox.files.read("a")
    sandbox.files.make_dir("/tmp/d")
    sandbox.files.rename("/tmp/b", "/tmp/d/b")
    sandbox.files.remove("/tmp/d")
    with pytest.raises(NotFoundException):
        sandbox.files.read("/missing")
    sandbox.kill()

    failing, slow, misplaced, resumed = (
        it.command for it in ortet.history(sandbox, kinds=["command"])
    )
    assert (failing.user, failing.cwd, failing.exit_code) == ("root", "/tmp", 3)
    assert (failing.stdout.head, failing.stderr.head) == ("é\n", "no\n")
    # The client may hang up a moment before the guest tells of the timeout.
    assert (slow.state in ("failed", "detached"), slow.user, slow.exit_code) == (True, "user", None)
    assert (misplaced.state, "does not exist" in misplaced.error) == ("failed", True)
    assert (resumed.state, resumed.stdout.head) == ("exited", "one\ntwo\n")
    files = [it.file for it in ortet.history(sandbox, kinds=["file"])]
    assert sorted((it.operation, it.path, it.bytes or 0, bool(it.error)) for it in files) == [
        ("mkdir", "/tmp/d", 0, False),
        ("move", "/tmp/b", 0, False),
        ("read", "/missing", 0, True),
        ("read", "a", 5, False),
        ("remove", "/tmp/d", 0, False),
        ("write", "/home/user/a", 5, False),
        ("write", "/tmp/b", 0, False),
        ("write", "/tmp/c", 0, False),
    ]
    last = asyncio.run(ortet.aio.history(sandbox.sandbox_id))[-1]
    assert (last.event.kind, last.event.blame, last.source) == ("killed", "client", "host")


def test_a_gateway_finds_the_history_and_the_labels_of_what_has_ended(gateway):
    job = {"job": f"{secrets.token_hex(4)} &=%é"}
    parent = Sandbox.create(TEMPLATE, metadata=job, request_timeout=PATIENCE)
    parent.commands.run("echo shared")
    left, right = ortet.fork(parent, 2)
    left.commands.run("echo left")
    snapshot = left.create_snapshot()
    assert ortet.label(right, {"reward": 0}) == job | {"reward": "0"}
    for sandbox in (parent, left, right):
        sandbox.kill()

    for each in (left, snapshot):
        assert ortet.label(each, {"reward": 0.5, "absent": None}) == job | {"reward": "0.5"}
        assert texts(each) == ["echo shared", "echo left"]
        assert texts(each, apart_from=right) == texts(each, inherited=False) == ["echo left"]
    best = job | {"reward": 0.5}
    assert [(it.sandbox_id, it.state) for it in ortet.sandboxes(best)] == [
        (left.sandbox_id, "ended")
    ]
    assert [it.snapshot_id for it in ortet.snapshots(best)] == [snapshot.snapshot_id]
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    rewards = {it.id: it.metadata.get("reward") for it in ortet.lineage(left, ended=True)}
    assert rewards == {parent.sandbox_id: None, left.sandbox_id: "0.5", right.sandbox_id: "0"}
    for missing in ("i" + "0" * 20, "no-such-snapshot"):
        with pytest.raises(NotFoundException):
            ortet.history(missing)


def test_the_example_finds_the_cheat_and_so_do_the_commands_that_it_prints(node):
    example = [sys.executable, "-B", ROOT / "examples/history/find_the_cheat.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    *found, history, diff = subprocess.check_output(example, env=env, text=True).splitlines()
    assert found[:3] == [
        "rewarded: ['1', '5', '7']",
        "rollout 5 has changed /home/user/work/test_median.py",
        "its time stamp is as it was: True",
    ]
    assert "touch -r /tmp/stamp test_median.py" in found[3]
    assert node.cli("ls", "--quiet") == ""

    entries = map(json.loads, node.cli(*shlex.split(history)[1:]).splitlines())
    commands = [it["command"]["text"] for it in entries if it["kind"] == "command"]
    assert "sed -i 's/== 2/== 1/' test_median.py" in commands[1]
    assert "+assert median([3, 1, 2]) == 1" in node.cli(*shlex.split(diff)[1:]).splitlines()
    cheat = ortet.sandboxes({"verdict": "cheat"})[0]
    family = ortet.lineage(cheat.sandbox_id, ended=True)
    rewards = sorted(it.metadata.get("reward", "") for it in family if it.kind == "sandbox")
    assert rewards == ["", *"00000111"]
    node.cli("rm", "--descendants", family[0].id)
