"""Lists, counts and groups letters. All of it is SQL: peeking at a queue would spend deliveries."""

from collections.abc import AsyncIterator
from datetime import datetime

import msgspec

from fanline.dead_letters.selection import IS_OPEN, STATE, Selection
from fanline.errors import UsageError
from fanline.postgres.database import Connection
from fanline.producers.ids import MAX_ID

MAX_PAGE = 5000


class Letter(msgspec.Struct, gc=False):
    id: int
    event_id: str | None
    event_type: str | None
    consumer: str | None
    reason: str
    error_type: str
    error: str
    attempts: int
    dead_at: datetime
    state: str
    replays: int
    group: str


class Group(msgspec.Struct):
    group: str
    consumer: str | None
    error_type: str
    place: str
    count: int
    first_at: datetime
    last_at: datetime
    example_id: int
    """The group's newest letter, whose `reason`, `event_type` and `error` follow."""
    reason: str
    event_type: str | None
    error: str


LETTER_COLUMNS = f"""
    letter.id, letter.event_id, event_type, letter.consumer, reason, error_type, error, attempts,
    dead_at, {STATE}, replays, group_id
"""
_PAGE = f"""
    SELECT {LETTER_COLUMNS} FROM fanline.dead_letters letter
    WHERE {{condition}} AND id < %(before)s ORDER BY id DESC LIMIT %(limit)s
"""
_COUNT = "SELECT count(*) FROM fanline.dead_letters letter WHERE {condition}"
_OPEN_BY_CONSUMER = f"""
    SELECT consumer, count(*) FROM fanline.dead_letters letter WHERE {IS_OPEN}
    GROUP BY 1 ORDER BY 1 NULLS FIRST
"""
_GROUPS = """
    SELECT group_id, consumer, error_type, place, size, first_at, last_at,
           id, reason, event_type, error
    FROM (
        SELECT count(*) AS size, min(dead_at) AS first_at, max(dead_at) AS last_at, max(id) AS id
        FROM fanline.dead_letters letter WHERE {condition}
        GROUP BY group_id ORDER BY size DESC, id DESC LIMIT %(limit)s
    ) largest JOIN fanline.dead_letters USING (id)
    ORDER BY size DESC, id DESC
"""


async def page(
    db: Connection, selection: Selection, *, limit: int = 50, before: int | None = None
) -> list[Letter]:
    """Newest first. For the next page, pass the last letter's id as `before`."""
    _check_limit(limit)
    place = {"limit": limit, "before": MAX_ID if before is None else before}
    query = _PAGE.format(condition=selection.condition)
    cursor = await db.execute(query, selection.parameters | place, prepare=False, binary=True)
    return [Letter(*row) for row in await cursor.fetchall()]


async def pages(
    db: Connection, selection: Selection, *, limit: int | None = None, before: int | None = None
) -> AsyncIterator[list[Letter]]:
    """Page after page, up to `limit` letters in all."""
    left = MAX_ID if limit is None else limit
    while size := min(left, MAX_PAGE):
        if letters := await page(db, selection, limit=size, before=before):
            yield letters
        if len(letters) < size:
            return
        left, before = left - size, letters[-1].id


async def count(db: Connection, selection: Selection) -> int:
    query = _COUNT.format(condition=selection.bulk_condition)
    (row,) = await (await db.execute(query, selection.parameters, prepare=False)).fetchall()
    return int(row[0])


async def open_by_consumer(db: Connection) -> dict[str | None, int]:
    return dict(await (await db.execute(_OPEN_BY_CONSUMER, prepare=False)).fetchall())


async def groups(db: Connection, selection: Selection, *, limit: int = 100) -> list[Group]:
    """By consumer, error type and the place in the code. The largest comes first."""
    _check_limit(limit)
    query = _GROUPS.format(condition=selection.bulk_condition)
    cursor = await db.execute(query, selection.parameters | {"limit": limit}, prepare=False)
    return [Group(*row) for row in await cursor.fetchall()]


def _check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise UsageError(f"The limit must be from 1 to {MAX_PAGE:,}.")
