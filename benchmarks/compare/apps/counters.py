"""The effect of `light` and `retry`."""

from typing import Any

from msgspec import Struct
from psycopg import AsyncConnection

from fanline import Event

# Sorted, so that two workers cannot deadlock.
_ADD = """
    INSERT INTO counters AS known
    SELECT n %% 100, count(*), sum(n) FROM unnest(%b::integer[]) n GROUP BY 1 ORDER BY 1
    ON CONFLICT (key) DO UPDATE
    SET events = known.events + excluded.events, total = known.total + excluded.total
"""


class Number(Struct):
    n: int


async def add(events: list[Event[Number]], db: AsyncConnection[Any]) -> None:
    await db.execute(_ADD, [[event.data.n for event in events]])
