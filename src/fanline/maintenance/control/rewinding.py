"""Feeds one consumer from the event log.

Each step moves its cursor in the transaction that fills the outbox, so a rewind that is killed
goes on where it was, and sends nothing twice.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import redis.asyncio
from psycopg.rows import dict_row

from fanline.amqp.connection import connected
from fanline.dead_letters import moment
from fanline.errors import UsageError
from fanline.maintenance.control.consumers import workers_informed
from fanline.maintenance.control.pacing import Pacer
from fanline.maintenance.control.retirement import require_subscribed
from fanline.maintenance.monitoring.consumers import find_consumer
from fanline.postgres.database import Connection, hint_relay
from fanline.producers.ids import MAX_ID
from fanline.retry_state import JOURNEY_HEADER
from fanline.settings import Settings
from fanline.topology import identity
from fanline.topology.layout import Layout
from fanline.worker.redis_keys import redis_client

_SCANNED_ROWS = 10_000
_STEP_BYTES = 16 * 1024 * 1024

_NOW = "SELECT now()"
_CURSOR = """
    SELECT started_at, until, after_at, after_id, sent FROM fanline.rewinds
    WHERE consumer = %(name)s AND request = %(request)s
"""
_START = """
    INSERT INTO fanline.rewinds (consumer, request, started_at, until, after_at)
    VALUES (%(name)s, %(request)s, %(started_at)s, %(until)s, %(after_at)s) ON CONFLICT DO NOTHING
"""
_ADVANCE = """
    UPDATE fanline.rewinds SET after_at = %(last_at)s, after_id = %(last_id)s, sent = sent + %(new)s
    WHERE consumer = %(name)s AND request = %(request)s
