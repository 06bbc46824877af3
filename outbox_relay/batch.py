"""One pass of the relay: claim due rows, publish them, and move the confirmed ones to the log."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import psycopg
import structlog

from fanline.amqp.publisher import Answer, Message, Publisher
from fanline.errors import FanlineError, ServerAway
from fanline.event import (
    MAX_PAYLOAD_BYTES,
    Envelope,
    PayloadReference,
    encode_envelope,
    flaw_of,
)
from fanline.outbox_relay import telemetry
from fanline.outbox_relay.refusals import Placement, Route, work_around
from fanline.postgres import database
from fanline.postgres.arrays import array_literal
from fanline.postgres.scripts import run_script
from fanline.settings import Settings
from fanline.store import consumers as registry
from fanline.text import one_line
from fanline.topology.layout import VIP_KEY, Layout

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
    SELECT fanline.claim_outbox(%(vip_mark)s, %(mark)s, %(rows)s, %(bytes)s,
                                %(vip_skipped)s, %(skipped)s)
"""
_HAS_DUE_ROWS = "SELECT fanline.has_due_rows()"
_MOVE_TO_LOG = "SELECT fanline.move_to_log(%(places)s); COMMIT"
_TRY_MOVE = """
    SAVEPOINT unmoved; SET CONSTRAINTS ALL IMMEDIATE; SELECT fanline.move_to_log(%(places)s);
    ROLLBACK TO unmoved
"""
# The planner may take the outbox for empty, and would then scan it for each copy.
_KEEP_COPIES = """
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
    INSERT INTO fanline.outbox
        (event_id, event_type, payload, occurred_at, target, vip, available_at, headers)
    SELECT event_id, event_type, payload, occurred_at, consumer, vip, available_at, headers
    FROM unnest(%(places)s::tid[], %(consumers)s::text[]) AS copy (place, consumer),
         LATERAL (SELECT * FROM fanline.outbox WHERE ctid = place OFFSET 0) original
"""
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
    target_subscribes: bool


_decode_rows = msgspec.json.Decoder(list[_Row]).decode


class Unlogged(ServerAway):
    """Events were published but stay in the outbox, so each try sends them again."""


@dataclass(frozen=True)
class Pass:
    claimed: int
    refused: int
    """Rows that no queue took. They stay in the outbox."""
    swept: bool
    """Whether it looked at the whole outbox."""
    full: bool
    """Whether a limit may have left due rows behind."""
    met_full_queue: bool


class Marks:
    """Where each lane's claim starts: a shortcut past dead rows that an old snapshot keeps alive.

    A transaction can commit a row behind a mark, so a sweep from the start is made as often as
    its cost allows. With few dead rows that is nearly every pass.

    Rows that the broker refuses are passed over in the same way. They stay due and keep their
    place, and a sweep tries them again.
    """

    def __init__(self) -> None:
        self.at = {True: _START, False: _START}
        self._next_sweep = 0.0
        self._skipped_until: dict[Route, float] = {}

    @property
    def seconds_to_sweep(self) -> float:
        return max(self._next_sweep - time.monotonic(), 0)

    def rewind_if_due(self) -> bool:
        due = not self.seconds_to_sweep
        if due:
            self.at = dict.fromkeys(self.at, _START)
            now = time.monotonic()
            self._skipped_until = {r: end for r, end in self._skipped_until.items() if end > now}
        return due

    def skip(self, seconds: Mapping[Route, float]) -> None:
        for route, pause in seconds.items():
            self._skipped_until[route] = time.monotonic() + pause

    def skipped(self, *, vip: bool) -> list[str]:
        return [route.target or "" for route in self._skipped_until if route.vip == vip]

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
    *,
    move_first: bool = False,
) -> Pass:
    """After an error the caller closes `db`, which gives the claimed rows back.

    With `move_first` it tries the move, and publishes nothing unless that works.
    """
    async with database.deadline(settings, _STATEMENT_SECONDS):
        sweeping, began = marks.rewind_if_due(), time.monotonic()
        claimed = await _claim(db, marks, limit)
        if sweeping:
            marks.swept(time.monotonic() - began)
    rows = await _sendable(settings, db, claimed)
    # The accounting relies on it: a lane gets a pass's rows in the order that they have in the log.
    rows.sort(key=lambda row: (not row.vip, row.id))
    if move_first and rows:
        async with _writing(settings):
            await run_script(db, _TRY_MOVE, {"places": array_literal([r.place for r in rows])})
    layout = Layout(settings.prefix)
    messages = [_message(layout, row) for row in rows]
    spans = telemetry.start_spans(rows, messages)
    answers = await publisher.offer(messages)
    if all_taken := answers.count(Answer.TAKEN) == len(rows):
        placement = Placement([True] * len(rows))
    else:
        placement = await work_around(settings, db, publisher, rows, messages, answers)
    telemetry.end_spans(spans, placement.sent)
    sent = [row.place for row, confirmed in zip(rows, placement.sent, strict=True) if confirmed]
    async with _writing(settings, published=bool(sent)):
        if not rows:
            await db.commit()
        else:
            if placement.copies:
                places = array_literal([rows[position].place for position, _ in placement.copies])
                consumers = array_literal([name for _, name in placement.copies])
                await run_script(db, _KEEP_COPIES, {"places": places, "consumers": consumers})
            await run_script(db, _MOVE_TO_LOG, {"places": array_literal(sent)})
    telemetry.count_pass(len(claimed), len(sent), time.monotonic() - began)
    marks.at.update((row.vip, row.available_at) for row in claimed)
    marks.skip(placement.blocked)
    full = len(claimed) >= limit or sum(row.bytes for row in claimed) >= _LANE_BYTES
    met_full_queue = not all_taken and Answer.REFUSED in answers
    return Pass(len(claimed), len(rows) - len(sent), sweeping, full, met_full_queue)


