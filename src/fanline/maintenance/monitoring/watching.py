"""Gives verdicts, and remembers between them: the last figures, and when each concern began."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from fanline.maintenance.monitoring.concerns import Concern
from fanline.maintenance.monitoring.reading import Reading, take_reading
from fanline.maintenance.monitoring.status import Status
from fanline.maintenance.monitoring.verdict import concerns_of
from fanline.settings import Settings

_FRESH_SECONDS = 0.5
_RATE_SECONDS = 6
_TRUSTED_SECONDS = 15
"""For how long a reading speaks for the present, while the next one is slow."""


@dataclass(frozen=True)
class Verdict:
    concerns: list[Concern]
    reading: Reading
    status: Status | None
    """The last that could be read."""
    age_seconds: float | None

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
        self._read_at = 0.0
        self._statuses: deque[tuple[float, Status]] = deque()
        self._began: dict[tuple[str, str | None], datetime] = {}

    async def verdict(self, within: float | None = None) -> Verdict:
        """A reading that takes longer than `within` goes on, for the next caller."""
        if not self._task or (self._task.done() and self._silence > _FRESH_SECONDS):
            self._task = asyncio.create_task(self._read())
        if (await asyncio.wait([task := self._task], timeout=within))[0]:
            task.result()
        reading = self._reading
        if not reading or self._silence > _TRUSTED_SECONDS:
            slow = "PostgreSQL answers, but reading the figures takes long."
            reading = Reading(datetime.now(UTC), reading_error=slow)
        read_at, status = self._statuses[-1] if self._statuses else (None, None)
        age = None if read_at is None else round(time.monotonic() - read_at, 1)
        return Verdict(self._dated(concerns_of(reading)), reading, status, age)

    async def close(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._read_at

    async def _read(self) -> None:
        now, statuses = time.monotonic(), self._statuses
        while len(statuses) > 1 and now - statuses[0][0] > _RATE_SECONDS:
            statuses.popleft()
        has_rates = statuses and 1 < now - statuses[0][0] <= _RATE_SECONDS
        reading = await take_reading(
            self.settings, statuses[0][1].as_sample() if has_rates else None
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
