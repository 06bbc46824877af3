"""The table `installation`: one row that tells this database from others and from its copies."""

from dataclasses import dataclass

from psycopg.rows import class_row

from fanline.postgres.database import Connection

_READ = """
    SELECT id::text AS installation, fanline.database_identity() AS database, stamp, taking_over,
           prefix, database <> fanline.database_identity() AS copied,
           stamp < extract(epoch FROM now()) - 60 AS stamp_is_old
    FROM fanline.installation
"""
_CREATE = """
    INSERT INTO fanline.installation (database) VALUES (fanline.database_identity())
    ON CONFLICT DO NOTHING
"""
_ADOPT = "UPDATE fanline.installation SET database = fanline.database_identity()"
_RESTAMP = "UPDATE fanline.installation SET stamp = extract(epoch FROM now()) WHERE stamp = %s"


@dataclass(frozen=True)
class Identity:
    installation: str
    """Random, and the same in all copies of a database."""
    database: str
    """Different in each copy."""
    stamp: int
    taking_over: bool
    prefix: str
    """Of its names on the broker."""
    copied: bool
    stamp_is_old: bool


async def read(db: Connection) -> Identity | None:
    return await (await db.cursor(row_factory=class_row(Identity)).execute(_READ)).fetchone()


async def read_or_create(db: Connection) -> Identity:
    while (own := await read(db)) is None:
        await db.execute(_CREATE)
    return own


async def adopt(db: Connection) -> None:
    """From now on this database is no longer a copy."""
    await db.execute(_ADOPT)


async def set_prefix(db: Connection, prefix: str) -> None:
    await db.execute("UPDATE fanline.installation SET prefix = %s", [prefix])


async def restamp(db: Connection, stamp: int) -> bool:
    """False if somebody else has replaced that stamp already."""
    return bool((await db.execute(_RESTAMP, [stamp])).rowcount)


async def set_taking_over(db: Connection, taking_over: bool) -> None:
    await db.execute(f"{_ADOPT}, taking_over = %s", [taking_over])
