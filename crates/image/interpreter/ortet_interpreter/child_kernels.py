"""The kernels of Bash, JavaScript and TypeScript, for which Debian has none.

Each passes cells on to a child process over a socket, and gets one line of JSON back for each. The
child writes to the kernel's own standard output and error.

The child starts with the first cell, and so after the template's snapshot. Node.js reads variables
such as `NODE_EXTRA_CA_CERTS` only when it starts, and cannot reseed its random generators.
"""

import json
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, ClassVar

from .kernel_base import BaseKernel, launch

Reply = dict[str, Any]
"""It has an `error` or a `result` as Jupyter publishes them, or neither."""


def error(name: str, value: str) -> Reply:
    return {"error": {"ename": name, "evalue": value, "traceback": []}}


class ChildKernel(BaseKernel):
    implementation = "ortet"
    implementation_version = "1"
    banner = ""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._child: subprocess.Popen[bytes] | None = None
        self._changes: dict[str, str | None] = {}

    def spawn(self, channel: int) -> subprocess.Popen[bytes]:
        raise NotImplementedError

    def run(self, code: str, changes: dict[str, str | None]) -> Reply:
        raise NotImplementedError

    def pre_handler_hook(self) -> None:
        # The child gets each interrupt too. It would inherit the signal's being ignored.
        signal.signal(signal.SIGINT, lambda *_: None)

    def post_handler_hook(self) -> None:
        pass

    def change_variables(self, changes: dict[str, str | None]) -> None:
        super().change_variables(changes)
        self._changes = changes

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        changes, self._changes = self._changes, {}
        try:
            reply = self.run(code, changes)
        except OSError as failure:
            reply = error("InterpreterError", f"The kernel could not run the cell: {failure}")
        self.drain_outputs()
        sys.stdout.flush()
        sys.stderr.flush()
        count = {"execution_count": self.execution_count}
        if "error" in reply:
            self.send_response(self.iopub_socket, "error", reply["error"])
            return {"status": "error", **count, **reply["error"]}
        if "result" in reply:
            content = {"data": reply["result"], "metadata": {}} | count
            self.send_response(self.iopub_socket, "execute_result", content)
        return {"status": "ok", "payload": [], "user_expressions": {}} | count

    def ask(self, request: str) -> Reply:
        """Gives the child's answer. A child that has ended is replaced at the next cell."""
        if self._child and self._child.poll() is not None:
            print(f"[ortet: {self._forget_child()}]", file=sys.stderr)
        if not self._child:
            self._channel, theirs = socket.socketpair()
            with theirs:
                self._child = self.spawn(theirs.fileno())
        self._channel.sendall(request.encode() + b"\n")
        answer = bytearray()
        while not answer.endswith(b"\n"):
            # A program that the child has left running may hold the socket open.
            if select.select([self._channel], [], [], 0.1)[0]:
                try:
                    part = self._channel.recv(1 << 20)
                except ConnectionResetError:
                    part = b""
                answer += part
                if part:
                    continue
            elif self._child.poll() is None:
                continue
            if self._child.wait() != 0:
                return error("ContextRestarting", self._forget_child())
            print(f"[ortet: {self._forget_child()}]", file=sys.stderr)
            return {}
        reply: Reply = json.loads(answer)
        return reply

    def _forget_child(self) -> str:
        status = self._child and self._child.returncode
        self._child = None
        self._channel.close()
        return f"{self.language_info['name']} exited with status {status}; its variables are lost"


class BashKernel(ChildKernel):
    language_info: ClassVar = {"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh"}

    def spawn(self, channel: int) -> subprocess.Popen[bytes]:
        # Only an interactive shell gives up a whole cell at an interrupt, and lives on. Its prompts
        # go to its own standard error, and cells get the kernel's.
        shell = "/bin/bash --norc --noediting +H +o history -i"
        command = ["/bin/bash", "-c", f"exec {shell} 62>&2 2>/dev/null"]
        return subprocess.Popen(command, stdin=channel)

    def run(self, code: str, changes: dict[str, str | None]) -> Reply:
        lines = [
            f"builtin unset -v -- {shlex.quote(name)}"
            if value is None
            else f"builtin export -- {shlex.quote(f'{name}={value}')}"
            for name, value in changes.items()
        ]
        with tempfile.NamedTemporaryFile("w", prefix="cell-", dir="/run") as script:
            script.write(code)
            script.flush()
            lines.append(f"builtin source {script.name} </dev/null 2>&62 62>&-")
            lines.append("""builtin echo '{"status":' $? '}' >&0""")
            reply = self.ask("\n".join(lines))
        return error("ExitStatus", str(reply["status"])) if reply.get("status") else reply


class NodeKernel(ChildKernel):
    language_info: ClassVar = {"name": "node", "mimetype": "text/javascript"}

    def spawn(self, channel: int) -> subprocess.Popen[bytes]:
        program = Path(__file__).with_name("javascript.js")
        node = ["/usr/bin/node", "--disable-warning=ExperimentalWarning"]
        return subprocess.Popen([*node, program, str(channel)], pass_fds=[channel])

    def run(self, code: str, changes: dict[str, str | None]) -> Reply:
        request = {"code": code, "env": changes, "isTyped": sys.argv[1] == "typescript"}
        return self.ask(json.dumps(request))


if __name__ == "__main__":
    launch(BashKernel if sys.argv[1] == "bash" else NodeKernel)
