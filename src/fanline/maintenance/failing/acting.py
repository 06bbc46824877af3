"""Retries failing events now, or gives up on them.

A retry in the broker cannot be reached. So the event is taken from the log, and the broker's copy
is recalled: the worker drops it when it comes back.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import pika
from msgspec.structs import replace

from fanline.dead_letters.arrivals import Arrival, arrival_of
from fanline.event import FROM, MAX_INLINE_BYTES, Envelope, PayloadReference, encode_envelope
from fanline.maintenance.failing.listing import Choice, Chosen, chosen, settled_at
from fanline.maintenance.monitoring.consumers import find_consumer, list_consumers
from fanline.outbox_relay.accounting.losses import RESENDING_LOCK
from fanline.postgres.database import Connection
from fanline.postgres.queries import clock, fetch
from fanline.retry_state import (
    RETRY_STATE_HEADER,
    RetryState,
    as_header,
    read_retry_state,
    replay_of,
)
from fanline.store import attempts, dead_letters, expected, held, outbox, recalls
from fanline.text import one_line
from fanline.topology.layout import Layout

_AT_ONCE = 200
_EXAMPLES = 10
_OUTBOX_HEADER_BYTES = 8192
# A copy that is due so soon may be past the worker's check before the recall is committed.
_DUE_SECONDS = 1

_COLUMNS = f"""
    copy.ctid::text, copy.id, copy.event_id, event_type, occurred_at, copy.vip, key, seq, bytes,
    coalesce(headers, '{{}}'),
    CASE WHEN %(bodies)s AND bytes <= {MAX_INLINE_BYTES} THEN payload::text END
"""
_DEFERRED = f"""
    SELECT headers ->> '{RETRY_STATE_HEADER}', {_COLUMNS} FROM fanline.outbox copy
    WHERE vip IN (true, false) AND available_at = ANY(%(dues)s) AND target = %(name)s
      AND event_id = ANY(%(ids)s) AND headers ? '{RETRY_STATE_HEADER}' FOR UPDATE
"""
# The latest row counts, since a replay may have mended the payload.
_QUEUED = f"""
    SELECT journey, {_COLUMNS} FROM unnest(%(ids)s::text[]) AS given (id), LATERAL (
        SELECT * FROM fanline.expected WHERE consumer = %(name)s AND event_id = given.id FOR UPDATE
    ) due, LATERAL (
        SELECT * FROM (
            SELECT ctid, * FROM fanline.event_log WHERE event_id = due.event_id OFFSET 0) log
        WHERE coalesce(target = %(name)s, true) AND event_type IN (
            SELECT event_type FROM fanline.subscriptions WHERE consumer = %(name)s)
        ORDER BY published_at DESC, id DESC LIMIT 1) copy
"""
_LOGGED = "SELECT DISTINCT event_id FROM fanline.event_log WHERE event_id = ANY(%s)"
_SEND = outbox.requeue(
    """SELECT event_id, event_type, payload, occurred_at, %(name)s AS target, vip, key, seq,
              given.headers
       FROM unnest(%(places)s::tid[], %(ids)s::text[], %(headers)s::text[]::jsonb[])
            AS given (place, id, headers), LATERAL (
           SELECT event_id, event_type, payload, occurred_at, vip, key, seq FROM fanline.{table}
           WHERE ctid = place AND (event_id = given.id) IS TRUE OFFSET 0) copy"""
)
_DELETE_DEFERRED = "SELECT fanline.delete_claimed(%s::tid[])"
_EXPECT_NOW = f"""
    WITH due AS (
        SELECT id, vip, now(), journey FROM unnest(%(ids)s::text[], %(vips)s::boolean[],
                                                   %(journeys)s::text[]) AS given (id, vip, journey)
    ) {expected.SET_DUE}
"""
_PAUSED = """
    SELECT id, handler, value, events FROM fanline.gates
    WHERE consumer = %s AND NOT for_key AND events > 0 AND paused_until > now()
