"""Three nodes behind two gateways, as one endpoint and under faults."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from cluster import MISSING, TEMPLATE, Cluster, write_context
from e2b import Sandbox, SandboxException
from harness import BINARY, PATIENCE, RUNTIME, fetch_criu, until

import ortet
import ortet.aio

pytestmark = pytest.mark.skipif(MISSING, reason=f"THE CLUSTER WAS NOT TESTED: it needs {MISSING}")

SETTINGS = {
    "templates.build_base": False,
    "sandbox.memory_mb": 256,
    "sandbox.pool_size": 1,
    "sandbox.admission_wait_seconds": 0,
    "quotas.teams.blue.sandboxes": 2,
    "scheduler.strategy": "round_robin",
    "scheduler.node_timeout_seconds": 5,
    "scheduler.lost_after_seconds": 15,
    "peers.enabled": True,
    "peers.timeout_ms": 8000,
}
# The count is only in the memory of a process.
COUNTER = "n=0; while :; do n=$((n+1)); echo $n >/tmp/n; mv /tmp/n /tmp/count; sleep 0.2; done"
UPGRADE = r"printf 'HTTP/1.1 101 x\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n'; exec cat"


@pytest.fixture(scope="module")
def running_cluster():
    with (
        tempfile.TemporaryDirectory(prefix="ortet-cluster-") as folder,
        Cluster(folder, SETTINGS) as cluster,
    ):
        cluster.cli("build", "--name", TEMPLATE, write_context(cluster.folder / "context"))
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    seen = len(running_cluster.log())
    yield running_cluster
    # pytest shows this only if the test failed.
    print(running_cluster.log()[seen:])
    if ids := running_cluster.cli("ls", "--quiet").split():
        running_cluster.cli("rm", *ids)


class Api:
    """The API of a gateway or a node."""

    def __init__(self, url, key):
        self.url, self.key = url, key
        self._http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)

    def send(self, method, path, body=None, headers=None):
        headers = {"X-API-Key": self.key} | (headers or {})
        return self._http.request(method, path, json=body, headers=headers)

    def __call__(self, *request, **options):
        reply = self.send(*request, **options)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def create(self, template=TEMPLATE, **options):
        body = {"templateID": template, "timeout": 3600}
        return self("POST", "/v2/sandboxes", body, **options)["sandboxID"]

    def get(self, sandbox):
        return self("GET", f"/sandboxes/{sandbox}")

    def connect(self, sandbox):
        """Resumes it if need be, and gives the SDK's handle."""
        where = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        return Sandbox.connect(sandbox, timeout=3600, request_timeout=PATIENCE, **where)

    def events(self, sandbox):
        events = self("GET", f"/sandboxes/{sandbox}/events")
        return [f"{event['kind']} {event['blame']}" for event in events]

    def publish(self, sandbox):
        self("POST", f"/sandboxes/{sandbox}/pause")
        until("the pause is published", lambda: self.get(sandbox)["published"])


def gateways(cluster, key=None):
    return [Api(gateway.url, key or cluster.key) for gateway in cluster.gateways]


def on(node):
    return Api(node.url, node.key)


def sh(sandbox, script):
    return sandbox.commands.run(script, timeout=0, request_timeout=PATIENCE).stdout.strip()


def commands(api, sandbox, more=""):
    history = api("GET", f"/sandboxes/{sandbox}/history?kind=command{more}")
    return [entry["command"]["text"] for entry in history]


def start_counting(api, node):
    sandbox = api.connect(on(node).create())
    sandbox.commands.run(COUNTER, background=True, timeout=0).disconnect()
    assert_counts(sandbox)
    return sandbox


def assert_counts(sandbox):
    first = int(sh(sandbox, "until cat /tmp/count; do sleep 0.1; done"))
    until("it counts on", lambda: int(sh(sandbox, "cat /tmp/count")) > first)


def restart(cluster, node, config):
    node.stop(signal.SIGTERM)
    (node.folder / "config.toml").write_text(config)
    node.serve()
    cluster.await_heartbeats()


def bytes_read(node):
    text = on(node).send("GET", "/metrics").text
    counter = r"^ortet_{}_read_bytes_total (\d+)"
    return [int(re.search(counter.format(it), text, re.M)[1]) for it in ("peer", "repository")]


