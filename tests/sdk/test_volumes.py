"""Volumes, through E2B's SDK. `test_volumes_in_use.py` has the tests that take longer."""

import json

import httpx
import pytest
from e2b import NotFoundException, Sandbox, SandboxException, Volume
from e2b.exceptions import VolumeException
from volumes import LONG, assert_all_see_each_other, mounting, new_volume, run


def test_files_go_in_and_out_through_the_api(node):
    volume, large = new_volume(), bytes(range(256)) * 10_000
    odd = "/a b/ü&?#%+/file"
    written = volume.write_file(odd, large, uid=1000, mode=0o640, force=True)
    assert (written.path, written.size, written.uid, written.mode) == (odd, len(large), 1000, 0o640)
    assert Volume.connect(volume.volume_id).read_file(odd, format="bytes") == large
    with pytest.raises(VolumeException, match="exists already"):
        volume.write_file(odd, "other")
    with pytest.raises(NotFoundException):
        volume.write_file("/no/folder", "")
    assert volume.write_file(odd, "other", force=True).mode == 0o640
    assert [entry.path for entry in volume.list("/", depth=2)] == ["/a b", "/a b/ü&?#%+"]
    volume.remove("/a b")
    assert volume.list("/") == []
    assert Volume.destroy(volume.volume_id)
    assert not Volume.destroy(volume.volume_id)


def test_another_team_gets_nothing_and_a_token_opens_only_its_own_volume(node):
    volume = new_volume()
    key = json.loads(node.cli("key", "create", "--team", "strangers"))["key"]
    assert Volume.list(api_key=key) == []
    with pytest.raises(NotFoundException):
        Volume.connect(volume.volume_id, api_key=key)
    assert not Volume.destroy(volume.volume_id, api_key=key)
    with pytest.raises(SandboxException, match="was not found"):
        mounting(volume, api_key=key)
    theirs = Volume.create(volume.name, api_key=key)
    url = f"{node.url}/volumecontent/{volume.volume_id}/dir?path=/"
    for token, status in [(volume.token, 200), (theirs.token, 401), (key, 401)]:
        assert httpx.get(url, headers={"Authorization": f"Bearer {token}"}).status_code == status


def share_through_a_pause_and_a_fork():
    volume = new_volume()
    parent = mounting(volume)
    assert parent.get_info().volume_mounts == [{"name": volume.name, "path": "/data"}]
    run(parent, "mkdir /data/own && ln -s /etc/passwd /data/own/link")
    assert volume.get_info("/own").uid == 1000
    with pytest.raises(VolumeException, match="leads out of the volume"):
        volume.read_file("/own/link")
    parent.pause()
    parent.connect(**LONG)
    assert_all_see_each_other(volume, parent, *parent.fork(count=1, **LONG))


def test_sandboxes_and_the_api_see_each_others_writes(node):
    share_through_a_pause_and_a_fork()


@pytest.mark.vm
def test_vms_do_too(node):
    share_through_a_pause_and_a_fork()


def test_the_command_line_makes_mounts_and_deletes_one(node):
    made = json.loads(node.cli("volume", "create", "from-cli"))
    assert made in json.loads(node.cli("volume", "ls"))
    started = node.cli("start", "--detach", "--quiet", "--volume", "from-cli:/a b/c").strip()
    Sandbox.connect(started).files.write("/a b/c/file", "hello")
    assert Volume.connect(made["volumeID"]).read_file("/file") == "hello"
    node.cli("volume", "rm", "from-cli")
    assert made not in json.loads(node.cli("volume", "ls"))
