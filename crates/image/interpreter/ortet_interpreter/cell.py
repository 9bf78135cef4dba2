"""One cell's output, from Jupyter's messages to the lines that the SDKs read."""

import asyncio
import json
from datetime import UTC, datetime
from typing import Any

MAX_UNREAD_BYTES = 128 << 20
"""A kernel cannot be made to wait for a reader, so this bounds the server's memory."""

LINE_END_SECONDS = 0.25
"""How long text waits for the end of its line. A kernel can flush in the middle of a `print`."""

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


def line(kind: str, **fields: Any) -> bytes:
    # Only ASCII, since the Python SDK also splits lines at Unicode's separators.
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


END = line("end_of_execution")


def printed(stream: str, text: str) -> bytes:
    return line(stream, text=text, timestamp=datetime.now(UTC).isoformat())


def result_fields(bundle: dict[str, Any]) -> dict[str, Any]:
    fields = {FIELDS[kind]: value for kind, value in bundle.items() if kind in FIELDS}
    text = fields.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    return fields | {"extra": {kind: bundle[kind] for kind in bundle if kind not in FIELDS}}


class Cell:
    """Holds a cell's output until its client reads it."""

    def __init__(self, code: str, variables: dict[str, str]) -> None:
        self.code = code
        self.variables = variables
        self.is_unwanted = False
        """Its output is dropped, and its code is to be interrupted or not to begin."""
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._unread = 0
        self._held: tuple[str, str, asyncio.TimerHandle] | None = None

    def take(self, kind: str, packed: bytes) -> None:
        """Takes the content of a message that the kernel has published."""
        if self._unread + len(packed) > MAX_UNREAD_BYTES:
            self.fail(
                "OutputLimitExceeded",
                f"The cell was interrupted, because over {MAX_UNREAD_BYTES >> 20} MiB of its "
                "output were waiting to be read. Write large output to a file.",
            )
            self.is_unwanted = True
        if self.is_unwanted:
            return
        content = json.loads(packed.decode(errors="replace"))
        if kind == "stream":
            self.print(content["name"], content["text"])
        elif kind in ("execute_result", "display_data"):
            fields = result_fields(content["data"])
            self._add(line("result", is_main_result=kind == "execute_result", **fields))
        elif kind == "error":
            self.fail(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        elif kind == "execute_input":
            self._add(line("number_of_executions", execution_count=content["execution_count"]))

    def print(self, stream: str, text: str) -> None:
        if self._held and self._held[0] == stream:
            self._release(text)
        elif text.endswith("\n"):
            self._add(printed(stream, text))
        else:
            self._release()
            timer = asyncio.get_running_loop().call_later(LINE_END_SECONDS, self._release)
            self._held = (stream, text, timer)

    def fail(self, name: str, value: str, traceback: str = "") -> None:
        self._add(line("error", name=name, value=value, traceback=traceback))

    def end(self) -> None:
        self._release()
        self._lines.put_nowait(END)

    async def read(self) -> bytes:
        """The next line. The last one is `END`."""
        next_line = await self._lines.get()
        self._unread -= len(next_line)
        return next_line

    def _release(self, rest: str = "") -> None:
        if self._held:
            (stream, text, timer), self._held = self._held, None
            timer.cancel()
            self._add(printed(stream, text + rest))

    def _add(self, new_line: bytes) -> None:
        self._release()
        if not self.is_unwanted:
            self._unread += len(new_line)
            self._lines.put_nowait(new_line)
