"""Mends the bodies of open letters. The first original is always kept."""

import difflib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import msgspec
import psycopg

from fanline.dead_letters.bodies import (
    PREVIEW_BYTES,
    Shape,
    apply_patch,
    indented,
    read_patch,
    shape_of,
)
from fanline.dead_letters.browse import require_open
from fanline.dead_letters.masked import shown_body
from fanline.dead_letters.selection import Selection, Skipping, by_size, pinned, scan
from fanline.errors import FanlineError
from fanline.event import FROM, MAX_PAYLOAD_BYTES
from fanline.masking import Masks
from fanline.postgres.database import Connection
from fanline.sources import plain_names
from fanline.store import consumers
from fanline.store import dead_letters as store
from fanline.store.dead_letter_actions import Action, ActionOptions
from fanline.text import clip, one_line

# Above the payload limit, since editing is how a payload that is too large is mended.
MAX_EDIT_BYTES = 2 * MAX_PAYLOAD_BYTES
_PREVIEWS = 3

_IF_EDITABLE = f"CASE WHEN length(body) <= {MAX_EDIT_BYTES} THEN body END"
_READ = f"""
    SELECT id, event_id, event_type, wire IS NOT NULL, fingerprint IS NOT NULL AND wire IS NULL,
           former_event_id IS NOT NULL OR {store.NEEDS_NEW_ID}, sha256(body), {_IF_EDITABLE}
    FROM fanline.dead_letters letter WHERE id = ANY(%b::bigint[]) ORDER BY id
"""
_ORIGINAL = f"""
    SELECT {_IF_EDITABLE} FROM (SELECT id, original_body AS body FROM fanline.dead_letters) original
    WHERE id = %s AND body IS NOT NULL
"""
_ID_IS_TAKEN = """
    SELECT FROM fanline.dead_letters letter
    WHERE id = %(id)s AND former_event_id IS DISTINCT FROM %(wanted)s AND (
        EXISTS (SELECT FROM fanline.inbox
                WHERE consumer = letter.consumer AND event_id = %(wanted)s)
        OR EXISTS (SELECT FROM fanline.event_log WHERE event_id = %(wanted)s)
        OR EXISTS (SELECT FROM fanline.dead_letters WHERE event_id = %(wanted)s))
"""
_IS_HANDLED = """
    SELECT FROM fanline.dead_letters letter JOIN fanline.inbox USING (consumer)
    WHERE id = %(id)s AND inbox.event_id = %(wanted)s
"""
_CHANGED = "It was edited or resolved meanwhile. Look at it again."


@dataclass
class Edits(Skipping):
    edited: int = 0
    unchanged: int = 0
    previews: list[dict[str, Any]] = field(default_factory=list)
    """The `id` and the `diff` of the first few."""


class _Stored(NamedTuple):
    id: int
    event_id: str | None
    event_type: str | None
    is_foreign: bool
    came_nameless: bool
    may_rename: bool
    """Not if it could also succeed under its old id, and so take effect twice."""
    digest: bytes
    body: bytes | None
    """None if it is too large to edit."""


async def editable_body(db: Connection, letter_id: int) -> bytes:
    return _editable((await _read_open(db, letter_id)).body)


async def edit(
    db: Connection,
    letter_id: int,
    body: bytes,
    based_on: bytes | None = None,
    **options: Unpack[ActionOptions],
) -> Edits:
    """Replaces one body. With `based_on` it refuses if the stored one is no longer that."""
    letter = await _read_open(db, letter_id)
    if based_on is not None and based_on != letter.body:
        raise FanlineError(_CHANGED)
    masks = await consumers.masks(db)
    if (body := masks.restore(body, letter.body or b"")) == letter.body:
        return Edits(unchanged=1)
    row = await _checked_row(db, letter, body)
    return await _save_one(db, Action("edit", str(letter_id), **options), letter, row)


async def restore(db: Connection, letter_id: int, **options: Unpack[ActionOptions]) -> Edits:
    """Undoes all edits of one letter."""
    letter = await _read_open(db, letter_id)
    if not (original := await store.fetch(db, _ORIGINAL, [letter_id])):
        return Edits(unchanged=1)
    row = _row(letter, _editable(original[0][0]))
    if letter.came_nameless:
        row |= {"event_id": None, "event_type": None}
    return await _save_one(db, Action("restore", str(letter_id), **options), letter, row)


async def patch(
    db: Connection, selection: Selection, document: bytes, **options: Unpack[ActionOptions]
) -> Edits:
    """Applies an RFC 6902 patch to each open letter's body, and skips those it does not fit."""
    operations, selection = read_patch(document), await pinned(db, replace(selection, state="open"))
    action, result = Action("edit", str(selection), selection.as_of, **options), Edits()
    masks = await consumers.masks(db)
    async for sizes in scan(db, selection, "id, length(body)"):
        for ids in by_size(sizes):
            rows = []
            for letter in map(_Stored._make, await store.fetch(db, _READ, [ids])):
                try:
                    if body := apply_patch(stored := _editable(letter.body), operations):
                        body = masks.restore(body, stored)
                        rows.append(await _checked_row(db, letter, body))
                        _preview(result, letter, body, masks)
                    else:
                        result.unchanged += 1
                except FanlineError as error:
                    result.skip(letter.id, str(error))
            await _save(db, action, rows, result)
            action.progress(result.edited + result.unchanged + result.skipped)
    return result