def test_the_second_and_third_node_read_a_cold_template_from_their_peers(cluster):
    api, _ = gateways(cluster)
    builder = [node for node in cluster.nodes if "a build began" in node.log()]
    for node in [node for node in cluster.nodes if [node] != builder]:
        cluster.await_heartbeats()
        before = bytes_read(node)
        sh(api.connect(on(node).create()), "cat /bin/busybox >/dev/null")
        peers, repository = (now - then for now, then in zip(bytes_read(node), before, strict=True))
        print(f"{peers} bytes from peers, {repository} from the repository")
        assert peers > 1 << 20
        assert peers >= 0.8 * (peers + repository)


@pytest.mark.skipif(RUNTIME != "vm", reason="a container's memory is never exported")
def test_snapshots_are_exported_imported_and_shared_through_a_gateway(
    cluster, monkeypatch, tmp_path
):
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    api, _ = gateways(cluster)
    sandbox, file = start_counting(api, cluster.nodes[0]), tmp_path / "export"
    snapshot = sandbox.create_snapshot(request_timeout=PATIENCE)
    with pytest.raises(SandboxException, match="Set memory"):
        ortet.export_snapshot(snapshot, file)
    assert list(tmp_path.iterdir()) == []
    ortet.export_snapshot(snapshot, file, memory=True)
    imported = asyncio.run(ortet.aio.import_snapshot(file, name="moved"))
    assert_counts(api.connect(api.create(imported)))
    ortet.export_image(imported, tmp_path / "image", "app:v1")
    subprocess.run(["skopeo", "inspect", f"oci-archive:{tmp_path}/image:v1"], check=True)

    key = api("POST", "/keys", {"team": "green"})["key"]
    green = gateways(cluster, key)[1]
    assert green.send("POST", "/v2/sandboxes", {"templateID": imported}).status_code == 404
    ortet.share("moved", ["green"], with_memory=True)
    green("DELETE", f"/sandboxes/{green.create(imported)}")

    sandbox.files.write("/tmp/note", "unsynced")
    sandbox.pause(request_timeout=PATIENCE)
    cluster.cli("download", sandbox.sandbox_id, "/tmp/note", tmp_path)
    assert (tmp_path / "note").read_text() == "unsynced"
    assert api.get(sandbox.sandbox_id)["state"] == "paused"
    cluster.cli("snapshot", "rm", "moved", snapshot.snapshot_id)


def test_lists_traffic_and_snapshots_are_the_same_through_either_gateway(cluster):
    first, second = gateways(cluster)
    ids = [on(node).create() for node in cluster.nodes]
    listed, token = [], ""
    for api in (first, second):
        page = api.send("GET", f"/v2/sandboxes?limit=2&order=asc&nextToken={token}")
        listed += [(it["sandboxID"], it["clientID"]) for it in page.json()]
        token = page.headers.get("x-next-token")
    assert token is None
    assert listed == [(it, node.id) for it, node in zip(ids, cluster.nodes, strict=True)]

    sandbox, content = first.connect(ids[1]), os.urandom(5 << 20)
    sandbox.files.write("/tmp/file", content, request_timeout=PATIENCE)
    signed = sandbox.download_url("/tmp/file").replace(first.url, second.url)
    assert httpx.get(signed, trust_env=False, timeout=PATIENCE).content == content
    forged = signed.replace("%2Ffile", "%2Fother")
    assert httpx.get(forged, trust_env=False, timeout=PATIENCE).status_code == 401

    sandbox.files.write(
        "/tmp/echo", f"while read -r line && [ ${{#line}} -gt 1 ]; do :; done; {UPGRADE}"
    )
    sandbox.commands.run("nc -ll -p 81 -e sh /tmp/echo", background=True, timeout=0).disconnect()
    sh(sandbox, "until netstat -ltn | grep -q :81; do sleep 0.1; done")
    with socket.create_connection(("127.0.0.1", httpx.URL(second.url).port), PATIENCE) as stream:
        head = f"Host: {sandbox.get_host(81)}\r\nConnection: upgrade\r\nUpgrade: echo"
        stream.sendall(f"GET / HTTP/1.1\r\n{head}\r\n\r\n".encode())
        replies = stream.makefile("rb")
        assert b"".join(iter(replies.readline, b"\r\n")).startswith(b"HTTP/1.1 101")
        stream.sendall(b"both ways\n")
        assert replies.readline() == b"both ways\n"

    # A name that moves must move for every node at once.
    for word in ("old", "new"):
        sh(sandbox, f"rm -f /tmp/file; echo {word} >/tmp/word")
        snapshot = first("POST", f"/sandboxes/{ids[1]}/snapshots", {"name": "moving"})
        child = on(cluster.nodes[2]).create("moving")
        assert sh(second.connect(child), "cat /tmp/word") == word
    family = {it["id"]: it for it in second("GET", f"/sandboxes/{child}/lineage")}
    assert family[child]["parent"] == snapshot["snapshotID"]
    assert family[family[snapshot["snapshotID"]]["parent"]]["state"] == "running"
    second("DELETE", "/templates/moving")
    for api in (first, on(cluster.nodes[2])):
        assert api.send("POST", "/sandboxes", {"templateID": "moving"}).status_code == 404


