"""The local files that a Compose project names.

Tasks share files through `..`, and sit beside logs and data sets. So the upload has just the paths
that the project names, laid out under the nearest folder that holds them all.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._frameworks import compose
from .._tree import Tree

# Inspect writes its logs beside the task, while the task runs.
LEFT_OUT = ("*.eval",)


def upload(
    documents: Mapping[Path | None, dict[str, Any]],
    folder: Path,
    file: Path | None,
    variables: Mapping[str, str],
) -> tuple[Tree, list[str]]:
    """The files, and the paths of the compose files among them.

    `documents` is from `compose.with_includes`. `file` is None for a project that is in memory.
    """
    paths = {path for path in (file, *documents) if path}
    for origin, document in documents.items():
        base = origin.parent if origin else folder
        names = [*_relative_names(document), *([".env"] if origin or file else [])]
        for name in names:
            # If only Compose can work out a path, it may be anywhere in the folder.
            if (expanded := compose.expand(name, variables)) is None:
                paths.add(base)
            elif not os.path.isabs(expanded):
                paths.add(Path(os.path.normpath(base / expanded)))
    # Generated files have these. An absolute mount, in contrast, is the host's and is refused.
    contexts = {}
    for name, service in compose.services(documents[None]).items():
        context = compose.expand(_build(service).get("context", "."), variables)
        if context and os.path.isabs(context):
            contexts[name] = Path(os.path.normpath(context))
    paths = {path for path in (*paths, *contexts.values()) if path.exists()}
    folders = [path if path.is_dir() else path.parent for path in paths]
    root = os.path.commonpath([folder, *folders, *contexts.values()])

    def place(path: Path) -> str:
        return path.relative_to(root).as_posix()

    added = {}
    if not file:
        added[place(folder / f"{compose.ADDED}project.json")] = json.dumps(documents[None])
    if contexts:
        moved = {name: f"{compose.PROJECT}/{place(path)}" for name, path in contexts.items()}
        services = {name: {"build": {"context": path}} for name, path in moved.items()}
        added[place(folder / f"{compose.ADDED}build.json")] = compose.literal(
            {"services": services}
        )
    tree = Tree({place(path): path for path in paths}, left_out=LEFT_OUT)
    return compose.add_files(tree, place(folder), added), [*([place(file)] if file else []), *added]


def _build(service: Mapping[str, Any]) -> dict[str, Any]:
    build = service.get("build") or {}
    return build if isinstance(build, dict) else {"context": build}


def _relative_names(document: Mapping[str, Any]) -> Iterator[str]:
    def of(entries: Any, key: str) -> Iterator[str]:
        for entry in compose.as_list(entries):
            yield from compose.as_list(entry.get(key) if isinstance(entry, dict) else entry)

    for included in compose.as_list(document.get("include")):
        if isinstance(included, dict):
            yield from of(included, "env_file")
            yield from of(included, "project_directory")
    for kind in ("configs", "secrets"):
        yield from of(list((document.get(kind) or {}).values()), "file")
    for service in compose.services(document).values():
        yield from of(service.get("env_file"), "path")
        yield from of(service.get("label_file"), "path")
        if "build" in service:
            context = _build(service).get("context", ".")
            yield context
            yield os.path.join(context, _build(service).get("dockerfile", "Dockerfile"))
        for volume in compose.as_list(service.get("volumes")):
            if isinstance(volume, dict):
                yield from [volume["source"]] if volume.get("type") == "bind" else []
            # The short form is SOURCE:TARGET, and a variable's default has a colon too.
            elif source := re.match(r"(?=[.$])(?:\$\{[^}]*\}|[^:])+", volume):
                yield source[0]
