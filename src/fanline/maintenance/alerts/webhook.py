"""Posts notices as one message. The URL is often a secret, so no log or error repeats it."""

import asyncio
import html
from collections.abc import Sequence
from datetime import UTC
from typing import Any
from urllib.parse import urlsplit

import httpx
import structlog
from pydantic import Field, field_validator

from fanline.maintenance.alerts.ledger import Notice
from fanline.maintenance.alerts.rules import RULES
from fanline.settings import EnvironmentSettings

log = structlog.get_logger()

POST_SECONDS = 10
_TEXT_LINES = 10


class AlertSettings(EnvironmentSettings):
    alert_webhook_url: str = Field("", repr=False)

    @field_validator("alert_webhook_url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        try:
            parts = httpx.URL(url)
            urlsplit(url)  # httpx takes an unclosed bracket for part of a name.
        except (httpx.InvalidURL, ValueError):
            parts = httpx.URL()
        usable = parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16
        if url and not usable:
            raise ValueError("It must look like https://host/path.")
        return url


def message(notices: Sequence[Notice], installation: str) -> dict[str, Any]:
    """Shaped like Alertmanager's, with a `text` for a chat."""
    lines = [_line(notice) for notice in notices[:_TEXT_LINES]]
    if more := len(notices) - len(lines):
        lines.append(f"… and {more} more.")
    return {
        "text": "\n".join([f"fanline {installation}".strip(), *lines]),
        "status": "resolved" if all(notice.ended_at for notice in notices) else "firing",
        "alerts": [_alert(notice) for notice in notices],
    }


async def post(url: str, body: dict[str, Any]) -> bool:
    """Whether the receiver took it."""
    try:
        async with (
            asyncio.timeout(POST_SECONDS),
            httpx.AsyncClient(timeout=None) as client,
            client.stream("POST", url, json=body) as response,  # Its body is never read.
        ):
            if response.is_success:
                return True
            cause = f"HTTP {response.status_code}"
    except (httpx.HTTPError, TimeoutError, UnicodeError) as error:
        cause = type(error).__name__
    log.warning("The alert webhook failed and will be tried again", error=cause)
    return False


def _alert(notice: Notice) -> dict[str, Any]:
    rule = RULES[notice.name]
    subject = {rule.label: notice.subject} if notice.subject else {}
    error = {"error": notice.error} if notice.error else {}
    return {
        "status": "resolved" if notice.ended_at else "firing",
        "labels": {"alertname": rule.name, "severity": rule.severity, **subject},
        "annotations": {
            "summary": notice.summary,
            "runbook": f"docs/how-to/runbook.md#{rule.name.lower()}",
            **error,
        },
        "startsAt": notice.since.astimezone(UTC).isoformat(),
        "endsAt": notice.ended_at and notice.ended_at.astimezone(UTC).isoformat(),
    }


def _line(notice: Notice) -> str:
    if notice.ended_at:
        return f"[RESOLVED] {notice.name} {_escaped(notice.subject)}".strip()
    error = f" `{_escaped(notice.error)}`" if notice.error else ""
    return f"[FIRING] {notice.name}: {_escaped(notice.summary)}{error}"


def _escaped(text: str) -> str:
    """It can neither leave its code span, nor become a link or a mention."""
    return html.escape(text, quote=False).replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
