"""Reads letters. All of it is SQL, since peeking at a queue would spend deliveries."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, ClassVar, Self

import msgspec

from fanline.dead_letters.bodies import text_of
from fanline.dead_letters.selection import CAUSE, GROUP, Selection, UnknownLetter, by_size, scan
from fanline.errors import FanlineError, UsageError
from fanline.event import MAX_BIGINT
from fanline.postgres.database import Connection
from fanline.sources import plain_names
from fanline.store import consumers
from fanline.store.dead_letters import INBOX_ROW, IS_OPEN, NEEDS_NEW_ID, STATE, fetch

MAX_PAGE = 5000
GIVE_NEW_ID = (
    "An event of another type has its event_id. Give it a new one with `fanline dlq edit`."
)
_MOST_CAUSES = 20
# The limits of the column `pattern`.
_PATTERN_READS, _PATTERN_HOLDS = 600, 200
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
    source: str | None
    """Such as `shop`, `exchange warehouse` or `queue celery`. None for this installation's own."""
    task: str | None
    """Of a Django task."""
    foreign: bool
    """It holds another program's message, and no event."""

    def plain(self) -> Self:
        """With the id and the type as their sender knows them. They are stored with the source."""
        names = plain_names(self.event_id, self.event_type)
        return msgspec.structs.replace(self, **names._asdict()) if names.source else self


class Details(Letter):
    """Its id and type are the stored ones. The `Raw` fields are JSON, not yet decoded."""

    not_in_json: ClassVar = ("head", "is_whole", "wire")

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
    queue: str | None
    """Where a foreign message died, and where a replay returns it."""
    archived_from: str | None
    wire: bytes | None
    """A foreign message's properties, as AMQP encodes them."""
    history: msgspec.Raw
    headers: msgspec.Raw
    properties: msgspec.Raw
    actions: msgspec.Raw

    def for_json(self) -> dict[str, Any]:
        """In place of `head` it has `body`, which is None unless the body is short UTF-8 text."""
        fields = msgspec.structs.asdict(self.plain())
        for name in self.not_in_json:
            del fields[name]
        return fields | {"body": text_of(self.head) if self.is_whole else None}


class Group(msgspec.Struct):
    """What is true of all its letters. `…` in `error` stands for what differs."""

    group: str
    consumer: str | None
    error_type: str
    place: str
    count: int
    first_at: datetime
    last_at: datetime
    example_id: int
    """The newest letter."""
    reason: str
    """Or `several`."""
    event_type: str | None
    """None also if they differ."""
    error: str
    source: str | None
    example_error: str


_DJANGO_TASK = r"""CASE event_type WHEN 'django.task' THEN substring(
    encode(substring(body FROM data_from FOR 1000), 'escape') FROM '"task":\s*"([^"]+)"') END"""
_LETTER = f"""
    id, event_id, event_type, consumer, reason, error_type, error, attempts, dead_at, {STATE},
    replays, {GROUP}, NULL::text, {_DJANGO_TASK}, wire IS NOT NULL
"""
_DETAILS = f"""
    SELECT {_LETTER}, vip, place, traceback, first_dead_at, resolved_at,
           (SELECT done_at FROM {INBOX_ROW} AND NOT discarded),
           coalesce(flaw, CASE WHEN {IS_OPEN} AND {NEEDS_NEW_ID} THEN '{GIVE_NEW_ID}' END),
           length(body), length(original_body), substring(body FOR {_HEAD_BYTES}),
           length(body) <= {_HEAD_BYTES}, queue, archived_from, wire,
           history::text, headers::text, properties::text,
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
# What the least and the greatest text of a group have in common, all its texts have. A place with
# very many kinds of error is one group, since those most likely differ by a name.
_GROUPS = f"""
    WITH causes AS (
        SELECT group_id, reason, pattern, count(*) AS size, min(dead_at) AS first_at,
               max(dead_at) AS last_at, max(id) AS id,
               min(error COLLATE "C") AS least_error, max(error COLLATE "C") AS greatest_error,
               min(coalesce(event_type, '')) AS least_type,
               max(coalesce(event_type, '')) AS greatest_type,
               count(*) OVER (PARTITION BY group_id) > {_MOST_CAUSES} AS is_merged
        FROM {{letters}} GROUP BY group_id, {CAUSE}
    ), largest AS (
        SELECT is_merged, sum(size)::bigint AS size, min(first_at) AS first_at,
               max(last_at) AS last_at, max(id) AS id,
               CASE WHEN min(reason) = max(reason) THEN min(reason) ELSE 'several' END AS reasons,
               min(least_type) = max(greatest_type) AS has_one_type,
               min(least_error) = max(greatest_error) AS has_one_error,
               min(pattern) AS least_pattern, max(pattern) AS greatest_pattern
        FROM causes GROUP BY group_id, is_merged, CASE WHEN NOT is_merged THEN id END
        ORDER BY size DESC, id DESC LIMIT %(limit)s
    )
    SELECT CASE WHEN is_merged THEN group_id ELSE {GROUP} END, consumer, error_type, place, size,
           first_at, last_at, id, reasons, CASE WHEN has_one_type THEN event_type END, event_id,
           error, has_one_error, least_pattern, greatest_pattern
    FROM largest JOIN fanline.dead_letters letter USING (id) ORDER BY size DESC, id DESC
"""
_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off"


async def page(
    db: Connection, selection: Selection, *, limit: int = 50, before: int | None = None
) -> list[Letter]:
    """Newest first. For the next page, pass the last letter's id as `before`."""
    values = _limited(selection, limit) | {"before": MAX_BIGINT if before is None else before}
    query = f"SELECT {_LETTER} FROM {selection.sql} AND id < %(before)s ORDER BY id DESC"
    rows = await fetch(db, f"{query} LIMIT %(limit)s", values)
    letters = [Letter(*row).plain() for row in rows]
    # A worker masks an error as it records it, but by the names that were known then.
    masks = await consumers.masks(db)
    for letter in letters:
        letter.error = masks.in_text(letter.error)
    return letters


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
    """By consumer, error type, place in the code and kind of message. The largest comes first."""
    rows = await fetch(db, _GROUPS.format(letters=selection.bulk_sql), _limited(selection, limit))
    hide, found = (await consumers.masks(db)).in_text, []
    for *common, stored_type, event_id, example, has_one_error, least, greatest in rows:
        _, event_type, source = plain_names(event_id, stored_type)
        label = example if has_one_error else _label(least, greatest, example)
        fields: list[Any] = [*common, event_type, hide(label), source, hide(example)]
        found.append(Group(*fields))
    return found


def _label(least: str, greatest: str, example: str) -> str:
    if least == greatest and len(least) < _PATTERN_HOLDS and len(example) <= _PATTERN_READS:
        return least
    whole_words = os.path.commonprefix([least, greatest]).rpartition(" ")[0]  # noqa: RUF071
    return f"{whole_words.removesuffix(' …')} …".lstrip()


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


def _limited(selection: Selection, limit: int) -> dict[str, Any]:
    if not 1 <= limit <= MAX_PAGE:
        raise UsageError(f"The limit must be from 1 to {MAX_PAGE:,}.")
    return selection.parameters | {"limit": limit}
