"""Prints what ortet makes of each compose file, without building it."""

import io
import json
import sys
import tarfile
from pathlib import Path

from ortet.inspect import _plan


def describe(file):
    plan = _plan.of_file(Path(file), {"tag": "7", "not used": "secret"})
    names = []
    if plan.recipe.files:
        plan.recipe.files.pack(packed := io.BytesIO())
        packed.seek(0)
        with tarfile.open(fileobj=packed) as tar:
            names = tar.getnames()
    recipe = {"kind": plan.recipe.kind, "source": plan.recipe.source, "names": names}
    return recipe | {"size": [plan.cpus, plan.memory_mb], "options": plan.options}


print(json.dumps([describe(file) for file in sys.argv[1:]]))
