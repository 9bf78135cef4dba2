"""The little that a client must know of compose files. Compose itself reads them, on the node."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from .._builds import read_text
from .._tree import Tree

# Where the VM has the uploaded folder.
PROJECT = "/project"

# The service name of the VM itself.
HOST = "@host"

# The start of the names of files that are added to a project.
ADDED = ".ortet-"

# These describe the client's machine, and would lead Compose in the VM astray.
_LOCAL = re.compile("PATH|PWD|DOCKER_(HOST|CONFIG|CONTEXT)|COMPOSE_(FILE|PROJECT_NAME)")


class _Loader(yaml.SafeLoader):
    """Reads Compose's own tags, such as `!override`, as if they were not there."""


def _untagged(loader: Any, _tag: str, node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return loader.construct_scalar(node)


_Loader.add_multi_constructor("!", _untagged)


def load(file: Path) -> dict[str, Any]:
    try:
        document = yaml.load(read_text(file), _Loader) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML: {error}") from error
    if not isinstance(document, dict):
        raise ValueError(f"{file} is not a compose file")
    return document


def services(document: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: service or {} for name, service in (document.get("services") or {}).items()}


def as_list(value: Any) -> list[Any]:
    """Many keys take one value or several."""
    return value if isinstance(value, list) else [] if value is None else [value]


def expand(text: str, variables: Mapping[str, str]) -> str | None:
    """Fills in `$A`, `${A}`, `${A-x}` and `${A:-x}`. All else, or a missing value, gives None."""
    parts = re.split(r"(\$\$|\$\w+|\$\{\w+(?::?-[^${}]*)?\})", text)
    if any("$" in literal for literal in parts[::2]):
        return None
    for index in range(1, len(parts), 2):
        value: str | None = "$"
        if found := re.fullmatch(r"\$\{?(\w+)(?:(:?)-(.*))?\}?", parts[index].removesuffix("}")):
            name, colon, default = found.groups()
            value = variables.get(name)
            if value is None or (colon and not value):
                value = default
        if value is None:
            return None
        parts[index] = value
    return "".join(parts)


def with_includes(
    document: dict[str, Any], folder: Path, variables: Mapping[str, str]
) -> dict[Path | None, dict[str, Any]]:
    """The document under the key None, and by path each file that it includes or extends."""
    found: dict[Path | None, dict[str, Any]] = {None: document}
    pending = [(document, folder)]
    while pending:
        document, folder = pending.pop()
        names = [
            it.get("path") if isinstance(it, dict) else it
            for it in as_list(document.get("include"))
        ]
        parents = (service.get("extends") for service in services(document).values())
        names += [parent.get("file") for parent in parents if isinstance(parent, dict)]
        for name in (name for entry in names for name in as_list(entry)):
            file = Path(os.path.normpath(folder / (expand(str(name), variables) or "")))
            if file not in found and file.is_file():
                found[file] = load(file)
                pending.append((found[file], file.parent))
    return found


def used_variables(documents: Iterable[object], variables: Mapping[str, str]) -> dict[str, str]:
    """Those that the files ask for. The rest may be secrets, and would change a template's name."""
    names = {name for document in documents for name in _names(document)}
    return {
        name: variables[name] for name in names & variables.keys() if not _LOCAL.fullmatch(name)
    }


def _names(value: object, key: object = None) -> Iterator[str]:
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            # A variable without a value takes that of the client.
            yield from [str(inner_key)] if inner is None else _names(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from _names(inner, key)
    elif isinstance(value, str):
        yield from re.findall(r"\$\{?(\w+)", value.replace("$$", ""))
        if key in ("environment", "args"):
            yield value


def literal(document: object) -> str:
    """The text of a compose file in which no `$` stands for a variable."""
    return json.dumps(document).replace("$", "$$")


def add_files(tree: Tree, folder: str, texts: Mapping[str, str]) -> Tree:
    """Adds files to the project's directory `folder`, and keeps them out of `COPY . .` there.

    The keys of `texts` are paths in the tar, and their names start with `ADDED`.
    """
    if not texts:
        return tree
    name = posixpath.normpath(f"{folder}/.dockerignore")
    tops = (top / posixpath.relpath(name, place) for place, top in tree.paths.items())
    own = next((read_text(file) for file in tops if file.is_file()), ".dockerignore")
    return replace(tree, texts={**tree.texts, **texts, name: f"{own}\n{ADDED}*\n"})
