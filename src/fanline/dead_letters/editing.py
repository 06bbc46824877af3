"""Mends the bodies of open letters. The first original is always kept."""

import difflib
import hashlib
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import psycopg

from fanline.dead_letters.actions import Action, Progress, Skipping, turn
from fanline.dead_letters.bodies import PREVIEW_BYTES, Shape, indented, shape_of
from fanline.dead_letters.details import sized_batches
from fanline.dead_letters.patches import apply_patch, read_patch
from fanline.dead_letters.selection import (
    IS_OPEN,
    NEEDS_NEW_ID,
    STATE,
    WAS_COUNTED,
    Selection,
    pinned,
)
from fanline.errors import FanlineError
from fanline.event import MAX_PAYLOAD_BYTES
from fanline.postgres.database import Connection
from fanline.text import clip

# Above the payload limit, since editing is how a payload that is too large is mended.
MAX_EDIT_BYTES = 2 * MAX_PAYLOAD_BYTES
_PREVIEWS = 3

_IF_EDITABLE = f"CASE WHEN length(body) <= {MAX_EDIT_BYTES} THEN body END"
# Under a new id, an event that could also succeed under its old one would take effect twice.
_MAY_RENAME = f"former_event_id IS NOT NULL OR {NEEDS_NEW_ID}"
_COLUMNS = (
    "id", "digest", "body", "event_id", "event_type", "occurred_at", "data_from", "data_bytes",
    "flaw",
)  # fmt: skip
_ONE = f"""
    SELECT {STATE}, event_id, {_MAY_RENAME}, sha256(body), original_body IS NOT NULL
    FROM fanline.dead_letters letter WHERE id = %s
"""
_BODY = f"SELECT {_IF_EDITABLE} FROM fanline.dead_letters WHERE id = %s"
_ORIGINAL = f"""
    SELECT {_IF_EDITABLE}
    FROM (SELECT original_body AS body FROM fanline.dead_letters WHERE id = %s) original
"""
_SIZES = """
    SELECT id, length(body) FROM fanline.dead_letters letter
    WHERE {condition} AND id > %(after)s ORDER BY id LIMIT 1000
"""
_BODIES = f"""
    SELECT id, event_id, {_MAY_RENAME}, {_IF_EDITABLE} FROM fanline.dead_letters letter
    WHERE id = ANY(%b::bigint[]) ORDER BY id
"""
_ID_IS_TAKEN = """
    SELECT FROM fanline.dead_letters letter
    WHERE id = %(id)s AND former_event_id IS DISTINCT FROM %(wanted)s AND (
        EXISTS (SELECT FROM fanline.inbox
                WHERE consumer = letter.consumer AND event_id = %(wanted)s)
        OR EXISTS (SELECT FROM fanline.event_log WHERE event_id = %(wanted)s)
        OR EXISTS (SELECT FROM fanline.dead_letters WHERE event_id = %(wanted)s))
"""
# The digest keeps it from overwriting an edit that somebody made meanwhile. With another id or
# type it is another event, and the one that died is withdrawn, or that would count as lost.
_SAVE = f"""
    WITH saved AS (
        UPDATE fanline.dead_letters letter
        SET original_body = coalesce(letter.original_body, letter.body), body = new.body,
            event_id = coalesce(new.event_id, letter.event_id),
            former_event_id = nullif(coalesce(letter.former_event_id, letter.event_id),
                                     coalesce(new.event_id, letter.event_id)),
            event_type = coalesce(new.event_type, letter.event_type), occurred_at = new.occurred_at,
            data_from = new.data_from, data_bytes = new.data_bytes, flaw = new.flaw,
            action_ids = letter.action_ids || %(action)b::bigint
        FROM unnest(%(id)b::bigint[], %(digest)b::bytea[], %(body)b::bytea[], %(event_id)b::text[],
                    %(event_type)b::text[], %(occurred_at)b::timestamptz[],
                    %(data_from)b::integer[], %(data_bytes)b::integer[], %(flaw)b::text[])
             AS new ({", ".join(_COLUMNS)})
        CROSS JOIN LATERAL (
            SELECT event_id, event_type, former_event_id FROM fanline.dead_letters
            WHERE id = new.id OFFSET 0) was
        WHERE letter.id = new.id AND {IS_OPEN} AND sha256(letter.body) = new.digest
          AND (%(as_of)s::timestamptz IS NULL OR {WAS_COUNTED})
        RETURNING letter.id, letter.consumer, letter.event_id, letter.event_type,
                  was.event_id AS old_id, was.event_type AS old_type,
                  was.former_event_id IS NULL AS died_so
    ), renamed AS (
        SELECT * FROM saved
        WHERE consumer IS NOT NULL AND (old_id, old_type) <> (event_id, event_type)
    ), withdrawn AS (
        INSERT INTO fanline.withdrawn (consumer, event_id, event_type)
        SELECT consumer, old_id, old_type FROM renamed WHERE died_so ON CONFLICT DO NOTHING
    ), taken_back AS (
        DELETE FROM fanline.withdrawn
        WHERE (consumer, event_id, event_type) IN (
            SELECT consumer, event_id, event_type FROM renamed)
    )
    SELECT id FROM saved
"""
_TOO_LARGE = (
    f"The body is above {MAX_EDIT_BYTES:,} bytes. Save it with `fanline dlq show --body`, and give "
    "a smaller one to `fanline dlq edit --file`."
)
_CHANGED = "It was edited or resolved meanwhile. Look at it again."


