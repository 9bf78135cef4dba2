"""Diffs from Python, of real work in a git repository."""

import asyncio
import os
import subprocess

import pytest
from e2b import NotFoundException, SandboxException

import ortet
import ortet.aio

ODD = os.fsdecode(b"/home/user/work/odd \xff\n")
TASK = """mkdir work; cd work; git init -q; seq 100 >numbers; printf '\\0\\1' >data; echo x >old
git add .; git -c user.name=a -c user.email=a@a.test commit -qm task"""
WORK = """cd work; sed -i s/^50$/fifty/ numbers; printf '\\2' >>data; git mv old new; chmod +x new
printf odd >$'odd \\377\\n'
git add .; git -c user.name=a -c user.email=a@a.test commit -qm work; git rev-parse HEAD^{tree}
"""


def test_a_rollouts_patch_gives_the_tree_that_its_own_git_has(sandbox, tmp_path):
    sandbox.commands.run(TASK)
    [rollout] = ortet.fork(sandbox)
    tree = rollout.commands.run(WORK).stdout
    kept = rollout.create_snapshot()
    rollout.kill()

    found = ortet.diff(kept, paths=["/home/user/work"])
    assert (found.before.kind, found.before.id) == ("fork", sandbox.sandbox_id)
    changes = {it.path: it for it in found.changes if "/.git/" not in it.path}
    assert [it.change for it in changes.values()] == [
        *("changed", "added", "changed", "added", "removed")
    ]
    assert changes["/home/user/work/numbers"].differs == ("content",)
    assert ODD in [it.path for it in ortet.list_files(kept, "/home/user/work")]
    assert ortet.read_file(kept, ODD) == b"odd"

    for it in ortet.list_files(sandbox, "/home/user/work"):
        if it.type == "file":
            (tmp_path / os.path.basename(it.path)).write_bytes(ortet.read_file(sandbox, it.path))
    patch = asyncio.run(ortet.aio.patch(sandbox, kept, relative="/home/user/work"))
    script = "git init -q; git apply; git add .; git write-tree"
    ran = subprocess.run(["sh", "-ec", script], input=patch, cwd=tmp_path, stdout=subprocess.PIPE)
    assert ran.stdout.decode() == tree


def test_errors_have_their_types(sandbox):
    with pytest.raises(NotFoundException):
        ortet.read_file(sandbox, "/missing")
    with pytest.raises(SandboxException, match="no earlier state"):
        ortet.diff("base")
    with pytest.raises(TypeError):
        ortet.diff(sandbox, paths="/home")
