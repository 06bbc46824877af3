"""What became of one event, or of a key's events, from the outbox to each consumer."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from psycopg.rows import namedtuple_row

from fanline.causes import AMONG_HEADER, CAUSE_HEADER
from fanline.dead_letters import Selection, details, snapshot
from fanline.errors import FanlineError, UsageError
from fanline.event import FROM, MAX_KEY_BYTES, is_name
from fanline.maintenance.accounting import timeline
from fanline.maintenance.accounting.timeline import Standing, Step
from fanline.maintenance.events.scanning import near_id
from fanline.maintenance.events.search import plain_key
from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.maintenance.monitoring.holds import HeldKey, held_keys
from fanline.maintenance.monitoring.services import read_services, whereabouts
from fanline.masking import Masks
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.retry_state import RETRY_STATE_HEADER
from fanline.sources import is_or_is_from, plain_names
from fanline.store import consumers
from fanline.text import one_line

__all__ = ["KeyTrace", "Standing", "Step", "Trace", "UnknownEvent", "trace", "trace_key"]

MAX_ROWS = 200
"""The most rows that are shown of the outbox, of the log, of the failures and of the follow-ups."""
MAX_KEY_EVENTS = 1000
_MAX_ID_BYTES = 500
_SMALL_OUTBOX_BYTES = 16 * 1024 * 1024

_CAUSE = f"""headers ->> '{CAUSE_HEADER}' AS cause, headers ->> '{AMONG_HEADER}' AS among"""
# A row that is not published yet also reaches those who subscribed after it was written.
_COPY = f"""
    event_id, occurred_at, event_type, target, vip, key, {_CAUSE},
    headers ? '{RETRY_STATE_HEADER}' AS is_retry, what, at, timer, ARRAY(
        SELECT consumer FROM fanline.subscriptions WHERE event_type = copies.event_type
        AND coalesce(target = consumer, what <> 'published' OR at >= since)) AS owed_to
"""
_LOGGED = f"""
    SELECT {_COPY} FROM (
        SELECT occurred_at, event_id, event_type, target, vip, key, headers, 'published' AS what,
               published_at AS at, NULL AS timer, count(*) OVER () AS total,
               row_number() OVER (ORDER BY published_at, id) AS n
        FROM fanline.event_log WHERE event_id = %(id)s
    ) copies WHERE n = 1 OR n > total - {MAX_ROWS - 1} ORDER BY n
"""
_UNSENT = f"""
    SELECT {_COPY} FROM (
        SELECT *, CASE WHEN available_at > now() THEN 'deferred' ELSE 'in outbox' END AS what,
               available_at AS at
        FROM {{rows}} WHERE {{narrow}} AND {is_or_is_from("event_id", "%(id)s")} OFFSET 0
    ) copies ORDER BY at LIMIT {MAX_ROWS}
"""
_SHORTCUTS = f"""
    SELECT pg_relation_size('fanline.outbox') < {_SMALL_OUTBOX_BYTES},
           EXISTS (SELECT FROM fanline.subscribers)
"""
_STORED_IDS = f"""
    SELECT event_id FROM fanline.event_log WHERE {is_or_is_from("event_id", "%(id)s")}
    UNION SELECT event_id FROM fanline.dead_letters WHERE {is_or_is_from("event_id", "%(id)s")}
    ORDER BY 1 LIMIT {MAX_ROWS}
"""
_ITS_ROWS = "consumer = ANY(%(consumers)s) AND event_id = %(id)s"
_ATTEMPTS = f"""
    SELECT * FROM fanline.attempts WHERE {_ITS_ROWS} ORDER BY last_at DESC LIMIT {MAX_ROWS}
