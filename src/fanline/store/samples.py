"""The writer of `samples`: the last hour of depths and counts, from which the rates follow."""

from dataclasses import dataclass
from datetime import datetime

import msgspec
from psycopg.rows import dict_row

from fanline.postgres.database import Connection

KEPT_SECONDS = 3600

_SINCE = """
    SELECT at, outbox, level, consumers FROM fanline.samples
    WHERE at > now() - %s * interval '1 second' ORDER BY at
"""
_RECORD = """
    WITH trimmed AS (DELETE FROM fanline.samples WHERE at < now() - %s * interval '1 second')
    INSERT INTO fanline.samples (at, outbox, level, consumers) VALUES (%s, %s, %s, %s::jsonb)
    ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True)
class Figures:
    backlog: int
    retrying: int
    done: int
    """This count and the next only ever rise."""
    failed: int


@dataclass(frozen=True)
class Sample:
    at: datetime
    outbox: int
    """Its due rows."""
    level: int
    consumers: dict[str, Figures]


@dataclass(frozen=True)
class Rates:
    """Per second."""

    done: float
    failed: float
    growth: float
    """Of the backlog. It is negative while that drains."""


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


async def record(db: Connection, sample: Sample) -> None:
    figures = msgspec.json.encode(sample.consumers).decode()
    await db.execute(_RECORD, [KEPT_SECONDS, sample.at, sample.outbox, sample.level, figures])
