"""Local files that go to the node or into a sandbox, as a tar."""

import hashlib
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import IO


@dataclass(frozen=True)
class Tree:
    """The keys are paths in the tar, where `.` is its top."""

    paths: Mapping[str, Path] = field(default_factory=dict)
    """Files and folders. A link is followed only if it is named here."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """Files that exist only in the tar. They replace those of the same name."""
    left_out: tuple[str, ...] = ()
    """Patterns for the names of files and folders to skip, at any depth."""

    def pack(self, output: IO[bytes]) -> None:
        """Equal files give equal bytes, so the node can tell that it has them already."""
        with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for name, path, found in self._entries():
                entry = tarfile.TarInfo(name)
                entry.mode, entry.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
                if stat.S_ISREG(found.st_mode):
                    entry.size = found.st_size
                    with path.open("rb") as content:
                        tar.addfile(entry, content)
                elif stat.S_ISLNK(found.st_mode):
                    entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
                    tar.addfile(entry)
                else:
                    entry.type = tarfile.DIRTYPE
                    tar.addfile(entry)
            for name, text in sorted(self.texts.items()):
                entry, data = tarfile.TarInfo(name), text.encode()
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))

    def digest(self) -> str:
        """A hash without the files' times, so that a new checkout of the same files has it too."""
        whole = hashlib.sha256(repr(sorted(self.texts.items())).encode())
        for name, path, found in self._entries():
            content = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
            if stat.S_ISREG(found.st_mode):
                content = _file_digest(path, found.st_size, found.st_ctime_ns)
            # Python writes these by itself, beside a task's source.
            if "__pycache__" not in name.split("/"):
                whole.update(repr((name, found.st_mode, content)).encode())
        return whole.hexdigest()

    def _entries(self) -> Iterator[tuple[str, Path, os.stat_result]]:
        paths: dict[str, Path] = {}
        for name, top in sorted(self.paths.items()):
            paths.update(self._walk(name, top.resolve(strict=True)))
        for name, path in sorted(paths.items()):
            found = path.lstat()
            is_portable = stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            if is_portable and name != "." and name not in self.texts:
                yield name, path, found

    def _walk(self, name: str, path: Path) -> Iterator[tuple[str, Path]]:
        yield name, path
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                if not any(fnmatch(child.name, pattern) for pattern in self.left_out):
                    yield from self._walk(posixpath.normpath(f"{name}/{child.name}"), child)


@lru_cache(maxsize=1 << 16)
def _file_digest(path: Path, *_version: int) -> str:
    """Every attempt at a task asks again, and its files may be gigabytes."""
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