def test_a_build_waits_for_its_parents_build_on_another_node(cluster):
    api, _ = gateways(cluster)

    def ask(name):
        build = api("POST", "/v3/templates", {"name": name})
        return f"/templates/{build['templateID']}/builds/{build['buildID']}"

    def home(build):
        return [it for it in cluster.nodes if on(it).send("GET", f"{build}/status").is_success]

    def start_child_of(name, parent):
        builds = (ask(f"{name}-child{n}") for n in range(10))
        child = next(build for build in builds if home(build) != home(parent))
        api("POST", f"/v2{child}", {"fromTemplate": name})
        until("it looks for its parent", lambda: api("GET", f"{child}/status")["logEntries"])
        return child

    def end_of(build):
        until("it ends", lambda: api("GET", f"{build}/status")["status"] != "building")
        return api("GET", f"{build}/status")

    parents = {name: ask(name) for name in ("good", "bad")}
    children = {name: start_child_of(name, parent) for name, parent in parents.items()}
    api("POST", f"/v2{parents['good']}", {"fromTemplate": TEMPLATE})
    api("POST", f"/v2{parents['bad']}", {"fromTemplate": "missing"})
    assert end_of(children["good"])["status"] == "ready"
    assert '"bad" failed to build' in end_of(children["bad"])["reason"]["message"]


def test_keys_teams_quotas_and_repeats_hold_across_the_cluster(cluster):
    admin, _ = gateways(cluster)
    admin("PATCH", f"/v2/templates/{TEMPLATE}", {"public": True})
    key = admin("POST", "/keys", {"team": "blue"})
    blue = gateways(cluster, key["key"])
    body = {"templateID": TEMPLATE, "timeout": 3600}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda api: api.send("POST", "/sandboxes", body), blue * 3))
    assert sorted(reply.status_code for reply in replies) == [201] * 2 + [429] * 4
    own = [it["sandboxID"] for it in blue[1]("GET", "/sandboxes")]
    assert admin.send("GET", f"/sandboxes/{own[0]}").status_code == 404
    assert blue[0].send("GET", "/nodes").status_code == 403

    blue[0]("DELETE", f"/sandboxes/{own[0]}")
    repeated = {api.create(headers={"Idempotency-Key": "once"}) for api in blue * 2}
    assert len(repeated) == 1
    assert blue[1].events(own[0]) == ["created client", "killed client"]
    for sandbox in (own[1], *repeated):
        blue[1]("DELETE", f"/sandboxes/{sandbox}")

    forged = {"x-ortet-caller": "admin admin " + "0" * 64}
    for url in (admin.url, cluster.nodes[0].url):
        assert Api(url, "wrong").send("GET", "/nodes", headers=forged).status_code == 401
    # Traffic stays traffic, even if it asks for the header that makes it so to be dropped.
    sandbox = on(cluster.nodes[0]).create()
    posing = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": "80", "Connection": "e2b-sandbox-id"}
    assert (
        Api(admin.url, cluster.nodes[0].key).send("GET", "/nodes", headers=posing).status_code
        == 502
    )
    admin("DELETE", f"/keys/{key['keyID']}")
    until(
        "it is revoked", lambda: all(it.send("GET", "/sandboxes").status_code == 401 for it in blue)
    )


@contextmanager
def steadily(work):
    """Repeats `work` meanwhile. Gives a function that waits for a whole round after its call."""
    rounds, stop = [], threading.Event()

    def repeat():
        while not stop.is_set():
            rounds.append(work())

    def await_round():
        wanted = len(rounds) + 2
        until("a round is done", lambda: len(rounds) >= wanted or running.done())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            await_round()
            yield await_round
        finally:
            stop.set()
        running.result()


