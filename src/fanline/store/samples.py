"""The writer of `samples`, the last hour of depths and counts, and of `day_points`."""

from dataclasses import dataclass, field
from datetime import datetime

import msgspec
from psycopg.rows import dict_row

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value

KEPT_SECONDS = 3600
DAY_SECONDS = 86_400

_SINCE = """
    SELECT at, outbox, level, consumers FROM fanline.samples
    WHERE at > now() - %s * interval '1 second' ORDER BY at
"""
_RECORD = """
    WITH trimmed AS (DELETE FROM fanline.samples WHERE at < now() - %s * interval '1 second')
    INSERT INTO fanline.samples (at, outbox, level, consumers) VALUES (%s, %s, %s, %s::jsonb)
    ON CONFLICT DO NOTHING
"""
_SINCE_LAST_POINT = """
    SELECT at, outbox, level, consumers FROM fanline.samples
    WHERE at >= (SELECT coalesce(max(at), '-infinity') FROM fanline.day_points) ORDER BY at
"""
_DAY = f"""
    SELECT coalesce(json_agg(point ORDER BY at), '[]')::text FROM fanline.day_points
    WHERE at > now() - interval '{DAY_SECONDS} seconds'
"""
_RECORD_POINT = f"""
    WITH trimmed AS (
        DELETE FROM fanline.day_points WHERE at < now() - interval '{DAY_SECONDS} seconds')
    INSERT INTO fanline.day_points VALUES (%s, %s::json) ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True)
class ConsumerSample:
    backlog: int
    retrying: int
    done: int
    """This count and the next three only ever rise."""
    failed: int
    calls: int = 0
    seconds: float = 0
    lag: float | None = field(default=None, compare=False)
    """The backlog's age, if it is known. That it grows is no change."""


@dataclass(frozen=True)
class Sample:
    at: datetime
    outbox: int
    """Its due rows."""
    level: int
    consumers: dict[str, ConsumerSample]


@dataclass(frozen=True)
class Rates:
    """Per second."""

    done: float
    failed: float
    growth: float
    """Of the backlog. It is negative while that drains."""


@dataclass(frozen=True)
class Plotted:
    done: float
    """This and the next are per second."""
    failed: float
    backlog: int
    retrying: int
    lag: float | None
    """In seconds. None if it is not known."""
    handler_seconds: float | None
    """The mean of a call. None if there was none."""


@dataclass(frozen=True)
class Point:
    """One step of a chart."""

    at: datetime
    after_gap: bool
    outbox: int
    shedding_level: int
    consumers: dict[str, Plotted]


def rates_between(earlier: Sample, later: Sample, consumer: str) -> Rates | None:
    seconds = (later.at - earlier.at).total_seconds()
    before, after = earlier.consumers.get(consumer), later.consumers.get(consumer)
    if before is None or after is None or seconds < 1:  # Workers report once a second.
        return None
    return Rates(
        max(after.done - before.done, 0) / seconds,
        max(after.failed - before.failed, 0) / seconds,
        (after.backlog - before.backlog) / seconds,
    )


async def history(db: Connection, seconds: float = KEPT_SECONDS) -> list[Sample]:
    """Oldest first. While nothing changes, samples are ten seconds apart."""
    cursor = await db.cursor(row_factory=dict_row).execute(_SINCE, [seconds])
    return msgspec.convert(await cursor.fetchall(), list[Sample])


async def since_last_point(db: Connection) -> list[Sample]:
    cursor = await db.cursor(row_factory=dict_row).execute(_SINCE_LAST_POINT)
    return msgspec.convert(await cursor.fetchall(), list[Sample])


async def day_points(db: Connection) -> list[Point]:
    return msgspec.json.decode(await fetch_value(db, _DAY), type=list[Point])


async def record_point(db: Connection, point: Point) -> None:
    await db.execute(_RECORD_POINT, [point.at, msgspec.json.encode(point).decode()])


async def record(db: Connection, sample: Sample) -> None:
    figures = msgspec.json.encode(sample.consumers).decode()
    await db.execute(_RECORD, [KEPT_SECONDS, sample.at, sample.outbox, sample.level, figures])
