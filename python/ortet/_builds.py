"""Building templates: what to ask the node for, and following the build to its end."""

import asyncio
import base64
import hashlib
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypedDict

import httpx
from e2b import BuildException

from . import _wire
from ._tree import Tree
from ._wire import File, PlatformError

# The API has no way to wait for a build.
POLL_SECONDS = 0.2

REQUEST_SECONDS = 60

Log = Callable[[str], object]
"""Takes each line of a build's log."""


class TemplateOptions(TypedDict, total=False):
    """What any template may set. The node has a default for each."""

    init: Literal["none", "entrypoint", "systemd"]
    """What starts when the template boots. A Compose project takes none of these."""
    cpu_count: int
    memory_mb: int
    min_free_disk_mb: int
    runtime: Literal["vm", "process"]
    default_downloads: str
    """The `downloads` of its sandboxes, unless their create has its own."""


class PullOptions(TemplateOptions, total=False):
    """How to pull an image."""

    username: str
    password: str


class _DockerfileOptions(TypedDict, total=False):
    dockerfile: File
    """By default, the context's `Dockerfile`."""
    build_args: Mapping[str, str]
    target: str
    """The stage to build. By default, the last."""
    secrets: Mapping[str, str | bytes]
    """The values of `RUN --mount=type=secret`, by id."""


class _ComposeOptions(TypedDict, total=False):
    compose: File | list[File]
    """The compose files, inside the context. Later ones override earlier ones."""
    envs: Mapping[str, str]
    """The variables that the compose files see."""
    service: str
    """Where commands and files go. By default `main`, `default` or the only service."""


class BuildOptions(TemplateOptions, _DockerfileOptions, _ComposeOptions, total=False):
    """How to build a Dockerfile, or with `compose` a Compose project."""

    downloads: str
    """How the steps download: `direct`, `cache`, `record:NAME` or `replay:NAME`."""
    force: bool
    """Whether to run steps that the node has cached."""
    logins: Mapping[str, tuple[str, str]]
    """A user name and a password for each private registry, by its `host[:port]`."""


class Upload(Protocol):
    def pack(self, output: IO[bytes]) -> None: ...


@dataclass(frozen=True)
class Recipe:
    """`source` is the value of the field `kind` in the request, and `settings` its other fields."""

    kind: Literal["pull", "dockerfile", "compose", "files"]
    source: dict[str, Any]
    files: Upload | None
    settings: dict[str, Any]
    template: dict[str, Any]
    route: str = "/v3/templates"
    """Where the build is asked for."""


def refuse_others(what: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"{what} takes no option named {', '.join(sorted(unknown))}")


def _template(options: TemplateOptions) -> dict[str, Any]:
    return {
        "cpuCount": options.get("cpu_count"),
        "memoryMB": options.get("memory_mb"),
        "minFreeDiskMb": options.get("min_free_disk_mb"),
        "runtime": options.get("runtime"),
    }


def _settings(options: TemplateOptions) -> dict[str, Any]:
    return {"init": options.get("init"), "defaultDownloads": options.get("default_downloads")}


def of_image(image: str, options: PullOptions) -> Recipe:
    refuse_others("a pull", options, PullOptions.__optional_keys__)
    login = {"username": options.get("username"), "password": options.get("password")}
    settings = _settings(options)
    return Recipe("pull", {"image": image} | login, None, settings, _template(options))


def of_folder(context: File | None, options: BuildOptions) -> Recipe:
    known = BuildOptions.__optional_keys__
    settings = _settings(options) | {"force": options.get("force")}
    settings["downloads"] = options.get("downloads")
    if logins := options.get("logins"):
        settings["registryLogins"] = [
            {"registry": registry, "type": "registry", "username": username, "password": password}
            for registry, (username, password) in logins.items()
        ]
    if "compose" not in options:
        refuse_others("a Dockerfile's build", options, known - _ComposeOptions.__optional_keys__)
        folder = Path(context or ".")
        source = _dockerfile(folder, options)
        return Recipe("dockerfile", source, Tree({".": folder}), settings, _template(options))

    refuse_others("a Compose build", options, known - _DockerfileOptions.__optional_keys__)
    given = options["compose"]
    files = [
        Path(it).resolve(strict=True) for it in (given if isinstance(given, list) else [given])
    ]
    if not files:
        raise ValueError("compose must name a compose file")
    folder = Path(context or files[0].parent).resolve(strict=True)
    for file in files:
        if not file.is_relative_to(folder):
            raise ValueError(f"{file} is outside {folder}; give a context that holds the project")
    source = {
        "files": [file.relative_to(folder).as_posix() for file in files],
        "env": dict(options.get("envs", {})),
        "service": options.get("service"),
    }
    return Recipe("compose", source, Tree({".": folder}), settings, _template(options))