def test_work_goes_on_without_a_gateway_or_a_scheduler_and_traffic_without_etcd(cluster):
    doomed, api = gateways(cluster)
    kept = [doomed.create(), doomed.create()]
    handle = api.connect(kept[0])

    def whole_life():
        sandbox = api.connect(api.create())
        assert (sh(sandbox, "echo new"), sh(handle, "echo old")) == ("new", "old")
        assert sandbox.kill()

    with steadily(whole_life) as await_round:
        for service in (cluster.gateways[0], *cluster.schedulers):
            service.kill()
            await_round()
            service.start()
            if service in cluster.schedulers:
                log = service.log_path
                until("it is back", lambda log=log: log.read_text().count("following etcd") > 1)

    cluster.etcd.kill()
    # This gateway has just started, and has seen neither sandbox.
    assert [sh(doomed.connect(sandbox), "echo on") for sandbox in kept] == ["on", "on"]
    refusal = api.send("POST", "/sandboxes", {"templateID": TEMPLATE})
    assert (refusal.status_code, "etcd" in refusal.text) == (503, True)
    cluster.etcd.start()
    cluster.await_heartbeats()
    assert [api.events(sandbox) for sandbox in kept] == [["created client"]] * 2


def test_a_drained_nodes_counter_counts_on_elsewhere(cluster):
    api, other = gateways(cluster)
    node = cluster.nodes[0]
    counter, paused = start_counting(api, node), on(node).create()
    api("POST", f"/sandboxes/{paused}/pause")
    deadline, watcher = api.get(counter.sandbox_id)["endAt"], other.connect(counter.sandbox_id)

    report = json.loads(cluster.cli("drain", "--node", node.id))
    assert (set(report["moved"]), report["paused"]) == ({counter.sandbox_id, paused}, [])
    assert on(node)("GET", "/v2/sandboxes") == []
    until("it runs no VM", lambda: not node.machines())
    # Both gateways last saw it on the drained node.
    assert int(
        httpx.get(watcher.download_url("/tmp/count"), trust_env=False, timeout=PATIENCE).text
    )
    for handle in (counter, watcher):
        assert_counts(handle)
    moved = api.get(counter.sandbox_id)
    assert (moved["clientID"] != node.id, moved["endAt"] >= deadline) == (True, True)
    assert api.get(paused)["state"] == "paused"
    assert [it.split()[0] for it in api.events(counter.sandbox_id)] == [
        "created",
        "paused",
        "moved",
        "resumed",
    ]
    assert commands(api, counter.sandbox_id)[0] == COUNTER
    # Its starting state has moved with it.
    body = {"fresh": {"paths": ["/tmp/count"]}}
    [fork] = other("POST", f"/sandboxes/{counter.sandbox_id}/fork", body)
    assert sh(api.connect(fork["sandbox"]["sandboxID"]), "ls /tmp; ! pidof sleep") == "count"
    cluster.cli("drain", "--undo", "--node", node.id)


def test_what_does_not_fit_on_a_node_starts_on_others(cluster):
    api, _ = gateways(cluster)
    node = cluster.nodes[1]
    parent, paused = start_counting(api, node), on(node).create()
    api("POST", f"/sandboxes/{paused}/pause")
    usual = (node.folder / "config.toml").read_text()

    # Too much for any start, and too little for the node to pause what runs.
    available = int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1])
    restart(cluster, node, f"{usual}sandbox.host_reserve_mb = {available * 3 // 2 // 1024}\n")
    forks = api("POST", f"/sandboxes/{parent.sandbox_id}/fork", {"count": 2, "timeout": 3600})
    for fork in forks:
        assert fork["sandbox"]["clientID"] != node.id
        assert_counts(api.connect(fork["sandbox"]["sandboxID"]))
    child = forks[0]["sandbox"]["sandboxID"]
    shared = f"&sharedWith={parent.sandbox_id}"
    until("its parent's history has come", lambda: commands(api, child, shared)[:1] == [COUNTER])
    assert COUNTER not in commands(api, child, f"&apartFrom={parent.sandbox_id}")
    assert sh(api.connect(paused), "echo resumed") == "resumed"
    for sandbox in (paused, api.create(), api.create(), api.create()):
        assert api.get(sandbox)["clientID"] != node.id

    # In turn, some of these are handed to the full node first.
    drained = max(cluster.nodes, key=lambda it: len(on(it)("GET", "/v2/sandboxes")))
    report = json.loads(cluster.cli("drain", "--node", drained.id))
    cluster.cli("drain", "--undo", "--node", drained.id)
    assert (len(report["moved"]) > 1, report["paused"]) == (True, [])
    assert {api.get(sandbox)["state"] for sandbox in report["moved"]} == {"running"}
    restart(cluster, node, usual)


