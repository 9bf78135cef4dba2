"""Sandboxes that are whole machines: with systemd, with Docker, and with a Compose project."""

import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from debian import root_tar
from e2b import Sandbox
from harness import BINARY, PATIENCE, RUNTIME, fill_cache, until
from neighbour import node_with_neighbour

PACKAGES = "postgresql procps python3-psycopg2 python3-redis redis-server systemd-sysv"
SHOP = Path(__file__).with_name("shop")

pytestmark = [
    pytest.mark.skipif(RUNTIME != "vm", reason="NOT RUN IN CONTAINERS: these need a VM"),
    pytest.mark.timeout(1800),
]


def run(sandbox, command, **options):
    ran = sandbox.commands.run(command, timeout=PATIENCE, request_timeout=PATIENCE, **options)
    return " ".join(ran.stdout.split())


def create(template):
    return Sandbox.create(template, timeout=3600, request_timeout=PATIENCE)


def shop_in(folder):
    shutil.copytree(SHOP, folder, dirs_exist_ok=True)
    shutil.copy(root_tar(PACKAGES), folder)
    return folder


def test_systemd_runs_units_timers_and_the_journal_and_cannot_reach_the_agent(node, tmp_path):
    build = ["build", shop_in(tmp_path), "--target=debian", "--init=systemd"]
    node.cli(*build, "--name=systemd", "--memory=1024")
    parent = create("systemd")
    assert run(parent, "ps -p 1 -o comm=; redis-cli set word before") == "systemd OK"
    assert "ortet" not in run(parent, "ps -e -o args")
    run(parent, "systemd-run --on-active=2 --timer-property=AccuracySec=1ms echo fired")
    child = parent.fork(count=1, timeout=3600, request_timeout=PATIENCE)[0]
    until("the timer has fired", lambda: "fired" in run(child, "journalctl -t echo -o cat"))
    assert run(child, "systemctl restart redis-server && redis-cli get word") == "before"

    # Commands, files and pids all see the same machine.
    child.files.write("/run/note", "in memory")
    sleeper = child.commands.run("exec sleep 1000", background=True, timeout=0)
    assert run(child, "cat /run/note") == "in memory"
    until("its pid is found", lambda: run(child, f"cat /proc/{sleeper.pid}/comm") == "sleep")

    boot = "systemctl show --value -p UserspaceTimestampMonotonic"
    first_boot = run(child, boot)
    child.commands.run("systemctl reboot", background=True).disconnect()

    def has_rebooted():
        again = ["exec", child.sandbox_id, "sh", "-c", f"redis-cli ping >&2 && {boot}"]
        ran = subprocess.run([BINARY, *again], capture_output=True, stdin=subprocess.DEVNULL)
        return ran.returncode == 0 and ran.stdout.decode().strip() != first_boot

    until("it has rebooted", has_rebooted)

    # systemd has mounts of its own, and ran before the dataset came.
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "note").write_text("mounted")
    node.cli("dataset", "create", "for-systemd", tmp_path / "set")
    mounted = node.cli("start", "systemd", "--dataset=for-systemd:/data", "--detach", "--quiet")
    assert node.cli("exec", mounted.strip(), "cat", "/data/note") == "mounted"
    node.cli("dataset", "rm", "for-systemd")

    # An agent that removes systemd can still be graded.
    run(parent, "rm /lib/systemd/systemd /etc/hosts; mkfifo /etc/hosts; echo kept >/answer")
    broken = node.cli("fork", "--disk-only", "--quiet", parent.sandbox_id).strip()
    assert node.cli("exec", broken, "cat", "/answer") == "kept\n"


def test_a_project_forks_with_a_transaction_open_and_its_children_diverge(node, tmp_path):
    compose = shop_in(tmp_path) / "compose.yaml"
    compose.write_bytes(
        b"\xef\xbb\xbf# saved\n\n".replace(b"\n", b"\r\n")
        + compose.read_bytes().replace(b"\n", b"\r\n")
    )
    node.cli("build", "--compose", compose, "--env=SHOP=it's", "--name=shop", "--memory=1024")
    parent = create("shop")

    def visit(sandbox, path):
        place = {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "8000"}
        return httpx.get(node.url + path, headers=place, timeout=PATIENCE).json()

    def orders(sandbox_id):
        psql = ["/usr/lib/postgresql/15/bin/psql", "-Atc", "select word from orders order by ctid"]
        return node.cli("exec", "--service=db", sandbox_id, *psql).split()

    assert (
        run(parent, "whoami; pwd; echo $SHOP; ls /context")
        == "nobody /srv it's $5 Dockerfile app.py"
    )
    limits = "cat /sys/fs/cgroup/memory.max; chown 1 /tmp 2>/dev/null || echo refused"
    assert run(parent, limits, user="root") == f"{200 << 20} refused"
    assert run(parent, "id -G") == "65534 999"
    assert visit(parent, "/add/before") == 1

    children = parent.fork(count=4, timeout=3600, request_timeout=PATIENCE)
    for child in children:
        assert orders(child.sandbox_id) == []
        assert [visit(child, f"/add/{child.sandbox_id}"), visit(child, "/commit")] == [2, 3]
        child.files.write("/tmp/id", child.sandbox_id)
    for child in children:
        assert orders(child.sandbox_id) == ["before", child.sandbox_id]
        assert run(child, "cat /tmp/id") == child.sandbox_id
    assert orders(parent.sandbox_id) == []

    paused, booted, *rest = children
    for other in [parent, *rest]:
        other.kill()
    node.cli("pause", paused.sandbox_id)
    node.cli("download", paused.sandbox_id, "/tmp/id", tmp_path)
    assert (tmp_path / "id").read_text() == paused.sandbox_id
    assert orders(paused.sandbox_id) == ["before", paused.sandbox_id]
    again = node.cli(
        "fork", "--disk-only", "--env=SHOP=other", "--quiet", booted.sandbox_id
    ).strip()
    assert orders(again) == ["before", booted.sandbox_id]
    assert node.cli("exec", again, "cat", "/tmp/id") == booted.sandbox_id
    seeds = ["exec", "--service=cache", again, "cat", "/seeds/runs"]
    assert node.cli(*seeds) == "seeded\n"


