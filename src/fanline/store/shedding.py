"""The writer of `shedding`: one row with the level, which lapses unless it is renewed."""

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch_value

_SET_LEVEL = "UPDATE fanline.shedding SET level = %s, until = now() + %s * interval '1 second'"


async def current_level(db: Connection) -> int:
    return int(await fetch_value(db, "SELECT fanline.shedding_level()"))


async def set_level(db: Connection, level: int, seconds: float) -> None:
    await db.execute(_SET_LEVEL, [level, seconds])