@pytest.mark.skipif(RUNTIME != "vm", reason="it uses both runtimes in the run with VMs")
def test_a_runtime_is_built_and_run_only_on_the_nodes_that_allow_it(cluster):
    api, _ = gateways(cluster)
    ask = {"templateID": "native", "timeout": 3600, "metadata": {"ortet.runtime": "process"}}
    assert api.send("POST", "/sandboxes", ask).status_code == 403
    fetch_criu()
    first, second = cluster.nodes[1:]
    usual = {node: (node.folder / "config.toml").read_text() for node in (first, second)}
    for node, text in usual.items():
        restart(cluster, node, text.replace('allowed = ["vm"]', 'allowed = ["vm", "process"]'))
    cluster.cli("build", "--runtime", "process", "--name", "native", cluster.folder / "context")

    created = [api("POST", "/sandboxes", ask) for _ in range(3)]
    created += [api.get(api.create("native")) for _ in range(3)]
    assert {it["runtime"] for it in created} == {"process"}
    assert {it["clientID"] for it in created} == {first.id, second.id}
    counter = api.connect(on(first).create("native"))
    counter.commands.run(COUNTER, background=True, timeout=0).disconnect()
    moved = json.loads(cluster.cli("drain", "--node", first.id))["moved"]
    assert {api.get(sandbox)["clientID"] for sandbox in moved} == {second.id}
    assert_counts(counter)

    cluster.cli("drain", "--undo", "--node", first.id)
    cluster.cli("rm", *cluster.cli("ls", "--quiet").split())
    for node, text in usual.items():
        restart(cluster, node, text)


def test_a_dead_nodes_published_pauses_resume_elsewhere_and_the_rest_are_reported_lost(cluster):
    api, other = gateways(cluster)
    node = cluster.nodes[2]
    counter, unasked, running = start_counting(api, node), on(node).create(), on(node).create()
    api.publish(counter.sandbox_id)
    api.publish(unasked)
    node.crash()

    for gateway in (api, other):
        assert gateway.send("GET", "/v2/sandboxes").status_code == 200
    # Each of these has some node take it over.
    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda it: it.connect(counter.sandbox_id), [api, other] * 4))
    assert_counts(handles[0])
    until("it is listed again", lambda: unasked in cluster.cli("ls", "--quiet").split())
    until("it is given up", lambda: api.send("GET", f"/sandboxes/{running}").status_code == 404)
    assert api.events(running) == ["node_lost platform"]
    node.serve()
    cluster.await_heartbeats()
    until("its copies are gone", lambda: on(node)("GET", "/v2/sandboxes") == [])
    assert api.events(running) == ["created client", "node_lost platform"]

    # What a node does whose scheduler has not yet heard of the takeover.
    late = {"id": unasked, "team": "admin", "from": node.id}
    assert on(node)("POST", "/cluster/adopt", late) == api.get(unasked)["clientID"] != node.id
    for sandbox in (counter.sandbox_id, unasked):
        assert api.events(sandbox).count("moved client") == 1


def test_a_node_that_was_cut_off_never_runs_a_sandbox_that_has_moved(cluster):
    api, _ = gateways(cluster)
    node = cluster.nodes[0]
    counter, running = start_counting(api, node), on(node).create()
    moved = counter.sandbox_id
    api.publish(moved)
    cluster.switch.connect(cluster.hosts[node], False)

    # From its own host, where it can still be reached. This waits for the link to come back.
    command = [*cluster.hosts[node].launcher, BINARY]
    stale = subprocess.Popen([*command, "resume", moved], env=os.environ | node.env)
    until("it is given up", lambda: api.send("GET", f"/sandboxes/{running}").status_code == 404)
    assert_counts(api.connect(moved))
    assert stale.poll() != 0

    cluster.switch.connect(cluster.hosts[node], True)
    assert stale.wait(PATIENCE) != 0
    until("it has nothing", lambda: on(node)("GET", "/v2/sandboxes") == [])
    assert on(node).send("POST", f"/sandboxes/{moved}/resume").status_code == 404
    assert "resumed client" not in on(node).events(moved)
    cluster.await_heartbeats()
    assert api.events(running) == ["created client", "node_lost platform"]
    assert_counts(api.connect(moved))
