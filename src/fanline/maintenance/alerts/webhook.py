"""Checks the alerts and posts the news. Any number of processes may: they take turns.

The webhook's URL is often a secret, so no log or error repeats it.
"""

import asyncio
import html
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
import psycopg
from pydantic import Field, field_validator

from fanline.lifecycle import repeat_with
from fanline.logs import log
from fanline.maintenance.alerts.rules import ALERTS, CONDITIONS
from fanline.maintenance.monitoring.monitor import take_turn
from fanline.maintenance.monitoring.status import take_reading
from fanline.postgres import database
from fanline.settings import EnvironmentSettings, Settings
from fanline.store import alerts
from fanline.text import one_line

_CHECK_SECONDS = 5
_AFTER_FAILURE_SECONDS = 15
_POST_SECONDS = 10
_BROKER_SECONDS = 30
_DEADLINE_SECONDS = 50
_TEXT_LINES = 10


class AlertSettings(EnvironmentSettings):
    alert_webhook_url: str = Field("", repr=False)

    @field_validator("alert_webhook_url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        with suppress(httpx.InvalidURL, ValueError):
            # httpx alone takes an unclosed bracket for part of a name, and any number for a port.
            parts, port = httpx.URL(url), urlsplit(url).port
            if not url or (parts.scheme in ("http", "https") and parts.host and port != 0):
                return url
        raise ValueError("It must look like https://host/path.")


async def run_alerts(settings: Settings, stop: asyncio.Event) -> None:
    """Returns once `stop` is set, or at once if there is no webhook."""
    if url := AlertSettings.load().alert_webhook_url:
        check = partial(alert_once, settings, url)
        await repeat_with(partial(database.connection, settings), check, _CHECK_SECONDS, stop)


async def alert_once(settings: Settings, url: str, db: database.Connection) -> float | None:
    """If the receiver fails, the news stays, and it returns the seconds until the next try."""
    # A second connection holds the lock from the reading to the record, so that nobody tells an
    # older state after this one.
    async with (
        database.deadline(settings, _DEADLINE_SECONDS),
        database.connection(settings) as turn,
        turn.transaction(),
    ):
        if not await take_turn(turn, "alerts", frozen_after="60s"):
            return None
        reading = await take_reading(settings, db, _BROKER_SECONDS)
        found = (
            vars(alert) | vars(finding) | {"error": one_line(finding.error or "")}
            for alert, condition in CONDITIONS.items()
            for finding in condition(reading)
        )
        await alerts.update(db, found)
        notices = await alerts.take_news(turn, list(ALERTS))
        if not notices or not (cause := await _post(url, _message(notices, settings.namespace))):
            return None
        log.warning("The alert webhook failed and will be tried again", error=cause)
        raise psycopg.Rollback
    return _AFTER_FAILURE_SECONDS


async def _post(url: str, body: dict[str, Any]) -> str | None:
    """Returns the cause if the receiver did not take it."""
    try:
        async with (
            asyncio.timeout(_POST_SECONDS),
            httpx.AsyncClient(timeout=None) as client,
            client.stream("POST", url, json=body) as response,  # Its body is never read.
        ):
            return None if response.is_success else f"HTTP {response.status_code}"
    except (httpx.HTTPError, TimeoutError, UnicodeError) as error:
        return type(error).__name__


def _message(notices: Sequence[alerts.Notice], installation: str) -> dict[str, Any]:
    """Shaped like Alertmanager's, with a `text` for a chat."""
    lines = [_line(notice) for notice in notices[:_TEXT_LINES]]
    if more := len(notices) - len(lines):
        lines.append(f"… and {more} more.")
    return {
        "text": "\n".join([f"fanline {installation}".strip(), *lines]),
        "status": "resolved" if all(notice.ended_at for notice in notices) else "firing",
        "alerts": [_alert(notice) for notice in notices],
    }


def _alert(notice: alerts.Notice) -> dict[str, Any]:
    alert, runbook = ALERTS[notice.name], f"docs/how-to/runbook.md#{notice.name.lower()}"
    subject = {alert.label: notice.subject} if notice.subject else {}
    error = {"error": notice.error} if notice.error else {}
    return {
        "status": "resolved" if notice.ended_at else "firing",
        "labels": {"alertname": alert.name, "severity": alert.severity, **subject},
        "annotations": {"summary": notice.summary, "runbook": runbook, **error},
        "startsAt": notice.since.astimezone(UTC).isoformat(),
        "endsAt": notice.ended_at and notice.ended_at.astimezone(UTC).isoformat(),
    }


def _line(notice: alerts.Notice) -> str:
    if notice.ended_at:
        return f"[RESOLVED] {notice.name} {_escaped(notice.subject)}".strip()
    error = f" `{_escaped(notice.error)}`" if notice.error else ""
    return f"[FIRING] {notice.name}: {_escaped(notice.summary)}{error}"


def _escaped(text: str) -> str:
    """It can neither leave its code span, nor become a link or a mention."""
    return html.escape(text, quote=False).replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
