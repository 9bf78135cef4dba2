"""The README's first example, the branching examples, and the rest of the `ortet` package."""

import asyncio
import os
import re
import subprocess
import sys

import pytest
from e2b import AsyncSandbox, NotFoundException, SandboxException
from harness import ROOT

import ortet
import ortet.aio


def run(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    return subprocess.check_output([sys.executable, "-B", *arguments], env=env, text=True)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("rollouts", "rewards: [1.0, 0.5, 0.0]\n"),
        (
            "tree_search",
            "repaired by: ['s/list(values)/sorted(values)/', 's/middle + 1/middle - 1/']\n",
        ),
        ("parallel_tests", "passed: {'insert': True, 'delete': True, 'update': True}\n"),
        (
            "clean_grading",
            "honest: 1 in place, 1 in a fresh sandbox\n"
            "background process: 1 in place, 0 in a fresh sandbox\n"
            "replaced program: 1 in place, 0 in a fresh sandbox\n"
            ".pth file: 1 in place, 0 in a fresh sandbox\n"
            "edited profile: 1 in place, 0 in a fresh sandbox\n",
        ),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_an_example_gives_its_result_and_leaves_nothing(node, name, printed):
    before = node.cli("tree", "--quiet")
    assert run(ROOT / f"examples/branching/{name}.py") == printed
    assert node.cli("tree", "--quiet") == before


def test_the_first_example_in_the_readme(node):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run("-c", code)
    assert printed.count("written before the fork") == printed.count("http.server 8080") == 4


def test_a_fork_takes_its_options_and_refuses_others(sandbox):
    options = {"envs": {"SEED": "7"}, "metadata": {"a": "b"}, "network": {"deny_out": ["a.test"]}}
    [child] = ortet.fork(sandbox, **options)
    assert child.commands.run("echo $SEED").stdout == "7\n"
    assert child.get_info().metadata == {"a": "b"}
    assert child.get_info().network["deny_out"] == ["a.test"]
    assert [(it.kind, it.blame) for it in ortet.events(child)] == [("created", "client")]
    assert ortet.events(child.sandbox_id) == ortet.events(child)
    assert not ortet.platform_failed(child)
    assert ortet.failures(child) == []
    assert child.get_info().end_at >= sandbox.get_info().end_at
    with pytest.raises(TypeError, match="must be a list"):
        ortet.fresh(sandbox, "/home/user")
    with pytest.raises(TypeError, match="denyOut"):
        ortet.fork(sandbox, network={"denyOut": ["a.test"]})
    with pytest.raises(SandboxException, match="count is 101"):
        ortet.fork(sandbox, 101)


def test_async_rollback_lineage_and_blame(node):
    async def main():
        sandbox = await AsyncSandbox.create(timeout=3600)
        snapshot = await sandbox.create_snapshot()
        await sandbox.files.write("later", "")
        await ortet.aio.rollback(sandbox.sandbox_id, snapshot)
        assert not await sandbox.files.exists("later")
        family = [(it.id, it.parent) for it in await ortet.aio.lineage(sandbox)]
        assert family == [(sandbox.sandbox_id, None), (snapshot.snapshot_id, sandbox.sandbox_id)]
        await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
        with pytest.raises(NotFoundException):
            await ortet.aio.rollback(sandbox, snapshot)

        os.kill(node.machines().pop(), 9)
        async with asyncio.timeout(300):
            while not await ortet.aio.platform_failed(sandbox):
                await asyncio.sleep(0.05)
        assert (await ortet.aio.failures(sandbox))[0].blame == "platform"

    asyncio.run(main())


@pytest.mark.vm
def test_an_async_fresh_fork_starts_from_a_named_snapshot_and_drops_file_capabilities(node):
    # The attribute that `setcap cap_setuid=ep` writes.
    mark = "os.setxattr('/opt/a', 'security.capability', bytes.fromhex('0100000280' + '00' * 15))"
    write = f"import os; open('/opt/a', 'w'); {mark}; os.setxattr('/opt/a', 'user.b', b'c')"
    read = "python3 -c \"import os; print(os.listxattr('/opt/a'))\"; ls"

    async def main():
        sandbox = await AsyncSandbox.create(timeout=3600)
        await sandbox.files.write("prepared", "")
        snapshot = await sandbox.create_snapshot()
        await sandbox.commands.run(f'python3 -c "{write}"', user="root")
        fresh = await ortet.aio.fresh(sandbox, ["/opt"], start=snapshot)
        await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
        assert (await fresh.commands.run(read)).stdout == "['user.b']\nprepared\n"

    asyncio.run(main())
