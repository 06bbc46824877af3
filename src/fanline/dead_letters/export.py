"""Writes letters out: as JSON Lines, which lose nothing, or as CSV, for a spreadsheet."""

import base64
import csv
import io
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import UTC, datetime
from typing import Literal

import msgspec

from fanline.dead_letters.actions import Action, Progress
from fanline.dead_letters.bodies import text_of
from fanline.dead_letters.details import Details, body_chunks, details, snapshot
from fanline.dead_letters.selection import Selection
from fanline.errors import UsageError
from fanline.postgres.database import Connection
from fanline.text import printable

Format = Literal["jsonl", "csv"]
_PIECE_BYTES = 256 * 1024
_CELL_CHARACTERS = 32_000  # Excel takes 32,767.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_CSV_FIELDS = (
    "id", "event_id", "event_type", "consumer", "reason", "error_type", "error", "attempts",
    "dead_at", "state", "replays", "group", "place", "body_bytes",
)  # fmt: skip


async def export(
    db: Connection,
    selection: Selection,
    form: Format = "jsonl",
    *,
    actor: str,
    progress: Progress | None = None,
) -> AsyncGenerator[bytes, None]:
    """The file in pieces, from one snapshot. Close it if you stop early."""
    if form not in ("jsonl", "csv"):
        raise UsageError(f"{form!r:.40} is no format. Use jsonl or csv.")
    action, total = await Action.begin(db, "export", selection, actor), 0
    # Without the byte order mark, Excel reads the file in a local encoding.
    buffer = bytearray(
        b"\xef\xbb\xbf" + _csv_line([*_CSV_FIELDS, "body"]) if form == "csv" else b""
    )
    try:
        async with snapshot(db):
            async for letter in details(db, selection):
                total += 1
                if form == "csv":
                    buffer += _as_csv(letter)
                else:
                    async for piece in as_json(db, letter):
                        buffer += piece
                        if len(buffer) > 2 * _PIECE_BYTES:
                            yield bytes(buffer)
                            buffer.clear()
                    buffer += b"\n"
                if len(buffer) > _PIECE_BYTES:
                    yield bytes(buffer)
                    buffer.clear()
                    if progress:
                        progress(total)
        yield bytes(buffer)
    finally:
        if not db.closed:
            await action.record(db, total)
    if progress:
        progress(total)


async def as_json(db: Connection, letter: Details) -> AsyncIterator[bytes]:
    """One JSON object, in pieces. `body_base64` is exact; `body` is there for short UTF-8 text."""
    fields = msgspec.structs.asdict(letter)
    head = fields.pop("head")
    fields["body"] = text_of(head) if len(head) == letter.body_bytes else None
    yield msgspec.json.encode(fields).removesuffix(b"}") + b',"body_base64":"'
    async for chunk in body_chunks(db, letter):
        yield base64.b64encode(chunk)
    if letter.original_body_bytes is None:
        yield b'","original_body_base64":null}'
        return
    yield b'","original_body_base64":"'
    async for chunk in body_chunks(db, letter, original=True):
        yield base64.b64encode(chunk)
    yield b'"}'


def _as_csv(letter: Details) -> bytes:
    body = letter.head[: 4 * _CELL_CHARACTERS + 4].decode(errors="backslashreplace")
    return _csv_line([*(_cell(getattr(letter, name)) for name in _CSV_FIELDS), _cell(body)])


def _csv_line(cells: list[object]) -> bytes:
    line = io.StringIO()
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no new cell in it.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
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