"""

_MOVED_ON = "It has moved on meanwhile."
_NOT_LOGGED = "It was published straight to the broker, so fanline has no copy until it is back."
_DUE = "It is due already. If it does not run, see `fanline status` for its consumer."
_STAYS_HELD = {
    "key": "It waits for an earlier event of its key. Retry, replay or discard that one.",
    "limit": "It waits for a limit or for a worker. See `fanline limits list`.",
}

Progress = Callable[[int, int], object]


@dataclass
class LeftAlone:
    why: str
    count: int = 0
    event_ids: list[str] = field(default_factory=list)
    """The first few."""


@dataclass
class Outcome:
    as_of: datetime
    dry_run: bool
    matched: int = 0
    changed: int = 0
    """Retried, or made dead letters. In a dry run, how many would be."""
    by_consumer: dict[str, int] = field(default_factory=dict)
    """Of those changed."""
    example_ids: list[str] = field(default_factory=list)
    released: int = 0
    """At most how many other held events go on too, since a retry ends their `Retry-After`."""
    skipped: int = 0
    skips: list[LeftAlone] = field(default_factory=list)
    unmatched_ids: list[str] = field(default_factory=list)
    """The given ids that no chosen event has."""
    paused: list[str] = field(default_factory=list)
    """The consumers whose retried events do not run until they are resumed."""

    def note(self, event: Chosen, why_not: str | None) -> None:
        if why_not is None:
            self.changed += 1
            self.by_consumer[event.consumer] = self.by_consumer.get(event.consumer, 0) + 1
            examples = self.example_ids
        else:
            if not (skip := next((each for each in self.skips if each.why == why_not), None)):
                self.skips.append(skip := LeftAlone(why_not))
            self.skipped, skip.count, examples = self.skipped + 1, skip.count + 1, skip.event_ids
        if len(examples) < _EXAMPLES:
            examples.append(event.event_id)


class _Copy(NamedTuple):
    """A retrying event's row in the outbox or in the log."""

    table: str
    state: RetryState
    place: str
    id: int
    event_id: str
    event_type: str
    occurred_at: datetime
    vip: bool
    key: str | None
    seq: int | None
    bytes: int
    headers: dict[str, Any]
    payload: str | None


@dataclass
class _Batch:
    """Some of one consumer's events, in one transaction."""

    db: Connection
    consumer: str
    events: list[Chosen]
    actor: str
    dry_run: bool
    now: datetime
    why_not: dict[str, str | None]
    """By id. None once the event is dealt with."""
    lines: dict[int, int]
    """How many events each gate has whose pause may end. An action's batches share it."""

    async def copies(self, *, bodies: bool) -> list[_Copy]:
        retries = [each for each in self.events if each.due_at]
        where = {"name": self.consumer, "bodies": bodies and not self.dry_run}
        where |= {"ids": [e.event_id for e in retries], "dues": [e.due_at for e in retries]}
        logged = {id_ for (id_,) in await fetch(self.db, _LOGGED, [where["ids"]], prepare=False)}
        self.why_not |= {e.event_id: _NOT_LOGGED for e in retries if e.event_id not in logged}
        found = [
            _Copy(table, read_retry_state({RETRY_STATE_HEADER: journey or ""}), *row)
            for table, query in (("event_log", _QUEUED), ("outbox", _DEFERRED))
            for journey, *row in await fetch(self.db, query, where, prepare=False)
        ]
        return list({copy.event_id: copy for copy in found if copy.state.due}.values())

    async def recall(self, action: recalls.Action, copies: list[_Copy]) -> None:
        dues = {copy.event_id: copy.state.due or 0 for copy in copies}
        await recalls.add(self.db, self.consumer, action, self.actor, dues)
        await self.db.execute(_DELETE_DEFERRED, [[c.place for c in copies if c.table == "outbox"]])


