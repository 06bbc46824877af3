"""Writes letters out: as JSON Lines, which lose nothing, or as CSV, for a spreadsheet."""

import base64
import csv
import io
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from datetime import UTC, datetime
from typing import Any, Literal, Unpack

import msgspec

from fanline.dead_letters.browse import Details, body_chunks, details, snapshot
from fanline.dead_letters.masked import masked
from fanline.dead_letters.selection import Selection
from fanline.errors import UsageError
from fanline.masking import Masks
from fanline.postgres.database import Connection
from fanline.store import consumers
from fanline.store.dead_letter_actions import Action, ActionOptions
from fanline.text import printable

Format = Literal["jsonl", "csv"]
_PIECE_BYTES = 256 * 1024
_CELL_CHARACTERS = 32_000  # Excel takes 32,767.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_CSV_FIELDS = (
    "id", "event_id", "event_type", "consumer", "reason", "error_type", "error", "attempts",
    "dead_at", "state", "replays", "group", "place", "body_bytes", "body", "source", "task",
)  # fmt: skip


async def export(
    db: Connection, selection: Selection, form: Format = "jsonl", **options: Unpack[ActionOptions]
) -> AsyncGenerator[bytes]:
    """The file in pieces, from one snapshot. Close it if you stop early."""
    if form not in ("jsonl", "csv"):
        raise UsageError(f"{form!r:.40} is no format. Use jsonl or csv.")
    action, total, buffer = Action("export", str(selection), **options), 0, bytearray()
    if form == "csv":  # Without the byte order mark, Excel reads the file in a local encoding.
        buffer += b"\xef\xbb\xbf" + _csv_line(_CSV_FIELDS)
    try:
        async with snapshot(db):
            masks = await consumers.masks(db)
            async for letter in details(db, selection):
                total += 1
                pieces = _as_csv(letter, masks) if form == "csv" else as_json(db, letter, b"\n")
                async for piece in pieces:
                    buffer += piece
                    if len(buffer) > _PIECE_BYTES:
                        yield bytes(buffer)
                        buffer.clear()
                        action.progress(total)
        yield bytes(buffer)
    finally:
        if not db.closed:
            await action.record(db, total)
    action.progress(total)


async def as_json(
    db: Connection, letter: Details, end: bytes = b"", fields: dict[str, Any] | None = None
) -> AsyncIterator[bytes]:
    """One JSON object in pieces, with the exact bodies in base64."""
    fields = fields or letter.for_json() | {"properties_base64": letter.wire}
    yield msgspec.json.encode(fields).removesuffix(b"}") + b',"body_base64":"'
    async for chunk in body_chunks(db, letter):
        yield base64.b64encode(chunk)
    if letter.original_body_bytes is None:
        yield b'","original_body_base64":null}' + end
        return
    yield b'","original_body_base64":"'
    async for chunk in body_chunks(db, letter, original=True):
        yield base64.b64encode(chunk)
    yield b'"}' + end


async def as_masked_json(db: Connection, letter: Details, masks: Masks) -> AsyncIterator[bytes]:
    """`as_json`, with null in place of the exact bodies if those have a sensitive field."""
    shown = masked(letter, masks).for_json()
    if await _has_sensitive_field(db, letter, masks):
        yield msgspec.json.encode(shown | {"body_base64": None, "original_body_base64": None})
        return
    async for piece in as_json(db, letter, fields=shown):
        yield piece


async def _has_sensitive_field(db: Connection, letter: Details, masks: Masks) -> bool:
    for original in {False, letter.original_body_bytes is not None}:
        before = b""
        async for chunk in body_chunks(db, letter, original=original):
            if masks.names_one(before[-1100:] + chunk):
                return True
            before = chunk
    return False


async def _as_csv(letter: Details, masks: Masks) -> AsyncIterator[bytes]:
    letter = masked(letter, masks).plain()
    body = letter.head[: 4 * _CELL_CHARACTERS + 4].decode(errors="backslashreplace")
    yield _csv_line(body if name == "body" else getattr(letter, name) for name in _CSV_FIELDS)


def _csv_line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no new cell in it.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if not isinstance(value, str):
        return value
    text = printable(value)
    if len(text) > _CELL_CHARACTERS:
        text = text[:_CELL_CHARACTERS] + "… [cut]"
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) or text[:1] == "\t" else text
