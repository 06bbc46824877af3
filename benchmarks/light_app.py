"""A consumer with the lightest effect that still shows an event applied twice or never."""

from typing import Any

from psycopg import AsyncConnection

from fanline import Consumer, Event

light = Consumer("light")
SCHEMA = "CREATE TABLE applied (numbers integer[], at timestamptz DEFAULT clock_timestamp())"


@light.transactional("counted", data=dict[str, int])
async def count(events: list[Event[dict[str, int]]], db: AsyncConnection[Any]) -> None:
    await db.execute("INSERT INTO applied VALUES (%b)", [[event.data["n"] for event in events]])