async def _read_open(db: Connection, letter_id: int) -> _Stored:
    await require_open(db, letter_id)
    if not (found := await store.fetch(db, _READ, [[letter_id]])):
        raise FanlineError(_CHANGED)
    return _Stored._make(found[0])


def _editable(body: bytes | None) -> bytes:
    if body is None:
        raise FanlineError(
            f"The body is above {MAX_EDIT_BYTES:,} bytes. Save it with `fanline dlq show --body`, "
            "and give a smaller one to `fanline dlq edit --file`."
        )
    return body


def _row(letter: _Stored, body: bytes) -> dict[str, Any]:
    shape = Shape() if letter.is_foreign else shape_of(body)
    if shape.event_id is None:
        shape.event_id, shape.event_type = letter.event_id, letter.event_type
    return msgspec.structs.asdict(shape) | {"id": letter.id, "digest": letter.digest, "body": body}


def _with_its_source(letter: _Stored, row: dict[str, Any]) -> dict[str, Any]:
    """People write plain ids and types, but another service's event stays that service's."""
    if (source := plain_names(letter.event_id, letter.event_type).source) is None:
        return row
    plain = [name for name in ("event_id", "event_type") if FROM + source not in row[name]]
    values = {name: row[name] + FROM + source for name in plain}
    if row["event_id"] == plain_names(letter.event_id, letter.event_type).event_id:
        values["event_id"] = letter.event_id
    changes = [{"op": "replace", "path": f"/{k}", "value": v} for k, v in values.items()]
    return _row(letter, body) if changes and (body := apply_patch(row["body"], changes)) else row


async def _checked_row(db: Connection, letter: _Stored, body: bytes) -> dict[str, Any]:
    if len(body) > MAX_EDIT_BYTES:
        raise FanlineError(f"The new body is above {MAX_EDIT_BYTES:,} bytes. Make it smaller.")
    row = _row(letter, body)
    if letter.is_foreign:
        return row
    if row["reference"]:
        raise FanlineError("The new body has a `data_ref`. Put the payload into `data` instead.")
    if flaw := row["flaw"]:
        raise FanlineError(
            f"{flaw.rstrip('.')}. It must be JSON with event_id, event_type and data."
        )
    row = _with_its_source(letter, row)
    names = {"id": letter.id, "wanted": row["event_id"]}
    # With that id it would count as done at once, and the edit could not be undone.
    if letter.event_id is None and await store.fetch(db, _IS_HANDLED, names):
        raise FanlineError(
            "The consumer has finished an event with that event_id. Check the id, or discard this "
            "letter if it is a copy."
        )
    if letter.event_id in (None, row["event_id"]):
        return row
    if letter.came_nameless and not letter.may_rename:
        raise FanlineError(
            f"The event_id must stay. To correct it, first undo the edits: `fanline dlq edit "
            f"{letter.id} --restore`."
        )
    if not letter.may_rename:
        raise FanlineError(
            "The event_id must stay, or the event could take effect twice. To send another, emit "
            "it and discard this letter."
        )
    if await store.fetch(db, _ID_IS_TAKEN, names):
        raise FanlineError("Another event has the new event_id. Choose one that was never used.")
    return row


async def _save_one(db: Connection, action: Action, letter: _Stored, row: dict[str, Any]) -> Edits:
    await _save(db, action, [row], result := Edits())
    if result.skips:
        raise FanlineError(result.skips[0].why)
    if action.dry_run:
        _preview(result, letter, row["body"], await consumers.masks(db))
    return result


async def _save(db: Connection, action: Action, rows: list[dict[str, Any]], result: Edits) -> None:
    unsaved = {row["id"]: _CHANGED for row in rows}

    def refused(row: dict[str, Any], error: psycopg.Error) -> None:
        unsaved[row["id"]] = (
            "Another letter of this consumer has that event_id. Give it another one."
            if isinstance(error, psycopg.errors.UniqueViolation)
            else f"PostgreSQL refused the new body: {one_line(error.diag.message_primary)}."
        )

    saved = list(unsaved)
    if rows and not action.dry_run:
        saved = await store.in_parts(partial(store.edit, db, action), rows, refused)
    result.edited += len(saved)
    for letter_id in sorted(unsaved.keys() - saved):
        result.skip(letter_id, unsaved[letter_id])


def _preview(result: Edits, letter: _Stored, new: bytes, masks: Masks) -> None:
    if len(result.previews) < _PREVIEWS:
        before, after = (
            indented(shown_body(body, masks))[:PREVIEW_BYTES]
            .decode(errors="backslashreplace")
            .splitlines()
            for body in (_editable(letter.body), new)
        )
        lines = difflib.unified_diff(before, after, "before", "after", lineterm="")
        result.previews.append({"id": letter.id, "diff": clip("\n".join(lines), 4000)})
