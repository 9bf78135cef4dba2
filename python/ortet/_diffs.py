"""Diffs, and the files of a state: a sandbox, a snapshot or a template."""

import os
import warnings
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from urllib.parse import unquote, urlencode

import httpx
from e2b import AsyncSandbox, Sandbox, SnapshotInfo

from . import _wire
from ._wire import File, Paths

State = Sandbox | AsyncSandbox | SnapshotInfo | str
_Query = list[tuple[str, str]]

_UNFLUSHED = "the files that a guest had not synced are missing: the node could not flush them"


@dataclass(frozen=True)
class DiffSide:
    """One of the two states of a diff. For a `fork`, `id` is the parent's."""

    kind: Literal["sandbox", "snapshot", "template", "fork", "create", "nearest"]
    id: str
    description: str
    flushed: bool
    """False if it lacks the files that its guest had not synced."""


@dataclass(frozen=True)
class FileInfo:
    """A file, folder or link. Bytes of a path that are not UTF-8 are surrogates, as in `os`."""

    path: str
    type: Literal["file", "folder", "symlink", "character", "block", "fifo", "socket"]
    size: int
    mode: int
    uid: int
    gid: int
    modified: datetime | None
    """The guest's own word."""
    target: str | None


@dataclass(frozen=True)
class Change:
    """A path at which two states differ."""

    path: str
    change: Literal["added", "changed", "removed"]
    differs: tuple[Literal["type", "content", "target", "mode", "owner", "xattrs"], ...]
    before: FileInfo | None
    after: FileInfo | None


@dataclass(frozen=True)
class Diff:
    """What changed from one state to another, by path."""

    before: DiffSide
    after: DiffSide
    changes: list[Change]


def diff(a: State, b: State | None = None, *, paths: Paths = ()) -> Diff:
    """The files that changed from `a` to `b`, or in `a` since it was forked or created.

    With `paths`, only those files and folders are compared.
    """
    found = _get("diff", [a, b], _both(a, b, paths)).json()
    changes = [_change(it) for it in found["changes"]]
    return Diff(_side(found["from"]), _side(found["to"]), changes)


def patch(a: State, b: State | None = None, *, paths: Paths = (), relative: File = "/") -> bytes:
    """The same changes as a patch, which `git apply` takes in a copy of the folder `relative`."""
    query = [*_both(a, b, paths), ("relative", os.fspath(relative))]
    return _get("diff/patch", [a, b], query).content


def list_files(state: State, path: File = "/") -> list[FileInfo]:
    """The entries of a folder, or else the one thing at `path`. No link is followed."""
    found = _get("disk/entries", [state], [("of", _name(state)), ("path", os.fspath(path))]).json()
    _side(found["of"])
    entries = found["entries"] if found["entry"]["type"] == "folder" else [found["entry"]]
    return [_info(_exact(it, "path"), it) for it in entries]


def read_file(state: State, path: File) -> bytes:
    """The bytes of a regular file. No link is followed."""
    return _get("disk/content", [state], [("of", _name(state)), ("path", os.fspath(path))]).content


def _name(state: State) -> str:
    if isinstance(state, str):
        return state
    return state.snapshot_id if isinstance(state, SnapshotInfo) else state.sandbox_id


def _both(a: State, b: State | None, paths: Paths) -> _Query:
    if isinstance(paths, str):
        raise TypeError(f"paths must be a list, such as [{paths!r}]")
    states = [("to", _name(a))] if b is None else [("from", _name(a)), ("to", _name(b))]
    return states + [("path", os.fspath(path)) for path in paths]


def _get(route: str, states: list[State | None], query: _Query) -> httpx.Response:
    sandbox = next((it for it in states if isinstance(it, Sandbox | AsyncSandbox)), "")
    node = _wire.config(sandbox)
    url = f"{node.api_url.rstrip('/')}/{route}?{urlencode(query, errors='surrogateescape')}"
    headers = {**node.headers, "X-API-Key": node.api_key or ""}
    with httpx.Client(**_wire.client(sandbox)) as client:
        response = client.get(url, headers=headers, timeout=_wire.START_TIMEOUT)
    if not response.is_success:
        raise _wire.error(response.status_code, _wire.message(response))
    if "ortet-flushed" in response.headers:
        warnings.warn(_UNFLUSHED, stacklevel=3)
    return response


def _side(it: dict[str, Any]) -> DiffSide:
    if not it["flushed"]:
        warnings.warn(_UNFLUSHED, stacklevel=3)
    return DiffSide(it["kind"], it["id"], it["description"], it["flushed"])


def _exact(it: dict[str, Any], key: str) -> str:
    raw = it.get(f"raw{key.title()}")
    return str(it[key]) if raw is None else unquote(raw, errors="surrogateescape")


def _info(path: str, it: dict[str, Any]) -> FileInfo:
    return FileInfo(
        path=path,
        type=it["type"],
        size=it["size"],
        mode=it["mode"],
        uid=it["uid"],
        gid=it["gid"],
        modified=datetime.fromisoformat(it["modified"]) if "modified" in it else None,
        target=_exact(it, "target") if "target" in it else None,
    )


def _change(it: dict[str, Any]) -> Change:
    path = _exact(it, "path")
    before, after = (_info(path, it[side]) if side in it else None for side in ("before", "after"))
    return Change(path, it["change"], tuple(it.get("differs", ())), before, after)
