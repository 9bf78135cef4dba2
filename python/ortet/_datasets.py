"""Datasets. The E2B_* variables say where the node is."""

import shutil
import tarfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Literal, TypedDict, Unpack
from urllib.parse import quote

from . import _builds, _wire
from ._builds import Log

IMAGE_SCHEME = "docker://"


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset. `f"{name}:{version}"` always means these very files."""

    name: str
    version: str
    tags: list[str]
    created_at: datetime
    stored_bytes: int


class _AnyOptions(TypedDict, total=False):
    min_free_disk_mb: int
    """How much a sandbox can add to a writable mount."""
    runtime: Literal["vm", "process"]
    """What unpacks the files. Sandboxes of either runtime can mount the result."""


class _FileOptions(_AnyOptions, total=False):
    owner: str
    """`UID` or `UID:GID`, for every file. By default 1000, which is `user` in `base`."""
    follow_links: bool
    """Whether to store what the links in a folder point to, in place of the links."""


class _ImageOptions(_AnyOptions, total=False):
    username: str
    password: str


class DatasetOptions(_FileOptions, _ImageOptions, total=False):
    """How to make a dataset."""


@dataclass(frozen=True)
class _Files:
    """A folder, or a tar archive."""

    path: Path
    follow_links: bool

    def pack(self, output: IO[bytes]) -> None:
        if not self.path.is_dir():
            with self.path.open("rb") as archive:
                return shutil.copyfileobj(archive, output)
        with tarfile.open(
            fileobj=output, mode="w", format=tarfile.GNU_FORMAT, dereference=self.follow_links
        ) as tar:
            for child in sorted(self.path.iterdir()):
                tar.add(child, child.name, filter=self._checked)

    def _checked(self, entry: tarfile.TarInfo) -> tarfile.TarInfo:
        """Refuses a link that works here and would lead elsewhere in a sandbox."""
        link = self.path / entry.name
        if (
            entry.issym()
            and link.exists()
            and (entry.linkname.startswith("/") or not link.resolve().is_relative_to(self.path))
        ):
            raise ValueError(
                f"the link {link} is absolute or leads out of the folder, so a sandbox could not "
                "follow it; follow_links=True stores what links point to"
            )
        return entry


def _recipe(source: _wire.File, options: DatasetOptions) -> _builds.Recipe:
    new = {"minFreeDiskMb": options.get("min_free_disk_mb"), "runtime": options.get("runtime")}
    if isinstance(source, str) and source.startswith(IMAGE_SCHEME):
        _builds.refuse_others("an image's dataset", options, _ImageOptions.__optional_keys__)
        login = {"username": options.get("username"), "password": options.get("password")}
        image = {"image": source.removeprefix(IMAGE_SCHEME)} | login
        return _builds.Recipe("pull", image, None, {}, new, "/datasets")
    _builds.refuse_others("a dataset of files", options, _FileOptions.__optional_keys__)
    files = _Files(Path(source).resolve(strict=True), options.get("follow_links", False))
    return _builds.Recipe("files", {"owner": options.get("owner")}, files, {}, new, "/datasets")


def _exact_name(name: str, build: str) -> str:
    return f"{name.partition(':')[0]}:{build.partition(':')[2]}"


def create_dataset(
    name: str, source: _wire.File, *, on_log: Log | None = None, **options: Unpack[DatasetOptions]
) -> str:
    """Makes a version of the dataset `name[:tag]`, waits for it, and gives its `NAME:VERSION`.

    `source` is a folder, a tar archive, or `docker://IMAGE`. Failures are as in `build`.
    """
    return _exact_name(name, _builds.run(name, _recipe(source, options), on_log))


async def create_dataset_async(
    name: str, source: _wire.File, *, on_log: Log | None = None, **options: Unpack[DatasetOptions]
) -> str:
    """See `ortet.create_dataset`."""
    return _exact_name(name, await _builds.run_async(name, _recipe(source, options), on_log))


def datasets() -> list[Dataset]:
    """Every version of the team's datasets, by name, and each one's newest first."""
    with _wire.node_client() as client:
        items = _wire.answer(client.get("/datasets"))
    return [
        Dataset(
            it["name"],
            it["version"],
            it["tags"],
            datetime.fromisoformat(it["createdAt"]),
            it["bytes"],
        )
        for it in items
    ]


def delete_dataset(name: str) -> None:
    """Deletes a dataset, or as `NAME:TAG` or `NAME:VERSION` one version. Mounts of it go on."""
    with _wire.node_client() as client:
        _wire.answer(client.delete(f"/datasets/{quote(name, safe='')}"))
