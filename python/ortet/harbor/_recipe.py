"""The template that has what Harbor's Docker environment would start for a task."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import _builds
from .._builds import Recipe
from .._frameworks import compose
from .._tree import Tree

MAIN = "main"
COMPOSE_FILE = "docker-compose.yaml"

# Harbor puts this in place of the image's CMD.
KEEP_ALIVE = ["sh", "-c", "sleep infinity"]

# Older tasks mount the log folders themselves, through variables with these words in their names.
LOG_FOLDERS = {"AGENT_LOGS": "agent", "VERIFIER_LOGS": "verifier", "ARTIFACTS": "artifacts"}


@dataclass(frozen=True)
class Definition:
    folder: Path
    image: str | None
    """The image to use in place of the folder's Dockerfile."""
    env: Mapping[str, str]
    """The variables of the main container, which its entrypoint sees too."""

    def plain(self) -> Recipe:
        if self.image:
            recipe = _builds.of_image(self.image, {})
        else:
            recipe = _builds.of_folder(self.folder, {})
        init = {"init": "entrypoint", "keepAliveCmd": KEEP_ALIVE, "initEnv": dict(self.env) or None}
        return replace(recipe, settings=init)

    def project(self, extra_files: Sequence[Path], sizes: Mapping[str, str]) -> Recipe:
        """`sizes` has the variables CPUS and MEMORY, if the task sets those."""
        main: dict[str, Any] = {"command": KEEP_ALIVE}
        if self.image:
            main["image"] = self.image
        elif (self.folder / "Dockerfile").exists():
            main |= {"build": {"context": compose.PROJECT}, "pull_policy": "build"}

        own = [self.folder / COMPOSE_FILE] if (self.folder / COMPOSE_FILE).exists() else []
        first, last = f"{compose.ADDED}main.json", f"{compose.ADDED}env.json"
        extras = {
            f"{compose.ADDED}extra-{number}.yaml": _builds.read_text(file)
            for number, file in enumerate(extra_files)
        }
        added = {
            first: compose.literal({"services": {MAIN: main}}),
            last: compose.literal({"services": {MAIN: {"environment": dict(self.env)}}}),
        }
        variables = {**os.environ, **self.env, **sizes, **self._harbors_variables()}
        documents = [
            document
            for file in [*own, *extra_files]
            for document in compose.with_includes(
                compose.load(file), self.folder, variables
            ).values()
        ]
        source = {
            "files": [first, *(file.name for file in own), *extras, last],
            "env": compose.used_variables(documents, variables),
            "service": MAIN,
        }
        tree = Tree({".": self.folder} if self.folder.is_dir() else {})
        return Recipe("compose", source, compose.add_files(tree, ".", added | extras), {}, {})

    def _harbors_variables(self) -> dict[str, str]:
        variables = {"CONTEXT_DIR": compose.PROJECT, "MAIN_IMAGE_NAME": "harbor-main"}
        if self.image:
            variables["PREBUILT_IMAGE_NAME"] = self.image
        for word, name in LOG_FOLDERS.items():
            variables[f"ENV_{word}_PATH"] = f"/logs/{name}"
            variables[f"HOST_{word}_PATH"] = posixpath.join(compose.PROJECT, ".ortet-logs", name)
        return variables
