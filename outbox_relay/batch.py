"""One pass of the relay: claim due rows, publish them, and move the confirmed ones to the log."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import structlog

from fanline import database
from fanline.arrays import array_literal
from fanline.event import (
    MAX_PAYLOAD_BYTES,
    Envelope,
    PayloadReference,
    encode_envelope,
    flaw_of,
)
from fanline.scripts import run_script
from fanline.settings import Settings
from outbox_relay import telemetry
from topology.layout import VIP_KEY, Layout
from topology.publisher import Message, Publisher

log = structlog.get_logger()

LANE_ROWS = 1000
_LANE_BYTES = 4 * 1024 * 1024
_START = datetime.min.replace(tzinfo=UTC)
# A sweep from the start of the index may take this share of the relay's time.
_SWEEP_SHARE = 0.1
_LONGEST_SWEEP_GAP = 1.5
_STATEMENT_SECONDS = 30

PUBLISHING_LOCK = "hashtext('fanline'), hashtext('publishing')"
"""Each pass shares this advisory lock, so whoever gets it alone knows that earlier ones ended."""

_CLAIM = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT fanline.claim_outbox(%(vip_mark)s, %(mark)s, %(rows)s, %(bytes)s)
"""
_HAS_DUE_ROWS = "SELECT fanline.has_due_rows()"
_MOVE_TO_LOG = "SELECT fanline.move_to_log(%(places)s); COMMIT"
_SET_ASIDE = """
    WITH unsendable AS (DELETE FROM fanline.outbox WHERE ctid = %s::tid RETURNING outbox)
    SELECT fanline.set_aside(outbox, %s) FROM unsendable
"""


class _Row(msgspec.Struct, array_like=True, gc=False):
    """In the order of `fanline.claim_outbox`."""

    place: str
    id: int
    event_id: str
    event_type: str
    occurred_at: datetime
    available_at: datetime
    target: str | None
    vip: bool
    bytes: int
    payload: str | None
    headers: dict[str, str] | None
    target_is_known: bool


_decode_rows = msgspec.json.Decoder(list[_Row]).decode


@dataclass(frozen=True)
class Pass:
    claimed: int
    refused: int
    """Rows that no queue took. They stay in the outbox."""
    swept: bool
    """Whether it looked at the whole outbox."""
    full: bool
    """Whether a limit may have left due rows behind."""


class Marks:
    """Where each lane's claim starts: a shortcut past dead rows that an old snapshot keeps alive.

    A transaction can commit a row behind a mark, so a sweep from the start is made as often as
    its cost allows. With few dead rows that is nearly every pass.
    """

    def __init__(self) -> None:
        self.at = {True: _START, False: _START}
        self._next_sweep = 0.0

    @property
    def seconds_to_sweep(self) -> float:
        return max(self._next_sweep - time.monotonic(), 0)

    def rewind_if_due(self) -> bool:
        due = not self.seconds_to_sweep
        if due:
            self.at = dict.fromkeys(self.at, _START)
        return due

    def swept(self, seconds: float) -> None:
        self._next_sweep = time.monotonic() + rest_after_sweep(seconds)


def rest_after_sweep(seconds: float) -> float:
    return min(seconds / _SWEEP_SHARE, _LONGEST_SWEEP_GAP)


async def publish_batch(
    settings: Settings,
    db: database.Connection,
    publisher: Publisher,
    marks: Marks,
    limit: int = LANE_ROWS,
) -> Pass:
    """After an error the caller closes `db`, which gives the claimed rows back."""
    async with database.deadline(settings, _STATEMENT_SECONDS):
        sweeping, began = marks.rewind_if_due(), time.monotonic()
        claimed = await _claim(db, marks, limit)
        if sweeping:
            marks.swept(time.monotonic() - began)
        rows = []
        for row in claimed:
            if error := _why_unsendable(row):
                await db.execute(_SET_ASIDE, [row.place, error])
                log.error("An outbox row became a dead letter", event_id=row.event_id, error=error)
            else:
                rows.append(row)
    # The accounting relies on it: a lane gets a pass's rows in the order that they have in the log.
    rows.sort(key=lambda row: (not row.vip, row.id))
    layout = Layout(settings.prefix)
    messages = [_message(layout, row) for row in rows]
    spans = telemetry.start_spans(rows, messages)
    taken = await publisher.publish(messages)
    telemetry.end_spans(spans, taken)
    sent = [row.place for row, confirmed in zip(rows, taken, strict=True) if confirmed]
    async with database.deadline(settings, _STATEMENT_SECONDS):
        if sent:
            await run_script(db, _MOVE_TO_LOG, {"places": array_literal(sent)})
        else:
            await db.commit()
    telemetry.count_pass(len(claimed), len(sent), time.monotonic() - began)
    if len(sent) == len(rows):
        marks.at.update((row.vip, row.available_at) for row in claimed)
    full = len(claimed) >= limit or sum(row.bytes for row in claimed) >= _LANE_BYTES
    return Pass(len(claimed), len(rows) - len(sent), sweeping, full)


async def has_due_rows(settings: Settings, db: database.Connection) -> bool:
    async with database.deadline(settings, _STATEMENT_SECONDS):
        return await run_script(db, _HAS_DUE_ROWS, {}) == [[b"t"]]


async def _claim(db: database.Connection, marks: Marks, limit: int) -> list[_Row]:
    where = {"vip_mark": marks.at[True], "mark": marks.at[False]}
    _, [document] = await run_script(db, _CLAIM, where | {"rows": limit, "bytes": _LANE_BYTES})
    return _decode_rows(document)


def _why_unsendable(row: _Row) -> str:
    if not row.target_is_known:
        return (
            f"Its target {row.target!r:.80} is no consumer. Add that consumer to FANLINE_APP, run "
            "`fanline topology declare`, and replay it."
        )
    if row.bytes > MAX_PAYLOAD_BYTES:
        return (
            f"Its payload is {row.bytes:,} bytes, above the limit of {MAX_PAYLOAD_BYTES:,}. "
            "Edit it or discard it."
        )
    if row.payload is not None and (flaw := flaw_of(row.payload)):
        return f"No consumer could decode its payload: {flaw}. Edit it or discard it."
    return ""


def _message(layout: Layout, row: _Row) -> Message:
    envelope = Envelope(row.event_id, row.event_type, row.occurred_at)
    if row.payload is None:
        envelope.data_ref = PayloadReference(row.id, row.bytes)
    else:
        envelope.data = msgspec.Raw(row.payload)
    headers = row.headers and {
        name: value
        for name, value in row.headers.items()
        # RabbitMQ routes by CC and BCC, and AMQP gives a name 255 bytes.
        if name not in ("CC", "BCC") and len(name.encode()) <= 255
    }
    exchange = layout.events if row.target is None else layout.lanes(row.target)
    return Message(exchange, VIP_KEY if row.vip else "", encode_envelope(envelope), headers)
