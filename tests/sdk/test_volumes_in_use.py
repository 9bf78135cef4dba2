"""Volumes under real programs, captures, restarts, quotas and moves."""

import json
import os
import signal

import pytest
from e2b import CommandExitException, RateLimitException, Sandbox, SandboxException, Volume
from e2b.exceptions import VolumeException
from harness import RUNTIME, Node, until
from upstreams import internet
from volumes import LONG, assert_all_see_each_other, mounting, new_volume, run, start

RUNTIMES = ("vm", "process")

# Each step fails if it is made twice. It keeps its folder, a log and a file of others open.
WORKER = """
import os
os.chdir("/data")
log, shared, step = open("log", "w", buffering=1), open("shared"), 0
while not os.path.exists("stop"):
    os.mkdir("folder")
    os.rename("folder", "moved")
    os.rmdir("moved")
    print(step, file=log)
    step += 1
print("read", shared.read(), file=log)
"""

POSIX = r"""
mkdir work && cd work
mkdir -p a/b many; echo one >a/f; ln a/f a/hard; ln -s f a/soft; mkfifo a/pipe
chmod 2750 a/b; mkdir a/b/c; touch -d @1000000000 a/f; mv a/hard a/b/; echo two >>a/soft
(umask 027; echo private >g); truncate -s 5G sparse; cp /bin/true ./true; ./true
exec 3<g; rm g; cat <&3; exec 3<&-
echo x >locked; chmod 444 locked; (echo y >locked) 2>/dev/null || echo refused
sudo mkdir roots; touch roots/f 2>/dev/null || echo refused
chown 0 locked 2>/dev/null || echo refused
rmdir a 2>/dev/null || echo refused; (set -C; echo >a/f) 2>/dev/null || echo refused
(cd many; seq -f 'a-rather-long-name-%g' 700 | xargs touch; ls | wc -l); rm -r many
head -c 5000000 /dev/zero | tr '\0' x >big; sha256sum big; cp -a a copy
find . -mindepth 1 \( -type d -printf '%p %M %u\n' -o -printf '%p %M %u %n %s %l\n' \) | sort
"""

PACKAGE = """
import zipfile
files = {f"demo/m{n}.py": f"N = {n}" for n in range(50)} | {"demo/__init__.py": ""}
info = "demo-1.dist-info/"
files[info + "METADATA"] = "Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\n"
files[info + "WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
files[info + "RECORD"] = ""
with zipfile.ZipFile("demo-1-py3-none-any.whl", "w") as wheel:
    for name, text in files.items():
        wheel.writestr(name, text)
"""


def start_worker(volume, sandbox):
    volume.write_file("/shared", "")
    sandbox.files.write("worker.py", WORKER)
    start(sandbox, "python3 worker.py 2>errors")
    await_progress(volume, sandbox)


def await_progress(volume, sandbox):
    def size():
        assert run(sandbox, "cat errors 2>/dev/null || true") == ""
        return volume.exists("/log") and volume.get_info("/log").size

    before = size()
    until("the worker goes on", lambda: size() > before + 20)


def assert_worker_missed_nothing(volume, sandbox):
    await_progress(volume, sandbox)
    run(sandbox, "printf later >>/data/shared; touch /data/stop")
    until("the worker has ended", lambda: "read" in volume.read_file("/log"))
    *steps, last = volume.read_file("/log").splitlines()
    assert (steps, last) == ([str(step) for step in range(len(steps))], "read later")


def test_a_mount_behaves_as_the_sandboxs_own_disk(node):
    sandbox = mounting(new_volume())
    on_disk, on_volume = (run(sandbox, f"set -e; cd {at}\n{POSIX}") for at in ("/tmp", "/data"))
    assert on_disk.count("refused") == 5
    assert on_volume == on_disk


def test_git_and_pip_work_on_a_mount(node):
    volume = new_volume()
    sandbox, other = mounting(volume), mounting(volume)
    git = "git -c user.name=a -c user.email=a@example.test"
    run(sandbox, "git init -q origin && cp -r /usr/lib/python3*/email origin")
    run(sandbox, f"cd origin && git add . && {git} commit -qm first")
    run(sandbox, "git clone -q file://$PWD/origin /data/clone")
    run(other, "cd /data && git clone -q clone second && cd second && echo 1 >new && git add new")
    run(other, f"cd /data/second && {git} commit -qm second && git gc -q")
    check = "git fsck --strict && git status --porcelain && git log --format=%s"
    assert run(sandbox, f"cd /data/second && {check}").split() == ["second", "first"]
    run(sandbox, "diff -r -x .git origin /data/clone")

    sandbox.files.write("package.py", PACKAGE)
    run(sandbox, "python3 package.py && pip install -q --no-index --target /data/site demo-1-*")
    assert run(other, "PYTHONPATH=/data/site python3 -c 'import demo.m49 as m; print(m.N)'") == "49"


def test_a_program_in_the_middle_of_its_work_notices_no_pause(node):
    volume = new_volume()
    sandbox = mounting(volume)
    start_worker(volume, sandbox)
    for _ in range(8):
        sandbox.pause()
        sandbox.connect(**LONG)
        await_progress(volume, sandbox)
    assert_worker_missed_nothing(volume, sandbox)


