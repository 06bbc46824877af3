"""The writer of `shedding`: one row with the level, which lapses unless it is renewed."""

from fanline.postgres.database import Connection

_SET_LEVEL = "UPDATE fanline.shedding SET level = %s, until = now() + %s * interval '1 second'"


async def current_level(db: Connection) -> int:
    [(level,)] = await (await db.execute("SELECT fanline.shedding_level()")).fetchall()
    return int(level)


async def set_level(db: Connection, level: int, seconds: float) -> None:
    await db.execute(_SET_LEVEL, [level, seconds])
