"""Replays letters only as fast as they succeed, and halts when they die again.

A failing event takes over a minute to die, so deaths alone would come too late. The number of
events whose fate is unknown is bounded instead: a few at first, then as many as have succeeded,
up to `MAX_UNSETTLED`. Failing events use up that room, and so stop the replay at once.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from fanline.dead_letters.actions import Action, Skipping
from fanline.dead_letters.archiver import archive_quietly
from fanline.dead_letters.browse import count
from fanline.dead_letters.resending import Resender
from fanline.dead_letters.selection import Selection, pinned
from fanline.errors import UsageError
from fanline.lifecycle import in_background, wait_any
from fanline.postgres import database
from fanline.settings import Settings

TRIAL = 5
MAX_UNSETTLED = 2000
SMALL_SELECTION = 100
"""Up to so many are queued even when nothing is there to handle them."""
_BATCH = 1000
_POLL_SECONDS = 0.03
_SLOW_POLL_SECONDS = 0.25
_STILL_SECONDS = 1
# Long enough for a worker or a relay to restart.
_OBSTACLE_SECONDS = 10

Outcome = Literal["running", "finished", "queued", "halted", "stalled", "cancelled", "dry-run"]


@dataclass(frozen=True, kw_only=True)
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

    def __post_init__(self) -> None:
        if self.rate is not None and not 0.001 <= self.rate <= 1e9:
            raise UsageError("The rate must be from 0.001 to 1e9 events per second.")
        if (self.limit is not None and self.limit < 1) or self.max_deaths < 0:
            raise UsageError("The limit must be at least 1, and the allowed deaths at least 0.")


@dataclass
class Replay(Skipping):
    """How far a replay is, and at the end how it went."""

    outcome: Outcome = "running"
    selected: int = 0
    replayed: int = 0
    """Put into the outbox, or in a dry run, fit to be."""
    done: int = 0
    died: int = 0
    waiting: int = 0
    died_ids: list[int] = field(default_factory=list)
    """The first few."""
    why: str = ""
    """What it waits for, or why it ended early."""


async def replay(
    settings: Settings,
    selection: Selection,
    options: ReplayOptions | None = None,
    *,
    actor: str,
    progress: Callable[[Replay], object] | None = None,
    cancel: asyncio.Event | None = None,
) -> Replay:
    """Sends the open letters among these to their own consumer again, with fresh attempts.

    Setting `cancel` ends it after the batch in hand. What it has queued stays queued.
    """
    options, selection = options or ReplayOptions(), replace(selection, state="open")
    async with database.connection(settings) as db:
        selection = await pinned(db, selection)
        action = await Action.begin(db, "replay", selection, actor, options.note)
        result = Replay(selected=await count(db, selection))
        resender = Resender(db, selection, action, result)
        run = _Run(resender, options, result, cancel or asyncio.Event())
        watching = options.wait and not options.dry_run and result.selected
        async with in_background(*([archive_quietly(settings)] if watching else [])):
            while result.outcome == "running":
                result.outcome = await run.step()
                if progress:
                    progress(result)
    return result


class _Run:
    def __init__(
        self, resender: Resender, options: ReplayOptions, result: Replay, cancel: asyncio.Event
    ) -> None:
        self._resender = resender
        self._options = options
        self._result = result
        self._cancel = cancel
        self._limit = options.limit or result.selected
        self._watching = options.wait and not options.dry_run
        self._unsettled: set[int] = set()
        self._moved_at = self._next_send = time.monotonic()
        self._unhindered_at = self._moved_at

    async def step(self) -> Outcome:
        result = self._result
        if self._watching and self._unsettled:
            await self._learn_fates()
        if result.died > self._options.max_deaths:
            result.why = f"{result.died:,} of the replayed events died again."
            return "halted"
        if self._cancel.is_set():
            return "cancelled"
        more = result.replayed < self._limit and await self._resender.has_more()
        if more and (room := self._room()) > 0:
            await self._send(room)
            return "running"
        if self._watching and self._unsettled:
            return await self._wait(more)
        if self._options.dry_run:
            return "dry-run"
        return "queued" if result.waiting else "finished"

    def _room(self) -> int:
        result = self._result
        room = min(_BATCH, self._limit - result.replayed)
        if not self._watching:
            return room
        if result.replayed >= TRIAL and result.done + result.died < TRIAL and self._unsettled:
            return 0  # The whole trial is awaited.
        window = min(max(TRIAL, result.done), MAX_UNSETTLED)
        return min(room, window - len(self._unsettled))

    async def _send(self, room: int) -> None:
        result, rate = self._result, self._options.rate
        if self._options.dry_run:
            result.replayed += len(self._resender.take(room))
            return
        if (early := self._next_send - time.monotonic()) > 0:
            await wait_any(self._cancel, timeout=min(early, _SLOW_POLL_SECONDS))
            return
        began = time.monotonic()
        batch = self._resender.take(min(room, math.ceil(rate / 10)) if rate else room)
        sent = await self._resender.send(batch)
        if rate:
            self._next_send = began + len(sent) / rate
        if self._watching:
            self._unsettled.update(sent)
        result.replayed += len(sent)
        result.waiting += len(sent)
        self._moved_at = self._unhindered_at = time.monotonic()

    async def _learn_fates(self) -> None:
        result = self._result
        for letter_id, fate in (await self._resender.fates(self._unsettled)).items():
            self._unsettled.remove(letter_id)
            self._moved_at = self._unhindered_at = time.monotonic()
            result.why = ""
            result.waiting -= 1
            result.done += fate == "done"
            result.died += fate == "died"
            if fate == "died" and len(result.died_ids) < TRIAL:
                result.died_ids.append(letter_id)

    async def _wait(self, more: bool) -> Outcome:
        result, now = self._result, time.monotonic()
        if now - self._moved_at < _STILL_SECONDS:
            await wait_any(self._cancel, timeout=_POLL_SECONDS)
            return "running"
        if obstacle := await self._resender.obstacle(self._unsettled):
            result.why = obstacle
            if min(self._limit, result.selected) <= SMALL_SELECTION:
                self._watching = False
            elif now - self._unhindered_at > _OBSTACLE_SECONDS:
                return "stalled" if more else "queued"
        elif now - self._moved_at > self._options.patience:
            result.why = f"No event has succeeded or died in {self._options.patience:g} s."
            return "stalled" if more else "queued"
        else:
            self._unhindered_at = now
            result.why = "Waiting for the replayed events: they are queued or being retried."
        await wait_any(self._cancel, timeout=_SLOW_POLL_SECONDS)
        return "running"