"""
_STATES = f"""
    SELECT consumer, NULL AS event_type, 'next try' AS what, due_at AS at, NULL AS why
    FROM fanline.expected WHERE {_ITS_ROWS} AND due_at > now()
    UNION ALL
    SELECT consumer, event_type, 'held', held_at, (
        SELECT CASE WHEN for_key THEN 'key' ELSE reason END FROM fanline.gates WHERE id = gate)
    FROM fanline.held WHERE {_ITS_ROWS} AND taken_by IS NULL
    UNION ALL
    SELECT consumer, event_type, 'withdrawn', withdrawn_at, NULL
    FROM fanline.withdrawn WHERE {_ITS_ROWS}
    UNION ALL
    SELECT consumer, event_type, CASE WHEN discarded THEN 'discarded' ELSE 'done' END, done_at, NULL
    FROM fanline.inbox WHERE {_ITS_ROWS}
    UNION ALL
    SELECT consumer, NULL, action, recalled_at, actor
    FROM fanline.recalls WHERE {_ITS_ROWS} AND action = 'retry now'
    UNION ALL
    SELECT NULL, NULL, 'erased', erased_at, actor FROM fanline.erased WHERE event_id = %(id)s
"""
# A held row goes when its event runs. But it cannot have run while a failed one held its key.
_WAITED = f"""
    SELECT DISTINCT ON (consumer) consumer, NULL AS event_type, 'waited' AS what,
           greatest(own.published_at, failed_at) AS at, earlier.event_id AS why
    FROM (SELECT key, seq, event_type, published_at FROM fanline.event_log WHERE event_id = %(id)s
          ORDER BY published_at LIMIT 1) own
    JOIN fanline.subscriptions USING (event_type)
    JOIN fanline.consumers ON name = consumer AND ordered, LATERAL (
        SELECT event_id FROM fanline.event_log WHERE key = own.key AND seq < own.seq
        ORDER BY seq DESC LIMIT {MAX_ROWS}
    ) earlier, LATERAL (
        SELECT min(first_at) AS failed_at FROM fanline.attempts
        WHERE consumer = name AND event_id = earlier.event_id) failure
    WHERE failed_at IS NOT NULL AND earlier.event_id <> %(id)s AND own.published_at >= since
      AND own.published_at < (
        SELECT done_at FROM fanline.inbox WHERE consumer = name AND event_id = earlier.event_id)
    ORDER BY consumer, failed_at
"""
# Another service names an event of ours with our name after it.
_ITS_CAUSE = f"""(headers ->> '{CAUSE_HEADER}') COLLATE "C" """
_CAUSED = f"""
    SELECT DISTINCT ON (occurred_at, event_id) * FROM (
        SELECT event_id, event_type, occurred_at, {_CAUSE} FROM fanline.event_log
        WHERE headers ? '{CAUSE_HEADER}' AND {is_or_is_from(_ITS_CAUSE, "%(plain)s")}
        LIMIT {10 * MAX_ROWS}
    ) caused ORDER BY occurred_at, event_id
"""
_NAMED = """
    SELECT event_id, event_type, occurred_at FROM fanline.event_log WHERE event_id = ANY(%(ids)s)
    ORDER BY array_position(%(ids)s, event_id::text) LIMIT 1
"""
# A delayed event has no number until it falls due, and so comes last.
_OF_KEY = f"""
    SELECT event_id, stored AS key FROM (
        SELECT %(key)s UNION SELECT %(key)s || '{FROM}' || label FROM fanline.sources
    ) keys (stored), LATERAL (
        (SELECT event_id, seq, NULL::timestamptz AS due FROM fanline.event_log WHERE key = stored
         ORDER BY seq DESC LIMIT %(rows)s)
        UNION ALL
        (SELECT event_id, seq, available_at FROM fanline.outbox WHERE key = stored
         ORDER BY seq DESC, available_at DESC LIMIT %(rows)s)
        UNION ALL
        (SELECT event_id, seq, NULL FROM fanline.dead_letters
         WHERE key = stored AND state = 'open' ORDER BY seq DESC LIMIT %(rows)s)
    ) copies GROUP BY event_id, stored ORDER BY min(seq) DESC, min(due) DESC LIMIT %(limit)s + 1
