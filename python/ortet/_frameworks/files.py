"""Copying files and folders as `docker cp` does. The image needs no `tar` and no shell."""

import asyncio
import logging
import os
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath
from typing import IO

from .._tree import Tree
from .commands import SILENCE, route
from .episode import Episode, GuestError, check_reply

# The name of the top entry of a tar, in both directions.
TOP = "root"

CHUNK_BYTES = 1 << 20

_log = logging.getLogger("ortet")


def _query(path: str) -> dict[str, str]:
    return {"path": posixpath.join("/", path)}


async def is_folder(episode: Episode, path: str, service: str | None = None) -> bool:
    async def stat() -> bool:
        method, headers = "/filesystem.Filesystem/Stat", route(service, 0)
        # With the dot, this follows a link and finds only a folder.
        request = _query(f"{path}/.")
        reply = await episode.guest.post(method, json=request, headers=headers, timeout=SILENCE)
        if reply.status_code in (400, 404):
            return False
        check_reply(reply)
        return bool(reply.json()["entry"]["type"] == "FILE_TYPE_DIRECTORY")

    return await episode.attempt(stat)


async def upload(episode: Episode, source: Path, target: str, service: str | None = None) -> None:
    """Root owns what arrives. A folder is merged into `target`."""
    with tempfile.TemporaryFile() as archive:
        await asyncio.to_thread(Tree({TOP: source}).pack, archive)

        async def chunks() -> AsyncIterator[bytes]:
            archive.seek(0)
            while chunk := archive.read(CHUNK_BYTES):
                yield chunk

        async def put() -> None:
            query, headers = _query(target), route(service, 0)
            reply = await episode.guest.put(
                "/tree", params=query, headers=headers, content=chunks(), timeout=SILENCE
            )
            check_reply(reply)

        await episode.attempt(put)


async def download(episode: Episode, source: str, target: Path, service: str | None = None) -> None:
    """A folder is merged into `target`. A file becomes `target`, or goes into it if it is one."""
    with tempfile.TemporaryFile() as archive:

        async def get() -> None:
            archive.seek(0)
            archive.truncate()
            async with episode.guest.stream(
                "GET", "/tree", params=_query(source), headers=route(service, 0), timeout=SILENCE
            ) as reply:
                if not reply.is_success:
                    await reply.aread()
                    check_reply(reply)
                async for chunk in reply.aiter_bytes():
                    archive.write(chunk)

        await episode.attempt(get)
        archive.seek(0)
        try:
            await asyncio.to_thread(unpack, archive, PurePosixPath(source).name, target)
        except tarfile.TarError as error:
            raise GuestError(f"the guest's tar of {source} is bad: {error}", "internal") from error


def unpack(archive: IO[bytes], name: str, target: Path) -> None:
    """Writes the tar of something called `name`. The guest may have crafted every byte of it.

    Nothing is written through a link, and no link that is made leads out of `target`.
    """
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        top = tar.next()
        if top is None or top.name != TOP or not (top.isdir() or top.isreg()):
            raise tarfile.ReadError("it does not start with a file or a folder")
        if top.isreg():
            file = target / name if target.is_dir() else target
            file.parent.mkdir(parents=True, exist_ok=True)
            return _write(tar, top, file)
        target.mkdir(parents=True, exist_ok=True)
        target = target.resolve()
        skipped = []
        for entry in tar:
            path = PurePosixPath(entry.name)
            if entry is top:
                continue
            if path.parts[:1] == (TOP,) and _is_safe(entry, inner := path.relative_to(TOP), target):
                _write(tar, entry, target / inner)
            else:
                skipped.append(entry.name)
        if skipped:
            _log.warning("%d entries of %s were left out: %.300r", len(skipped), name, skipped)


def _is_safe(entry: tarfile.TarInfo, path: PurePosixPath, target: Path) -> bool:
    parent = target / path.parent
    if not path.parts or ".." in path.parts or "\\" in entry.name:
        return False
    if os.path.realpath(parent) != str(parent) or not os.path.isdir(parent):
        return False
    if not entry.issym():
        return entry.isdir() or entry.isreg()
    # A `..` after a name would climb from wherever that name leads, if it is a link too.
    link = posixpath.normpath(entry.linkname)
    is_plain = PurePosixPath(link) == PurePosixPath(entry.linkname) and not posixpath.isabs(link)
    return is_plain and posixpath.normpath(path.parent / link).split("/")[0] != ".."


def _write(tar: tarfile.TarFile, entry: tarfile.TarInfo, path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        if entry.isdir():
            return
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    if entry.isdir():
        path.mkdir()
    elif entry.issym():
        path.symlink_to(entry.linkname)
    elif content := tar.extractfile(entry):
        with path.open("xb") as output:
            shutil.copyfileobj(content, output, CHUNK_BYTES)
        path.chmod(entry.mode & 0o755 | 0o600)
        if 0 <= entry.mtime < 1 << 33:
            os.utime(path, (entry.mtime, entry.mtime))
