"""The routes of E2B's code interpreter."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from .cell import END, Cell, line
from .contexts import DEFAULT_CWD, Context
from .kernel import KernelEnded
from .languages import ALIASES, COMMANDS, WARM

PORT = 49999
KEEPALIVE_SECONDS = 5
MAX_REQUEST_BYTES = 64 << 20
MAX_CONTEXTS = 256

TOKEN_MISSING = "ortet-access-token-missing"
"""The node's proxy adds this header if the sandbox has a token and the request lacks it."""


async def read_body(request: web.Request, *texts: str) -> dict[str, Any]:
    """The request's fields without the null ones. Those named in `texts` must be strings."""
    try:
        body = json.loads(await request.read() or "{}")
        # A lone surrogate is valid in JSON, and no kernel can be sent one.
        json.dumps(body, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"The body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="The body must be a JSON object")
    body = {name: value for name, value in body.items() if value is not None}
    for name in texts:
        if not isinstance(body.get(name, ""), str):
            raise web.HTTPBadRequest(text=f"{name} must be a string")
    return body


def language_of(body: dict[str, Any]) -> str:
    name: str = body.get("language", "").strip().lower() or "python"
    name = ALIASES.get(name, name)
    if name not in COMMANDS:
        known = ", ".join(COMMANDS)
        raise web.HTTPBadRequest(text=f"There is no kernel for {name[:64]!r}. There are: {known}")
    return name


def variables_of(body: dict[str, Any]) -> dict[str, str]:
    variables = body.get("env_vars", {})
    if not isinstance(variables, dict):
        raise web.HTTPBadRequest(text="env_vars must be an object")
    for name, value in variables.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            rules = "a value must be a string, a name must not be empty or hold '='"
            text = f"Cannot set {name[:64]!r}: {rules}, and neither may hold NUL"
            raise web.HTTPBadRequest(text=text)
    return variables


async def until_ready(context: Context) -> None:
    try:
        await context.kernel.ready()
    except KernelEnded as ended:
        text = f"{ended} before it was ready. See /var/log/code-interpreter.log"
        raise web.HTTPInternalServerError(text=text) from None


class Server:
    def __init__(self) -> None:
        self._contexts: dict[str, Context] = {}
        self._default_ids: dict[str, str] = {}

    async def warm_up(self, _: web.Application) -> AsyncIterator[None]:
        await asyncio.gather(*(self._default(language).kernel.warm_up() for language in WARM))
        yield

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response("OK")

    async def execute(self, request: web.Request) -> web.StreamResponse:
        if TOKEN_MISSING in request.headers:
            raise web.HTTPUnauthorized(text="Send the sandbox's envdAccessToken as X-Access-Token")
        body = await read_body(request, "code", "context_id", "language")
        if "code" not in body:
            raise web.HTTPBadRequest(text="code is missing")
        context_id = body.get("context_id")
        if context_id and body.get("language"):
            raise web.HTTPBadRequest(text="Give context_id or language, not both")
        cell = Cell(body["code"], variables_of(body))
        (self._find(context_id) if context_id else self._default(language_of(body))).submit(cell)
        try:
            response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
            await response.prepare(request)
            next_line = b""
            while next_line is not END:
                try:
                    async with asyncio.timeout(KEEPALIVE_SECONDS):
                        next_line = await cell.read()
                except TimeoutError:
                    next_line = line("keepalive")
                await response.write(next_line)
            return response
        finally:
            # If the client has hung up, this interrupts the cell.
            cell.is_unwanted = True

    async def create(self, request: web.Request) -> web.Response:
        body = await read_body(request, "language", "cwd")
        cwd = os.path.join(DEFAULT_CWD, body["cwd"]) if body.get("cwd") else DEFAULT_CWD
        context = self._add(language_of(body), cwd)
        try:
            await until_ready(context)
        except BaseException:
            self._remove(context)
            raise
        return web.json_response(context.describe())

    async def list(self, _: web.Request) -> web.Response:
        return web.json_response([context.describe() for context in self._contexts.values()])

    async def restart(self, request: web.Request) -> web.Response:
        context = self._find(request.match_info["id"])
        try:
            context.restart()
        except OSError as error:
            raise web.HTTPInternalServerError(text=f"Cannot start a kernel: {error}") from None
        await until_ready(context)
        return web.json_response(None)

    async def remove(self, request: web.Request) -> web.Response:
        self._remove(self._find(request.match_info["id"]))
        return web.json_response(None)

    def _find(self, context_id: str) -> Context:
        if context_id not in self._contexts:
            raise web.HTTPNotFound(text=f"Context {context_id[:64]} not found")
        return self._contexts[context_id]

    def _default(self, language: str) -> Context:
        if self._default_ids.get(language) not in self._contexts:
            self._default_ids[language] = self._add(language, DEFAULT_CWD).id
        return self._contexts[self._default_ids[language]]

    def _add(self, language: str, cwd: str) -> Context:
        if not os.path.isdir(cwd):
            raise web.HTTPBadRequest(text=f"The working directory {cwd[:4096]!r} is not a folder")
        if len(self._contexts) >= MAX_CONTEXTS:
            raise web.HTTPConflict(text=f"There are {MAX_CONTEXTS} contexts; remove one first")
        try:
            context = Context(language, cwd)
        except OSError as error:
            raise web.HTTPInternalServerError(text=f"Cannot start a kernel: {error}") from None
        self._contexts[context.id] = context
        return context

    def _remove(self, context: Context) -> None:
        self._contexts.pop(context.id, None)
        context.remove()


async def preflight(_: web.Request) -> web.Response:
    allowed = {"Access-Control-Allow-Methods": "*", "Access-Control-Allow-Headers": "*"}
    return web.Response(status=204, headers=allowed)


async def allow_any_origin(_: web.Request, response: web.StreamResponse) -> None:
    """The JavaScript SDK also runs in browsers."""
    response.headers["Access-Control-Allow-Origin"] = "*"


def main() -> None:
    server, app = Server(), web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.cleanup_ctx.append(server.warm_up)
    app.on_response_prepare.append(allow_any_origin)
    app.add_routes(
        [
            web.get("/health", server.health),
            web.post("/execute", server.execute),
            web.get("/contexts", server.list),
            web.post("/contexts", server.create),
            web.post("/contexts/{id}/restart", server.restart),
            web.delete("/contexts/{id}", server.remove),
            web.options("/{any:.*}", preflight),
        ]
    )
    web.run_app(
        app,
        host="0.0.0.0",
        port=PORT,
        handler_cancellation=True,
        handle_signals=False,
        access_log=None,
        print=None,
    )


if __name__ == "__main__":
    main()
