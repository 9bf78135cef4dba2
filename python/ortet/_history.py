"""Histories, labels, and sandboxes that have ended."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from urllib.parse import quote, urlencode

import httpx
from e2b import SnapshotInfo

from . import _wire

Subject = _wire.AnySandbox | SnapshotInfo
Kind = Literal["command", "terminal", "file", "program", "connection", "event", "gap"]
State = Literal["running", "paused", "ended"]

_SANDBOX_ID = re.compile("i[a-z0-9]{20}")


@dataclass(frozen=True)
class Output:
    """The two ends of what a command has printed. `head` is all of it if nothing is omitted."""

    bytes: int = 0
    head: str = ""
    omitted_bytes: int = 0
    tail: str = ""


@dataclass(frozen=True)
class Command:
    """A command or a terminal. It is `detached` if no client has read it to its end."""

    text: str
    argv: list[str]
    state: Literal["running", "exited", "failed", "detached"]
    user: str | None = None
    cwd: str | None = None
    service: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    error: str | None = None
    stdout: Output = Output()
    stderr: Output = Output()


@dataclass(frozen=True)
class FileOperation:
    """What a client did to a file or folder."""

    operation: Literal["write", "read", "remove", "move", "mkdir"]
    path: str
    destination: str | None = None
    user: str | None = None
    service: str | None = None
    bytes: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Program:
    """A program that was started inside. This is the guest's own word."""

    argv: list[str]
    uid: int
    pid: int | None = None
    parent_pid: int | None = None
    cwd: str | None = None


@dataclass(frozen=True)
class Gap:
    """Stands for what a history lacks."""

    reason: str
    entries: int | None = None


@dataclass(frozen=True)
class HistoryEntry:
    """One thing that was done. It has the field that `kind` names, and a terminal has `command`."""

    id: str
    sandbox_id: str
    """Where it happened, which for an inherited entry is an ancestor."""
    time: datetime
    kind: Kind
    source: Literal["host", "guest"]
    ended_at: datetime | None = None
    undone_by: str | None = None
    """The id of the `rolled_back` event that took it back."""
    command: Command | None = None
    file: FileOperation | None = None
    program: Program | None = None
    connection: _wire.Connection | None = None
    event: _wire.Event | None = None
    gap: Gap | None = None


@dataclass(frozen=True)
class SandboxSummary:
    """A sandbox, which may have ended. `end_at` is its deadline, or when it paused or ended."""

    sandbox_id: str
    template_id: str
    state: State
    started_at: datetime
    end_at: datetime
    metadata: dict[str, str]


def history(
    of: Subject,
    *,
    kinds: Iterable[Kind] = (),
    inherited: bool = True,
    apart_from: _wire.AnySandbox | None = None,
) -> list[HistoryEntry]:
    """What was done in a sandbox, which may have ended, or up to a snapshot. Oldest first.

    It begins with what its ancestors did before it was forked, unless `inherited` is False. With
    `apart_from`, it begins where it parted from that other sandbox.
    """
    query = {
        "kind": kinds if isinstance(kinds, str) else ",".join(kinds),
        "inherited": "true" if inherited else "false",
        "limit": "1000",
    }
    if apart_from is not None:
        query["apartFrom"] = _id(apart_from)
    return [_entry(item) for item in _pages(of, f"{_path(of)}/history", query)]


def label(of: Subject, labels: Mapping[str, str | float | None]) -> dict[str, str]:
    """Sets labels of a sandbox, which may have ended, or of a snapshot, and gives them all.

    A number is stored as text, and None removes a label.
    """
    metadata = {key: None if value is None else str(value) for key, value in labels.items()}
    with _client(of) as client:
        reply = client.patch(f"{_path(of)}/metadata", json={"metadata": metadata})
    return dict(_wire.answer(reply)["metadata"])


def sandboxes(
    metadata: Mapping[str, str | float] | None = None, *, state: State | None = None
) -> list[SandboxSummary]:
    """The sandboxes that have all these labels, also those that have ended. The latest is first."""
    query = {"metadata": _filter(metadata), "state": state or "running,paused,ended"}
    return [
        SandboxSummary(
            sandbox_id=it["sandboxID"],
            template_id=it["templateID"],
            state=it["state"],
            started_at=datetime.fromisoformat(it["startedAt"]),
            end_at=datetime.fromisoformat(it["endAt"]),
            metadata=it.get("metadata", {}),
        )
        for it in _pages("", "/v2/sandboxes", query)
    ]


def snapshots(metadata: Mapping[str, str | float] | None = None) -> list[SnapshotInfo]:
    """The snapshots that have all these labels. The latest is first."""
    found = _pages("", "/snapshots", {"metadata": _filter(metadata)})
    return [SnapshotInfo(snapshot_id=it["snapshotID"], names=it["names"]) for it in found]


def _id(of: Subject) -> str:
    if isinstance(of, str):
        return of
    return of.snapshot_id if isinstance(of, SnapshotInfo) else of.sandbox_id


def _path(of: Subject) -> str:
    collection = "sandboxes" if _SANDBOX_ID.fullmatch(_id(of)) else "snapshots"
    return f"/{collection}/{quote(_id(of), safe='')}"


def _filter(metadata: Mapping[str, str | float] | None) -> str:
    pairs = (metadata or {}).items()
    return urlencode({quote(key, safe=""): quote(str(value), safe="") for key, value in pairs})


def _client(of: Subject) -> httpx.Client:
    """A client of the node that `of` came from, or else of the one that the variables name."""
    sandbox = "" if isinstance(of, SnapshotInfo) else of
    node = _wire.config(sandbox)
    headers = {**node.headers, "X-API-Key": node.api_key or ""}
    options = _wire.client(sandbox)
    return httpx.Client(
        base_url=node.api_url, headers=headers, timeout=node.request_timeout, **options
    )


def _pages(of: Subject, path: str, query: dict[str, str]) -> Iterator[dict[str, Any]]:
    with _client(of) as client:
        while True:
            reply = client.get(path, params=query)
            yield from _wire.answer(reply)
            if "x-next-token" not in reply.headers:
                return
            query = query | {"nextToken": reply.headers["x-next-token"]}


def _fields(kind: type[Any], item: dict[str, Any]) -> dict[str, Any]:
    """The keys of `item` that the dataclass has, by their names in Python."""
    named = {re.sub("([A-Z]+)", r"_\1", key).lower(): value for key, value in item.items()}
    return {name: value for name, value in named.items() if name in kind.__dataclass_fields__}


def _entry(item: dict[str, Any]) -> HistoryEntry:
    entry = _fields(HistoryEntry, item)
    for name in entry.keys() & {"time", "ended_at"}:
        entry[name] = datetime.fromisoformat(entry[name])
    if "command" in entry:
        command = _fields(Command, entry["command"])
        for name in command.keys() & {"stdout", "stderr"}:
            command[name] = Output(**_fields(Output, command[name]))
        entry["command"] = Command(**command)
    for name, kind in (("file", FileOperation), ("program", Program), ("gap", Gap)):
        if name in entry:
            entry[name] = kind(**_fields(kind, entry[name]))
    if "connection" in entry:
        [entry["connection"]] = _wire.connections({"connections": [entry["connection"]]})
    if "event" in entry:
        [entry["event"]] = _wire.events([entry["event"] | {"time": item["time"]}])
    return HistoryEntry(**entry)