def test_open_files_survive_a_fork_while_they_grow(node):
    volume = new_volume()
    parent = mounting(volume)
    loop = "while [ ! -e /tmp/go ]; do echo >&3; sleep 0.01; done"
    start(parent, f"cd /data; exec 3>log 4<log; {loop}; head -c 1 <&4 | wc -c >$(cat /tmp/go)")
    until("it writes", lambda: volume.exists("/log") and volume.get_info("/log").size)
    for child in parent.fork(count=2, **LONG):
        run(child, f"echo {child.sandbox_id} >/tmp/name; mv /tmp/name /tmp/go")
        run(parent, f"until grep -qsx 1 /data/{child.sandbox_id}; do sleep 0.05; done")


def test_a_snapshot_keeps_its_mounts_and_none_of_their_files(node):
    volume, second = new_volume(), new_volume()
    sandbox = mounting(volume)
    run(sandbox, "echo before >/data/file")
    snapshot = sandbox.create_snapshot().snapshot_id
    run(sandbox, "echo after >/data/file")
    node.cli("rollback", sandbox.sandbox_id, snapshot)
    mounts = {"/data": volume.name, "/second": second.name}
    copies = [Sandbox.create(snapshot, volume_mounts=given, **LONG) for given in (None, mounts)]
    assert [run(it, "cat /data/file") for it in (sandbox, *copies)] == ["after"] * 3
    copies[1].pause()
    run(copies[1].connect(**LONG), "touch /second/file")
    assert second.exists("/file")
    with pytest.raises(SandboxException, match="only a sandbox with that same mount"):
        mounting(second, snapshot)
    for how in ("--disk-only", "--fresh"):
        child = node.cli("fork", "--quiet", how, sandbox.sandbox_id).strip()
        assert run(Sandbox.connect(child), "cat /data/file") == "after"
    sandbox.pause()
    copy = node.folder / f"{volume.name}.txt"
    node.cli("download", sandbox.sandbox_id, "/data/file", copy)
    assert copy.read_text() == "after\n"


def test_a_snapshot_with_running_programs_can_be_given_a_volume(node, sandbox):
    start(sandbox, "exec sleep 3600")
    volume = new_volume()
    copy = mounting(volume, sandbox.create_snapshot().snapshot_id)
    assert_all_see_each_other(volume, copy, *copy.fork(count=1, **LONG))


def test_a_deleted_volume_becomes_an_empty_folder_and_costs_no_sandbox(node):
    volume = new_volume()
    running, paused = mounting(volume), mounting(volume)
    run(running, "mkdir /data/folder; echo private >/data/folder/file")
    start(paused, "cd /data; exec sleep 3600")
    paused.pause()
    Volume.destroy(volume.volume_id)
    Volume.create(volume.name).write_file("/new", "")
    running.pause()
    for sandbox in (running.connect(**LONG), paused.connect(**LONG)):
        until("its files are gone", lambda it=sandbox: run(it, "ls -A /data") == "")
        with pytest.raises(CommandExitException):
            run(sandbox, "touch /data/file", user="root")


def test_devices_and_setuid_programs_on_a_volume_have_no_power(node):
    sandbox = mounting(new_volume())
    run(sandbox, "cp /usr/bin/id /data && chmod 4755 /data/id", user="root")
    assert run(sandbox, "/data/id -u") == "1000"
    with pytest.raises(CommandExitException, match="not permitted"):
        run(sandbox, "mknod /data/null c 1 3", user="root")


@pytest.mark.skipif(RUNTIME == "vm", reason="NOT RUN ON VMS: a VM's locks are its own")
def test_a_container_with_an_exclusive_lock_is_not_copied(node):
    sandbox = mounting(volume := new_volume())
    start(sandbox, "exec 3>/data/lock; flock 3; touch /data/locked; exec sleep 3600")
    until("it has the lock", lambda: volume.exists("/locked"))
    with pytest.raises(SandboxException, match="exclusive lock"):
        sandbox.create_snapshot()


@pytest.mark.skipif(RUNTIME == "vm", reason="NOT RUN ON VMS: a VM resumes, and gets ESTALE")
def test_a_container_whose_open_file_is_gone_resumes_once_it_is_back(node):
    sandbox = mounting(volume := new_volume())
    start(sandbox, "exec 3>/data/needed; exec sleep 3600")
    until("it is open", lambda: volume.exists("/needed"))
    sandbox.pause()
    volume.remove("/needed")
    with pytest.raises(SandboxException, match="data/needed"):
        sandbox.connect(**LONG)
    volume.write_file("/needed", "")
    assert run(sandbox.connect(**LONG), "grep -lx sleep /proc/[0-9]*/comm")


