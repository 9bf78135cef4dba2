"""What the classes for Harbor and Inspect share. This needs neither of them."""

import asyncio
import io
import os
import tarfile
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from ortet import PlatformError
from ortet._frameworks import episode as episodes
from ortet._frameworks.commands import Command
from ortet._frameworks.episode import Episode, GuestError
from ortet._frameworks.files import unpack


@asynccontextmanager
async def started(**options):
    episode = Episode(**options)
    try:
        await episode.start("base", {})
        yield episode
    finally:
        await episode.close()


@asynccontextmanager
async def relay(url, limit):
    """Gives an address for `url`, whose connections break after `limit` bytes of replies."""
    breaks = []

    async def copy(reader, writer, left):
        with suppress(OSError):
            while data := await reader.read(min(left, 1 << 16)):
                writer.write(data)
                await writer.drain()
                left -= len(data)
        breaks.extend([writer] if left == 0 else [])
        writer.close()

    async def serve(reader, writer):
        replies, requests = await asyncio.open_connection(
            urlsplit(url).hostname, urlsplit(url).port
        )
        await asyncio.gather(copy(reader, requests, 1 << 40), copy(replies, writer, limit))

    server = await asyncio.start_server(serve, "127.0.0.1")
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", breaks
    server.close()


def test_a_command_runs_once_and_loses_nothing_when_its_connection_breaks(node):
    async def scenario():
        async with started() as episode, relay(node.url, 1 << 20) as (url, breaks):
            episode.guest.base_url = url
            command = Command(["sh", "-c", "echo ran >>count; cat; cat count"], input=text.encode())
            assert await command.check_output(episode) == f"{text}ran\n"
            return len(breaks)

    text = "".join(f"{number}\n" for number in range(200_000))
    assert asyncio.run(scenario()) >= 1


def test_a_sandbox_that_is_taken_away_is_not_the_guests_failure_and_that_is_kept(node):
    async def scenario():
        async with started() as episode:
            with pytest.raises(GuestError, match="nobody2"):
                await Command(["true"], user="nobody2").check_output(episode)
            assert episode.failure is None
            node.cli("rm", episode.id)
            with pytest.raises(PlatformError, match="taken away"):
                await Command(["true"]).check_output(episode)
            assert episode.failure

    asyncio.run(scenario())


def test_a_start_that_is_cancelled_leaves_no_sandbox(node):
    async def scenario():
        episode = Episode()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await episode.start("base", {})
        await episode.close()
        return episode.id

    assert asyncio.run(scenario())
    assert node.cli("ls", "--quiet").split() == []


@pytest.mark.parametrize(
    ("statuses", "wait", "fails"),
    [([429, 429], 60, False), ([429], 0, True), ([503], 0, False), ([500] * 3, 0, True)],
)
def test_a_create_waits_for_room_and_fails_as_the_platform(monkeypatch, statuses, wait, fails):
    monkeypatch.setenv("E2B_API_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("E2B_API_KEY", "e2b_0")
    monkeypatch.setattr(episodes, "RETRY_SECONDS", (0, 0))
    replies = iter(statuses)

    def answer(request):
        body = {"message": "no", "sandboxID": "made", "envdAccessToken": ""}
        return httpx.Response(next(replies, 201), json=body, headers={"Retry-After": "0.01"})

    options = {"base_url": "http://node", "transport": httpx.MockTransport(answer)}
    monkeypatch.setattr(episodes._wire, "node_options", lambda: options)

    async def scenario():
        with suppress(PlatformError):
            async with started(capacity_wait=wait) as episode:
                return episode.id

    assert asyncio.run(scenario()) == (None if fails else "made")


def crafted(*entries):
    """A tar of folders (`name/`), links (`name>target`), hard links (`name=target`) and files."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for text in entries:
            entry = tarfile.TarInfo(text)
            entry.mode = 0o4777
            for mark, kind in ((">", tarfile.SYMTYPE), ("=", tarfile.LNKTYPE)):
                if mark in text:
                    entry.name, entry.linkname = text.split(mark)
                    entry.type = kind
            if text.endswith("/"):
                entry.type = tarfile.DIRTYPE
            tar.addfile(entry)
    return io.BytesIO(packed.getvalue())


def test_a_crafted_tar_writes_and_links_nothing_outside_its_folder(tmp_path):
    target, secret = tmp_path / "target", tmp_path / "secret"
    secret.write_text("kept")
    target.mkdir()
    (target / "old").symlink_to(secret)
    (target / "up").symlink_to(tmp_path)
    climbing = ["root/../new", f"{tmp_path}/new", "root/up/new", "root/up/secret", "beside"]
    links = [f"root/a>{secret}", "root/b>../secret", "root/c=../secret", "root/d/e>../../secret"]
    indirect = ["root/here>.", "root/f>here/../secret", "root/here/g>../secret", "root/here/h"]
    good = ["root/old", "root/d/file", "root/d/link>../old"]
    unpack(crafted("root/", "root/d/", *climbing, *links, *indirect, *good), "name", target)

    assert (sorted(os.listdir(tmp_path)), secret.read_text()) == (["secret", "target"], "kept")
    assert sorted(os.listdir(target)) == ["d", "here", "old", "up"]
    assert sorted(os.listdir(target / "d")) == ["file", "link"]
    assert (target / "d/link").stat().st_mode & 0o7777 == 0o755
    with pytest.raises(tarfile.TarError):
        unpack(crafted(f"root>{secret}"), "name", tmp_path / "file")
