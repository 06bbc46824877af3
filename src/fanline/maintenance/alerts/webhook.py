"""Checks the alerts and posts the news. Any number of processes may: they take turns.

The webhook's URL is often a secret, so no log or error repeats it.
"""

import asyncio
import html
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
import psycopg
from pydantic import Field, field_validator

from fanline.errors import ServerAway
from fanline.lifecycle import in_background, repeat, repeat_with
from fanline.logs import log
from fanline.maintenance.monitoring import servers
from fanline.maintenance.monitoring.concerns import KINDS, Concern
from fanline.maintenance.monitoring.monitor import take_turn
from fanline.maintenance.monitoring.reading import Reading, take_reading
from fanline.maintenance.monitoring.verdict import concerns_of, unknown_kinds
from fanline.postgres import database
from fanline.settings import EnvironmentSettings, Settings
from fanline.store import alerts

_CHECK_SECONDS = 5
_AFTER_FAILURE_SECONDS = 15
_POST_SECONDS = 10
_DEADLINE_SECONDS = 50
_TEXT_LINES = 10
_BY_ALERT = {kind.alert: kind for kind in KINDS.values()}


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
        outage = Outage(settings, url)

        async def check(db: database.Connection) -> float | None:
            pause = await alert_once(settings, url, db)
            outage.checked_at = datetime.now(UTC)
            return pause

        async with in_background(repeat(outage.look, _CHECK_SECONDS)):
            await repeat_with(partial(database.connection, settings), check, _CHECK_SECONDS, stop)


class Outage:
    """PostgreSQL's own alert. Nothing shared can record it, so each process tells it."""

    def __init__(self, settings: Settings, url: str) -> None:
        self._settings, self._url = settings, url
        self._told: alerts.Notice | None = None
        self.checked_at = datetime.now(UTC)
        """When the other alerts were last checked, which takes PostgreSQL."""

    async def look(self) -> float | None:
        now, news = datetime.now(UTC), None
        if self._told:
            news = replace(self._told, ended_at=now) if self.checked_at > self._told.since else None
        elif (now - self.checked_at).total_seconds() > KINDS["database_away"].wait_seconds and (
            error := await servers.error_of(servers.ping_database, self._settings)
        ):
            [away] = concerns_of(Reading(self.checked_at, database_error=error))
            name = KINDS[away.kind].alert
            news = alerts.Notice(name, "", away.message, error, away.since, None)
        if news:
            if not await _tell(self._url, [news], self._settings.namespace):
                return _AFTER_FAILURE_SECONDS
            self._told = None if news.ended_at else news
        return None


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
        reading = await take_reading(settings)
        if reading.database_error:
            raise ServerAway(reading.database_error)
        unknown = [KINDS[kind].alert for kind in unknown_kinds(reading) & KINDS.keys()]
        rows = [_row(each) for each in concerns_of(reading) if each.kind in KINDS]
        await alerts.update(db, rows, unknown=unknown)
        notices = await alerts.take_news(turn, list(_BY_ALERT))
        if not notices or await _tell(url, notices, settings.namespace):
            return None
        raise psycopg.Rollback
    return _AFTER_FAILURE_SECONDS


def _row(found: Concern) -> dict[str, object]:
    kind = KINDS[found.kind]
    words = {"subject": found.subject or "", "summary": found.message, "error": found.error or ""}
    return {"name": kind.alert, "wait_seconds": kind.wait_seconds, **words}


async def _tell(url: str, notices: Sequence[alerts.Notice], installation: str) -> bool:
    if cause := await _post(url, _message(notices, installation)):
        log.warning("The alert webhook failed and will be tried again", error=cause)
    return not cause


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
    alert, runbook = _BY_ALERT[notice.name], f"docs/how-to/runbook.md#{notice.name.lower()}"
    subject = {alert.label: notice.subject} if notice.subject else {}
    remedy = alert.remedy.format(notice.subject)
    error = {"error": notice.error} if notice.error else {}
    return {
        "status": "resolved" if notice.ended_at else "firing",
        "labels": {"alertname": notice.name, "severity": alert.severity, **subject},
        "annotations": {"summary": notice.summary, "remedy": remedy, "runbook": runbook, **error},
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