@dataclass
class Edits(Skipping):
    edited: int = 0
    unchanged: int = 0
    previews: list[dict[str, Any]] = field(default_factory=list)
    """The `id` and the `diff` of the first few."""

    def preview(self, letter_id: int, old: bytes, new: bytes) -> None:
        if len(self.previews) < _PREVIEWS:
            lines = difflib.unified_diff(_lines(old), _lines(new), "before", "after", lineterm="")
            self.previews.append({"id": letter_id, "diff": clip("\n".join(lines), 4000)})


@dataclass(frozen=True)
class _Change:
    id: int
    digest: bytes
    body: bytes
    shape: Shape

    @property
    def row(self) -> tuple[object, ...]:
        """In the order of `_COLUMNS`."""
        new = self.shape
        envelope = new.event_id, new.event_type, new.occurred_at, new.data_from, new.data_bytes
        return self.id, self.digest, self.body, *envelope, new.flaw


async def editable_body(db: Connection, letter_id: int) -> bytes:
    await _open_letter(db, letter_id)
    return await _read(db, _BODY, letter_id)


async def edit(
    db: Connection,
    letter_id: int,
    body: bytes,
    *,
    actor: str,
    based_on: bytes | None = None,
    note: str = "",
    dry_run: bool = False,
) -> Edits:
    """Replaces one body. With `based_on` it refuses if the stored one is no longer that."""
    event_id, may_rename, digest, _ = await _open_letter(db, letter_id)
    if based_on is not None and hashlib.sha256(based_on).digest() != digest:
        raise FanlineError(_CHANGED)
    if hashlib.sha256(body).digest() == digest:
        return Edits(unchanged=1)
    change = _Change(
        letter_id, digest, body, await _checked(db, letter_id, body, event_id, may_rename)
    )
    result = Edits(edited=1)
    if dry_run:
        result.preview(letter_id, await _read(db, _BODY, letter_id), body)
    else:
        await _save_one(db, change, "edit", actor, note)
    return result


async def restore(
    db: Connection, letter_id: int, *, actor: str, note: str = "", dry_run: bool = False
) -> Edits:
    """Undoes all edits of one letter."""
    _, _, digest, was_edited = await _open_letter(db, letter_id)
    if not was_edited:
        return Edits(unchanged=1)
    body, result = await _read(db, _ORIGINAL, letter_id), Edits(edited=1)
    if dry_run:
        result.preview(letter_id, await _read(db, _BODY, letter_id), body)
    else:
        change = _Change(letter_id, digest, body, shape_of(body))
        await _save_one(db, change, "restore", actor, note)
    return result


