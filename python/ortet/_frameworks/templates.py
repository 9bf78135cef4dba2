"""Templates that are named after their content, and built only if the node lacks them."""

import asyncio
import hashlib
import json
import re
from dataclasses import replace

import httpx
from e2b import NotFoundException, RateLimitException

from .. import _builds, _wire
from .._builds import Log, Recipe
from .._tree import Tree
from .._wire import PlatformError

# The attempts at one task start together, and should upload its files once.
_under_way: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Task[None]] = {}

# Each attempt asks for a forced build, and one is enough.
_rebuilt: set[str] = set()


def name_of(label: str, recipe: Recipe) -> str:
    """vCPUs and RAM are not part of it, since a template starts at any size."""
    template = {key: recipe.template.get(key) for key in ("minFreeDiskMb", "runtime")}
    assert recipe.files is None or isinstance(recipe.files, Tree)
    files = recipe.files.digest() if recipe.files else None
    content = json.dumps([recipe.source, recipe.settings, template, files], sort_keys=True)
    words = re.sub("[^a-z0-9]+", "-", label.lower())[:40].strip("-")
    return f"{words}-{hashlib.sha256(content.encode()).hexdigest()[:20]}"


async def provide(label: str, recipe: Recipe, on_log: Log, force: bool = False) -> str:
    """Gives the name of a ready template."""
    name = await asyncio.to_thread(name_of, label, recipe)
    key = (asyncio.get_running_loop(), name)
    if key not in _under_way:
        force = force and name not in _rebuilt
        _under_way[key] = asyncio.create_task(_build_if_missing(name, recipe, on_log, force))
        _under_way[key].add_done_callback(lambda _: _under_way.pop(key))
    # One attempt's timeout must not end the wait of the others.
    await asyncio.shield(_under_way[key])
    return name


async def _build_if_missing(name: str, recipe: Recipe, on_log: Log, force: bool) -> None:
    if force and recipe.kind != "pull":
        recipe = replace(recipe, settings=recipe.settings | {"force": True})
    try:
        if force or not await _is_ready(name):
            await _builds.run_async(name, recipe, on_log)
    except (httpx.TransportError, RateLimitException) as error:
        raise PlatformError(f"the node cannot build {name} now: {error!r}") from error
    if force:
        _rebuilt.add(name)


async def _is_ready(name: str) -> bool:
    async with httpx.AsyncClient(**_wire.node_options()) as node:
        reply = await node.get(f"/v2/templates/{name}", timeout=_builds.REQUEST_SECONDS)
    try:
        build = _wire.answer(reply).get("defaultBuild")
    except NotFoundException:
        return False
    return bool(build and build["status"] == "ready")
