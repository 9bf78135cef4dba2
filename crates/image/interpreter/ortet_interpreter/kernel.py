"""A Jupyter kernel, as the server sees it: a process and two of its sockets."""

import asyncio
import json
import logging
import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from .cell import Cell
from .languages import COMMANDS

POLL_SECONDS = 0.1
"""How often the server looks at a kernel that it waits for."""

INTERRUPT_SECONDS = 3
"""The time between interrupts, since a cell can miss or catch one."""

PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}


class KernelEnded(Exception):
    """The kernel's process is gone, and its variables with it."""


@dataclass
class Request:
    id: str
    cell: Cell | None
    has_begun: bool = False
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Kernel:
    """Starts its process at once. It takes one cell at a time."""

    def __init__(self, language: str, cwd: str, env: dict[str, str]) -> None:
        self._language = language
        self._env = env
        self._has_run_a_cell = False
        self._request: Request | None = None
        self._ending: str | None = None
        key = secrets.token_hex(16)
        self._session = Session(key=key.encode())
        # An abstract socket takes no port from the user, and has no file that a cell could remove.
        address = f"@ortet-kernel-{secrets.token_hex(8)}"
        connection = {"transport": "ipc", "ip": address, "key": key, **PORTS}
        descriptor, self._file = tempfile.mkstemp(".json", "kernel-", "/run")
        with open(descriptor, "w") as file:
            json.dump(connection | {"signature_scheme": "hmac-sha256"}, file)
        self._process = subprocess.Popen(
            ["/usr/bin/setpriv", "--pdeathsig=KILL", *COMMANDS[language], self._file],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        sockets = zmq.asyncio.Context.instance()
        self._shell, self._output = sockets.socket(zmq.DEALER), sockets.socket(zmq.SUB)
        # With a limit, ZeroMQ would drop output in silence.
        self._output.setsockopt(zmq.RCVHWM, 0)
        self._output.subscribe(b"")
        self._shell.connect(f"ipc://{address}-{PORTS['shell_port']}")
        self._output.connect(f"ipc://{address}-{PORTS['iopub_port']}")
        self._reader = asyncio.create_task(self._read())
        self._start = asyncio.create_task(self._connect())

    async def ready(self) -> None:
        await asyncio.shield(self._start)

    async def run(self, cell: Cell, env: dict[str, str]) -> None:
        """Runs `cell` with exactly these of the variables that the server sets."""
        await self.ready()
        changes = {name: env.get(name) for name, _ in env.items() ^ self._env.items()}
        # The kernels in `kernel_base` read this. IRkernel does not, and starts after the snapshot.
        metadata = {"ortet": {"env": changes, "is_first": not self._has_run_a_cell}}
        if changes and self._language == "r":
            await self._execute(r_code_to_set(changes), None, {}, silent=True)
        await self._execute(cell.code, cell, metadata, store_history=True)
        self._env, self._has_run_a_cell = env, True

    async def warm_up(self) -> None:
        """Does before the snapshot what a first cell would otherwise load, and leaves no trace."""
        await self.ready()
        if self._language == "python":
            for code in ("[0]", "%reset -f out"):
                await self._execute(code, Cell(code, {}), {})

    def ending(self) -> str | None:
        """How the kernel ended, if it has."""
        if self._ending is None and (status := self._process.poll()) is not None:
            if status == -signal.SIGKILL:
                self.stop("was killed, perhaps because the sandbox ran out of memory")
            elif status < 0:
                self.stop(f"was ended by a signal: {signal.strsignal(-status)}")
            else:
                self.stop(f"exited with status {status}")
        return self._ending

    def stop(self, how: str) -> None:
        """Kills it, with the programs that its cells have left running."""
        if self._ending is None:
            self._ending = how
            self._signal(signal.SIGKILL)
            # The module reaps a child that has not ended yet when it next starts one.
            self._process.poll()
            self._reader.cancel()
            self._shell.close(linger=0)
            self._output.close(linger=0)
            with suppress(FileNotFoundError):
                os.remove(self._file)

    async def _connect(self) -> None:
        """A subscriber misses what is published before it joins, so this asks until it hears."""
        while True:
            request = await self._send("kernel_info_request", {}, {}, None)
            reply = asyncio.ensure_future(self._shell.recv_multipart())
            while not await self._wait(reply):
                pass
            if await self._wait(request.done):
                return

    async def _execute(
        self, code: str, cell: Cell | None, metadata: dict[str, Any], **options: bool
    ) -> None:
        defaults = dict.fromkeys(["silent", "store_history", "allow_stdin", "stop_on_error"], False)
        content = {"code": code, "user_expressions": {}} | defaults | options
        request = await self._send("execute_request", content, metadata, cell)
        next_interrupt = 0.0
        while not await self._wait(request.done):
            if (
                cell
                and cell.is_unwanted
                and request.has_begun
                and time.monotonic() > next_interrupt
            ):
                self._signal(signal.SIGINT)
                next_interrupt = time.monotonic() + INTERRUPT_SECONDS
        self._request = None

    async def _send(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], cell: Cell | None
    ) -> Request:
        self._check()
        # All that a reply says is also published.
        while self._shell.getsockopt(zmq.EVENTS) & zmq.POLLIN:
            await self._shell.recv_multipart()
        message = self._session.msg(kind, content, metadata=metadata)
        self._request = request = Request(message["header"]["msg_id"], cell)
        await self._shell.send_multipart(self._session.serialize(message))
        return request

    async def _wait(self, future: asyncio.Future[Any]) -> bool:
        """Waits a moment for `future`, and says whether it is done."""
        await asyncio.wait([future], timeout=POLL_SECONDS)
        if not future.done() or future.cancelled():
            self._check()
        return future.done()

    async def _read(self) -> None:
        while True:
            _, frames = self._session.feed_identities(await self._output.recv_multipart())
            try:
                self._take(*frames[1:5])
            except (ValueError, LookupError, TypeError) as error:
                logging.exception("a kernel's message cannot be read")
                if self._request and self._request.cell:
                    self._request.cell.fail("InvalidOutput", f"Output was lost: {error!r}")
            # While messages wait, the line above never yields.
            await asyncio.sleep(0)

    def _take(self, header: bytes, parent: bytes, _metadata: bytes, content: bytes) -> None:
        request = self._request
        if not request or request.done.done():
            return
        kind = json.loads(header)["msg_type"]
        # A thread's output names the cell that started the thread, though a pool serves later ones.
        is_printed_meanwhile = kind == "stream" and request.has_begun
        if not is_printed_meanwhile and json.loads(parent).get("msg_id") != request.id:
            return
        request.has_begun |= kind == "execute_input"
        if kind == "status" and json.loads(content)["execution_state"] == "idle":
            request.done.set_result(None)
        elif request.cell:
            request.cell.take(kind, content)

    def _check(self) -> None:
        if how := self.ending():
            raise KernelEnded(f"The {self._language} kernel {how}")

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def r_code_to_set(changes: dict[str, str | None]) -> str:
    def text(value: str) -> str:
        return json.dumps(value, ensure_ascii=False)

    def statement(name: str, value: str | None) -> str:
        if value is None:
            return f"base::Sys.unsetenv({text(name)})"
        return (
            f"base::do.call(base::Sys.setenv, stats::setNames(list({text(value)}), {text(name)}))"
        )

    return "\n".join(statement(name, value) for name, value in changes.items())