def _dockerfile(folder: Path, options: _DockerfileOptions) -> dict[str, Any]:
    if not folder.is_dir():
        raise NotADirectoryError(f"the build context {folder} is not a folder")
    file = Path(options.get("dockerfile", folder / "Dockerfile"))
    # As in Docker, a Dockerfile's own list comes before the context's.
    lists = (Path(f"{file}.dockerignore"), folder / ".dockerignore")
    return {
        "text": read_text(file),
        "ignore": next((read_text(path) for path in lists if path.is_file()), None),
        "buildArgs": dict(options.get("build_args", {})),
        "target": options.get("target"),
        "secrets": {
            name: base64.b64encode(value.encode() if isinstance(value, str) else value).decode()
            for name, value in options.get("secrets", {}).items()
        },
    }


def read_text(file: Path) -> str:
    """A file that a person has saved, perhaps with a byte-order mark or a comment in Latin-1."""
    return file.read_bytes().decode("utf-8-sig", errors="replace")


class _Build:
    """A build that has been started. Each method blocks, and keeps no connection."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self._name, self._lines_seen = name, 0
        source = dict(recipe.source)
        with tempfile.TemporaryFile() as archive, _wire.node_client() as node:
            if recipe.files:
                recipe.files.pack(archive)
                archive.seek(0)
                source["filesHash"] = hashlib.file_digest(archive, "sha256").hexdigest()
                archive.seek(0)
            made = _wire.answer(node.post(recipe.route, json=recipe.template | {"name": name}))
            template = f"/templates/{made['templateID']}"
            self._path = f"{template}/builds/{made['buildID']}"
            self.reference = f"{made['templateID']}:{made['buildID']}"
            try:
                if recipe.files:
                    upload = _wire.answer(node.get(f"{template}/files/{source['filesHash']}"))
                    if not upload["present"]:
                        headers = upload.get("headers")
                        _wire.answer(node.put(upload["url"], headers=headers, content=archive))
                body = recipe.settings | {recipe.kind: source}
                _wire.answer(node.post(f"/v2{self._path}", json=body))
            except BaseException:
                # Until it is gone, the build is listed and creates wait for it.
                with suppress(httpx.HTTPError):
                    node.delete(f"/templates/{self.reference}", timeout=5)
                raise

    def status(self) -> Any:
        with _wire.node_client() as node:
            query = {"logsOffset": self._lines_seen}
            reply = node.get(f"{self._path}/status", params=query, timeout=REQUEST_SECONDS)
        return _wire.answer(reply)

    def is_ready(self, status: Any, on_log: Log | None) -> bool:
        """Reports the new lines of the log in `status`, and raises the build's failure."""
        lines = status["logEntries"]
        self._lines_seen += len(lines)
        if on_log and lines:
            for line in lines:
                on_log(line["message"])
            # A page of the log is limited, so more may be waiting.
            return False
        if status["status"] == "error":
            reason = status["reason"]
            kind = PlatformError if reason.get("blame") == "platform" else BuildException
            raise kind(f"the build of {self._name} failed: {reason['message']}")
        return bool(status["status"] == "ready")


def run(name: str, recipe: Recipe, on_log: Log | None) -> str:
    build = _Build(name, recipe)
    while not build.is_ready(build.status(), on_log):
        time.sleep(POLL_SECONDS)
    return build.reference


async def run_async(name: str, recipe: Recipe, on_log: Log | None) -> str:
    build = await asyncio.to_thread(_Build, name, recipe)
    while not build.is_ready(await asyncio.to_thread(build.status), on_log):
        await asyncio.sleep(POLL_SECONDS)
    return build.reference
