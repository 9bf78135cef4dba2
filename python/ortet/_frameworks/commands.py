"""Running a program as `docker exec` does, over the guest agent's Connect protocol."""

import asyncio
import base64
import json
import struct
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from .._wire import SERVICE_HEADER
from .episode import Episode, GuestError, Interrupted, check_reply

Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[Stream, bytes], Awaitable[None]]

# How long the end of a command waits for the output of what it left running, as in Docker.
OUTPUT_GRACE_MS = 2000

INPUT_CHUNK_BYTES = 1 << 20

# The guest agent sends a keep-alive far more often, so such a silence is a dead connection.
SILENCE = httpx.Timeout(300, connect=60)

_HEADER = struct.Struct(">BI")
_LAST_MESSAGE = 2
_MAX_MESSAGE_BYTES = 32 << 20

# The protocol has only Go's words for the signal that ended a process, or `signal N`.
_SIGNALS = {
    "hangup": 1,
    "interrupt": 2,
    "quit": 3,
    "illegal instruction": 4,
    "aborted": 6,
    "bus error": 7,
    "floating point exception": 8,
    "killed": 9,
    "segmentation fault": 11,
    "broken pipe": 13,
    "alarm clock": 14,
    "terminated": 15,
}


def route(service: str | None, user: str | int | None) -> dict[str, str]:
    """The headers that say where a request goes, and as whom."""
    headers = {SERVICE_HEADER: service} if service else {}
    if user is not None:
        headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:'.encode()).decode()}"
    return headers


@dataclass(frozen=True)
class Command:
    """Whatever is not set is the image's, or the service's."""

    argv: Sequence[str]
    service: str | None = None
    user: str | int | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    input: bytes | None = None
    kill_after: float | None = None
    """Seconds after which its process group is killed, with the code `deadline_exceeded`."""

    async def run(self, episode: Episode, on_output: OnOutput) -> int:
        """Gives the exit code. If this is cancelled, the program goes on, as in Docker."""
        process = _Process(episode, self, on_output)
        following = asyncio.create_task(episode.attempt(process.follow))
        feeding = asyncio.create_task(process.feed())
        try:
            await asyncio.wait([following, feeding], return_when=asyncio.FIRST_COMPLETED)
            if not following.done():
                feeding.result()
            return await following
        finally:
            following.cancel()
            feeding.cancel()

    async def check_output(self, episode: Episode) -> str:
        """For ortet's own commands, which print little and must succeed."""
        output = {"stdout": bytearray(), "stderr": bytearray()}

        async def keep(stream: Stream, data: bytes) -> None:
            output[stream] += data

        if code := await self.run(episode, keep):
            errors = output["stderr"].decode(errors="replace")
            raise GuestError(f"{list(self.argv)} has failed with code {code}: {errors}", "internal")
        return output["stdout"].decode(errors="replace")


class _Process:
    """Offsets let a broken connection go on where it stopped, in both directions."""

    def __init__(self, episode: Episode, command: Command, on_output: OnOutput) -> None:
        self._episode, self._command, self._on_output = episode, command, on_output
        self._selector = {"tag": str(uuid.uuid4())}
        self._route = route(command.service, command.user)
        self._was_sent = False
        self._started = asyncio.Event()
        self._offset = 0

    async def follow(self) -> int:
        if self._was_sent:
            try:
                request = {"process": self._selector, "offset": str(self._offset)}
                return await self._stream("Connect", request, {})
            except GuestError as error:
                if error.code != "not_found" or self._started.is_set():
                    raise
        self._was_sent = True
        command = self._command
        program, *arguments = command.argv
        start = {
            "process": {"cmd": program, "args": arguments, "envs": command.env, "cwd": command.cwd},
            "stdin": bool(command.input),
            "outputGraceMs": OUTPUT_GRACE_MS,
            "killGroup": True,
            **self._selector,
        }
        limit = command.kill_after
        headers = {} if limit is None else {"Connect-Timeout-Ms": str(max(int(limit * 1000), 1))}
        return await self._stream("Start", start, headers)

    async def _stream(
        self, method: str, request: Mapping[str, Any], headers: dict[str, str]
    ) -> int:
        body = json.dumps(request).encode()
        headers |= {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "30"}
        exit_code = None
        async with self._episode.guest.stream(
            "POST",
            f"/process.Process/{method}",
            content=_HEADER.pack(0, len(body)) + body,
            headers=headers | self._route,
            timeout=SILENCE,
        ) as reply:
            if not reply.is_success:
                await reply.aread()
                check_reply(reply)
            async for event in _events(reply):
                if "start" in event:
                    self._started.set()
                elif "end" in event:
                    exit_code = _exit_code(event["end"])
                elif data := event.get("data"):
                    stream: Stream = "stdout" if "stdout" in data else "stderr"
                    output = base64.b64decode(data[stream])
                    if "offset" in data:
                        self._offset = int(data["offset"]) + len(output)
                    await self._on_output(stream, output)
        if exit_code is None:
            raise Interrupted("the command's stream has ended without an exit code")
        return exit_code

    async def feed(self) -> None:
        if not (data := self._command.input):
            return
        await self._started.wait()
        try:
            for offset in range(0, len(data), INPUT_CHUNK_BYTES):
                chunk = base64.b64encode(data[offset : offset + INPUT_CHUNK_BYTES]).decode()
                await self._call("SendInput", {"input": {"stdin": chunk}, "offset": str(offset)})
            await self._call("CloseStdin", {})
        except GuestError:
            # A program need not read its input, and `follow` reports a guest that has stopped.
            return

    async def _call(self, method: str, fields: Mapping[str, Any]) -> None:
        async def call() -> None:
            path, request = f"/process.Process/{method}", {"process": self._selector, **fields}
            check_reply(await self._episode.guest.post(path, json=request, headers=self._route))

        await self._episode.attempt(call)


async def _events(reply: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    pending = bytearray()
    async for chunk in reply.aiter_bytes():
        pending += chunk
        while len(pending) >= _HEADER.size:
            flags, length = _HEADER.unpack_from(pending)
            if length > _MAX_MESSAGE_BYTES:
                raise GuestError(f"the guest has sent a message of {length} bytes", "internal")
            if len(pending) < (end := _HEADER.size + length):
                break
            message = json.loads(pending[_HEADER.size : end])
            del pending[:end]
            if not flags & _LAST_MESSAGE:
                yield message["event"]
            elif error := message.get("error"):
                raise GuestError(error["message"], error["code"])


def _exit_code(end: Mapping[str, Any]) -> int:
    """As a shell reports it."""
    if end.get("exited"):
        return int(end.get("exitCode", 0))
    name = end["status"].removeprefix("signal: ")
    return 128 + (_SIGNALS.get(name) or int(name.removeprefix("signal ")))
