"""Takes a look at a consumer: calls the roll of its workers, and reads its queues."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from fanline.amqp.connection import Broker, connected
from fanline.outbox_relay.accounting.ledger import logged_until
from fanline.outbox_relay.accounting.verdict import GRACE, NEVER, Lane, Look
from fanline.postgres.database import Connection
from fanline.settings import Settings
from fanline.store import replacements
from fanline.topology.layout import Layout
from fanline.worker.roll_call_reply import LaneReport

_ANSWER_SECONDS = 3
_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_LOOKS = 1
# A worker beats every second, and may go on receiving until its next beat is due.
_BEAT = timedelta(seconds=2)
# A handler may block its worker's heartbeat for a minute.
_MAY_BE_ALIVE = timedelta(seconds=75)

_NOW = "SELECT clock_timestamp()"
_CALL = "UPDATE fanline.consumers SET roll_call_at = greatest(roll_call_at, %s) WHERE name = %s"
# The answer to somebody else's later call serves as well.
_AWAITED = """
    SELECT FROM fanline.workers
    WHERE consumer = ANY(%s) AND seen_at > now() - interval '5 seconds'
      AND (answered_call >= %s) IS NOT TRUE
"""
_ROLL = """
    SELECT retry_tiers_ms, coalesce(gave_back_at, 'epoch'),
           ARRAY(SELECT answer::text FROM fanline.workers
                 WHERE consumer = name AND answered_call >= %(at)s AND answer IS NOT NULL),
           (SELECT coalesce(max(seen_at), 'epoch') FROM fanline.workers
            WHERE consumer = name AND (answered_call >= %(at)s) IS NOT TRUE),
           (SELECT applied_at FROM fanline.migrations WHERE name = '0016_accounting')
    FROM fanline.consumers WHERE name = %(name)s
"""
# Nothing tells which of an event's copies arrived, so the earliest stands for it.
_FIRST_PUBLISHED = """
    SELECT published_at, max(id) FROM unnest(%(events)s::text[]) AS arrived, LATERAL (
        SELECT published_at, id
        FROM (SELECT * FROM fanline.event_log WHERE event_id = arrived OFFSET 0) copies
        WHERE vip = %(vip)s AND coalesce(target, %(name)s) = %(name)s
        ORDER BY published_at, id LIMIT 1
    ) earliest GROUP BY 1
"""
_decode_answer = msgspec.json.Decoder(list[LaneReport]).decode


class _Depth(NamedTuple):
    ready: int
    attached: int


async def look_twice(
    settings: Settings, db: Connection, consumers: Sequence[str]
) -> dict[str, list[Look]]:
    """Two looks a second apart. It tries a third time for a consumer that `look_at` left out."""
    looks: dict[str, list[Look]] = {name: [] for name in consumers}
    next_look = 0.0
    async with connected(settings) as broker:
        for _ in range(3):
            if wanting := [name for name in consumers if len(looks[name]) < 2]:
                await asyncio.sleep(max(next_look - time.monotonic(), 0))
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                found = await look_at(db, broker, Layout(settings.prefix), wanting)
                for name, look in found.items():
                    looks[name].append(look)
    return {name: pair for name, pair in looks.items() if len(pair) == 2}


async def look_at(
    db: Connection, broker: Broker, layout: Layout, consumers: Sequence[str]
) -> dict[str, Look]:
    """Leaves out a consumer whose messages may be where nobody can see them."""
    until = await logged_until(db)
    [(at,)] = await (await db.execute(_NOW)).fetchall()
    for name in consumers:
        await db.execute(_CALL, [at, name])
    deadline = time.monotonic() + _ANSWER_SECONDS
    while (await db.execute(_AWAITED, [consumers, at])).rowcount and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    looks = {name: await _look(db, broker, layout, name, at, until) for name in consumers}
    if await replacements.unfinished(db):
        return {}
    return {name: look for name, look in looks.items() if look}


async def _look(
    db: Connection, broker: Broker, layout: Layout, name: str, at: datetime, until: datetime
) -> Look | None:
    cursor = await db.execute(_ROLL, {"name": name, "at": at})
    [(tiers_ms, gave_back_at, answers, silent_since, upgraded_at)] = await cursor.fetchall()
    reports = [report for answer in answers for report in _decode_answer(answer)]
    # What a worker gives back, or leaves when it dies, is at the head of the lane again.
    returned_at = max(gave_back_at, silent_since + _BEAT)
    lanes = {}
    for vip in (True, False):
        own = [report for report in reports if report.vip == vip]
        depth = await _depth(broker, layout.lane(name, vip=vip))
        attached = max([depth.attached, *(report.attached for report in own)])
        if attached > len(own) and silent_since > at - _MAY_BE_ALIVE:
            return None
        if not all(report.attached for report in own):  # The queue had no leader to ask.
            return None
        ready = max((report.ready for report in own), default=depth.ready)
        lanes[vip] = await _lane(db, name, vip, ready, own, returned_at)

    in_use = [ms for ms in tiers_ms if (await _depth(broker, layout.retry_queue(name, ms))).ready]
    longest = timedelta(milliseconds=max(in_use, default=0))
    dead = await _depth(broker, layout.dead)
    [(now,)] = await (await db.execute(_NOW)).fetchall()
    late = [
        _moment(arrival.due)
        for report in reports
        for arrival in report.arrivals
        if arrival.due and _moment(arrival.at) > max(at - GRACE, _moment(arrival.due) + GRACE)
    ]
    return Look(
        at,
        until,
        lanes,
        in_hand=frozenset(event_id for report in reports for event_id in report.held),
        retries_end_at=now + longest,
        late_retry_due_at=min(late, default=None),
        archived_until=NEVER if dead.ready else at - GRACE * bool(dead.attached),
        unrecorded_failures=bool(dead.ready) or at < upgraded_at + longest + GRACE,
    )


async def _lane(
    db: Connection,
    name: str,
    vip: bool,
    ready: int,
    reports: list[LaneReport],
    returned_at: datetime,
) -> Lane:
    arrivals = [a for report in reports for a in report.arrivals if _moment(a.at) > returned_at]
    where = {"name": name, "vip": vip, "events": [arrival.event_id for arrival in arrivals]}
    passed_ids = dict(await (await db.execute(_FIRST_PUBLISHED, where, prepare=False)).fetchall())
    roll_calls = [_moment(report.passed) for report in reports if report.passed]
    times = [
        *passed_ids,
        # One that came before it was due, by a shorter queue, says nothing of when it entered.
        *(_moment(each.due) for each in arrivals if each.due and each.due <= each.at),
        *(called_at for called_at in roll_calls if called_at > returned_at),
    ]
    return Lane(ready, max(times, default=NEVER), passed_ids)


async def _depth(broker: Broker, queue: str) -> _Depth:
    found = await broker.inspect(queue)
    if found == (0, 0):  # A queue says so too while it has no leader. A get waits for one.
        channel = await broker.channel()
        taken = []
        if channel.raw.is_open:
            channel.raw.basic_get(queue, lambda *_: taken.append(True))
        reply = await channel.call(channel.raw.queue_declare, queue, passive=True)
        channel.close()  # That gives the message back, if there was one after all.
        found = (reply.message_count + len(taken), reply.consumer_count)
    return _Depth(*found or (0, 0))


def _moment(seconds: float) -> datetime:
    """Any publisher can set the header that a due time comes from."""
    return datetime.fromtimestamp(min(max(0, seconds), 2**35), UTC)