async def has_due_rows(settings: Settings, db: database.Connection) -> bool:
    async with database.deadline(settings, _STATEMENT_SECONDS):
        return await run_script(db, _HAS_DUE_ROWS, {}) == [[b"t"]]


async def _claim(db: database.Connection, marks: Marks, limit: int) -> list[_Row]:
    where = {
        "vip_mark": marks.at[True],
        "mark": marks.at[False],
        "vip_skipped": array_literal(marks.skipped(vip=True)),
        "skipped": array_literal(marks.skipped(vip=False)),
    }
    _, [document] = await run_script(db, _CLAIM, where | {"rows": limit, "bytes": _LANE_BYTES})
    return _decode_rows(document)


@asynccontextmanager
async def _writing(settings: Settings, *, published: bool = False) -> AsyncIterator[None]:
    """Whatever keeps PostgreSQL from storing a pass is waited out, like an outage."""
    try:
        async with database.deadline(settings, _STATEMENT_SECONDS):
            yield
    except (FanlineError, psycopg.Error) as error:
        cause = error.__cause__ if isinstance(error, FanlineError) else error
        if isinstance(cause, psycopg.Error):
            why = one_line(cause.diag.message_primary or cause).rstrip(".")
        else:
            why = f"no answer in {_STATEMENT_SECONDS} s, perhaps because of a lock"
        raise (Unlogged if published else ServerAway)(
            f"The relay cannot move events out of the outbox: {why}. They wait there until that "
            "is mended in PostgreSQL."
        ) from error


async def _sendable(settings: Settings, db: database.Connection, claimed: list[_Row]) -> list[_Row]:
    """Makes dead letters of the others."""
    rows = [row for row in claimed if row.target_subscribes and not _flaw_in(row)]
    if len(rows) < len(claimed):
        async with _writing(settings):
            consumers = {consumer.name for consumer in await registry.active(db)}
            for row in claimed:
                if error := _flaw_in_target(row, consumers) or _flaw_in(row):
                    await db.execute(_SET_ASIDE, [row.place, error])
                    log.error(
                        "An outbox row became a dead letter", event_id=row.event_id, error=error
                    )
    return rows


def _flaw_in_target(row: _Row, consumers: set[str]) -> str:
    if row.target_subscribes:
        return ""
    if row.target not in consumers:
        return (
            f"Its target {row.target!r:.80} is no consumer. Add that consumer to FANLINE_APP, run "
            "`fanline topology declare`, and replay it."
        )
    return (
        f"Its target {row.target} does not subscribe to {row.event_type!r}. Give that consumer a "
        "handler for the type, run `fanline topology declare`, and replay it."
    )


def _flaw_in(row: _Row) -> str:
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
