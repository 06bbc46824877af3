"""All that is known about a letter. A large body is read in pieces."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

import msgspec

from fanline.dead_letters.browse import LETTER_COLUMNS, Letter
from fanline.dead_letters.selection import GIVE_NEW_ID, INBOX_ROW, IS_OPEN, NEEDS_NEW_ID, Selection
from fanline.postgres.database import Connection

# Multiples of three, so that the pieces' base64 can be joined.
HEAD_BYTES = 3 * 512 * 1024
_CHUNK_BYTES = 2 * HEAD_BYTES
_BATCH_LETTERS = 1000
_BATCH_BYTES = 4 * 1024 * 1024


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
    """The body's first `HEAD_BYTES`."""
    history: msgspec.Raw
    headers: msgspec.Raw
    properties: msgspec.Raw
    actions: msgspec.Raw


_SIZES = f"""
    SELECT id, least(length(body), {HEAD_BYTES}) + octet_length(headers::text)
    FROM fanline.dead_letters letter
    WHERE {{condition}} AND id > %(after)s ORDER BY id LIMIT {_BATCH_LETTERS}
"""
_DETAILS = f"""
    SELECT {LETTER_COLUMNS}, vip, place, traceback, first_dead_at, resolved_at,
           (SELECT done_at FROM {INBOX_ROW} AND NOT discarded),
           coalesce(flaw, CASE WHEN {IS_OPEN} AND {NEEDS_NEW_ID} THEN '{GIVE_NEW_ID}' END),
           length(body), length(original_body), substring(body FOR {HEAD_BYTES}),
           history::text, headers::text, properties::text,
           CASE WHEN action_ids = '{{}}' THEN '[]' ELSE to_jsonb(ARRAY(
               SELECT jsonb_build_object('action', action, 'actor', actor, 'at', at, 'note', note)
               FROM fanline.dead_letter_actions WHERE id = ANY(action_ids) ORDER BY id))::text END
    FROM fanline.dead_letters letter WHERE id = ANY(%b::bigint[]) ORDER BY id
"""
_CHUNK = f"""
    SELECT substring(CASE WHEN %s THEN original_body ELSE body END FROM %s FOR {_CHUNK_BYTES})
    FROM fanline.dead_letters WHERE id = %s
"""


@asynccontextmanager
async def snapshot(db: Connection) -> AsyncIterator[None]:
    """Read inside it, so that an edit cannot come between the pieces of a body."""
    async with db.transaction():
        await db.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off"
        )
        yield


async def details(db: Connection, selection: Selection) -> AsyncIterator[Details]:
    """Oldest first, with a few megabytes in memory at a time."""
    async for ids in sized_batches(db, selection, _SIZES):
        cursor = await db.execute(_DETAILS, [ids], prepare=False, binary=True)
        for row in await cursor.fetchall():
            yield Details(*row[:-4], *map(msgspec.Raw, row[-4:]))


async def sized_batches(
    db: Connection, selection: Selection, sizes: str
) -> AsyncIterator[list[int]]:
    """The query `sizes` gives the next ids after `%(after)s`, each with its bytes."""
    query, after = sizes.format(condition=selection.condition), 0
    while True:
        cursor = await db.execute(query, selection.parameters | {"after": after}, prepare=False)
        batch: list[int] = []
        total = 0
        for after, size in await cursor.fetchall():
            if batch and total + size > _BATCH_BYTES:
                yield batch
                batch, total = [], 0
            batch.append(after)
            total += size
        if not batch:
            return
        yield batch


async def body_chunks(
    db: Connection, letter: Details, *, original: bool = False
) -> AsyncIterator[bytes]:
    """The whole body, or with `original` what it was before any edit."""
    start, size = 0, letter.original_body_bytes
    if not original or size is None:
        original, start, size = False, len(letter.head), letter.body_bytes
        yield letter.head
    for offset in range(start, size, _CHUNK_BYTES):
        cursor = await db.execute(_CHUNK, [original, offset + 1, letter.id], binary=True)
        for (chunk,) in await cursor.fetchall():
            yield chunk
