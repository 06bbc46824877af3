from typing import Any

from psycopg import AsyncConnection

from benchmarks.compare.apps.counters import Number, add
from fanline import Consumer, Event, Permanent

ordered = Consumer("ordered", ordered=True)
# Until a replay, which takes the row away.
_IS_BROKEN = "SELECT FROM broken"


@ordered.transactional("counted")
async def add_in_order(events: list[Event[Number]], db: AsyncConnection[Any]) -> None:
    """The work of `light`, and a record of the order."""
    numbers = [event.data.n for event in events]
    if 0 in numbers and (await db.execute(_IS_BROKEN)).rowcount:
        raise Permanent("It holds its key.")
    await db.execute("INSERT INTO applied (numbers) VALUES (%b)", [numbers])
    await add(events, db)
