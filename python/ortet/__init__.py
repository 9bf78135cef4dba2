"""What ortet adds to the stock `e2b` SDK. `ortet.aio` has the same for `AsyncSandbox`.

A function that takes a sandbox takes its id too. Without a `Sandbox`, the E2B_* variables say
where the node is.
"""

from contextlib import suppress
from typing import Any, Unpack

import httpx
from e2b import Sandbox, SnapshotInfo

from . import _builds, _wire
from ._builds import BuildOptions, Log, PullOptions
from ._datasets import Dataset, DatasetOptions, create_dataset, datasets, delete_dataset
from ._diffs import Change, Diff, DiffSide, FileInfo, diff, list_files, patch, read_file
from ._forward import expose
from ._history import HistoryEntry, SandboxSummary, history, label, sandboxes, snapshots
from ._recordings import Recording, delete_recording, recordings
from ._snapshots import export_image, export_snapshot, import_snapshot, share
from ._webhooks import (
    Webhook,
    WebhookStatus,
    create_webhook,
    delete_webhook,
    is_signed,
    update_webhook,
    webhook_status,
    webhooks,
)
from ._wire import Connection, Event, ForkOptions, Network, PlatformError, Relative

__all__ = [
    "BuildOptions",
    "Change",
    "Connection",
    "Dataset",
    "DatasetOptions",
    "Diff",
    "DiffSide",
    "Event",
    "FileInfo",
    "ForkOptions",
    "HistoryEntry",
    "Network",
    "PlatformError",
    "PullOptions",
    "Recording",
    "Relative",
    "SandboxSummary",
    "Webhook",
    "WebhookStatus",
    "build",
    "connections",
    "create_dataset",
    "create_webhook",
    "datasets",
    "delete_dataset",
    "delete_recording",
    "delete_webhook",
    "diff",
    "events",
    "export_image",
    "export_snapshot",
    "expose",
    "failures",
    "fork",
    "fresh",
    "history",
    "import_snapshot",
    "is_signed",
    "label",
    "lineage",
    "list_files",
    "patch",
    "platform_failed",
    "pull",
    "read_file",
    "recordings",
    "rollback",
    "sandboxes",
    "service",
    "share",
    "snapshots",
    "update_webhook",
    "webhook_status",
    "webhooks",
]


def _call(sandbox: Sandbox | str, action: str, body: dict[str, Any] | None = None) -> Any:
    with httpx.Client(**_wire.client(sandbox)) as client:
        return _wire.answer(client.request(**_wire.request(sandbox, action, body)))


def fork(sandbox: Sandbox | str, count: int = 1, **options: Unpack[ForkOptions]) -> list[Sandbox]:
    """Makes running copies of a sandbox, which may be paused. If any fails, none is kept."""
    return _fork(sandbox, _wire.fork_body(count, options))


def fresh(
    sandbox: Sandbox | str,
    paths: _wire.Paths,
    *,
    start: SnapshotInfo | str | None = None,
    **options: Unpack[ForkOptions],
) -> Sandbox:
    """A new, offline sandbox in the state that `sandbox` started from, with only `paths` from it.

    Grade there, where nothing else that an agent did has any effect. `paths` are absolute. `start`
    names the template or snapshot to begin with, and is required if `sandbox` came from a snapshot.
    """
    [child] = _fork(sandbox, _wire.fresh_body(paths, start, options))
    return child


def _fork(sandbox: Sandbox | str, body: dict[str, Any]) -> list[Sandbox]:
    node = _wire.config(sandbox).get_api_params()
    ids, failure = _wire.children(_call(sandbox, "fork", body))
    try:
        if failure:
            raise failure
        return [Sandbox.connect(child, timeout=_wire.CONNECT_TIMEOUT, **node) for child in ids]
    except BaseException:
        for child in ids:
            with suppress(Exception):
                Sandbox.kill(child, **node)
        raise


def rollback(sandbox: Sandbox | str, snapshot: SnapshotInfo | str) -> None:
    """Puts a sandbox back to the state in a snapshot. The same object goes on working."""
    _call(sandbox, "rollback", _wire.rollback_body(snapshot))


def lineage(sandbox: Sandbox | str, *, ended: bool = False) -> list[Relative]:
    """The sandbox's whole family, each member after its parent. `ended` adds those that have."""
    return _wire.relatives(_call(sandbox, "lineage?ended=true" if ended else "lineage"))


def events(sandbox: Sandbox | str) -> list[Event]:
    """What has happened to a sandbox, oldest first. This works for a day after it has ended."""
    return _wire.events(_call(sandbox, "events"))


def connections(sandbox: Sandbox | str) -> list[Connection]:
    """Where a sandbox has connected, and what it has been refused: its latest 1,000 entries."""
    return _wire.connections(_call(sandbox, "connections"))


def failures(sandbox: Sandbox | str) -> list[Event]:
    """The events that no client asked for. Their blame is `guest`, `platform` or `unknown`."""
    return [event for event in events(sandbox) if event.blame != "client"]


def platform_failed(sandbox: Sandbox | str) -> bool:
    """Whether the episode met a failure that no code in it could cause, and should be discarded.

    A failure of `unknown` cause does not count, as the agent may be behind it. See `failures`.
    """
    return any(event.blame == "platform" for event in events(sandbox))


def build(
    name: str,
    context: _wire.File | None = None,
    *,
    on_log: Log | None = None,
    **options: Unpack[BuildOptions],
) -> str:
    """Makes the template `name` from a Dockerfile or a Compose project, and waits for it.

    `context` is the folder to upload: by default the current one, or that of the first compose
    file. The result names exactly this build. A failure is a `BuildException` if the files are at
    fault, and a `PlatformError` if the node is.
    """
    return _builds.run(name, _builds.of_folder(context, options), on_log)


def pull(
    name: str, image: str, *, on_log: Log | None = None, **options: Unpack[PullOptions]
) -> str:
    """Makes the template `name` from an image in a registry. The rest is as in `build`."""
    return _builds.run(name, _builds.of_image(image, options), on_log)


def service(sandbox: Sandbox, name: str) -> Sandbox:
    """The same sandbox, with its commands, files and terminals going to one Compose service.

    The name `@host` stands for the VM that holds the services.
    """
    return _wire.in_service(sandbox, name)
