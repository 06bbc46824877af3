"""The writer of `packs`: a row for each pack in a lane, by which a backlog is counted in events."""

from collections.abc import Sequence

import msgspec

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_value

ADD = """
    INSERT INTO fanline.packs (consumer, vip, id, events)
    SELECT * FROM json_to_recordset(%(packs)s) AS sent (consumer text, vip boolean, id bigint,
                                                        events integer)
    ON CONFLICT DO NOTHING
"""
"""For the relay's script, with `rows` as its parameter."""
DROP_CONSUMER = "DELETE FROM fanline.packs WHERE consumer = %(name)s"

_FINISH = """
    DELETE FROM fanline.packs
    WHERE consumer = %s AND vip IN (true, false) AND id = ANY(%s::bigint[])
"""
# Those that were lost, or whose worker died before it could say that they were done.
_DROP_PASSED = """
    DELETE FROM fanline.packs WHERE ctid = ANY(ARRAY(
        SELECT packs.ctid FROM fanline.packs LEFT JOIN fanline.watermarks mark USING (consumer, vip)
        WHERE packs.published_at < mark.published_at FOR UPDATE OF packs SKIP LOCKED))
"""
# A lane is first in, first out, so the packs that wait in it are the latest.
_BEYOND_ONE = """
    SELECT coalesce(sum(events - 1), 0) FROM (
        SELECT events FROM fanline.packs WHERE consumer = %s AND vip = %s
        ORDER BY id DESC LIMIT %s) latest
"""
_ARE_MANY = "SELECT EXISTS (SELECT FROM fanline.packs OFFSET 200)"


class Sent(msgspec.Struct):
    consumer: str
    vip: bool
    id: int
    events: int


def rows(sent: Sequence[Sent]) -> str:
    return msgspec.json.encode(sent).decode()


async def events_in(db: Connection, consumer: str, vip: bool, messages: int) -> int:
    """How many events a lane has that has so many messages ready."""
    found = (
        await fetch(db, _BEYOND_ONE, [consumer, vip, messages], prepare=False) if messages else []
    )
    return messages + sum(int(more) for (more,) in found)


async def are_many(db: Connection) -> bool:
    """Whether more wait than a steady stream leaves in the lanes."""
    return bool(await fetch_value(db, _ARE_MANY))


async def finish(db: Connection, consumer: str, ids: list[int]) -> None:
    await db.execute(_FINISH, [consumer, ids], prepare=False)


async def drop_passed(db: Connection) -> None:
    await db.execute(_DROP_PASSED, prepare=False)
