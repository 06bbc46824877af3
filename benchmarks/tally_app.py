"""A consumer that adds one row for each batch, from which a lost or doubled event shows."""

from typing import Any

from msgspec import Struct
from psycopg import AsyncConnection

from fanline import Consumer, Event

tally = Consumer("tally")
# Rows are only added. Under an old snapshot, updated counters would be slower than fanline is.
SCHEMA = """
    CREATE TABLE tallies (events integer, total numeric, squares numeric, oldest timestamptz,
                          at timestamptz DEFAULT clock_timestamp())
"""
_ADD = "INSERT INTO tallies VALUES (%s, %s, %s, %s)"


class Number(Struct):
    n: int


@tally.transactional("counted")
async def count(events: list[Event[Number]], db: AsyncConnection[Any]) -> None:
    numbers = [event.data.n for event in events]
    oldest = min(event.occurred_at for event in events)
    await db.execute(_ADD, [len(numbers), sum(numbers), sum(n * n for n in numbers), oldest])