@pytest.mark.parametrize(
    ("service", "why"),
    [
        ("{image: a, volumes: ['SECRET:/secret']}", "needs the host path"),
        ("{image: a, env_file: SECRET}", "not found"),
        ("{extends: {file: SECRET, service: a}}", "no such file"),
        ("{image: e2bdev/base, command: [sh, -c, 'echo no config; exit 3']}", "no config"),
    ],
)
def test_a_project_that_cannot_run_says_why_and_reads_no_file_of_the_nodes(
    node, tmp_path, service, why
):
    secret = node.folder / "config.toml"
    compose = tmp_path / "compose.yaml"
    compose.write_text(f"services:\n  main: {service}".replace("SECRET", str(secret)))
    command = [BINARY, "build", "--compose", compose, "--name=refused"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode != 0
    assert why in ran.stderr


DOCKER_WORK = """set -e; mkdir -p /work; cd /work
    echo "FROM $IMAGE\nRUN echo $WORD >/index.html\nCMD httpd -f -h /" >Dockerfile
    echo "services: {web: {build: ., ports: ['8080:80'], stop_grace_period: 0s}}" >compose.yaml
    docker pull --quiet $IMAGE >&2
    docker build --quiet --tag built . >&2
    docker run --rm built cat /index.html
    docker compose up --build --wait >&2
    curl --silent --retry 30 --retry-all-errors --retry-delay 1 localhost:8080
    docker run --rm --network work_default built wget -qO- web"""


def test_docker_runs_builds_and_composes_through_a_fork_under_the_egress_policy(tmp_path):
    fill_cache(base=False)
    registry = [Path(__file__).with_name("registry.py")]
    settings = {"templates.build_base": False, "sandbox.memory_mb": 1024}
    with node_with_neighbour(tmp_path, registry, 5000, settings) as (node, address):
        check_docker(node, f"{address}:5000")


def check_docker(node, registry):
    def sh(sandbox, script, word=""):
        variables = [f"--env=IMAGE={registry}/busybox", f"--env=WORD={word}"]
        return node.cli("exec", *variables, sandbox, "sh", "-c", script).split()

    parent = node.cli("start", "--detach", "--quiet", "--timeout=1h", "docker").strip()
    sh(
        parent,
        f"""echo '{{"insecure-registries": ["{registry}"]}}' >/etc/docker/daemon.json
        pkill -HUP dockerd; until docker info | grep -q {registry}; do :; done""",
    )
    assert sh(parent, "docker info --format '{{.Driver}}'") == ["overlay2"]
    assert sh(parent, DOCKER_WORK, "before") == ["before"] * 3
    child = node.cli("fork", "--quiet", "--timeout=1h", parent).strip()
    assert sh(child, "curl --silent localhost:8080") == ["before"]
    assert sh(child, DOCKER_WORK, "after") == ["after"] * 3
    assert sh(parent, "curl --silent localhost:8080") == ["before"]

    # On a busy host, containerd starts more slowly than Docker's own 15 s allow.
    slow = "/usr/sbin/containerd"
    sh(parent, f"""echo '#!/bin/sh\nsleep 20; exec /usr/bin/containerd "$@"' >{slow}""")
    sh(parent, f"chmod +x {slow}")
    booted = node.cli("fork", "--disk-only", "--quiet", "--timeout=1h", parent).strip()
    read = "docker run --rm built cat /index.html"
    assert sh(booted, read) == ["before"]
    again = f"for _ in $(seq 60); do {read} && break; sleep 1; done"
    assert sh(booted, f"rm {slow}; pkill -KILL -x containerd; {again}") == ["before"]
    node.cli("rm", booted)

    fetch = f"timeout 10 wget -qO /dev/null {registry}/v2/a/manifests/b && echo open || echo shut"
    attempts = "; ".join(
        f"docker run --rm {flags} built sh -c '{fetch}'"
        for flags in ("", "--privileged --network=host")
    )
    assert sh(child, attempts) == ["open", "open"]
    update = {"allow_internet_access": False}
    path = f"{node.url}/sandboxes/{child}/network"
    httpx.put(path, json=update, headers={"x-api-key": node.key}).raise_for_status()
    assert sh(child, attempts) == ["shut", "shut"]
    node.cli("rm", parent, child)
