"""How far each unfinished rewind has come. A row is keyed by the consumer and the request."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from psycopg.rows import dict_row

from fanline.postgres.database import Connection

_THIS = "consumer = %(name)s AND request = %(request)s"
_READ = f"SELECT started_at, until, after_at, after_id, sent FROM fanline.rewinds WHERE {_THIS}"
_START = """
    INSERT INTO fanline.rewinds (consumer, request, started_at, until, after_at)
    VALUES (%(name)s, %(request)s, %(started_at)s, %(until)s, %(after_at)s) ON CONFLICT DO NOTHING
"""
_ADVANCE = f"""
    UPDATE fanline.rewinds SET after_at = %(last_at)s, after_id = %(last_id)s, sent = sent + %(new)s
    WHERE {_THIS}
"""
_EXPIRE = """
    DELETE FROM fanline.rewinds WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.rewinds WHERE started_at < least(%s, now() - interval '14 days')
        LIMIT %s FOR UPDATE SKIP LOCKED))
"""


async def read(db: Connection, key: Mapping[str, Any], *, lock: bool = False) -> dict[str, Any]:
    """Empty if the rewind has not started, or has finished."""
    query = f"{_READ} FOR UPDATE" if lock else _READ
    return await (await db.cursor(row_factory=dict_row).execute(query, key)).fetchone() or {}


async def start(db: Connection, position: Mapping[str, Any]) -> None:
    await db.execute(_START, position)


async def advance(db: Connection, position: Mapping[str, Any], *, finished: bool) -> None:
    query = f"DELETE FROM fanline.rewinds WHERE {_THIS}" if finished else _ADVANCE
    await db.execute(query, position)


async def abandon(db: Connection, consumer: str) -> None:
    await db.execute("DELETE FROM fanline.rewinds WHERE consumer = %s", [consumer])


async def expire(db: Connection, cutoff: datetime, limit: int) -> int:
    """Keeps a row for 14 days however short the retention, since its rewind may still go on."""
    return (await db.execute(_EXPIRE, [cutoff, limit], prepare=False)).rowcount