"""


class UnknownEvent(FanlineError):
    """No table knows the id."""


@dataclass(frozen=True)
class Related:
    event_id: str
    event_type: str | None
    """This and the time are None for an event that this installation does not have."""
    occurred_at: datetime | None
    source: str | None
    stored_id: str
    among: int
    """1 if the link is certain. Otherwise the cause was the first of so many events in one call
    of a handler, and any of those may be the real one."""


@dataclass(frozen=True)
class Trace:
    event_id: str
    event_type: str | None
    """The first one. If events of several types share the id, each detail begins with its type."""
    consumers: list[Standing]
    steps: list[Step]
    key: str | None
    held_keys: list[HeldKey]
    """Where its key is held, by this event or by another."""
    source: str | None
    """The service or exchange that it came from. None for this installation's own."""
    stored_id: str
    namesakes: list[str]
    """The stored ids of other sources' events with the same plain id."""
    erased_at: datetime | None
    caused_by: Related | None
    caused: list[Related]
    """Those that have been published, the oldest first."""
    caused_more: bool


@dataclass(frozen=True)
class KeyTrace:
    key: str
    events: list[Trace]
    """The latest ones, in the key's order."""
    has_earlier: bool
    held_keys: list[HeldKey]


async def trace(db: Connection, event_id: str) -> Trace:
    """Takes a plain id or a stored one. Of several sources' events it prefers our own."""
    if not is_name(event_id, _MAX_ID_BYTES):
        raise UsageError("An event's id is 1 to 128 bytes of UTF-8 text.")
    async with snapshot(db):
        reader = await _Reader.of(db)
        ids = [row.event_id for row in await reader.rows(_STORED_IDS, id=event_id)]
        unsent = None if ids else await reader.unsent(event_id, None)
        ids = ids or sorted({row.event_id for row in unsent or ()}) or [event_id]
        if found := await reader.trace(ids[0], None, unsent):
            return replace(_plain(found), namesakes=ids[1:], held_keys=await reader.held(found.key))
    raise UnknownEvent(
        f"There is no event {one_line(event_id, 140)!r}. Its transaction did not commit, it "
        "was a timer's that was replaced or cancelled, "
        f"{await _at_a_source(db)}it has expired, or the id is mistyped."
    )


async def trace_key(db: Connection, key: str, limit: int = 50) -> KeyTrace:
    if not is_name(key, MAX_KEY_BYTES + _MAX_ID_BYTES):
        raise UsageError(f"A key is 1 to {MAX_KEY_BYTES} bytes of UTF-8 text.")
    async with snapshot(db):
        reader = await _Reader.of(db)
        # An event has a row for each time that it was sent.
        newest = await reader.rows(_OF_KEY, key=key, limit=limit, rows=20 * limit + MAX_ROWS)
        traces = [await reader.trace(*row) for row in reversed(newest[:limit])]
        if events := [each for each in traces if each]:
            stored = sorted({row.key for row in newest})
            held = [found for each in stored for found in await reader.held(each)]
            return KeyTrace(key, [_plain(each) for each in events], len(newest) > limit, held)
    raise UnknownEvent(
        f"No event has the key {one_line(key, 300)!r}. Its events have expired or were erased, "
        f"{await _at_a_source(db, 'they are')}or it is mistyped. To search their data, use "
        "`fanline events list --where FIELD=VALUE`."
    )


async def _at_a_source(db: Connection, subject: str = "it is") -> str:
    """One more reason why an event is unknown, if this installation reads others."""
    names = ", ".join(each.name for each in (await read_services(db)).sources)
    return f"{subject} still at the source ({one_line(names)}), " if names else ""


def _plain(found: Trace) -> Trace:
    return replace(found, key=plain_key(found.key, found.source))


