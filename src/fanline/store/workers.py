"""The writer of `workers` and `outcome_counts`, and the definition of a live worker."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from os import getpid
from socket import gethostname
from typing import NamedTuple

import msgspec

from fanline.postgres.database import Connection
from fanline.postgres.scripts import run_script
from fanline.store.expiry import old_rows

SILENT_SECONDS = 5
LIVE = f"seen_at > now() - interval '{SILENT_SECONDS} seconds'"
"""The condition for a live worker's row. A worker rewrites its row every second."""
LONGEST_SILENCE = timedelta(seconds=75)
"""After this a worker is surely dead. Until then a handler may be blocking its heartbeat."""

MAY_BE_AT_WORK = f"""{LIVE} OR seen_at > now() - interval '{LONGEST_SILENCE.seconds} seconds' AND (
    pg_postmaster_start_time() > now() - interval '15 seconds'
    OR EXISTS (SELECT FROM pg_stat_get_activity(backend)))"""
"""A silent worker whose connection has gone is dead, unless the server has only just started."""

_LONG_DEAD = "seen_at < now() - interval '1 hour'"
expire = old_rows("workers", _LONG_DEAD)

_REPORT = """
    UPDATE fanline.workers SET answered_call = %s, answer = %s::json WHERE id = %s
    RETURNING set_config('synchronous_commit', 'off', true)
"""


class Code(NamedTuple):
    """What a worker tells of its consumer's code."""

    version: str
    handlers: str
    """A JSON object: for each event type, its handler's key."""
    delays_ms: list[int]


class ConsumerRow(NamedTuple):
    """What a heartbeat reads. Floats are seconds since the epoch, on PostgreSQL's clock."""

    retired: bool
    paused: bool
    inbox_stamp: str
    """Changes when the inbox may have lost rows: a restart, a restore, a TRUNCATE."""
    id_scope: str
    scoped_ids_since: datetime | None
    report_asked_at: datetime | None
    next_gates: str
    has_taken: bool
    """Whether any of its workers has taken held events."""
    now: float
    breakers: str
    """Each handler's state, as a JSON object."""
    breaker_reset_at: float
    breaker_open_until: float


_decode_row = msgspec.json.Decoder(ConsumerRow).decode


class Arrival(msgspec.Struct, frozen=True, array_like=True):
    """A first delivery. The broker hands out returned messages first, so none waited then."""

    event_id: str
    at: float
    due: float | None
    """For a retry or a released event, the earliest that it can have entered the lane."""


class LaneReport(msgspec.Struct, frozen=True):
    """What a worker tells the accounting about a lane. A list of them is `workers.answer`."""

    vip: bool
    ready: int
    """The lane's depth, read on its own channel: all that left it earlier has arrived."""
    attached: int
    held: list[str]
    """The events that the worker has not acknowledged."""
    arrivals: list[Arrival]
    """The latest few, oldest first."""
    passed: float | None
    """The worker has received as many messages as the lane had at this earlier report."""


async def beat(
    db: Connection,
    worker: str,
    consumer: str,
    code: Code,
    in_flight: int,
    counts: Mapping[str, int],
    calls: int,
    seconds: float,
) -> ConsumerRow | None:
    """Marks the worker as live, and adds its counts by outcome. None if the consumer is gone."""
    who = {"id": worker, "consumer": consumer, "host": gethostname(), "pid": getpid()}
    counted = {"in_flight": in_flight, "counts": dict(counts), "calls": calls, "seconds": seconds}
    given = msgspec.json.encode(who | counted | code._asdict()).decode()
    [rows] = await run_script(db, "SELECT fanline.beat(%(given)s)", {"given": given})
    return next(map(_decode_row, rows), None)


async def versions(db: Connection, consumer: str) -> set[str]:
    query = f"SELECT version FROM fanline.workers WHERE consumer = %s AND {LIVE}"
    return {version async for (version,) in await db.execute(query, [consumer]) if version}


async def report(
    db: Connection, worker: str, asked_at: datetime | None, lanes: list[LaneReport]
) -> None:
    await db.execute(_REPORT, [asked_at, msgspec.json.encode(lanes).decode(), worker])


async def leave(db: Connection, worker: str) -> None:
    await db.execute(f"DELETE FROM fanline.workers WHERE id = %s OR {_LONG_DEAD}", [worker])
