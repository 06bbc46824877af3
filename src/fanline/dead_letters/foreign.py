"""Keeps messages that are not fanline's as letters, with their bytes and properties as they came.

Such a letter has no consumer, and its body is never read as an envelope. Importing this module
imports `fanline.dead_letters`, which the packages of an event's road may not do.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import psycopg

from fanline.amqp.pika_internals import Verbatim
from fanline.amqp.subscription import Received
from fanline.dead_letters.arrivals import PER_DELIVERY, Arrival, believable, described
from fanline.dead_letters.clues import Clues, clues_in
from fanline.event import FROM, MAX_ID_BYTES, MAX_TYPE_BYTES
from fanline.postgres.database import Connection
from fanline.store import dead_letters as store
from fanline.text import clip, one_line

_PER_DELIVERY = tuple(name.encode() for name in PER_DELIVERY)
_REPLAYED = """
    SELECT sent, id, queue FROM unnest(%b::text[]) sent, LATERAL (
        SELECT id, queue, resolved_at FROM fanline.dead_letters
        WHERE likeness = sent AND state = 'replayed' OFFSET 0) alike
    ORDER BY resolved_at DESC, id
"""


class Foreign(Arrival, kw_only=True):
    wire: bytes
    likeness: str
    queue: str | None
    archived_from: str | None = None
    exchange: str | None = None
    routing_key: bytes | None = None


async def set_aside(
    db: Connection, message: Received, *, queue: str, exchange: str, source: str, error: str
) -> None:
    """Keeps what the intake `queue` cannot read. It joins the caller's transaction, if any.

    A replay publishes it to `exchange` with its routing key. Receive it inside
    `verbatim_properties()`, or its properties are only what pika made of them.
    """
    key = message.key.encode() if isinstance(message.key, str) else message.key
    clues = clues_in(message.properties, message.body)
    clues.task, clues.queue = key.decode(errors="backslashreplace"), queue
    letter = _letter(message, clues, source)
    letter.reason, letter.error_type, letter.error = "malformed", "Malformed", clip(error, 2000)
    letter.exchange, letter.routing_key = exchange, key
    await keep(db, [(letter, message.body)])


def foreign_arrival(archived_from: str, message: Received) -> Foreign:
    """Of a message in somebody's dead-letter queue."""
    clues = clues_in(message.properties, message.body)
    if clues.queue == archived_from:  # A replay there would only go round.
        clues.queue = ""
    letter = _letter(message, clues, f"queue {clip(clues.queue or archived_from, 255)}")
    letter.archived_from, letter.dead_at = archived_from, believable(clues.died_at)
    letter.reason = one_line(clues.reason, 40)
    letter.error_type = one_line(clues.error_type, 200) or letter.reason
    if clues.error or clues.error_type:
        letter.error = clip(clues.error, 2000)
    elif clues.queue:
        letter.error = f"It died in {clip(clues.queue, 255)}, and carries no error."
    letter.place = clip(clues.place, 400, keep_end=True)
    letter.traceback = clip(clues.traceback, 8000, keep_end=clues.traceback.startswith("Traceback"))
    return letter


def likeness_of(clues: Clues) -> str:
    """The same for a replayed message and for what comes back of it, whatever headers it gained."""
    return _digest(clues.message_id.encode(), clues.substance)


async def keep(db: Connection, batch: Sequence[tuple[object, bytes]]) -> None:
    """Takes `Foreign` rows, or their JSON, with the bodies. One that was replayed reopens."""
    letters = [(_decoded(row), body) for row, body in batch]
    bare: list[tuple[Foreign, bytes]] = []

    def strip(refused: tuple[Foreign, bytes], error: psycopg.Error) -> None:
        why = f"PostgreSQL refused what it carries: {one_line(error.diag.message_primary)}."
        empty: dict[str, Any] = {"headers": {}, "properties": {}, "traceback": "", "place": ""}
        bare.append((msgspec.structs.replace(refused[0], error=why, **empty), refused[1]))

    await store.in_parts(partial(_reopen_or_add, db), letters, strip)
    if bare:
        await _reopen_or_add(db, bare)


async def _reopen_or_add(db: Connection, letters: list[tuple[Foreign, bytes]]) -> list[int]:
    async with store.locked(db):
        replayed: dict[str, dict[int, str | None]] = defaultdict(dict)
        likenesses = list({letter.likeness for letter, _ in letters})
        for likeness, letter_id, queue in await store.fetch(db, _REPLAYED, [likenesses]):
            replayed[likeness][letter_id] = queue
        new = []
        for letter, body in letters:
            alike = replayed.get(letter.likeness, {})
            sent = (n for n, to in alike.items() if to == letter.queue or not (to and letter.queue))
            if (letter_id := next(sent, None)) and await store.reopen(db, letter_id, letter, body):
                del alike[letter_id]
            else:
                new.append((letter, body))
        return await store.add(db, new) if new else []


def _letter(message: Received, clues: Clues, source: str) -> Foreign:
    wire = Verbatim.of(b"".join(message.properties.encode())).without(_PER_DELIVERY).encode()[0]
    letter = Foreign(wire=wire, likeness=likeness_of(clues), queue=clues.queue or None)
    letter.headers, letter.properties = described(message.properties)
    letter.event_type = f"{one_line(clues.task, MAX_TYPE_BYTES) or 'message'}{FROM}{source}"
    # Only an id tells a second delivery from a twin. Without one, each is a letter.
    if clues.message_id:
        # A redelivery from a quorum queue has a table of headers, even if it was sent with none.
        [same] = Verbatim.of(wire).without((), ("HEADERS",)).encode()
        letter.fingerprint = _digest(letter.event_type.encode(), same, message.body)
        tag = letter.fingerprint[: store.TAG_LENGTH]
        letter.event_id = f"{clip(clues.message_id, 2 * MAX_ID_BYTES)}{FROM}{source} #{tag}"
    return letter


def _decoded(row: object) -> Foreign:
    if isinstance(row, Foreign):
        return row
    assert isinstance(row, msgspec.Raw)
    return msgspec.json.decode(row, type=Foreign)


def _digest(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()
