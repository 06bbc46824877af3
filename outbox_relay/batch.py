"""One pass of the relay: claim due rows, publish them, and move the confirmed ones to the log."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

import msgspec
import psycopg

from fanline.amqp.publisher import Answer, Message, Publisher
from fanline.errors import FanlineError, ServerAway
from fanline.event import MAX_PAYLOAD_BYTES, Envelope, PayloadReference, encode_envelope, flaw_of
from fanline.logs import log
from fanline.outbox_relay import packing, refusals, telemetry
from fanline.outbox_relay.cursors import Cursors
from fanline.postgres.database import Connection, deadline
from fanline.postgres.queries import fetch_value
from fanline.postgres.scripts import run_script
from fanline.settings import Settings
from fanline.store import consumers, event_log
from fanline.text import one_line
from fanline.topology.layout import VIP_KEY, Layout

LANE_ROWS = 1000
STATEMENT_SECONDS = 30
_LANE_BYTES = 4 * 1024 * 1024

_CLAIM = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT fanline.claim_outbox(%(vip_mark)s, %(mark)s, %(rows)s, %(bytes)s,
                                %(vip_skipped)s, %(skipped)s)
"""
_FIRE = "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT fanline.fire_due(%(most)s); COMMIT;"
_FOLLOW_RENAME = "SELECT fanline.follow_rename(%s::tid)"
_SET_ASIDE = """
    SELECT fanline.set_aside(outbox, %s), fanline.delete_claimed(ARRAY[ctid])
    FROM fanline.outbox WHERE ctid = %s::tid
"""


class Row(msgspec.Struct, array_like=True, gc=False):
    """A claimed row, in the order of `fanline.claim_outbox`. `place` is its ctid."""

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
    key: str | None
    seq: int | None
    previous: int | None


class Claim(NamedTuple):
    rows: list[Row]
    routes: packing.Routes | None
    """None while only the fanout is safe."""


_decode_claim = msgspec.json.Decoder(Claim).decode


class Unlogged(ServerAway):
    """Events were published but stay in the outbox, so each try sends them again."""


class Pass(NamedTuple):
    claimed: int
    refused: int
    """Rows that no queue took. They stay in the outbox."""
    swept: bool
    """Whether it began at the start of the outbox."""
    full: bool
    """Whether a limit may have left due rows behind."""
    met_full_queue: bool


async def publish_batch(
    settings: Settings,
    db: Connection,
    publisher: Publisher,
    cursors: Cursors,
    limit: int = LANE_ROWS,
    *,
    move_first: bool = False,
) -> Pass:
    """After an error the caller closes `db`, which gives the claimed rows back.

    With `move_first` it tries the move, and publishes nothing unless that works.
    """
    link = await publisher.ready()
    async with AsyncExitStack() as turn:
        await turn.enter_async_context(cursors.turn)
        if await publisher.ready() is not link:  # The caller has checked the other's topology.
            raise ServerAway("The connection to RabbitMQ was lost.")
        began = time.monotonic()
        sweeping = began >= cursors.next_sweep
        claimed, routes = await _claim(settings, db, cursors, limit, sweeping=sweeping)
        rows = [row for row in claimed if row.target_subscribes and not _flaw_in_payload(row)]
        # The accounting relies on it: a lane gets a pass's rows in the order of the log.
        rows.sort(key=attrgetter("id"))
        rows.sort(key=attrgetter("vip"), reverse=True)
        if len(rows) < len(claimed):
            async with _writing(settings):
                await _set_aside_unsendable(db, claimed)
        if move_first and rows:
            async with _writing(settings):
                await event_log.try_move(db, [row.place for row in rows])
        placement = await _publish(settings, db, publisher, routes, rows)
        cursors.at |= {row.vip: row.available_at for row in claimed}
        cursors.skipped_until |= placement.blocked_until
        # A claim that was cut short has locked further rows, which the next pass must not overtake.
        if not (is_cut := sum(row.bytes for row in claimed) >= _LANE_BYTES):
            await turn.aclose()

        # Move what was confirmed to the log. This is the second round trip, and commits.
        sent = [row.place for row, confirmed in zip(rows, placement.sent, strict=True) if confirmed]
        async with _writing(settings, published=bool(sent)):
            if placement.copies:
                await refusals.keep_copies(db, placement.copies)
            await (event_log.move_and_commit(db, sent, placement.packs) if sent else db.commit())

    telemetry.count_pass(len(claimed), len(sent), time.monotonic() - began)
    full = len(claimed) >= limit or is_cut
    return Pass(len(claimed), len(rows) - len(sent), sweeping, full, placement.met_full_queue)


