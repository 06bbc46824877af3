"""Replays letters only as fast as they succeed, and halts when they die again.

A failing event takes over a minute to die, so deaths alone would come too late. The number of
unsettled events is bounded instead: a few at first, then as many as have succeeded, up to
`MAX_UNSETTLED`. Failing events use up that room, and so stop the replay at once.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fanline.dead_letters.selection import Selection, Skipping
from fanline.errors import UsageError
from fanline.pacing import IDLE_SECONDS, Pacer, check_rate
from fanline.postgres.database import Connection
from fanline.store.dead_letter_actions import Action

TRIAL = 5
MAX_UNSETTLED = 2000
SMALL_SELECTION = 100
"""Up to so many are queued even when nothing is there to handle them."""
_MAX_WATCH_SECONDS = 3600
# Long enough for a worker or a relay to restart.
_OBSTACLE_SECONDS = 10

Outcome = Literal["running", "finished", "queued", "halted", "stalled", "cancelled", "dry-run"]
Verdict = Literal["pending", "nothing", "failed", "partial", "returned", "done"]
Fate = Literal["done", "returned", "died"] | None
"""None for a letter that was purged meanwhile."""


@dataclass(frozen=True)
class ReplayOptions:
    limit: int | None = None
    rate: float | None = None
    """Events per second."""
    max_deaths: int = 0
    """How many may die again before it halts."""
    wait: bool = True
    """False queues them all, with no trial and no halt."""
    patience: float = 300
    """Seconds to wait while no event succeeds or dies."""
    dry_run: bool = False
    note: str = ""
    to: str | None = None
    """The queue for foreign letters that name none."""
    watch: float = 2
    """Seconds for which a foreign message must stay away, once a consumer has taken it."""

    def __post_init__(self) -> None:
        check_rate(self.rate)
        if (self.limit is not None and self.limit < 1) or self.max_deaths < 0:
            raise UsageError("The limit must be at least 1, and the allowed deaths at least 0.")
        if not 0 <= self.watch <= _MAX_WATCH_SECONDS:
            raise UsageError(f"The watch must last from 0 to {_MAX_WATCH_SECONDS:,} seconds.")


@dataclass
class Replay(Skipping):
    """How far a replay is, and at the end how it went."""

    outcome: Outcome = "running"
    """Why the run ended."""
    selected: int = 0
    replayed: int = 0
    """Sent, or in a dry run, fit to be."""
    done: int = 0
    died: int = 0
    waiting: int = 0
    died_ids: list[int] = field(default_factory=list)
    """The first few."""
    why: str = ""
    """What it waits for, or why it ended early."""
    returned: int = 0
    """Foreign messages that their queue has taken back. Whether they succeeded is not known."""
    verdict: Verdict = "pending"
    """What it achieved."""
    summary: str = ""
    """The same in a sentence."""

    def judged(self) -> Verdict:
        if not self.replayed:
            return "nothing"
        if self.died == self.replayed:
            return "failed"
        if self.died or self.skipped or self.outcome in ("stalled", "cancelled"):
            return "partial"
        if self.waiting or self.outcome == "dry-run":
            return "pending"
        return "returned" if self.returned else "done"

    def tally(self) -> str:
        letters = f"{self.replayed:,} letter{'s' * (self.replayed != 1)}"
        if not self.selected:
            return "No open letters match, so nothing was replayed."
        if self.outcome == "dry-run":
            return f"Would replay {letters} of {self.selected:,} selected."
        if not self.replayed:
            return f"Nothing was replayed: {self.skipped:,} of {self.selected:,} skipped."
        if self.died == self.replayed:
            return f"Replayed {letters}, and {'all' if self.died > 1 else 'it'} died again."
        fates = [f"{self.done:,} done"] * bool(self.done or not self.returned)
        fates += [f"{self.returned:,} returned"] * bool(self.returned)
        fates += f"{self.died:,} died again", f"{self.waiting:,} waiting"
        return f"Replayed {letters}: {', '.join(fates)}."


@dataclass
class Run(ABC):
    """The pacing. A subclass knows how one kind of letter is sent, and what became of it."""

    growth: ClassVar[int] = 1
    """How many may be unsettled for each that has passed."""

    db: Connection
    action: Action
    options: ReplayOptions
    result: Replay
    pacer: Pacer[int]
    progress: Callable[[Replay], object]
    watching: bool
    """Whether it waits for the events' fates."""
    _tried: int = field(default=0, init=False)
    _settled: int = field(default=0, init=False)
    _passed: int = field(default=0, init=False)
    _unhindered_at: float = field(default=0, init=False)

    @abstractmethod
    def _replayable(self, selection: Selection, where: str) -> AsyncIterator[list[int]]:
        """Batches of ids, oldest first. It notes the others as skipped."""

    @abstractmethod
    async def _send(self, ids: list[int]) -> None:
        """Counts them as replayed, and tells `_await_fate` of those that it will watch."""

    @abstractmethod
    async def _fates(self) -> dict[int, Fate]:
        """Of the unsettled letters that have one by now."""

    @abstractmethod
    async def _obstacle(self) -> str | None:
        """What keeps the unsettled ones from being handled at all."""

    async def send_all(self, selection: Selection) -> Outcome:
        result = self.result
        limit = self.options.limit or result.selected
        # Those that died after a replay come last, so as not to halt the others.
        for where in ("replays = 0", "replays > 0"):
            if result.replayed >= limit:
                break
            async for batch in self._replayable(selection, where):
                while batch and result.replayed < limit:
                    if ending := await self._wait(more=True):
                        return ending
                    size = min(self.pacer.allowed(self._room()), limit - result.replayed)
                    if self.options.dry_run:
                        result.replayed += len(batch[:size])
                    else:
                        await self._send(batch[:size])
                    del batch[:size]
                    self.progress(result)
                if result.replayed >= limit:
                    break
        if self.options.dry_run:
            return "dry-run"
        return await self._wait(more=False) or ("queued" if result.waiting else "finished")

    def _await_fate(self, ids: list[int]) -> None:
        self.pacer.sent(ids)
        self._tried += len(ids)
        self.result.waiting += len(ids)

    def _count_death(self, letter_id: int) -> None:
        self.result.died += 1
        if len(self.result.died_ids) < TRIAL:
            self.result.died_ids.append(letter_id)

    def _room(self) -> int:
        unsettled = len(self.pacer.unsettled)
        if self._tried >= TRIAL > self._settled and unsettled:
            return 0  # The whole trial is awaited.
        window = max(TRIAL, self.growth * self._passed) if self.watching else MAX_UNSETTLED
        return min(window, MAX_UNSETTLED) - unsettled

    async def _wait(self, *, more: bool) -> Outcome | None:
        """Until `more` may be sent, or else until all are settled. An outcome ends the replay."""
        result, pacer = self.result, self.pacer
        while True:
            await self._learn_fates()
            if result.died > self.options.max_deaths:
                result.why = f"{result.died:,} of the replayed events died again."
                return "halted"
            if pacer.cancel.is_set():
                return "cancelled"
            if pacer.allowed(self._room()) if more else not pacer.unsettled:
                return None
            if (self._room() <= 0 or not more) and await self._is_stalled():
                return "stalled" if more else "queued"
            self.progress(result)
            await pacer.pause()

    async def _learn_fates(self) -> None:
        result = self.result
        if not (self.watching and self.pacer.unsettled):
            self.pacer.unsettled.clear()
            return
        self.pacer.settled(fates := await self._fates())
        for letter_id, fate in fates.items():
            result.why = ""
            result.waiting -= 1
            result.done += fate == "done"
            result.returned += fate == "returned"
            self._settled += fate is not None
            self._passed += fate in ("done", "returned")
            if fate == "died":
                self._count_death(letter_id)

    async def _is_stalled(self) -> bool:
        """Also notes in the result what the replay waits for."""
        result, idle, now = self.result, self.pacer.idle_seconds, time.monotonic()
        if idle < IDLE_SECONDS:
            return False
        if obstacle := await self._obstacle():
            result.why = obstacle
            if min(self.options.limit or result.selected, result.selected) <= SMALL_SELECTION:
                self.watching = False
            return self.watching and min(idle, now - self._unhindered_at) > _OBSTACLE_SECONDS
        self._unhindered_at = now
        if idle > self.options.patience:
            result.why = f"No event has succeeded or died in {self.options.patience:g} s."
            return True
        result.why = "Waiting for the replayed events: they are queued or being retried."
        return False
