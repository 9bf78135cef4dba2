"""Datasets through the Python package and the stock SDK, on a node and through a gateway."""

import asyncio
import secrets
import subprocess
import tarfile

import pytest
from cluster import TEMPLATE
from e2b import NotFoundException, Sandbox, SandboxException, Volume
from harness import PATIENCE
from volumes import mounting, new_volume, run

import ortet
import ortet.aio

# It names every entry, and has the content of every file.
SURVEY = "find . | LC_ALL=C sort; find . -type f | LC_ALL=C sort | tr '\\n' '\\0' | xargs -0 md5sum"


@pytest.fixture(params=["node", "gateway"])
def template(request):
    request.getfixturevalue(request.param)
    return "base" if request.param == "node" else TEMPLATE


def create(template, mounts):
    metadata = {"ortet.datasets": mounts}
    return Sandbox.create(template, metadata=metadata, request_timeout=PATIENCE)


def test_a_sandbox_finds_the_files_that_the_host_has(template, tmp_path):
    folder = tmp_path / "splits"
    for split in ("train", "dev", "tést set"):
        (folder / split).mkdir(parents=True)
        for number in range(40):
            (folder / split / f"{number}.bin").write_bytes(secrets.token_bytes(number * 500))
    (folder / "latest").symlink_to("train")
    (folder / ("long" * 50)).hardlink_to(folder / "dev" / "1.bin")
    expected = subprocess.check_output(SURVEY, shell=True, cwd=folder, text=True)
    with tarfile.open(tmp_path / "splits.tar.gz", "w:gz") as tar:
        tar.add(folder, ".")

    first = ortet.create_dataset("splits:folder", folder)
    second = asyncio.run(ortet.aio.create_dataset("splits", tmp_path / "splits.tar.gz"))
    listed = [(f"{it.name}:{it.version}", it.tags) for it in ortet.datasets()]
    assert listed == [(second, ["default"]), (first, ["folder"])]
    sandbox = create(template, f"{first}:/a, splits:/b:rw")
    sandbox.files.write("/b/new", "own")
    [child] = ortet.fork(sandbox)
    child.files.remove("/b/new")
    for path in ("/a", "/b"):
        assert child.commands.run(SURVEY, cwd=path, timeout=PATIENCE).stdout == expected
    assert sandbox.files.read("/b/new") == "own"

    asyncio.run(ortet.aio.delete_dataset("splits"))
    assert asyncio.run(ortet.aio.datasets()) == []
    with pytest.raises(SandboxException, match='dataset "splits" was not found'):
        create(template, "splits:/a")
    with pytest.raises(NotFoundException):
        ortet.delete_dataset("splits")


def test_a_link_out_of_the_folder_is_refused_or_followed(node, tmp_path):
    (tmp_path / "blob").write_text("weights")
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "model").symlink_to("../blob")
    with pytest.raises(ValueError, match="follow_links"):
        ortet.create_dataset("model", folder)
    with pytest.raises(TypeError, match="owner"):
        ortet.create_dataset("model", "docker://localhost/model", owner="0")
    ortet.create_dataset("model", folder, follow_links=True)
    assert create("base", "model:/data").files.read("/data/model") == "weights"
    ortet.delete_dataset("model")


def test_a_fork_has_its_own_dataset_and_shares_the_volume_beside_it(node, tmp_path):
    (tmp_path / "question").write_text("asked")
    version, volume = ortet.create_dataset("beside", tmp_path), new_volume()
    with pytest.raises(SandboxException, match="overlaps"):
        mounting(volume, metadata={"ortet.datasets": f"{version}:/data/set"})
    parent = mounting(volume, metadata={"ortet.datasets": f"{version}:/set:rw"})
    [child] = ortet.fork(parent)
    run(child, "echo ' and answered' >>/set/question")
    child.pause()
    child.connect(request_timeout=PATIENCE)
    run(child, "cp /set/question /data/answer")
    assert run(parent, "cat /set/question; echo; cat /data/answer") == "asked\nasked and answered"
    assert [it.path for it in ortet.diff(child, paths=["/set", "/data"]).changes] == [
        "/set/question"
    ]
    ortet.delete_dataset("beside")
    Volume.destroy(volume.volume_id)
