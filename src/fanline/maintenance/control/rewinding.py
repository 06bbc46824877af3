"""Feeds one consumer from the event log, just ahead of it, so that live events find a short queue.

Each step moves its cursor in the transaction that fills the outbox, so a rewind that is killed
goes on where it was, and sends nothing twice.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from psycopg.rows import dict_row

from fanline.amqp.connection import Broker, connected
from fanline.dead_letters.selection import moment
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_BIGINT
from fanline.maintenance.control.consumers import pause, workers_informed
from fanline.maintenance.control.retirement import subscribed_type
from fanline.maintenance.monitoring.consumers import find_consumer
from fanline.maintenance.monitoring.depths import read_queues
from fanline.pacing import Pacer
from fanline.postgres.database import Connection
from fanline.postgres.queries import BY_INDEX, clock, fetch
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.settings import Settings
from fanline.store import consumers, inbox, outbox, rewinds, sources
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.worker.redis_link import FAILURES, RedisLink

_SCANNED_ROWS = 10_000
_STEP_BYTES = 16 * 1024 * 1024
_WORK_AHEAD_SECONDS = 0.5
_LEAST_AHEAD, _MOST_AHEAD, _AHEAD_OF_NO_WORKER = 20, 4000, 1000
# By then a worker's heartbeat includes an event that it holds.
_REPORTED_SECONDS = 2
_STALLED_SECONDS = 5

_AHEAD = "(published_at, id) > (%(after_at)s, %(after_id)s) AND published_at <= %(until)s"
# Of an event that was published several times only the last row counts, since a replay may have
# mended its payload. What a person discarded, or has yet to decide on, stays as it is.
_WANTED = f"""
    fanline.event_log log WHERE {_AHEAD}
    AND log.event_type = ANY(%(types)s) AND coalesce(log.target, %(name)s) = %(name)s
    AND (log.target IS NULL AND log.published_at
         < (%(left_to_source)s::jsonb ->> log.event_type)::timestamptz) IS NOT TRUE
    AND NOT EXISTS (
        SELECT FROM fanline.inbox WHERE consumer = %(name)s AND event_id = log.event_id
        AND (discarded OR NOT %(reprocess)s OR done_at >= %(started_at)s))
    AND NOT EXISTS (
        SELECT FROM fanline.dead_letters
        WHERE consumer = %(name)s AND event_id = log.event_id AND state = 'open'
          AND coalesce(event_type = log.event_type, true))
    AND NOT EXISTS (
        SELECT FROM fanline.withdrawn
        WHERE consumer = %(name)s AND event_id = log.event_id AND event_type = log.event_type)
    AND NOT EXISTS (
        SELECT FROM fanline.event_log later
        WHERE later.event_id = log.event_id AND coalesce(later.target, %(name)s) = %(name)s
          AND (later.published_at, later.id) > (log.published_at, log.id)
          AND later.published_at <= %(until)s AND later.event_type = log.event_type)
"""
_STEP_SETUP = f"""
    {BY_INDEX}; SET LOCAL enable_sort = off; SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off; SET LOCAL idle_in_transaction_session_timeout = '30s'
"""
_END_OF_SCAN = f"""
    SELECT published_at, id FROM fanline.event_log WHERE {_AHEAD}
    ORDER BY published_at, id OFFSET {_SCANNED_ROWS} LIMIT 1
"""
_NEXT = f"""
    SELECT published_at, id, event_id FROM (
        SELECT *, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before FROM (
            SELECT published_at, id, event_id, bytes FROM {_WANTED}
            AND (published_at, id) <= (%(last_at)s, %(last_id)s)
            ORDER BY published_at, id LIMIT %(limit)s) found
    ) sized WHERE bytes_before < {_STEP_BYTES}
"""
# Each event starts with all its attempts, and in the normal lane, so as to overtake no live one.
_SEND = outbox.requeue(f"""
    SELECT event_id, event_type, payload, occurred_at, %(name)s AS target, false AS vip,
           headers - '{RETRY_STATE_HEADER}' AS headers, key, seq
    FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[]) AS chosen (published_at, id)
    JOIN fanline.event_log USING (published_at, id)
