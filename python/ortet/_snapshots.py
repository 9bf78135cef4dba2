"""Moving and sharing snapshots. The E2B_* variables say where the node is."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from e2b import SnapshotInfo

from . import _wire
from ._wire import File


def _segment(snapshot: SnapshotInfo | str) -> str:
    return quote(snapshot if isinstance(snapshot, str) else snapshot.snapshot_id, safe="")


def _save(snapshot: SnapshotInfo | str, body: dict[str, Any], file: Path) -> None:
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is not a regular file")
    with (
        tempfile.TemporaryDirectory(dir=file.parent) as folder,
        _wire.node_client() as client,
        client.stream("POST", f"/templates/{_segment(snapshot)}/export", json=body) as reply,
    ):
        if not reply.is_success:
            reply.read()
            _wire.answer(reply)
        draft = Path(folder, "draft")
        draft.touch(0o600)
        with draft.open("wb") as output:
            output.writelines(reply.iter_bytes())
            output.flush()
            os.fsync(output.fileno())
        draft.replace(file)


def export_snapshot(
    snapshot: SnapshotInfo | str, file: File, *, memory: bool | None = None
) -> None:
    """Writes a snapshot to one file, whole or not at all.

    If it has RAM, `memory` must say whether that goes too, with its processes and its secrets.
    """
    _save(snapshot, {"memory": memory}, Path(file))


def export_image(snapshot: SnapshotInfo | str, file: File, name: str = "snapshot:latest") -> None:
    """Writes a snapshot's files as the archive of a plain OCI image."""
    _save(snapshot, {"image": name}, Path(file))


def import_snapshot(file: File, *, name: str | None = None) -> str:
    """Makes a snapshot of an exported file, and gives its id. One with RAM takes the admin key."""
    with open(file, "rb") as content, _wire.node_client() as client:
        query = {} if name is None else {"name": name}
        reply = client.post("/snapshots/import", params=query, content=content)
    return str(_wire.answer(reply)["snapshotID"])


def share(
    template: SnapshotInfo | str,
    teams: Iterable[str] = (),
    *,
    public: bool = False,
    with_memory: bool = False,
) -> None:
    """Sets the whole list of other teams that may start from all that has this name.

    A snapshot takes `with_memory`, since its RAM and its deleted files go too.
    """
    if isinstance(teams, str):
        raise TypeError(f"teams must be a list, such as [{teams!r}]")
    body = {"public": public, "sharedWith": list(teams), "shareMemory": with_memory}
    with _wire.node_client() as client:
        _wire.answer(client.patch(f"/v2/templates/{_segment(template)}", json=body))