async def retry_now(
    db: Connection, choice: Choice, *, actor: str, dry_run: bool, report: Progress
) -> Outcome:
    """Each goes on with the attempt that it was waiting for."""
    outcome = await _act(db, choice, _retry, actor, dry_run, report)
    concerned = {choice.consumer, *outcome.by_consumer}
    known = await list_consumers(db)
    outcome.paused = [each.name for each in known if each.paused_at and each.name in concerned]
    return outcome


async def give_up(
    db: Connection, choice: Choice, *, actor: str, dry_run: bool, report: Progress
) -> Outcome:
    """Each becomes a dead letter, and holds its key until it is replayed or discarded."""
    return await _act(db, choice, _give_up, actor, dry_run, report)


async def _act(
    db: Connection,
    choice: Choice,
    action: Callable[[_Batch], Awaitable[None]],
    actor: str,
    dry_run: bool,
    report: Progress,
) -> Outcome:
    as_of, actor = choice.as_of or await settled_at(db), one_line(actor, 200)
    events = await chosen(db, choice, as_of)
    outcome = Outcome(as_of, dry_run, len(events))
    found = {name for each in events for name in (each.event_id, each.event_id.rpartition(FROM)[0])}
    outcome.unmatched_ids = [each for each in dict.fromkeys(choice.event_ids) if each not in found]
    lines = dict[int, int]()
    for name, group in groupby(events, lambda event: event.consumer):
        its = list(group)
        for start in range(0, len(its), _AT_ONCE):
            part = its[start : start + _AT_ONCE]
            why_not: dict[str, str | None] = {event.event_id: _MOVED_ON for event in part}
            async with dead_letters.locked(db):
                await db.execute(f"SELECT pg_advisory_xact_lock({RESENDING_LOCK})", {"name": name})
                now = await clock(db)
                await action(_Batch(db, name, part, actor, dry_run, now, why_not, lines))
            for event in part:
                outcome.note(event, why_not[event.event_id])
            report(outcome.changed + outcome.skipped, outcome.matched)
    in_those_lines = sum(event.held_by == "retry_after" for event in events)
    outcome.released = max(sum(lines.values()) - in_those_lines, 0)
    return outcome


async def _retry(batch: _Batch) -> None:
    db, name, now = batch.db, batch.consumer, batch.now.timestamp()
    batch.why_not |= {e.event_id: _STAYS_HELD.get(e.held_by) for e in batch.events if e.held_by}
    sent: list[tuple[_Copy, dict[str, Any]]] = []
    for copy in await batch.copies(bodies=False):
        if (copy.state.due or 0) < now + _DUE_SECONDS:
            batch.why_not[copy.event_id] = _DUE
        elif headers := _headers_to_send_early(copy, now):
            batch.why_not[copy.event_id] = None
            sent.append((copy, headers))
        else:
            batch.why_not[copy.event_id] = "Its headers leave no room for its retry state."
    gates = {(e.handler, e.per) for e in batch.events if e.held_by == "retry_after"}
    await _note_lines(batch, gates, {copy.event_type for copy, _ in sent})
    if batch.dry_run:
        return
    for gate in sorted(gates):
        await held.end_pause(db, name, *gate)
    for table in {copy.table for copy, _ in sent}:
        rows = [(c.place, c.event_id, json.dumps(h)) for c, h in sent if c.table == table]
        await db.execute(_SEND.format(table=table), _columns(name, "places ids headers", rows))
    if due := [(copy.event_id, copy.vip, headers[RETRY_STATE_HEADER]) for copy, headers in sent]:
        await db.execute(_EXPECT_NOW, _columns(name, "ids vips journeys", due))
        await batch.recall("retry now", [copy for copy, _ in sent])