""")
_SENT_AND_IN = """SELECT sent FROM unnest(%(sent)s::text[]) AS sent, LATERAL (
    SELECT FROM {} consumer = %(name)s AND event_id = sent LIMIT 1) found"""
_DONE = _SENT_AND_IN.format("fanline.inbox WHERE")
# An event that waits for its key may wait for one that the rewind has yet to send.
_HELD = _SENT_AND_IN.format(
    "fanline.held WHERE NOT (SELECT for_key FROM fanline.gates WHERE id = gate) AND"
)
# The sent events that are done and that are held, and what is still to be relayed.
_UNDER_WAY = f"""
    SELECT ARRAY({_DONE}), cardinality(ARRAY({_HELD})),
           count(*) FILTER (WHERE target = %(name)s), count(*) = {2 * _MOST_AHEAD}
    FROM (SELECT target FROM fanline.outbox WHERE NOT vip AND available_at <= now()
          ORDER BY available_at LIMIT {2 * _MOST_AHEAD}) due
"""


@dataclass(frozen=True)
class Rewind:
    """What to feed. An equal request resumes one that was interrupted."""

    consumer: str
    since: str
    """An ISO time, or how long ago, such as `2h`."""
    until: str | None = None
    event_types: tuple[str, ...] = ()
    reprocess: bool = False


@dataclass(frozen=True)
class Progress:
    consumer: str
    sent: int
    """With what an interrupted run had sent."""
    remaining: int
    asked: list[str] = field(default_factory=list)
    """The services that send what they have from before the consumer subscribed."""


async def plan_rewind(db: Connection, request: Rewind) -> Progress:
    """Changes nothing."""
    position = await _position(db, request)
    asked = await sources.ask_for_history(db, position, dry_run=True)
    return Progress(request.consumer, position["sent"], position["remaining"], asked)


async def rewind(
    settings: Settings,
    db: Connection,
    request: Rewind,
    *,
    rate: float | None = None,
    report: Callable[[int, int], None] = lambda sent, total: None,
    on_stall: Callable[[], None] = lambda: None,
) -> Progress:
    """Returns once the last event is in the outbox. `rate` is a limit in events a second."""
    pacer, position = Pacer[str](rate), await _position(db, request)
    name, sent, total = request.consumer, position["sent"], position["sent"] + position["remaining"]
    async with connected(settings) as broker, RedisLink(settings) as redis:
        window = _Window(db, broker, Layout(settings.prefix), name, pacer)
        await identity.check(db, broker, window.layout)
        await _start(settings, db, request, position)
        asked = await sources.ask_for_history(db, position, dry_run=False)
        if request.reprocess and sent < total:
            await workers_informed(db, name)
        while True:
            report(sent, max(total, sent))
            # With nothing left to send there is nothing to wait for.
            limit = await window.wait_for_room(on_stall) if sent < total else 1
            async with db.transaction():
                if (events := await _step(db, position, limit)) is None:
                    return Progress(name, position["sent"], 0, asked)
                if request.reprocess and events and settings.has_redis:
                    # A batch that was running when the generation rose has keys of the new one.
                    with suppress(*FAILURES):
                        keys = await redis.keys("processed", name, events)
                        await (await redis.client()).unlink(*keys)
            pacer.sent(events)
            sent = position["sent"] = position["sent"] + len(events)


async def _start(
    settings: Settings, db: Connection, request: Rewind, position: dict[str, Any]
) -> None:
    """From here on its events hold their keys, and the new generation keeps places from hiding it.

    An ordered consumer rests meanwhile, or an event that is running would end up before the
    earlier ones of its key.
    """
    name, by = request.consumer, f"fanline rewind {request.consumer}"
    is_new = not await fetch(db, rewinds.READ, position)
    try:
        if is_new and request.reprocess and (await find_consumer(db, name)).ordered:
            if not await pause(settings, db, name, by=by):
                raise FanlineError(f"A worker of {name} is busy with a slow event. Try again.")
            position["started_at"] = now = await clock(db)
            position["until"] = position["until"] if request.until else now
        async with db.transaction():
            await db.execute(rewinds.START, position)
            if position["remaining"]:
                await consumers.new_generation(db, name)
    finally:
        await consumers.resume_paused_by(db, by)


async def _position(db: Connection, request: Rewind) -> dict[str, Any]:
    """The parameters of the statements above, and how many events are `sent` and `remaining`."""
    now, since = await clock(db), moment(request.since)
    until = now if request.until is None else min(moment(request.until), now)
    if since > until:
        raise UsageError("--since must lie in the past, and before --until.")
    consumer = await find_consumer(db, request.consumer)
    types = sorted({subscribed_type(consumer, each) for each in request.event_types})
    key = msgspec.json.encode([request.since, request.until, types, request.reprocess]).decode()
    position = {"name": consumer.name, "request": key, "reprocess": request.reprocess}
    stored = await db.cursor(row_factory=dict_row).execute(rewinds.READ, position)
    fresh = {"started_at": now, "until": until, "after_at": since, "after_id": 0, "sent": 0}
    position |= {"types": types or consumer.event_types} | (await stored.fetchone() or fresh)
    position["left_to_source"] = await sources.ordered_history(db, position)
    [(remaining,)] = await fetch(db, f"SELECT count(*) FROM {_WANTED}", position, prepare=False)
    return position | {"remaining": remaining, "since": since}


async def _step(db: Connection, position: dict[str, Any], limit: int) -> list[str] | None:
    """Sends up to `limit` events, and returns their ids. None means that the rewind is finished."""
    await db.execute(_STEP_SETUP, prepare=False)
    # Two runs of one request take turns here, and so share the work.
    locked = await db.cursor(row_factory=dict_row).execute(f"{rewinds.READ} FOR UPDATE", position)
    if (cursor := await locked.fetchone()) is None:
        return None
    position["sent"] = cursor["sent"]
    where: dict[str, Any] = position | cursor | {"limit": limit}
    end_of_scan = await (await db.execute(_END_OF_SCAN, where, prepare=False)).fetchone()
    where["last_at"], where["last_id"] = end_of_scan or (cursor["until"], MAX_BIGINT)
    rows = await fetch(db, _NEXT, where, prepare=False)
    times, ids, events = ([row[column] for row in rows] for column in range(3))
    if rows:
        where["last_at"], where["last_id"] = times[-1], ids[-1]
        if where["reprocess"]:
            await inbox.forget(db, where["name"], events, where["started_at"])
        await db.execute(_SEND, where | {"times": times, "ids": ids}, prepare=False)
    elif not end_of_scan:
        await db.execute(rewinds.FINISH, where)
        return None
    await db.execute(rewinds.ADVANCE, where | {"new": len(rows)})
    return events


class _Window:
    """Lets as many events be under way as the consumer has finished in the last half second."""

    def __init__(
        self, db: Connection, broker: Broker, layout: Layout, name: str, pacer: Pacer[str]
    ) -> None:
        self.db, self.broker, self.layout, self.name, self.pacer = db, broker, layout, name, pacer
        self._finished_at: deque[float] = deque(maxlen=_MOST_AHEAD)

    async def wait_for_room(self, on_stall: Callable[[], None]) -> int:
        stalled_at = time.monotonic() + _STALLED_SECONDS
        while not (allowed := self.pacer.allowed(room := await self._room())):
            if room <= 0 and time.monotonic() > stalled_at:
                stalled_at = float("inf")
                on_stall()
            await self.pacer.pause()
        return allowed

    async def _room(self) -> int:
        pacer, now = self.pacer, time.monotonic()
        where = {"name": self.name, "sent": list(pacer.unsettled)}
        cursor = await self.db.execute(_UNDER_WAY, where, prepare=False)
        [(done, held, not_relayed, relay_is_behind)] = await cursor.fetchall()
        pacer.settled(done)
        self._finished_at.extend([now] * len(done))
        queues = await read_queues(self.db, self.broker, self.layout, self.name)
        queued = not_relayed + queues.backlog + held

        # What is neither done, queued nor at a worker has failed, and delays nobody.
        pending = queued + (await find_consumer(self.db, self.name)).in_flight
        overdue = [event for event, at in pacer.unsettled.items() if at < now - _REPORTED_SECONDS]
        pacer.settled(overdue[: max(len(overdue) - pending, 0)])

        finished = sum(at > now - _WORK_AHEAD_SECONDS for at in self._finished_at)
        ahead = max(finished, _LEAST_AHEAD) if queues.attached else _AHEAD_OF_NO_WORKER
        return 0 if relay_is_behind else int(ahead - max(queued, len(pacer.unsettled)))