def test_nothing_that_was_written_is_lost_when_the_server_is_killed(node):
    volume = new_volume()
    sandbox = mounting(volume)
    volume.write_file("/uploaded", "one")
    run(sandbox, "echo two >/data/closed; sync /data/closed")
    loop = "n=0; while [ ! -e stop ]; do echo $((n += 1)) || break; sleep 0.01; done"
    start(sandbox, f"cd /data; exec >log; {loop}; echo $n >count")
    for _ in range(2):
        size = until("it writes", lambda: volume.exists("/log") and volume.get_info("/log").size)
        node.kill()
        node.serve()
        until("it goes on", lambda had=size: volume.get_info("/log").size > had + 200)
    assert (volume.read_file("/uploaded"), volume.read_file("/closed")) == ("one", "two\n")
    volume.write_file("/stop", "")
    count = until("it has ended", lambda: volume.exists("/count") and volume.read_file("/count"))
    assert volume.read_file("/log").split() == [str(n + 1) for n in range(int(count))]
    node.stop(signal.SIGINT)
    node.serve()
    assert_all_see_each_other(volume, sandbox.connect(**LONG))


def test_a_volume_counts_towards_its_teams_quota(tmp_path, monkeypatch):
    settings = {"quotas.teams.small.storage_mb": 48, "sandbox.pool_size": 2}
    with Node(tmp_path, settings) as node:
        node.await_base()
        key = json.loads(node.cli("key", "create", "--team", "small"))["key"]
        for name, value in (node.env | {"E2B_API_KEY": key}).items():
            monkeypatch.setenv(name, value)
        volume = new_volume()
        # The last of these come from the pool.
        for _ in range(3):
            mounting(volume).kill()
        until("the pool is full", lambda: len(node.machines()) == 2)
        sandbox = mounting(volume)
        with pytest.raises((VolumeException, RateLimitException), match="storage quota"):
            volume.write_file("/large", bytes(50 << 20))
        fill = "while head -c 2M /dev/zero >>/data/file; do sleep 0.1; done"
        if RUNTIME == "vm":
            assert "quota exceeded" in run(sandbox, f"exec 2>&1; {fill}")
        else:
            start(sandbox, f"{fill} & echo $! >filler")
            until("it is stopped", lambda: sandbox.get_info().state == "paused")
        with pytest.raises(RateLimitException, match="recording or volume"):
            mounting(volume)
        run(sandbox.connect(**LONG), "kill $(cat filler); sleep 0.2; rm /data/file")
        until("there is room", lambda: can_write(volume))


def can_write(volume):
    try:
        return volume.write_file("/small", bytes(1 << 20), force=True)
    except (VolumeException, RateLimitException):
        return False


@pytest.mark.skipif(RUNTIME != "vm", reason="NOT RUN: it uses both runtimes, with the VM tests")
def test_a_vm_and_a_container_share_a_volume(tmp_path, monkeypatch):
    with Node(tmp_path, {"runtime.allowed": ["vm", "process"]}) as node:
        node.await_base()
        for name, value in node.env.items():
            monkeypatch.setenv(name, value)
        volume = new_volume()
        vm, container = (mounting(volume, metadata={"ortet.runtime": it}) for it in RUNTIMES)
        assert_all_see_each_other(volume, vm, container)
        run(vm, "mkdir -m 700 /data/own; echo one >/data/own/file")
        # The VM's open file follows a rename that its server never saw.
        wait = "touch open; until [ -e new ]; do sleep 0.05; done"
        start(vm, f"cd /data; exec 3>>own/file; {wait}; echo two >&3")
        until("it is open", lambda: volume.exists("/open"))
        run(container, "mv /data/own /data/new")
        until("it has written", lambda: run(container, "cat /data/new/file") == "one\ntwo")


def test_a_cluster_without_a_shared_folder_says_what_to_set(gateway):
    with pytest.raises(VolumeException, match=r"set volumes\.dir"):
        new_volume()


def test_a_mount_survives_a_move_to_another_node(tmp_path, monkeypatch):
    (shared := tmp_path / "volumes").mkdir()
    settings = {"volumes.dir": str(shared)}
    with (
        internet(tmp_path) as world,
        world.nodes_behind(count=2, gateway=True, settings=settings) as nodes,
    ):
        nodes.use(monkeypatch)
        volume, large = new_volume(), os.urandom(20 << 20)
        volume.write_file("/large", large)
        assert volume.read_file("/large", format="bytes") == large
        key = json.loads(nodes.cli("key", "create", "--team", "strangers"))["key"]
        assert Volume.list(api_key=key) == []
        with pytest.raises(SandboxException, match="was not found"):
            mounting(volume, api_key=key)

        mover = mounting(volume)
        start_worker(volume, mover)
        [home] = [it for it in nodes.nodes if mover.sandbox_id in it.cli("ls", "--quiet")]
        mover.pause()
        home.cli("drain")
        until("it has left", lambda: mover.sandbox_id not in home.cli("ls", "--quiet"))
        mover.connect(**LONG)
        home.cli("drain", "--undo")
        assert_worker_missed_nothing(volume, mover)
        stays = mounting(volume, api_url=home.url, api_key=home.key)
        assert_all_see_each_other(volume, mover, Sandbox.connect(stays.sandbox_id))