async def patch(
    db: Connection,
    selection: Selection,
    document: bytes,
    *,
    actor: str,
    note: str = "",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Edits:
    """Applies an RFC 6902 patch to each open letter's envelope, and skips those it does not fit."""
    operations, selection = read_patch(document), await pinned(db, replace(selection, state="open"))
    action, result = await Action.begin(db, "edit", selection, actor, note), Edits()
    async for ids in sized_batches(db, selection, _SIZES):
        changes = []
        cursor = await db.execute(_BODIES, [ids], prepare=False, binary=True)
        for letter_id, event_id, may_rename, old in await cursor.fetchall():
            try:
                if old is None:
                    raise FanlineError(_TOO_LARGE)
                if (new := apply_patch(old, operations)) is None:
                    result.unchanged += 1
                    continue
                shape = await _checked(db, letter_id, new, event_id, may_rename)
            except FanlineError as error:
                result.skip(letter_id, str(error))
            else:
                changes.append(_Change(letter_id, hashlib.sha256(old).digest(), new, shape))
                result.preview(letter_id, old, new)
        if dry_run:
            result.edited += len(changes)
        elif changes:
            await _save(db, action, changes, result, selection.as_of)
        if progress:
            progress(result.edited + result.unchanged + result.skipped)
    return result


async def _open_letter(db: Connection, letter_id: int) -> tuple[str | None, bool, bytes, bool]:
    row = await (await db.execute(_ONE, [letter_id])).fetchone()
    if row is None:
        raise FanlineError(f"There is no dead letter {letter_id}. See `fanline dlq list`.")
    state, event_id, may_rename, digest, was_edited = row
    if state != "open":
        raise FanlineError(f"Letter {letter_id} is {state}. Only an open letter can be edited.")
    return event_id, may_rename, digest, was_edited


async def _read(db: Connection, query: str, letter_id: int) -> bytes:
    (body,) = await (await db.execute(query, [letter_id], binary=True)).fetchone() or (None,)
    if body is None:
        raise FanlineError(_TOO_LARGE)
    return bytes(body)


async def _checked(
    db: Connection, letter_id: int, body: bytes, event_id: str | None, may_rename: bool
) -> Shape:
    if len(body) > MAX_EDIT_BYTES:
        raise FanlineError(f"The new body is above {MAX_EDIT_BYTES:,} bytes. Make it smaller.")
    shape = shape_of(body)
    if shape.reference:
        raise FanlineError("The new body has a `data_ref`. Put the payload into `data` instead.")
    if shape.flaw:
        raise FanlineError(
            f"{shape.flaw.rstrip('.')}. It must be JSON with event_id, event_type and data."
        )
    if event_id in (None, shape.event_id):
        return shape
    if not may_rename:
        raise FanlineError(
            "The event_id must stay, or the event could take effect twice. To send another, emit "
            "it and discard this letter."
        )
    if (await db.execute(_ID_IS_TAKEN, {"id": letter_id, "wanted": shape.event_id})).rowcount:
        raise FanlineError("Another event has the new event_id. Choose one that was never used.")
    return shape


async def _save_one(db: Connection, change: _Change, name: str, actor: str, note: str) -> None:
    result = Edits()
    await _save(db, await Action.begin(db, name, change.id, actor, note), [change], result)
    if result.skips:
        raise FanlineError(result.skips[0].why)


async def _save(
    db: Connection,
    action: Action,
    changes: list[_Change],
    result: Edits,
    as_of: datetime | None = None,
) -> None:
    columns = map(list, zip(*(change.row for change in changes), strict=True))
    values = {"action": action.id, "as_of": as_of, **dict(zip(_COLUMNS, columns, strict=True))}
    try:
        async with turn(db):
            cursor = await db.execute(_SAVE, values, prepare=False)
            saved = {letter_id for (letter_id,) in await cursor.fetchall()}
            await action.record(db, len(saved))
    except psycopg.errors.UniqueViolation:
        if half := len(changes) // 2:
            await _save(db, action, changes[:half], result, as_of)
            await _save(db, action, changes[half:], result, as_of)
        else:
            why = "Another letter of this consumer has that event_id. Give it another one."
            result.skip(changes[0].id, why)
        return
    result.edited += len(saved)
    for change in changes:
        if change.id not in saved:
            result.skip(change.id, _CHANGED)


def _lines(body: bytes) -> list[str]:
    return indented(body)[:PREVIEW_BYTES].decode(errors="backslashreplace").splitlines()
