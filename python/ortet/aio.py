"""The functions of `ortet`, for `AsyncSandbox`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, Unpack

import httpx
from e2b import AsyncSandbox, SnapshotInfo

from . import (
    _builds,
    _datasets,
    _diffs,
    _forward,
    _history,
    _recordings,
    _snapshots,
    _webhooks,
    _wire,
)
from ._builds import BuildOptions, Log, PullOptions
from ._wire import Connection, Event, ForkOptions, Relative

__all__ = [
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

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _on_a_thread(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, Awaitable[_Result]]:
    @wraps(function)
    async def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return await asyncio.to_thread(function, *args, **kwargs)

    return call


create_dataset = _datasets.create_dataset_async
datasets = _on_a_thread(_datasets.datasets)
delete_dataset = _on_a_thread(_datasets.delete_dataset)
delete_recording = _on_a_thread(_recordings.delete_recording)
diff = _on_a_thread(_diffs.diff)
export_image = _on_a_thread(_snapshots.export_image)
export_snapshot = _on_a_thread(_snapshots.export_snapshot)
expose = _forward.expose_async
history = _on_a_thread(_history.history)
import_snapshot = _on_a_thread(_snapshots.import_snapshot)
label = _on_a_thread(_history.label)
list_files = _on_a_thread(_diffs.list_files)
patch = _on_a_thread(_diffs.patch)
read_file = _on_a_thread(_diffs.read_file)
recordings = _on_a_thread(_recordings.recordings)
sandboxes = _on_a_thread(_history.sandboxes)
share = _on_a_thread(_snapshots.share)
snapshots = _on_a_thread(_history.snapshots)

create_webhook = _on_a_thread(_webhooks.create_webhook)
delete_webhook = _on_a_thread(_webhooks.delete_webhook)
update_webhook = _on_a_thread(_webhooks.update_webhook)
webhook_status = _on_a_thread(_webhooks.webhook_status)
webhooks = _on_a_thread(_webhooks.webhooks)
is_signed = _webhooks.is_signed


async def _call(
    sandbox: AsyncSandbox | str, action: str, body: dict[str, Any] | None = None
) -> Any:
    async with httpx.AsyncClient(**_wire.client(sandbox)) as client:
        return _wire.answer(await client.request(**_wire.request(sandbox, action, body)))


async def fork(
    sandbox: AsyncSandbox | str, count: int = 1, **options: Unpack[ForkOptions]
) -> list[AsyncSandbox]:
    """See `ortet.fork`."""
    return await _fork(sandbox, _wire.fork_body(count, options))


async def fresh(
    sandbox: AsyncSandbox | str,
    paths: _wire.Paths,
    *,
    start: SnapshotInfo | str | None = None,
    **options: Unpack[ForkOptions],
) -> AsyncSandbox:
    """See `ortet.fresh`."""
    [child] = await _fork(sandbox, _wire.fresh_body(paths, start, options))
    return child


async def _fork(sandbox: AsyncSandbox | str, body: dict[str, Any]) -> list[AsyncSandbox]:
    node = _wire.config(sandbox).get_api_params()
    ids, failure = _wire.children(await _call(sandbox, "fork", body))
    try:
        if failure:
            raise failure
        connects = (
            AsyncSandbox.connect(child, timeout=_wire.CONNECT_TIMEOUT, **node) for child in ids
        )
        return list(await asyncio.gather(*connects))
    except BaseException:
        kills = (AsyncSandbox.kill(child, **node) for child in ids)
        await asyncio.gather(*kills, return_exceptions=True)
        raise


async def rollback(sandbox: AsyncSandbox | str, snapshot: SnapshotInfo | str) -> None:
    """See `ortet.rollback`."""
    await _call(sandbox, "rollback", _wire.rollback_body(snapshot))


async def lineage(sandbox: AsyncSandbox | str, *, ended: bool = False) -> list[Relative]:
    """See `ortet.lineage`."""
    return _wire.relatives(await _call(sandbox, "lineage?ended=true" if ended else "lineage"))


async def events(sandbox: AsyncSandbox | str) -> list[Event]:
    """See `ortet.events`."""
    return _wire.events(await _call(sandbox, "events"))


async def connections(sandbox: AsyncSandbox | str) -> list[Connection]:
    """See `ortet.connections`."""
    return _wire.connections(await _call(sandbox, "connections"))


async def failures(sandbox: AsyncSandbox | str) -> list[Event]:
    """See `ortet.failures`."""
    return [event for event in await events(sandbox) if event.blame != "client"]


async def platform_failed(sandbox: AsyncSandbox | str) -> bool:
    """See `ortet.platform_failed`."""
    return any(event.blame == "platform" for event in await events(sandbox))


async def build(
    name: str,
    context: _wire.File | None = None,
    *,
    on_log: Log | None = None,
    **options: Unpack[BuildOptions],
) -> str:
    """See `ortet.build`."""
    return await _builds.run_async(name, _builds.of_folder(context, options), on_log)


async def pull(
    name: str, image: str, *, on_log: Log | None = None, **options: Unpack[PullOptions]
) -> str:
    """See `ortet.pull`."""
    return await _builds.run_async(name, _builds.of_image(image, options), on_log)


def service(sandbox: AsyncSandbox, name: str) -> AsyncSandbox:
    """See `ortet.service`. It sends no request, so there is nothing to await."""
    return _wire.in_service(sandbox, name)
