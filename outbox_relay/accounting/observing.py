"""Asks a consumer's workers what they hold, and reads its queues."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from fanline.amqp.connection import Broker, connected
from fanline.outbox_relay.accounting.locating import GRACE, LONG_AGO, Lane, Observation
from fanline.outbox_relay.accounting.owed import LANES
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch
from fanline.settings import Settings
from fanline.store import consumers, event_log, packs, replacements
from fanline.store.workers import LIVE, MAY_BE_AT_WORK, LaneReport
from fanline.topology.layout import Layout

REPORT_SECONDS = 3
SECONDS_APART = 1.0
_POLL_SECONDS = 0.1
# A worker beats every second, and may go on receiving until its next beat is due.
_BEAT = timedelta(seconds=2)

# The report for somebody else's later request serves as well.
_AWAITED = f"""
    SELECT FROM fanline.workers
    WHERE consumer = ANY(%s) AND {LIVE} AND (answered_call >= %s) IS NOT TRUE
"""
_REPORTS = f"""
    SELECT retry_tiers_ms, coalesce(gave_back_at, 'epoch'),
           ARRAY(SELECT answer::text FROM fanline.workers
                 WHERE consumer = name AND answered_call >= %(at)s AND answer IS NOT NULL),
           (SELECT coalesce(max(seen_at), 'epoch') FROM fanline.workers
            WHERE consumer = name AND (answered_call >= %(at)s) IS NOT TRUE),
           EXISTS (SELECT FROM fanline.workers WHERE consumer = name
                   AND (answered_call >= %(at)s) IS NOT TRUE AND ({MAY_BE_AT_WORK})),
           (SELECT applied_at FROM fanline.migrations WHERE name = '0014_accounting')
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
_decode_reports = msgspec.json.Decoder(list[LaneReport]).decode


async def observe(
    settings: Settings, db: Connection, names: Sequence[str]
) -> dict[str, Observation]:
    """Leaves out a consumer whose messages may be where nobody can see them."""
    async with connected(settings) as broker:
        until = await event_log.logged_until(db)
        at = await clock(db)
        for name in names:
            await consumers.request_reports(db, name, at)
        deadline = time.monotonic() + REPORT_SECONDS
        while (await db.execute(_AWAITED, [names, at])).rowcount and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        layout = Layout(settings.prefix)
        found = {name: await _observe_one(db, broker, layout, name, at, until) for name in names}
    if await replacements.unfinished(db):
        return {}
    return {name: seen for name, seen in found.items() if seen}


async def observe_twice(
    settings: Settings, db: Connection, names: Sequence[str]
) -> dict[str, list[Observation]]:
    """A second apart. It tries a third time for a consumer that `observe` left out."""
    found: dict[str, list[Observation]] = {name: [] for name in names}
    next_at = 0.0
    for _ in range(3):
        if wanting := [name for name in names if len(found[name]) < 2]:
            await asyncio.sleep(next_at - time.monotonic())
            next_at = time.monotonic() + SECONDS_APART
            for name, seen in (await observe(settings, db, wanting)).items():
                found[name].append(seen)
    return {name: pair for name, pair in found.items() if len(pair) == 2}


async def _observe_one(
    db: Connection, broker: Broker, layout: Layout, name: str, at: datetime, until: datetime
) -> Observation | None:
    [row] = await fetch(db, _REPORTS, {"name": name, "at": at})
    tiers_ms, gave_back_at, answers, silent_since, is_one_silent, upgraded_at = row
    reports = [report for answer in answers for report in _decode_reports(answer)]
    # What a worker gives back, or leaves when it dies, is at the head of the lane again.
    returned_at = max(gave_back_at, silent_since + _BEAT)
    lanes = {}
    for vip in LANES:
        own = [report for report in reports if report.vip == vip]
        ready, attached = await _depth(broker, layout.lane(name, vip=vip))
        attached = max([attached, *(report.attached for report in own)])
        # The broker may keep a dead worker's consumer for a minute. That is not waited for.
        if attached > len(own) and is_one_silent:
            return None
        if not all(report.attached for report in own):  # The queue had no leader to ask.
            return None
        ready = max((report.ready for report in own), default=ready)
        events = await packs.events_in(db, name, vip, ready)
        lanes[vip] = Lane(events, *await _passed(db, name, vip, own, returned_at))

    in_use = [ms for ms in tiers_ms if (await _depth(broker, layout.retry_queue(name, ms)))[0]]
    longest = timedelta(milliseconds=max(in_use, default=0))
    deaths, archivers = await _depth(broker, layout.dead)
    now = await clock(db)
    late = [
        _moment(arrival.due)
        for report in reports
        for arrival in report.arrivals
        if arrival.due and _moment(arrival.at) > max(at - GRACE, _moment(arrival.due) + GRACE)
    ]
    return Observation(
        at,
        until,
        lanes,
        in_hand=frozenset(event_id for report in reports for event_id in report.held),
        retries_end_at=now + longest,
        late_retry_due_at=min(late, default=None),
        archived_until=LONG_AGO if deaths else at - GRACE * bool(archivers),
        unrecorded_failures=bool(deaths) or at < upgraded_at + longest + GRACE,
    )


async def _passed(
    db: Connection, name: str, vip: bool, reports: list[LaneReport], returned_at: datetime
) -> tuple[datetime, dict[datetime, int]]:
    """How far the lane has moved: its `passed_at` and `passed_ids`."""
    arrivals = [a for report in reports for a in report.arrivals if _moment(a.at) > returned_at]
    where = {"name": name, "vip": vip, "events": [arrival.event_id for arrival in arrivals]}
    passed_ids = dict(await fetch(db, _FIRST_PUBLISHED, where, prepare=False))
    earlier_reports = [_moment(report.passed) for report in reports if report.passed]
    times = [
        *passed_ids,
        # One that came before it was due, by a shorter queue, says nothing of when it entered.
        *(_moment(each.due) for each in arrivals if each.due and each.due <= each.at),
        *(reported_at for reported_at in earlier_reports if reported_at > returned_at),
    ]
    return max(times, default=LONG_AGO), passed_ids


async def _depth(broker: Broker, queue: str) -> tuple[int, int]:
    """Its ready messages and its attached consumers."""
    return await broker.inspect(queue, wait_for_leader=True) or (0, 0)


def _moment(seconds: float) -> datetime:
    """Any publisher can set the header that a due time comes from."""
    return datetime.fromtimestamp(min(max(0, seconds), 2**35), UTC)
