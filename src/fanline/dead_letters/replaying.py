"""Replays letters only as fast as they succeed, and halts when they die again.

A failing event takes over a minute to die, so deaths alone would come too late. The number of
unsettled events is bounded instead: a few at first, then as many as have succeeded, up to
`MAX_UNSETTLED`. Failing events use up that room, and so stop the replay at once.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import psycopg

from fanline.dead_letters.archiver import archive_quietly
from fanline.dead_letters.browse import GIVE_NEW_ID, count
from fanline.dead_letters.selection import Selection, Skipping, by_size, pinned, scan
from fanline.errors import UsageError
from fanline.lifecycle import in_background
from fanline.pacing import IDLE_SECONDS, Pacer, check_rate
from fanline.postgres import database
from fanline.postgres.queries import fetch_by_index
from fanline.settings import Settings
from fanline.store import crash_marks, workers
from fanline.store import dead_letters as store
from fanline.store.dead_letter_actions import Action
from fanline.text import one_line

TRIAL = 5
MAX_UNSETTLED = 2000
SMALL_SELECTION = 100
"""Up to so many are queued even when nothing is there to handle them."""
# Long enough for a worker or a relay to restart.
_OBSTACLE_SECONDS = 10

_SUBSCRIBERS = """
    fanline.subscriptions wanted JOIN fanline.consumers ON name = wanted.consumer
    WHERE retired_at IS NULL
"""
_CANDIDATE = f"""id, data_bytes, consumer, event_type, CASE
    WHEN flaw IS NOT NULL OR data_bytes IS NULL
        THEN 'The body is no usable envelope. Mend it with `fanline dlq edit`.'
    WHEN {store.NEEDS_NEW_ID} THEN '{GIVE_NEW_ID}' END"""
# A letter that names no consumer went to all that subscribe, and each of them may fail.
# One that was purged has no fate.
_FATES = f"""
    SELECT id, fate FROM unnest(%(sent)b::bigint[]) AS id LEFT JOIN LATERAL (
        SELECT CASE
            WHEN (SELECT NOT discarded FROM {store.INBOX_ROW}) THEN 'done'
            WHEN state <> 'replayed' OR replay_id <> %(action)s THEN 'died'
            WHEN consumer IS NOT NULL THEN 'waiting'
            WHEN (SELECT count(*) > 0 FROM fanline.dead_letters WHERE event_id = letter.event_id
                  AND event_type = letter.event_type
                  AND state = 'open' AND opened_at > letter.resolved_at) THEN 'died'
            WHEN (SELECT count(*) = 0 FROM {_SUBSCRIBERS} AND event_type = letter.event_type
                  AND broadcast AND (SELECT true FROM fanline.inbox
                       WHERE consumer = name AND event_id = letter.event_id) IS NULL) THEN 'done'
            ELSE 'waiting'
        END AS fate
        FROM fanline.dead_letters letter WHERE letter.id = id.id OFFSET 0
    ) found ON true
    WHERE fate IS DISTINCT FROM 'waiting'
"""
_RECIPIENTS = f"""
    SELECT name, paused_at IS NOT NULL OR (shed_until > now()) IS TRUE,
           breaker_open_until IS NOT NULL,
           EXISTS (SELECT FROM fanline.workers WHERE consumer = name AND {workers.LIVE})
    FROM fanline.consumers WHERE name IN (
        SELECT name FROM fanline.dead_letters letter, {_SUBSCRIBERS}
          AND letter.id = ANY(%b::bigint[]) AND wanted.event_type = letter.event_type
          AND coalesce(letter.consumer, name) = name)
    ORDER BY name
"""
_RELAY_IS_IDLE = """
    SELECT WHERE NOT EXISTS (
        SELECT FROM fanline.event_log WHERE published_at > now() - interval '2 seconds')
    AND EXISTS (SELECT FROM fanline.outbox WHERE available_at < now() - interval '2 seconds')
