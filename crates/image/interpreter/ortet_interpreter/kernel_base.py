"""What the Python kernel and the child kernels share. This runs in a kernel's process."""

import codecs
import fcntl
import os
import select
import sys
import threading
import time
from typing import Any

import zmq

# Cells are never debugged or completed. Without these, each kernel's snapshot is much smaller.
UNUSED = ["debugpy", "jedi"]
sys.modules.update(dict.fromkeys(UNUSED))  # type: ignore[arg-type]

from ipykernel.kernelapp import IPKernelApp  # noqa: E402
from ipykernel.kernelbase import Kernel  # noqa: E402


class ProgramOutput:
    """Sends what is written to a file descriptor on to a stream of the kernel's.

    ipykernel can do that too, but it does not wait for that output at the end of a cell, and it
    damages characters that fall across two reads.
    """

    def __init__(self, descriptor: int, stream: Any) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._lock = threading.Lock()
        self._pipe, write_end = os.pipe()
        self._capacity = fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ)
        os.set_blocking(self._pipe, False)
        os.dup2(write_end, descriptor)
        os.close(write_end)
        stream.fileno = lambda: descriptor
        threading.Thread(target=self._follow, daemon=True).start()

    def drain(self) -> bool:
        """Passes on all that has been written so far. Says whether more can come."""
        with self._lock:
            try:
                data = os.read(self._pipe, self._capacity)
            except BlockingIOError:
                return True
            if text := self._decoder.decode(data):
                self._stream.write(text)
            return bool(data)

    def _follow(self) -> None:
        while select.select([self._pipe], [], []) and self.drain():
            pass


class BaseKernel(Kernel):
    """Takes what the server sends along with each cell."""

    outputs: list[ProgramOutput]

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        orders = parent["metadata"].get("ortet", {})
        if changes := orders.get("env"):
            self.change_variables(changes)
        if orders.get("is_first"):
            self.before_first_cell()
        await super().execute_request(stream, ident, parent)

    def change_variables(self, changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "TZ" in changes:
            time.tzset()

    def before_first_cell(self) -> None:
        pass

    def drain_outputs(self, *_: object) -> None:
        for output in self.outputs:
            output.drain()


class App(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        # With a limit, ZeroMQ would drop output in silence.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)


def launch(kernel_class: type[BaseKernel], *options: str) -> None:
    """Serves the connection file that is the program's last argument."""
    app = App.instance(kernel_class=kernel_class, capture_fd_output=False)
    app.initialize(["-f", sys.argv[-1], *options])
    app.kernel.outputs = [ProgramOutput(1, sys.stdout), ProgramOutput(2, sys.stderr)]
    for name in UNUSED:
        del sys.modules[name]
    app.start()