@dataclass
class _Reader:
    db: Connection
    known: dict[str, ConsumerState]
    masks: Masks
    outbox_is_small: bool
    has_subscribers: bool

    @classmethod
    async def of(cls, db: Connection) -> "_Reader":
        known = {each.name: each for each in await list_consumers(db, retired=True)}
        [shortcuts] = await fetch(db, _SHORTCUTS)
        return cls(db, known, await consumers.masks(db), *shortcuts)

    async def rows(self, query: str, **values: object) -> list[Any]:
        cursor = self.db.cursor(row_factory=namedtuple_row)
        await cursor.execute(query, values | {"consumers": [*self.known]}, prepare=False)
        return await cursor.fetchall()

    async def held(self, key: str | None) -> list[HeldKey]:
        ordered = [name for name, each in self.known.items() if each.ordered and key]
        return [found for name in ordered for found in await held_keys(self.db, name, key=key)]

    async def unsent(self, event_id: str, key: str | None) -> list[Any]:
        """With no index on ids, a large outbox is read whole only if nothing else helps."""
        narrow = "true"
        if key and not self.outbox_is_small:
            narrow = "key = %(key)s"
        elif not self.outbox_is_small and (near := near_id(event_id)):
            query = _UNSENT.format(rows=near.rows, narrow=narrow)
            if found := await self.rows(query, id=event_id):
                return found
        query = _UNSENT.format(rows="fanline.outbox", narrow=narrow)
        return await self.rows(query, id=event_id, key=key)

    async def trace(
        self, stored_id: str, key: str | None, unsent: list[Any] | None = None
    ) -> Trace | None:
        copies, attempts, states = [
            await self.rows(query, id=stored_id) for query in (_LOGGED, _ATTEMPTS, _STATES)
        ]
        key = key or next((copy.key for copy in copies if copy.key), None)
        ended = {row.consumer for row in states if row.what in ("done", "discarded")}
        is_over = copies and all(ended >= set(copy.owed_to) for copy in copies)
        if unsent is None and (self.outbox_is_small or not is_over):
            unsent = await self.unsent(stored_id, key)
        copies += [row for row in unsent or () if row.event_id == stored_id]
        its_letters = Selection(event_ids=(stored_id,), state="any")
        letters = [
            each async for each in details(self.db, its_letters) if each.event_id == stored_id
        ]
        if not (copies or attempts or states or letters):
            return None
        if key and any(each.ordered for each in self.known.values()):
            states += await self.rows(_WAITED, id=stored_id)
        abroad = await whereabouts(self.db, [stored_id]) if self.has_subscribers else []
        rows = timeline.Rows(copies, attempts, states, letters, abroad)
        event_id, event_type, source = plain_names(stored_id, next(iter(rows.types), None))
        steps = [replace(s, detail=self.masks.in_text(s.detail)) for s in timeline.steps(rows)]
        caused = await self._caused(stored_id, event_id or stored_id)
        return Trace(
            event_id=event_id or stored_id,
            event_type=event_type,
            consumers=timeline.standings(rows, self.known),
            steps=sorted(steps, key=lambda step: step.at),
            key=key or next((copy.key for copy in copies if copy.key), None),
            held_keys=[],
            source=source,
            stored_id=stored_id,
            namesakes=[],
            erased_at=rows.erased_at,
            caused_by=await self._cause(next((copy for copy in copies if copy.cause), None)),
            caused=caused[:MAX_ROWS],
            caused_more=len(caused) > MAX_ROWS,
        )

    async def _caused(self, stored_id: str, plain_id: str) -> list[Related]:
        rows = await self.rows(_CAUSED, plain=plain_id)
        return [_related(row, row.among) for row in rows if stored_id in _names_of_cause(row)]

    async def _cause(self, copy: Any) -> Related | None:
        if copy is None:
            return None
        names = _names_of_cause(copy)
        for row in await self.rows(_NAMED, ids=names):
            return _related(row, copy.among)
        plain_id, _, source = names[0].partition(FROM)
        return Related(plain_id, None, None, source or None, names[0], _count(copy.among))


def _names_of_cause(copy: Any) -> list[str]:
    """The stored ids that the cause may have here. The header has the one that it has at home."""
    if not (source := plain_names(copy.event_id, copy.event_type).source):
        return [copy.cause]
    plain_id, has_source, _ = copy.cause.rpartition(FROM)
    return [copy.cause, plain_id] if has_source else [f"{copy.cause}{FROM}{source}"]


def _related(row: Any, among: str | None) -> Related:
    event_id, event_type, source = plain_names(row.event_id, row.event_type)
    names = event_id or row.event_id, event_type
    return Related(*names, row.occurred_at, source, row.event_id, _count(among))


def _count(header: str | None) -> int:
    return int(header) if header and header.isdecimal() and len(header) < 10 else 1