async def _claim(
    settings: Settings, db: Connection, cursors: Cursors, limit: int, *, sweeping: bool
) -> Claim:
    """The first round trip, which begins the transaction.

    Only a sweep fires timers, since their rows may lie behind the cursors.
    """
    arguments = (cursors.begin_sweep() if sweeping else cursors.marks()) | cursors.skipped()
    arguments |= {"rows": limit, "bytes": _LANE_BYTES, "most": LANE_ROWS}
    async with deadline(settings, STATEMENT_SECONDS):
        *fired, _, [document] = await run_script(db, _FIRE * sweeping + _CLAIM, arguments)
    if sweeping:
        cursors.end_sweep()
    if [b"t"] in fired:
        cursors.next_sweep = 0
    return _decode_claim(document)


async def _publish(
    settings: Settings,
    db: Connection,
    publisher: Publisher,
    routes: packing.Routes | None,
    rows: list[Row],
) -> refusals.Placement:
    """Returns once the broker has answered for each message."""
    layout = Layout(settings.prefix)
    exchanges = {to: layout.lanes(to) if to else layout.events for to in {r.target for r in rows}}
    messages = [_message(exchanges[row.target], row) for row in rows]
    spans = telemetry.start_spans(rows, messages)
    if routes and not routes.suit_fanout(rows):
        placement = await packing.publish(layout, publisher, routes.subscriptions, rows, messages)
    elif (answers := await publisher.offer(messages)).count(Answer.TAKEN) == len(rows):
        placement = refusals.Placement([True] * len(rows))
    else:
        async with deadline(settings, STATEMENT_SECONDS):
            subscribers = await refusals.subscribers_by_type(db)
        placement = await refusals.reroute(layout, publisher, subscribers, rows, messages, answers)
    telemetry.end_spans(spans, placement.sent)
    return placement


def _message(exchange: str, row: Row) -> Message:
    envelope = Envelope(row.event_id, row.event_type, row.occurred_at)
    if row.key is not None:
        envelope.key, envelope.seq, envelope.previous = row.key, row.seq, row.previous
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
    return Message(exchange, VIP_KEY if row.vip else "", encode_envelope(envelope), headers)


@asynccontextmanager
async def _writing(settings: Settings, *, published: bool = False) -> AsyncIterator[None]:
    """Whatever keeps PostgreSQL from storing a pass is waited out, like an outage."""
    try:
        async with deadline(settings, STATEMENT_SECONDS):
            yield
    except (FanlineError, psycopg.Error) as error:
        cause = error.__cause__ if isinstance(error, FanlineError) else error
        if isinstance(cause, psycopg.Error):
            why = one_line(cause.diag.message_primary or cause).rstrip(".")
        else:
            why = f"no answer in {STATEMENT_SECONDS} s, perhaps because of a lock"
        raise (Unlogged if published else ServerAway)(
            f"The relay cannot move events out of the outbox: {why}. They wait there until that "
            "is mended in PostgreSQL."
        ) from error


async def _set_aside_unsendable(db: Connection, claimed: list[Row]) -> None:
    names = {consumer.name for consumer in await consumers.active(db)}
    for row in claimed:
        error = _flaw_in_payload(row) if row.target_subscribes else _flaw_in_target(row, names)
        if error and not await fetch_value(db, _FOLLOW_RENAME, [row.place]):
            await db.execute(_SET_ASIDE, [error, row.place])
            log.error("An outbox row became a dead letter", event_id=row.event_id, error=error)


def _flaw_in_target(row: Row, names: set[str]) -> str:
    if row.target not in names:
        return (
            f"Its target {row.target!r:.80} is no consumer. Add that consumer to FANLINE_APP, run "
            "`fanline topology declare`, and replay it."
        )
    return (
        f"Its target {row.target} does not subscribe to {row.event_type!r}. Give that consumer a "
        "handler for the type, run `fanline topology declare`, and replay it."
    )


def _flaw_in_payload(row: Row) -> str:
    if row.bytes > MAX_PAYLOAD_BYTES:
        return (
            f"Its payload is {row.bytes:,} bytes, above the limit of {MAX_PAYLOAD_BYTES:,}. "
            "Edit it or discard it."
        )
    if row.payload is not None and (flaw := flaw_of(row.payload)):
        return f"No consumer could decode its payload: {flaw}. Edit it or discard it."
    return ""
