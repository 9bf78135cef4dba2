"""Webhooks. The E2B_* variables say where the node is."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

from . import _wire


@dataclass(frozen=True)
class Webhook:
    """A URL to which the team's lifecycle events are posted."""

    id: str
    name: str
    url: str
    events: list[str]
    enabled: bool
    created_at: datetime


@dataclass(frozen=True)
class WebhookStatus:
    """How the deliveries to a webhook have gone since it was last enabled."""

    delivered: int
    pending: int
    dropped: int
    last_delivery_at: datetime | None
    last_failure_at: datetime | None
    last_failure: str | None


def _call(method: str, path: str = "", body: dict[str, Any] | None = None) -> Any:
    with _wire.node_client() as client:
        return _wire.answer(client.request(method, f"/events/webhooks{path}", json=body))


def _path(webhook: Webhook | str) -> str:
    return "/" + quote(webhook if isinstance(webhook, str) else webhook.id, safe="")


def _webhook(it: dict[str, Any]) -> Webhook:
    created_at = datetime.fromisoformat(it["createdAt"])
    return Webhook(it["id"], it["name"], it["url"], it["events"], it["enabled"], created_at)


def create_webhook(
    name: str, url: str, secret: str, *, events: Sequence[str] | None = None
) -> Webhook:
    """Has the team's events from now on posted to `url`, signed with `secret`.

    `events` are types such as `sandbox.lifecycle.killed`. By default it gets all of them.
    """
    body = {"name": name, "url": url, "signatureSecret": secret, "events": events}
    return _webhook(_call("POST", body=body))


def update_webhook(
    webhook: Webhook | str,
    *,
    url: str | None = None,
    secret: str | None = None,
    events: Sequence[str] | None = None,
    enabled: bool | None = None,
) -> Webhook:
    """Changes what is given. Here and below, a string is a webhook's id or its name."""
    body = {"url": url, "signatureSecret": secret, "events": events, "enabled": enabled}
    return _webhook(_call("PATCH", _path(webhook), body))


def webhooks() -> list[Webhook]:
    """The team's webhooks, oldest first."""
    return [_webhook(it) for it in _call("GET")]


def webhook_status(webhook: Webhook | str) -> WebhookStatus:
    """How many events a webhook has got, how many wait, and why an attempt last failed."""
    it = _call("GET", f"{_path(webhook)}/status")

    def time(key: str) -> datetime | None:
        return datetime.fromisoformat(it[key]) if key in it else None

    return WebhookStatus(
        delivered=it["delivered"],
        pending=it["pending"],
        dropped=it["dropped"],
        last_delivery_at=time("lastDeliveryAt"),
        last_failure_at=time("lastFailureAt"),
        last_failure=it.get("lastFailure"),
    )


def delete_webhook(webhook: Webhook | str) -> None:
    """Deletes a webhook. Its pending events are not delivered."""
    _call("DELETE", _path(webhook))


def is_signed(secret: str, body: bytes, signature: str | None) -> bool:
    """Whether `signature`, a delivery's header `e2b-signature`, is right for its raw `body`."""
    expected = base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).rstrip(b"=")
    return hmac.compare_digest(expected, (signature or "").encode(errors="replace"))