async def _note_lines(batch: _Batch, gates: set[tuple[str, str]], types: set[str]) -> None:
    """An event that is sent early ends its gate's pause too. Only a worker knows which that is."""
    if not (paused := await fetch(batch.db, _PAUSED, [batch.consumer], prepare=False)):
        return
    limits = (await find_consumer(batch.db, batch.consumer)).limits
    handlers = {each.event_types[0] for each in limits if types.intersection(each.event_types)}
    for gate, handler, value, events in paused:
        if handler in handlers or gates & {(handler, value), (handler, "")}:
            batch.lines.setdefault(gate, events)


def _columns(consumer: str, names: str, rows: list[Any]) -> dict[str, object]:
    columns = map(list, zip(*rows, strict=True))
    return {"name": consumer, **dict(zip(names.split(), columns, strict=True))}


def _headers_to_send_early(copy: _Copy, now: float) -> dict[str, Any] | None:
    # The wait that it is spared must not count towards the longest that it may be parked.
    spared_ms = int(((copy.state.due or now) - now) * 1000) if copy.state.parks else 0
    waited_ms = max(copy.state.unavailable_ms - spared_ms, 0)
    state = replace(copy.state, due=now, unavailable_ms=waited_ms)
    for each in (state, replace(state, history=())):
        headers = copy.headers | {RETRY_STATE_HEADER: as_header(each), recalls.EARLY_HEADER: "1"}
        if len(json.dumps(headers, ensure_ascii=False).encode()) <= _OUTBOX_HEADER_BYTES:
            return headers
    return None


async def _give_up(batch: _Batch) -> None:
    db, name, copies = batch.db, batch.consumer, await batch.copies(bodies=True)
    in_line = [event.event_id for event in batch.events if event.held_by]
    if batch.dry_run:
        batch.why_not |= dict.fromkeys([*in_line, *(copy.event_id for copy in copies)])
        return
    messages = [
        (each.event_id, each.vip, each.headers | {RETRY_STATE_HEADER: as_header(each.state)}, body)
        for each, body in zip(copies, map(_body, copies), strict=True)
    ]
    for event_id, vip, as_json, body in await held.remove(db, name, in_line):
        messages.append((event_id, vip, json.loads(as_json), body))
    errors = await attempts.latest_errors(db, name, [event_id for event_id, *_ in messages])
    letters, deaths = list[tuple[object, bytes]](), []
    for event_id, vip, headers, body in messages:
        letter = _letter(batch, vip, headers, body, errors.get(event_id))
        letters.append((letter, body))
        attempt, error = read_retry_state(headers).attempt, f"{attempts.GIVEN_UP_BY}{batch.actor}"
        its, at = (event_id, vip, replay_of(headers)), batch.now.timestamp()
        deaths.append(attempts.Attempt(*its, attempt, "dead", error, at, None, "{}"))
        batch.why_not[event_id] = None
    if letters:
        await dead_letters.add(db, letters)
        await attempts.record(db, name, deaths)
        await batch.recall("give up", copies)
        await db.execute("SET LOCAL synchronous_commit TO DEFAULT")  # `record` turned it off.


def _body(copy: _Copy) -> bytes:
    envelope = Envelope(
        copy.event_id, copy.event_type, copy.occurred_at, key=copy.key, seq=copy.seq
    )
    if copy.payload is None:
        envelope.data_ref = PayloadReference(copy.id, copy.bytes)
    else:
        envelope.data = msgspec.Raw(copy.payload)
    return encode_envelope(envelope)


def _letter(
    batch: _Batch, vip: bool, headers: dict[str, Any], body: bytes, error: str | None
) -> Arrival:
    letter = arrival_of(Layout(""), None, pika.BasicProperties(headers=headers), body)
    letter.consumer, letter.vip, letter.dead_at = batch.consumer, vip, batch.now
    letter.reason, letter.error_type = recalls.GIVEN_UP, "GivenUp"
    letter.error = error or "It was held."
    letter.attempts = max(letter.attempts - 1, 0)  # The one that it waited for has not run.
    return letter
