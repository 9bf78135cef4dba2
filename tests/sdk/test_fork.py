"""Fork, pause and snapshot, through the stock SDK."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxState
from harness import PATIENCE, until

pytestmark = pytest.mark.vm

# Keeps a count in RAM only, and adds one for each question.
COUNTER = """
import json, os
random = os.open("/dev/urandom", os.O_RDONLY)
for count in range(1, 1000):
    open("/tmp/ask").read()
    with open("/tmp/answer", "w") as answer:
        json.dump({"pid": os.getpid(), "count": count, "random": os.read(random, 16).hex()}, answer)
"""

# Notes the time without a break, so that it is the first thing to run after a restore.
WATCHER = """
import os, time
log = os.open("/dev/shm/times", os.O_WRONLY | os.O_CREAT)
while True:
    os.write(log, f"{time.time()} {time.monotonic()}\\n".encode())
    time.sleep(0.002)
"""


def run(sandbox, command):
    return sandbox.commands.run(command, timeout=PATIENCE).stdout


def start_python(sandbox, program):
    sandbox.files.write("program.py", program)
    handle = sandbox.commands.run("exec python3 ~/program.py", background=True, timeout=0)
    handle.disconnect()
    return handle.pid


def start_counter(sandbox):
    run(sandbox, "mkfifo /tmp/ask /tmp/answer")
    pid = start_python(sandbox, COUNTER)
    assert ask(sandbox)["count"] == 1
    return pid


def ask(sandbox):
    return json.loads(run(sandbox, "echo >/tmp/ask; cat /tmp/answer"))


def fork(sandbox, count):
    children = sandbox.fork(count=count, timeout=3600)
    assert [type(child) for child in children] == [Sandbox] * count, children
    return children


def each(action, sandboxes):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(action, sandboxes))


def test_sixteen_children_have_the_parents_process_and_file_and_then_go_their_own_ways(sandbox):
    pid = start_counter(sandbox)
    run(sandbox, "echo unsynced >~/file")

    family = [*fork(sandbox, 16), sandbox]

    answers = each(ask, family)
    assert {(answer["pid"], answer["count"]) for answer in answers} == {(pid, 2)}
    fresh = each(lambda member: run(member, "od -An -N16 -tx8 /dev/urandom"), family)
    assert len({answer["random"] for answer in answers}) == len(set(fresh)) == 17
    each(lambda member: run(member, "echo $E2B_SANDBOX_ID >>~/file"), family)
    for member in family:
        assert member.files.read("file") == f"unsynced\n{member.sandbox_id}\n"


def test_a_paused_child_has_no_machine_and_counts_on_when_resumed(node, sandbox):
    pid = start_counter(sandbox)
    parents_machine = node.machines()
    [child] = fork(sandbox, 1)
    assert ask(child)["count"] == 2
    assert len(node.machines()) == 2

    assert child.pause()
    assert child.get_info().state == SandboxState.PAUSED
    assert node.machines() == parents_machine

    answer = ask(Sandbox.connect(child.sandbox_id, request_timeout=PATIENCE))
    assert (answer["pid"], answer["count"]) == (pid, 3)


def test_a_snapshot_starts_sandboxes_after_its_source_is_killed_and_the_node_restarted(
    node, sandbox
):
    pid = start_counter(sandbox)
    snapshot = sandbox.create_snapshot(name="counting")
    assert sandbox.kill()
    node.stop(signal.SIGINT)
    node.serve()

    for name in [snapshot.snapshot_id, "counting"]:
        answer = ask(Sandbox.create(name, request_timeout=PATIENCE))
        assert (answer["pid"], answer["count"]) == (pid, 2)
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_no_process_in_a_child_ever_sees_a_stale_clock(sandbox):
    start_python(sandbox, WATCHER)
    until("the watcher runs", lambda: sandbox.files.exists("/dev/shm/times"))
    sandbox.pause()
    # A clock that went on from the pause would now be far outside the margin.
    time.sleep(3)

    before = time.time()
    children = fork(sandbox, 4)
    each(lambda child: run(child, "sleep 0.2"), children)
    logs = [child.files.read("/dev/shm/times").splitlines()[:-1] for child in children]
    after = time.time()

    # What all children noted, to the microsecond, was read before the pause.
    clocks = [{float(line.split()[0]) for line in log} for log in logs]
    inherited = set.intersection(*clocks)
    for log, readings in zip(logs, clocks, strict=True):
        assert before - 0.5 <= min(readings - inherited)
        assert max(readings) <= after + 0.5
        monotonic = [float(line.split()[1]) for line in log]
        assert monotonic == sorted(monotonic)