"""

Outcome = Literal["running", "finished", "queued", "halted", "stalled", "cancelled", "dry-run"]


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

    def __post_init__(self) -> None:
        check_rate(self.rate)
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
    options: ReplayOptions = ReplayOptions(),
    *,
    actor: str,
    progress: Callable[[Replay], object] = lambda so_far: None,
    cancel: asyncio.Event | None = None,
) -> Replay:
    """Sends the open letters among these to their own consumer again, with fresh attempts.

    Setting `cancel` ends it after the batch in hand. What it has queued stays queued.
    """
    async with database.connection(settings) as db:
        selection = await pinned(db, replace(selection, state="open"))
        result = Replay(selected=await count(db, selection))
        action = Action("replay", str(selection), selection.as_of, actor=actor, note=options.note)
        watching = options.wait and not options.dry_run and result.selected > 0
        run = _Run(db, action, options, result, Pacer(options.rate, cancel), progress, watching)
        async with in_background(*([archive_quietly(settings)] if watching else [])):
            result.outcome = await run.send_all(selection)
    progress(result)
    return result


@dataclass
class _Run:
    db: database.Connection
    action: Action
    options: ReplayOptions
    result: Replay
    pacer: Pacer[int]
    progress: Callable[[Replay], object]
    watching: bool
    """Whether it waits for the events' fates."""
    unhindered_at: float = 0

    async def send_all(self, selection: Selection) -> Outcome:
        result = self.result
        limit = self.options.limit or result.selected
        async for batch in self._replayable(selection):
            while batch and result.replayed < limit:
                if ending := await self._wait(more=True):
                    return ending
                size = min(self.pacer.allowed(self._room()), limit - result.replayed)
                await self._send(batch[:size])
                del batch[:size]
                self.progress(result)
            if result.replayed >= limit:
                break
        if self.options.dry_run:
            return "dry-run"
        return await self._wait(more=False) or ("queued" if result.waiting else "finished")

    async def _replayable(self, selection: Selection) -> AsyncIterator[list[int]]:
        """Oldest first. Those that died after a replay come last, so as not to halt the others."""
        for where in ("replays = 0", "replays > 0"):
            async for rows in scan(self.db, selection, _CANDIDATE, where):
                wanted = await store.fetch(self.db, f"SELECT name, event_type FROM {_SUBSCRIBERS}")
                subscribed = {*wanted, *((None, event_type) for _, event_type in wanted)}
                sizes = []
                for letter_id, size, consumer, event_type, unusable in rows:
                    if unusable or (consumer, event_type) not in subscribed:
                        self.result.skip(letter_id, unusable or _unsubscribed(consumer, event_type))
                    else:
                        sizes.append((letter_id, size))
                for batch in by_size(sizes):
                    yield batch

    def _room(self) -> int:
        result, unsettled = self.result, len(self.pacer.unsettled)
        if result.replayed >= TRIAL > result.done + result.died and unsettled:
            return 0  # The whole trial is awaited.
        window = min(max(TRIAL, result.done), MAX_UNSETTLED) if self.watching else MAX_UNSETTLED
        return window - unsettled

    async def _send(self, ids: list[int]) -> None:
        def refused(letter_id: int, error: psycopg.Error) -> None:
            cause = one_line(error.diag.message_primary)
            self.result.skip(letter_id, f"The outbox refused it: {cause}. Edit it first.")

        if not self.options.dry_run:
            await crash_marks.clear_letters(self.db, ids)
            ids = await store.in_parts(partial(store.replay, self.db, self.action), ids, refused)
            await database.hint_relay(self.db)
            self.pacer.sent(ids)
            self.result.waiting += len(ids)
        self.result.replayed += len(ids)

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
        db, result, unsettled = self.db, self.result, self.pacer.unsettled
        if not (self.watching and unsettled):
            unsettled.clear()
            return
        values = {"sent": list(unsettled), "action": await self.action.id(db)}
        fates = dict(await fetch_by_index(db, _FATES, values))
        self.pacer.settled(fates)
        for letter_id, fate in fates.items():
            result.why = ""
            result.waiting -= 1
            result.done += fate == "done"
            result.died += fate == "died"
            if fate == "died" and len(result.died_ids) < TRIAL:
                result.died_ids.append(letter_id)

    async def _is_stalled(self) -> bool:
        """Also notes in the result what the replay waits for."""
        result, idle, now = self.result, self.pacer.idle_seconds, time.monotonic()
        if idle < IDLE_SECONDS:
            return False
        if obstacle := await _obstacle(self.db, list(self.pacer.unsettled)):
            result.why = obstacle
            if min(self.options.limit or result.selected, result.selected) <= SMALL_SELECTION:
                self.watching = False
            return self.watching and min(idle, now - self.unhindered_at) > _OBSTACLE_SECONDS
        self.unhindered_at = now
        if idle > self.options.patience:
            result.why = f"No event has succeeded or died in {self.options.patience:g} s."
            return True
        result.why = "Waiting for the replayed events: they are queued or being retried."
        return False


def _unsubscribed(consumer: str | None, event_type: str) -> str:
    who = f"consumer {consumer}" if consumer else "consumer"
    remedy = "Add it to FANLINE_APP and run `fanline topology declare`."
    return f"No {who} subscribes to {event_type}. {remedy}"


async def _obstacle(db: database.Connection, sent: list[int]) -> str | None:
    """What keeps these events from being handled at all."""
    for name, paused, breaker_open, has_worker in await store.fetch(db, _RECIPIENTS, [sent]):
        if not has_worker:
            return f"No worker of {name} is running (`fanline consume {name}`)."
        if paused:
            return f"The consumer {name} is paused (`fanline consumers list`)."
        if breaker_open:
            return f"The breaker of {name} is open (`fanline status`)."
    if await store.fetch(db, _RELAY_IS_IDLE):
        return "No relay is publishing (`fanline relay`)."
    return None
