"""Gives verdicts, and remembers between them: the last figures, and when each concern began."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from fanline.maintenance.monitoring.concerns import Concern
from fanline.maintenance.monitoring.reading import Lookouts, Reading, take_reading
from fanline.maintenance.monitoring.status import Status
from fanline.maintenance.monitoring.verdict import concerns_of, unknown_kinds
from fanline.settings import Settings

_FRESH_SECONDS = 0.5
_RATE_SECONDS = 6
_TICK_SECONDS = 0.25
_OVERDUE_SECONDS = 4
"""A reading that only a silent server delays has ended by then."""
_TRUSTED_SECONDS = 15
"""For how long a reading speaks for the present, while the next one is slow."""


@dataclass(frozen=True)
class Verdict:
    concerns: list[Concern]
    reading: Reading
    status: Status | None
    """The last that could be read."""
    age_seconds: float | None
    unresolved: list[Concern]
    """Those that held when they could last be known, and cannot be known now."""

    @property
    def stale(self) -> bool:
        """Whether the figures, if there are any, are from before the trouble."""
        return self.reading.figures is None

    def as_json(self) -> dict[str, Any]:
        """A figure that is not known is left out, so that nobody takes it for zero."""
        own = {"concerns": self.concerns, "stale": self.stale, "age_seconds": self.age_seconds}
        return own | (vars(self.status) if self.status else {})


class Watcher:
    """Callers that come together share one reading. Rates count from the readings before it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._task: asyncio.Task[None] | None = None
        self._reading: Reading | None = None
        self._read_at = self._asked_at = 0.0
        self._lookouts = Lookouts()
        self._statuses: deque[tuple[float, Status]] = deque()
        self._began: dict[tuple[str, str | None], datetime] = {}
        self._last_known: list[Concern] = []

    async def verdict(self, within: float | None = None) -> Verdict:
        """A reading that takes longer than `within` goes on, for the next caller.

        With `within` it does not wait for a slow one once RabbitMQ or Redis has gone away.
        """
        if not self._task or (self._task.done() and self._silence > _FRESH_SECONDS):
            self._asked_at, self._lookouts = time.monotonic(), Lookouts()
            self._task = asyncio.create_task(self._read())
        task, began = self._task, time.monotonic()
        tick = None if within is None else min(within, _TICK_SECONDS)
        while not (await asyncio.wait([task], timeout=tick))[0]:
            if time.monotonic() - began >= (within or 0) or self._has_new_outage:
                break
        else:
            task.result()
        reading = self._reading
        if not reading or self._silence > _TRUSTED_SECONDS:
            slow = "PostgreSQL answers, but reading the figures takes long."
            reading = Reading(datetime.now(UTC), reading_error=slow)
        reading = self._lookouts.added_to(reading)
        read_at, status = self._statuses[-1] if self._statuses else (None, None)
        age = None if read_at is None else round(time.monotonic() - read_at, 1)
        found, unknown = self._dated(concerns_of(reading)), unknown_kinds(reading)
        # That the figures cannot be read is always known.
        unresolved = [
            each
            for each in self._last_known
            if each.kind in unknown - {"unreadable"}
            and (each.kind, each.subject) not in self._began
        ]
        self._last_known = found + unresolved
        return Verdict(found, reading, status, age, unresolved)

    async def close(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._read_at

    @property
    def _has_new_outage(self) -> bool:
        away = {"broker_away": self._lookouts.broker, "redis_away": self._lookouts.redis}
        is_new = any(each.error and (kind, None) not in self._began for kind, each in away.items())
        return is_new and time.monotonic() - self._asked_at > _OVERDUE_SECONDS

    async def _read(self) -> None:
        now, statuses = time.monotonic(), self._statuses
        while len(statuses) > 1 and now - statuses[0][0] > _RATE_SECONDS:
            statuses.popleft()
        has_rates = statuses and 1 < now - statuses[0][0] <= _RATE_SECONDS
        reading = await take_reading(
            self.settings, statuses[0][1].as_sample() if has_rates else None, self._lookouts
        )
        if self._silence > 4 * _TRUSTED_SECONDS:  # A concern may have ended and begun again.
            self._began.clear()
        self._reading, self._read_at = reading, time.monotonic()
        if reading.figures:
            statuses.append((self._read_at, reading.figures.status))

    def _dated(self, found: list[Concern]) -> list[Concern]:
        self._began = {
            (c.kind, c.subject): min(c.since, self._began.get((c.kind, c.subject), c.since))
            for c in found
        }
        return [replace(each, since=self._began[each.kind, each.subject]) for each in found]
