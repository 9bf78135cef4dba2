"""Contexts. Each has a kernel, and gets a new one if that ends."""

import asyncio
import json
import logging
import uuid
from pathlib import Path

from .cell import Cell
from .kernel import Kernel, KernelEnded

DEFAULT_CWD = "/home/user"

SANDBOX_VARIABLES = Path("/dev/.ortet/env.json")
"""The guest agent writes it anew at each create, resume and fork."""


def variables() -> dict[str, str]:
    of_sandbox: dict[str, str] = json.loads(SANDBOX_VARIABLES.read_bytes())
    return {"HOME": "/root", "USER": "root", "LOGNAME": "root"} | of_sandbox


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self.kernel = self._new_kernel()
        self._is_removed = False
        self._has_told_of: Kernel | None = None
        self._turn = asyncio.Lock()
        self._cells: set[asyncio.Task[None]] = set()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def submit(self, cell: Cell) -> None:
        """Runs `cell` after those before it. It keeps its turn until the kernel is idle again,
        whatever becomes of its client.
        """
        task = asyncio.create_task(self._run(cell))
        self._cells.add(task)
        task.add_done_callback(self._cells.discard)

    def restart(self) -> None:
        self.kernel.stop("was restarted")
        self.kernel = self._new_kernel()

    def remove(self) -> None:
        self._is_removed = True
        self.kernel.stop("was removed with its context")

    def _new_kernel(self) -> Kernel:
        return Kernel(self.language, self.cwd, variables())

    async def _run(self, cell: Cell) -> None:
        async with self._turn:
            kernel = self.kernel
            try:
                if cell.is_unwanted:
                    return
                if (how := kernel.ending()) and not self._is_removed:
                    if self._has_told_of is not kernel:
                        cell.print("stderr", f"[ortet: the kernel {how}; its variables are lost]\n")
                    self.kernel = kernel = self._new_kernel()
                await kernel.run(cell, variables() | cell.variables)
            except KernelEnded as ended:
                self._has_told_of = kernel
                # E2B's name for it.
                cell.fail("ContextRestarting", f"{ended}. The context's variables are lost.")
            except Exception as error:
                logging.exception("a cell cannot be run")
                cell.fail("InterpreterError", f"The server could not run the cell: {error}")
            finally:
                cell.end()