"""
_FINISH = "DELETE FROM fanline.rewinds WHERE consumer = %(name)s AND request = %(request)s"
_NEW_GENERATION = "UPDATE fanline.consumers SET generation = generation + 1 WHERE name = %s"

_AHEAD = "(published_at, id) > (%(after_at)s, %(after_id)s) AND published_at <= %(until)s"
# Of an event that was published several times only the last row counts, since a replay may have
# mended its payload. What a person discarded, or has yet to decide on, stays as it is.
_WANTED = """
    log.event_type = ANY(%(types)s) AND coalesce(log.target, %(name)s) = %(name)s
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
_COUNT = f"SELECT count(*) FROM fanline.event_log log WHERE {_AHEAD} AND {_WANTED}"
# Index probes for the few rows of a step, whatever the statistics say.
_BY_INDEX = """
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = '30s'
"""
_END_OF_SCAN = f"""
    SELECT published_at, id FROM fanline.event_log WHERE {_AHEAD}
    ORDER BY published_at, id OFFSET {_SCANNED_ROWS} LIMIT 1
"""
_NEXT = f"""
    SELECT published_at, id, event_id, bytes FROM fanline.event_log log
    WHERE {_AHEAD} AND (published_at, id) <= (%(last_at)s, %(last_id)s) AND {_WANTED}
    ORDER BY published_at, id LIMIT %(limit)s
"""
_FORGET = """
    DELETE FROM fanline.inbox
    WHERE consumer = %(name)s AND event_id = ANY(%(events)s) AND done_at < %(started_at)s
"""
# In the normal lane whatever the event's own, so that history never overtakes live events.
_SEND = """
    INSERT INTO fanline.outbox (event_id, event_type, payload, occurred_at, headers, target)
    SELECT event_id, event_type, payload, occurred_at, headers - %(stale)s::text[], %(name)s
    FROM unnest(%(times)s::timestamptz[], %(ids)s::bigint[]) AS chosen (published_at, id)
    JOIN fanline.event_log USING (published_at, id)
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


async def plan_rewind(db: Connection, request: Rewind) -> Progress:
    """Changes nothing."""
    return await _progress(db, await _position(db, request))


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
    if rate is not None and not 0 < rate < math.inf:
        raise UsageError("The rate must be a number of events a second above 0.")
    position = await _position(db, request)
    planned = await _progress(db, position)
    name, sent, total = request.consumer, planned.sent, planned.sent + planned.remaining
    async with connected(settings) as broker, redis_client(settings) as keys:
        await identity.check(db, broker, Layout(settings.prefix))
        await db.execute(_START, position)
        if request.reprocess and planned.remaining:
            await db.execute(_NEW_GENERATION, [name])
            await workers_informed(db, name)
        pacer, more = Pacer(db, broker, Layout(settings.prefix), name, rate), True
        while more:
            report(sent, max(total, sent))
            # With nothing left to send there is nothing to wait for.
            limit = await pacer.room(on_stall) if sent < total else 1
            async with db.transaction():
                events, more = await _step(db, position, limit)
                if request.reprocess and events and keys:
                    await _drop_keys(keys, f"{settings.prefix}processed:{name}:", events)
            if events:
                await hint_relay(db)
                pacer.sent(events)
                sent += len(events)
    return Progress(name, sent, 0)


async def _position(db: Connection, request: Rewind) -> dict[str, Any]:
    """The parameters of the statements above."""
    [(now,)] = await (await db.execute(_NOW)).fetchall()
    since = moment(request.since)
    until = now if request.until is None else min(moment(request.until), now)
    if since > until:
        raise UsageError("--since must lie in the past, and before --until.")
    consumer = await find_consumer(db, request.consumer)
    for event_type in request.event_types:
        require_subscribed(consumer, event_type)
    types = sorted(set(request.event_types))
    fresh = {
        "name": consumer.name,
        "request": msgspec.json.encode(
            [request.since, request.until, types, request.reprocess]
        ).decode(),
        "types": types or consumer.event_types,
        "reprocess": request.reprocess,
        "started_at": now,
        "until": until,
        "after_at": since,
        "after_id": 0,
        "sent": 0,
    }
    stored = await db.cursor(row_factory=dict_row).execute(_CURSOR, fresh)
    return fresh | (await stored.fetchone() or {})


async def _progress(db: Connection, position: dict[str, Any]) -> Progress:
    [(remaining,)] = await (await db.execute(_COUNT, position, prepare=False)).fetchall()
    return Progress(position["name"], position["sent"], remaining)


async def _step(db: Connection, position: dict[str, Any], limit: int) -> tuple[list[str], bool]:
    """Sends up to `limit` events. Returns their ids, and whether more of the log is left."""
    await db.execute(_BY_INDEX, prepare=False)
    # Two runs of one request take turns here, and so share the work.
    locked = await db.cursor(row_factory=dict_row).execute(_CURSOR + "FOR UPDATE", position)
    if (cursor := await locked.fetchone()) is None:
        return [], False
    where = position | cursor | {"limit": limit}
    last = await (await db.execute(_END_OF_SCAN, where, prepare=False)).fetchone()
    where["last_at"], where["last_id"] = last or (cursor["until"], MAX_ID)
    found = await (await db.execute(_NEXT, where, prepare=False)).fetchall()
    rows, size = [], 0
    for row in found:
        if size < _STEP_BYTES:
            rows.append(row)
            size += row[3]
    if cut_short := len(rows) < len(found) or len(rows) == limit:
        where["last_at"], where["last_id"] = rows[-1][:2]
    times, ids, events = ([row[column] for row in rows] for column in range(3))
    where |= {"times": times, "ids": ids, "events": events, "new": len(rows)}
    where["stale"] = [JOURNEY_HEADER]  # The event starts with all its attempts.
    if rows:
        if where["reprocess"]:
            await db.execute(_FORGET, where, prepare=False)
        await db.execute(_SEND, where, prepare=False)
    more = cut_short or last is not None
    await db.execute(_ADVANCE if more else _FINISH, where)
    return events, more


async def _drop_keys(keys: redis.asyncio.Redis, prefix: str, events: list[str]) -> None:
    """For a batch that was running when the generation rose: its keys name the new one."""
    with suppress(redis.RedisError):
        await keys.unlink(*(prefix + event_id for event_id in events))
