"""The overview, `ortet top`, `ortet console`, and the headers that guard the console's origin."""

import json
import os
import pty
import re
import signal
import subprocess
import termios

import httpx
import pytest
from cluster import TEMPLATE
from e2b import Sandbox
from harness import BINARY, PATIENCE, until


@pytest.fixture(params=["node", "gateway"])
def endpoint(request):
    return request.getfixturevalue(request.param)


def start(endpoint, **options):
    template = TEMPLATE if hasattr(endpoint, "gateway") else "base"
    return Sandbox.create(template, timeout=3600, request_timeout=PATIENCE, **options)


def overview(endpoint, key, minutes=60):
    return httpx.get(f"{endpoint.url}/overview?minutes={minutes}", headers={"X-API-Key": key})


def starts(seen, since=""):
    periods = [period for period in seen["periods"] if period["time"] >= since]
    return sum(start["count"] for period in periods for start in period["starts"])


def test_the_overview_counts_a_teams_starts_and_failures_and_no_other_teams(endpoint):
    node = getattr(endpoint, "node", endpoint)
    before, machines = overview(endpoint, endpoint.key).json(), node.machines()
    doomed = start(endpoint)
    (machine,) = node.machines() - machines
    (child,) = doomed.fork(count=1, timeout=3600)
    child.pause()
    child.connect()
    os.kill(machine, signal.SIGKILL)

    def crashed():
        seen = json.loads(endpoint.cli("top", "--minutes", "60"))
        return seen["load"]["paused"] > before["load"]["paused"] and seen

    seen = until("the sandbox has crashed", crashed)
    assert (seen["team"], seen["admin"], seen["missingNodes"]) == ("admin", True, 0)
    assert seen["load"]["running"] == before["load"]["running"] + 1
    since = before["periods"][-1]["time"]
    assert starts(seen, since) == starts(before, since) + 3
    its = [it["kind"] for it in seen["failures"] if it.get("sandboxID") == doomed.sandbox_id]
    assert its == ["vmm_exit"]
    assert seen["periods"][-1]["host"]["cpuCount"] >= 1
    assert re.search(f"{doomed.sandbox_id} +vmm_exit", endpoint.cli("top", "--once"))

    stranger = json.loads(endpoint.cli("key", "create", "--team", "onlookers"))["key"]
    theirs = overview(endpoint, stranger).json()
    assert (theirs["team"], theirs["admin"], theirs["failures"]) == ("onlookers", False, [])
    assert starts(theirs) == 0
    assert theirs["periods"]
    for period in theirs["periods"]:
        assert "host" not in period
        assert not any([*period["load"].values(), period["failures"]])
    refused = overview(endpoint, stranger, minutes=61)
    assert (refused.status_code, "1 to 60" in refused.text) == (400, True)


def test_top_draws_until_q_and_gives_the_terminal_back(node):
    ours, theirs = pty.openpty()
    settings, shown = termios.tcgetattr(theirs), b""
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([BINARY, "top"], env=os.environ | node.env, **ends) as top:
        while b"Failures" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"q")
        while b"\x1b[?1049l" not in shown:
            shown += os.read(ours, 4096)
    assert (top.returncode, termios.tcgetattr(theirs)) == (0, settings)
    os.close(ours)
    os.close(theirs)


def test_the_console_is_served_without_a_key_and_runs_only_its_own_script(endpoint):
    url = endpoint.cli("console", "a/b").strip()
    assert url == f"{endpoint.url}/console/sandboxes/a%2Fb"
    assert endpoint.cli("console", "--show-key").split()[1] == endpoint.key
    pages = [httpx.get(it, follow_redirects=True) for it in (url, f"{endpoint.url}/console")]
    policies = [page.headers["content-security-policy"] for page in pages]
    nonces = [re.search(r"script-src 'nonce-(\w{32})';", policy)[1] for policy in policies]
    assert nonces[0] != nonces[1]
    assert f'nonce="{nonces[0]}"' in pages[0].text
    files = re.findall(r'(?:src|href)="([^"]+)"', pages[0].text)
    assert len(files) == 3
    assert all(httpx.get(endpoint.url + path).raise_for_status().content for path in files)
    assert httpx.get(f"{endpoint.url}/console/assets/absent.js").status_code == 404


def test_a_signed_url_is_neither_a_page_nor_a_worker_of_the_consoles_origin(endpoint):
    sandbox = start(endpoint)
    sandbox.files.write("/tmp/page.html", "<script>1</script>")
    url = sandbox.download_url("/tmp/page.html")
    assert url.startswith(f"{endpoint.url}/files?")
    reply = httpx.get(url)
    assert reply.text == "<script>1</script>"
    assert reply.headers["content-security-policy"].startswith("sandbox allow-downloads;")
    assert reply.headers["cache-control"] == "no-store"
    assert httpx.get(url, headers={"Service-Worker": "script"}).status_code == 400
