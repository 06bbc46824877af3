"""Reads letters. All of it is SQL, since peeking at a queue would spend deliveries."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from fanline.dead_letters.bodies import text_of
from fanline.dead_letters.selection import Selection, UnknownLetter, by_size, scan
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_BIGINT
from fanline.postgres.database import Connection
from fanline.store import consumers
from fanline.store.dead_letters import INBOX_ROW, IS_OPEN, NEEDS_NEW_ID, STATE, fetch

MAX_PAGE = 5000
GIVE_NEW_ID = (
    "An event of another type has its event_id. Give it a new one with `fanline dlq edit`."
)
# Multiples of three, so that the pieces' base64 can be joined.
_HEAD_BYTES = 3 * 512 * 1024
_CHUNK_BYTES = 2 * _HEAD_BYTES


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


class Details(Letter):
    """`history`, `headers`, `properties` and `actions` are JSON, not yet decoded."""

    vip: bool
    place: str
    traceback: str
    first_dead_at: datetime
    resolved_at: datetime | None
    done_at: datetime | None
    """When the consumer handled the event after all."""
    flaw: str | None
    """Why it must be edited before a replay."""
    body_bytes: int
    original_body_bytes: int | None
    head: bytes
    """The body's first 1.5 MB."""
    is_whole: bool
    """Whether that is all of it."""
    history: msgspec.Raw
    headers: msgspec.Raw
    properties: msgspec.Raw
    actions: msgspec.Raw

    def for_json(self) -> dict[str, Any]:
        """In place of `head` it has `body`, which is None unless the body is short UTF-8 text."""
        fields = msgspec.structs.asdict(self)
        head, is_whole = fields.pop("head"), fields.pop("is_whole")
        return fields | {"body": text_of(head) if is_whole else None}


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


Row = TypeVar("Row", Letter, Group)

_LETTER = f"""
    id, event_id, event_type, consumer, reason, error_type, error, attempts, dead_at, {STATE},
    replays, group_id
"""
_DETAILS = f"""
    SELECT {_LETTER}, vip, place, traceback, first_dead_at, resolved_at,
           (SELECT done_at FROM {INBOX_ROW} AND NOT discarded),
           coalesce(flaw, CASE WHEN {IS_OPEN} AND {NEEDS_NEW_ID} THEN '{GIVE_NEW_ID}' END),
           length(body), length(original_body), substring(body FOR {_HEAD_BYTES}),
           length(body) <= {_HEAD_BYTES}, history::text, headers::text, properties::text,
           CASE WHEN action_ids = '{{}}' THEN '[]' ELSE to_jsonb(ARRAY(
               SELECT jsonb_build_object('action', action, 'actor', actor, 'at', at, 'note', note)
               FROM fanline.dead_letter_actions WHERE id = ANY(action_ids) ORDER BY id))::text END
    FROM fanline.dead_letters letter WHERE id = ANY(%b::bigint[]) ORDER BY id
"""
_DETAILS_BYTES = f"least(length(body), {_HEAD_BYTES}) + octet_length(headers::text)"
_CHUNK = f"""
    SELECT substring(CASE WHEN %s THEN original_body ELSE body END FROM %s FOR {_CHUNK_BYTES})
    FROM fanline.dead_letters WHERE id = %s
"""
_GROUPS = """
    SELECT group_id, consumer, error_type, place, size, first_at, last_at,
           id, reason, event_type, error
    FROM (
        SELECT count(*) AS size, min(dead_at) AS first_at, max(dead_at) AS last_at, max(id) AS id
        FROM {letters} GROUP BY group_id ORDER BY size DESC, id DESC LIMIT %(limit)s
    ) largest JOIN fanline.dead_letters USING (id)
    ORDER BY size DESC, id DESC
"""
_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off"


async def page(
    db: Connection, selection: Selection, *, limit: int = 50, before: int | None = None
) -> list[Letter]:
    """Newest first. For the next page, pass the last letter's id as `before`."""
    values = _limited(selection, limit) | {"before": MAX_BIGINT if before is None else before}
    query = f"SELECT {_LETTER} FROM {selection.sql} AND id < %(before)s ORDER BY id DESC"
    rows = await fetch(db, f"{query} LIMIT %(limit)s", values)
    return await _with_masked_errors(db, [Letter(*row) for row in rows])


async def pages(
    db: Connection, selection: Selection, *, limit: int | None = None, before: int | None = None
) -> AsyncIterator[list[Letter]]:
    """Page after page, up to `limit` letters in all."""
    left = MAX_BIGINT if limit is None else limit
    while size := min(left, MAX_PAGE):
        if letters := await page(db, selection, limit=size, before=before):
            yield letters
        if len(letters) < size:
            return
        left, before = left - size, letters[-1].id


async def count(db: Connection, selection: Selection) -> int:
    [(total,)] = await fetch(db, f"SELECT count(*) FROM {selection.bulk_sql}", selection.parameters)
    return int(total)


async def open_by_consumer(db: Connection) -> dict[str | None, int]:
    query = f"SELECT consumer, count(*) FROM {Selection().sql} GROUP BY 1 ORDER BY 1 NULLS FIRST"
    return dict(await fetch(db, query))


async def groups(db: Connection, selection: Selection, *, limit: int = 100) -> list[Group]:
    """By consumer, error type and the place in the code. The largest comes first."""
    rows = await fetch(db, _GROUPS.format(letters=selection.bulk_sql), _limited(selection, limit))
    return await _with_masked_errors(db, [Group(*row) for row in rows])


async def require_open(db: Connection, letter_id: int) -> None:
    if not (found := await page(db, Selection.of(letter_id))):
        raise UnknownLetter(letter_id)
    if (state := found[0].state) != "open":
        raise FanlineError(f"Letter {letter_id} is {state}. Only an open letter can be changed.")


@asynccontextmanager
async def snapshot(db: Connection) -> AsyncIterator[None]:
    """Read inside it, so that an edit cannot come between the pieces of a body."""
    async with db.transaction():
        await db.execute(_SNAPSHOT)
        yield


async def details(db: Connection, selection: Selection) -> AsyncIterator[Details]:
    """Oldest first, with a few megabytes in memory at a time."""
    async for sizes in scan(db, selection, f"id, {_DETAILS_BYTES}"):
        for ids in by_size(sizes):
            for row in await fetch(db, _DETAILS, [ids]):
                yield Details(*row[:-4], *map(msgspec.Raw, row[-4:]))


async def details_of(db: Connection, letter_id: int) -> Details:
    if not (found := [letter async for letter in details(db, Selection.of(letter_id))]):
        raise UnknownLetter(letter_id)
    return found[0]


async def body_chunks(
    db: Connection, letter: Details, *, original: bool = False
) -> AsyncIterator[bytes]:
    """The whole body, or with `original` what it was before any edit."""
    start, size = 0, letter.original_body_bytes
    if not original or size is None:
        original, start, size = False, len(letter.head), letter.body_bytes
        yield letter.head
    for offset in range(start, size, _CHUNK_BYTES):
        for (chunk,) in await fetch(db, _CHUNK, [original, offset + 1, letter.id]):
            yield chunk


async def _with_masked_errors(db: Connection, rows: list[Row]) -> list[Row]:
    """A worker masks an error as it records it, but by the names that were known then."""
    masks = await consumers.masks(db)
    for row in rows:
        row.error = masks.in_text(row.error)
    return rows


def _limited(selection: Selection, limit: int) -> dict[str, Any]:
    if not 1 <= limit <= MAX_PAGE:
        raise UsageError(f"The limit must be from 1 to {MAX_PAGE:,}.")
    return selection.parameters | {"limit": limit}
