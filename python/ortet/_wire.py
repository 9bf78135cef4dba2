"""The requests and their answers, which the sync and the async functions share."""

import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, Literal, TypedDict, TypeVar
from urllib.parse import quote

import httpx
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    ConnectionConfig,
    NotFoundException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SnapshotInfo,
)

AnySandbox = Sandbox | AsyncSandbox | str
Connected = TypeVar("Connected", Sandbox, AsyncSandbox)

# A fork of many children, or one that boots, takes longer than the SDK's usual request.
START_TIMEOUT = 600.0

# Connecting to a child only ever extends its deadline, so this leaves the one that it was given.
CONNECT_TIMEOUT = 1

SERVICE_HEADER = "ortet-service"

File = str | os.PathLike[str]
Paths = Iterable[File]


class PlatformError(SandboxException):
    """A failure of ortet or its host, and not of the code in a sandbox. It is worth a retry."""


class Network(TypedDict, total=False):
    """A fork's network. Each key that is given replaces the parent's."""

    allow_out: list[str]
    deny_out: list[str]
    allow_public_traffic: bool


class ForkOptions(TypedDict, total=False):
    """How children differ from their parent."""

    timeout: int
    """Seconds until each child's deadline. By default, the time that the parent has left."""
    memory: bool
    """With False, each child boots from the parent's files, and has none of its processes."""
    runtime: Literal["vm", "process"]
    """What the children run on. Any but the parent's needs `memory=False`, or a fresh fork."""
    envs: dict[str, str]
    """Variables for new commands, over the parent's."""
    metadata: dict[str, str]
    """Labels, over the parent's."""
    allow_internet_access: bool
    network: Network
    downloads: str
    """`direct`, `cache`, `record:NAME` or `replay:NAME`."""
    services: list[str]
    """The services that the children may reach, in place of the parent's."""
    bandwidth: int
    """A limit on each child's traffic, in bytes per second. 0 is no limit."""


@dataclass(frozen=True)
class Event:
    """Something that happened to a sandbox, and whose doing it was, if that can be known."""

    time: datetime
    kind: str
    blame: Literal["client", "guest", "platform", "unknown"]
    detail: str


@dataclass(frozen=True)
class Connection:
    """All of a sandbox's attempts that had the same destination and outcome."""

    protocol: Literal["tcp", "udp", "ping", "dns", "other"]
    address: str
    port: int
    name: str | None
    outcome: Literal["allowed", "refused", "failed"]
    reason: str | None
    count: int
    first_at: datetime
    last_at: datetime
    sent_bytes: int
    received_bytes: int


@dataclass(frozen=True)
class Relative:
    """A sandbox or snapshot in a family. `stored_bytes` is what it was the first to store."""

    id: str
    parent: str | None
    kind: Literal["sandbox", "snapshot"]
    state: Literal["running", "paused", "stored", "deleted"]
    stored_bytes: int
    metadata: dict[str, str] = field(default_factory=dict, hash=False)


@cache
def _tls() -> ssl.SSLContext:
    # Loading the trusted certificates takes longer than a rollback does.
    return httpx.create_ssl_context()


def named_node() -> ConnectionConfig:
    """The node that the E2B_* variables name. Without them, a key and files would go to E2B."""
    if not (os.getenv("E2B_API_KEY") and (os.getenv("E2B_API_URL") or os.getenv("E2B_DOMAIN"))):
        raise ValueError(
            "No ortet node is named. Set E2B_DOMAIN, E2B_API_KEY and the other variables that "
            "`ortet env` prints"
        )
    return ConnectionConfig()


def config(sandbox: AnySandbox) -> ConnectionConfig:
    return named_node() if isinstance(sandbox, str) else sandbox.connection_config


def client(sandbox: AnySandbox) -> dict[str, Any]:
    """The arguments of an httpx client that reaches the node as the SDK does."""
    return {"verify": _tls(), "proxy": config(sandbox).proxy}


def node_options() -> dict[str, Any]:
    """The arguments of an httpx client for the node that the E2B_* variables name."""
    node = named_node()
    headers = {**node.headers, "X-API-Key": node.api_key or ""}
    # Packing or uploading a large disk takes as long as it takes.
    timeout = httpx.Timeout(None, connect=node.request_timeout)
    return {"base_url": node.api_url, "headers": headers, "timeout": timeout, **client("")}


def node_client() -> httpx.Client:
    return httpx.Client(**node_options())


