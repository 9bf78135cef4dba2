"""What the tests of volumes share."""

import secrets

from e2b import Sandbox, Volume
from harness import PATIENCE

LONG = {"timeout": 3600, "request_timeout": PATIENCE}


def new_volume(**options):
    return Volume.create(f"v-{secrets.token_hex(4)}", **options)


def mounting(volume, template=None, **options):
    """A sandbox without the Internet, which has `volume` at /data."""
    mounts = {"/data": volume.name}
    return Sandbox.create(
        template, volume_mounts=mounts, allow_internet_access=False, **LONG, **options
    )


def run(sandbox, command, **options):
    ran = sandbox.commands.run(command, timeout=PATIENCE, request_timeout=PATIENCE, **options)
    return ran.stdout.strip()


def start(sandbox, command):
    sandbox.commands.run(command, background=True, timeout=0).disconnect()


def assert_all_see_each_other(volume, *sandboxes):
    """Each writer in turn replaces one file with as many bytes, which no cache may hide."""
    name = secrets.token_hex(4)

    def assert_all_read(text):
        assert volume.read_file(f"/{name}") == text
        assert [run(it, f"cat /data/{name}") for it in sandboxes] == [text] * len(sandboxes)

    for sandbox in sandboxes:
        run(sandbox, f"! test -e /data/{name}")
    volume.write_file(f"/{name}", "api")
    assert_all_read("api")
    for index, sandbox in enumerate(sandboxes):
        run(sandbox, f"printf {index:03} >/data/{name}")
        assert_all_read(f"{index:03}")
    volume.remove(f"/{name}")
    for sandbox in sandboxes:
        run(sandbox, f"! test -e /data/{name}")
