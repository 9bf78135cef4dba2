"""IPython's kernel, with E2B's kinds of results."""

import random
from typing import Any

# First, since it decides what ipykernel loads.
from .kernel_base import BaseKernel, launch

# isort: split
from ipykernel.ipkernel import IPythonKernel

from . import formats


class PythonKernel(BaseKernel, IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        formats.install(self.shell)
        self.shell.events.register("post_execute", self.drain_outputs)

    def before_first_cell(self) -> None:
        """Every sandbox of a template gets this process from one snapshot, and `random` is seeded
        in it. NumPy's and OpenSSL's generators are not seeded until a cell uses them.
        """
        random.seed()


if __name__ == "__main__":
    launch(
        PythonKernel,
        "--HistoryManager.enabled=False",
        "--InteractiveShell.colors=NoColor",
        "--PlainTextFormatter.max_seq_length=0",
    )