def in_service(sandbox: Connected, name: str) -> Connected:
    old = sandbox.connection_config
    headers = {**old.sandbox_headers, SERVICE_HEADER: name}
    return type(sandbox)(
        sandbox_id=sandbox.sandbox_id,
        sandbox_domain=sandbox.sandbox_domain,
        envd_version=sandbox._envd_version,
        envd_access_token=sandbox._envd_access_token,
        traffic_access_token=sandbox.traffic_access_token,
        connection_config=ConnectionConfig(extra_sandbox_headers=headers, **old.get_api_params()),
    )


def request(sandbox: AnySandbox, action: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """The arguments of an httpx request about `sandbox`, to the node that it came from."""
    node = config(sandbox)
    path = quote(sandbox if isinstance(sandbox, str) else sandbox.sandbox_id, safe="")
    return {
        "method": "GET" if body is None else "POST",
        "url": f"{node.api_url.rstrip('/')}/sandboxes/{path}/{action}",
        "headers": {**node.headers, "X-API-Key": node.api_key or ""},
        "json": body,
        "timeout": node.request_timeout if body is None else START_TIMEOUT,
    }


def fork_body(count: int, options: ForkOptions) -> dict[str, Any]:
    network = options.get("network", {})
    unknown = (
        options.keys() - ForkOptions.__annotations__ | network.keys() - Network.__annotations__
    )
    if unknown:
        raise TypeError(f"a fork takes no option named {', '.join(sorted(unknown))}")
    return {
        "count": count,
        "timeout": options.get("timeout"),
        "memory": options.get("memory"),
        "runtime": options.get("runtime"),
        "envVars": options.get("envs"),
        "metadata": options.get("metadata"),
        "allow_internet_access": options.get("allow_internet_access"),
        "downloads": options.get("downloads"),
        "services": options.get("services"),
        "bandwidth": options.get("bandwidth"),
        "network": {
            "allowOut": network.get("allow_out"),
            "denyOut": network.get("deny_out"),
            "allowPublicTraffic": network.get("allow_public_traffic"),
        },
    }


def fresh_body(
    paths: Paths, start: SnapshotInfo | str | None, options: ForkOptions
) -> dict[str, Any]:
    if isinstance(paths, str):
        raise TypeError(f"paths must be a list, such as [{paths!r}]")
    name = start.snapshot_id if isinstance(start, SnapshotInfo) else start
    fresh = {"paths": [os.fspath(path) for path in paths], "start": name}
    return fork_body(1, options) | {"fresh": fresh}


def rollback_body(snapshot: SnapshotInfo | str) -> dict[str, Any]:
    return {"snapshotID": snapshot if isinstance(snapshot, str) else snapshot.snapshot_id}


def error(status: int, message: str) -> Exception:
    kinds: dict[int, type[Exception]] = {
        401: AuthenticationException,
        404: NotFoundException,
        429: RateLimitException,
    }
    other = PlatformError if status >= 500 else SandboxException
    return kinds.get(status, other)(f"{status}: {message}")


def message(response: httpx.Response) -> str:
    """What a failed request says of its cause."""
    try:
        return str(response.json()["message"])
    except (ValueError, KeyError, TypeError):
        return response.text


def answer(response: httpx.Response) -> Any:
    if response.is_success:
        return response.json() if response.content else None
    raise error(response.status_code, message(response))


def children(results: list[dict[str, Any]]) -> tuple[list[str], Exception | None]:
    """The ids of the children that started, and why the first of the others did not."""
    ids = [result["sandbox"]["sandboxID"] for result in results if result.get("sandbox")]
    failures = (result["error"] for result in results if result.get("error"))
    return ids, next((error(it["code"], it["message"]) for it in failures), None)


def events(items: list[dict[str, Any]]) -> list[Event]:
    return [
        Event(datetime.fromisoformat(it["time"]), it["kind"], it["blame"], it["detail"])
        for it in items
    ]


def connections(log: dict[str, Any]) -> list[Connection]:
    return [
        Connection(
            protocol=it["protocol"],
            address=it["address"],
            port=it["port"],
            name=it.get("name"),
            outcome=it["outcome"],
            reason=it.get("reason"),
            count=it["count"],
            first_at=datetime.fromisoformat(it["firstAt"]),
            last_at=datetime.fromisoformat(it["lastAt"]),
            sent_bytes=it["sentBytes"],
            received_bytes=it["receivedBytes"],
        )
        for it in log["connections"]
    ]


def relatives(items: list[dict[str, Any]]) -> list[Relative]:
    return [
        Relative(
            it["id"],
            it["parent"],
            it["kind"],
            it["state"],
            it["storedBytes"],
            it.get("metadata", {}),
        )
        for it in items
    ]
