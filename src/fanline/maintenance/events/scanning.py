"""Reads one of the tables that keep events, newest first and in bounded steps."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from fanline.event import FROM
from fanline.maintenance.events.search import ESCAPED_ANYWAY, Search, needle, read
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch, fetch_by_index
from fanline.sources import is_or_is_from
from fanline.store.erasing import NOBODY

STEP_ROWS = 50_000
_STEP_CANDIDATES = 1000
_NEAR_ROWS = 10_000
# An event is stored after it occurred, but its time may be by another machine's clock.
_CLOCK_SKEW = timedelta(minutes=5)
_ANY_CONSUMER = "consumer = ANY(ARRAY(SELECT name FROM fanline.consumers))"
_SETUP = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"

Position = list[str]


def in_key_range(column: str) -> str:
    """It is `%(key)s`, from any source or none. An index serves it as one range, in order."""
    its_range = f"{column} >= %(key)s AND {column} < %(key)s || '{FROM.rstrip()}!'"
    return f"{its_range} AND {is_or_is_from(column, '%(key)s')} IS TRUE"


_HAS_KEY = in_key_range("key")
# An app's own key or id may have the word "from" too, and must not match by its beginning.
_IS_SOURCED = f"strpos(event_type, '{FROM}') > 0"


@dataclass(frozen=True)
class Place:
    name: str
    rows: str
    """What follows FROM."""
    order: dict[str, str]
    """The columns of an index that name one row, with their types."""
    at: str = "occurred_at"
    bodies: tuple[str, ...] = ()
    """Columns with whole messages, from which the key and the time are read. Else it has those."""
    by_key: str = "true"
    """With `bodies`, the rows of a key that an index can find. The log has the others' events."""
    stray: str = "NULL"
    """The row's id, if it is a message that is none of this installation's events."""


_BY_ID = {"id": "bigint"}
OUTBOX = Place(
    "outbox", "fanline.outbox", {"vip": "boolean", "available_at": "timestamptz", **_BY_ID}
)
LOG = Place("log", "fanline.event_log", {"published_at": "timestamptz", **_BY_ID})
LETTERS = Place(
    "dead letter",
    "fanline.dead_letters",
    _BY_ID,
    at="first_dead_at",
    bodies=("body", "original_body"),
    by_key=f"{_HAS_KEY} AND state = 'open'",
    stray="CASE WHEN event_id IS NULL OR wire IS NOT NULL THEN id END",
)
HELD = Place(
    "held",
    "fanline.held",
    {"consumer": "text", "event_id": "text", **_BY_ID},
    at="held_at",
    bodies=("body",),
    by_key=f"""taken_by IS NULL AND gate = ANY(ARRAY(
        SELECT id FROM fanline.gates
        WHERE {_ANY_CONSUMER} AND for_key AND {in_key_range("value")}))""",
)
ORPHANS = Place("orphan", "fanline.orphans", _BY_ID, "set_aside_at", ("body",), stray="id")
TASKS = Place(
    "task result",
    """(SELECT id AS event_id, NULL::text AS event_type, NULL::text AS key, request AS payload,
               enqueued_at AS occurred_at FROM fanline.task_results) tasks""",
    {"event_id": "text"},
)


class Hit(NamedTuple):
    event_id: str
    event_type: str
    key: str | None
    occurred_at: datetime
    stray: int | None
    position: Position


class Step(NamedTuple):
    hits: list[Hit]
    next: Position | None
    """None at the table's end."""
    rows: int
    """About how many it went through."""


def near_id(event_id: str) -> Place | None:
    """The outbox has no index on ids. But a UUIDv7 tells the time, by which it has one."""
    with suppress(ValueError, OverflowError, OSError):
        if (given := UUID(event_id)).version == 7 and str(given) == event_id:
            at = datetime.fromtimestamp((given.int >> 80) / 1000 - 0.005, UTC)
            rows = f"""(
                SELECT near.* FROM (VALUES (true), (false)) lane (is_vip), LATERAL (
                    SELECT * FROM fanline.outbox WHERE vip = is_vip AND available_at >= '{at}'
                    ORDER BY available_at LIMIT {_NEAR_ROWS}) near
                WHERE event_id = '{given}' LIMIT 1) outbox"""
            return replace(OUTBOX, rows=rows)
    return None


class Scan:
    """With `thorough` it uses no shortcut that could miss a row."""

    def __init__(self, place: Place, search: Search, *, thorough: bool = False) -> None:
        self.place, self._search = place, search
        self._values: dict[str, Any] = {"key": search.key, "type": search.event_type}
        self._values |= {"since": search.since, "until": search.until}
        self._order, self._rows = place.order, place.rows
        ids = [is_or_is_from("event_id", self._bind(each)) for each in search.event_ids]
        self._named = f"({' OR '.join(ids) or 'true'})"
        self._range = self._narrowed(thorough)
        self._filters = self._filtered()

    def _narrowed(self, thorough: bool) -> str:
        """The condition that an index serves. OFFSET 0 keeps the planner to that index."""
        place, search = self.place, self._search
        if search.event_ids and place is not OUTBOX:
            named = self._named + f" AND {_ANY_CONSUMER}" * (place is HELD and not thorough)
            self._rows = f"(SELECT * FROM {place.rows} WHERE {named} OFFSET 0) named"
        elif search.key and place is LOG:
            self._order = {"key": "text", "seq": "bigint", **_BY_ID}
            return _HAS_KEY
        elif search.key and not (place.bodies and thorough):
            keyed = place.by_key if place.bodies else _HAS_KEY
            self._rows = f"(SELECT * FROM {place.rows} WHERE {keyed} OFFSET 0) keyed"
        elif search.since and place is LOG:
            return f"published_at >= {self._bind(search.since)} - {self._bind(_CLOCK_SKEW)}"
        return "true"

    def _filtered(self) -> str:
        place, search, filters = self.place, self._search, [self._named]
        filters += [f"target IS DISTINCT FROM '{NOBODY}'"] * (place is LOG)
        if search.event_ids:
            filters.append(f"(event_id = ANY({self._bind([*search.event_ids])}) OR {_IS_SOURCED})")
        filters += [is_or_is_from("event_type", "%(type)s")] * bool(search.event_type)
        needles = [each for field in search.fields for each in field.needles if each]
        if place.bodies:
            if search.since:
                filters.append(f"{place.at} >= %(since)s - {self._bind(_CLOCK_SKEW)}")
            for text in filter(None, [*needles, needle(search.key or "")]):
                either = [self._bind(text.encode()), r"'\x5c753030'::bytea"]  # As in `\u0061`.
                found = [
                    f"position({one} IN {body}) > 0" for body in place.bodies for one in either
                ]
                filters.append(f"({' OR '.join(found)})")
            return " AND ".join(filters)
        filters += [_HAS_KEY, f"(key = %(key)s OR {_IS_SOURCED})"] * bool(search.key)
        filters += ["occurred_at >= %(since)s"] * bool(search.since)
        filters += ["occurred_at < %(until)s"] * bool(search.until)
        if needles:
            text = 'payload::text COLLATE "C"'
            found = [f"strpos({text}, {self._bind(each)}) > 0" for each in needles]
            # A short number is a part of most payloads, and a whole word of few.
            words = [f.value for f in search.fields if f.value.isalnum() and f.value.isascii()]
            found += [f"{text} ~ {self._bind(f'[[:<:]]{word}[[:>:]]')}" for word in words]
            escaped = rf"strpos({text}, '\u00') > 0 AND {text} ~ '{ESCAPED_ANYWAY}'"
            filters.append(f"({' AND '.join(found)} OR {escaped})")
        return " AND ".join(filters)

    def _bind(self, value: object) -> str:
        self._values[name := f"v{len(self._values)}"] = value
        return f"%({name})s"

    def _beyond(self, sign: str, name: str, position: Position | None) -> str:
        if position is None:
            return "true"
        values = []
        for n, (kind, value) in enumerate(zip(self._order.values(), position, strict=True)):
            self._values[f"{name}{n}"] = value
            values.append(f"%({name}{n})s::{kind}")
        return f"({', '.join(self._order)}) {sign} ({', '.join(values)})"

    @property
    def _position(self) -> str:
        return f"ARRAY[{', '.join(f'{column}::text' for column in self._order)}]"

    async def size(self, db: Connection) -> int:
        """The planner's estimate of the rows to go through."""
        query = f"EXPLAIN (FORMAT JSON) SELECT FROM {self._rows} WHERE {self._range}"
        [([explained],)] = await fetch(db, query, self._values, prepare=False)
        return int(explained["Plan"]["Plan Rows"])

    async def step(self, db: Connection, after: Position | None, most: int | None = None) -> Step:
        ahead = f"{self._rows} WHERE {self._range} AND {self._beyond('<', 'after', after)}"
        order = f"ORDER BY {' DESC, '.join(self._order)} DESC"
        ends = f"""SELECT {self._position} FROM (
            SELECT {", ".join(self._order)} FROM {ahead} {order} OFFSET {STEP_ROWS - 1} LIMIT 1
        ) last"""
        end = None
        if self._rows == self.place.rows:  # An index has narrowed the others.
            end = next((at for (at,) in await fetch_by_index(db, ends, self._values)), None)
        limit = min(most or _STEP_CANDIDATES, _STEP_CANDIDATES)
        hits, met, last = await self._read(
            db, f"{ahead} AND {self._beyond('>=', 'end', end)}", f"{order} LIMIT {limit}"
        )
        if met == limit:
            return Step(hits, last, met)
        return Step(hits, end, STEP_ROWS if end else met)

    async def copies_of(self, db: Connection, ids: list[str]) -> list[Hit]:
        """The matching rows of these events, the oldest first."""
        self._values["copies"] = ids
        rows = f"(SELECT * FROM {self.place.rows} WHERE event_id = ANY(%(copies)s) OFFSET 0) copies"
        order = f"ORDER BY {', '.join(self._order)}"
        return (await self._read(db, f"{rows} WHERE {self._range}", order))[0]

    async def _read(self, db: Connection, rows: str, order: str) -> tuple[list[Hit], int, Position]:
        """One row at a time, since a payload may have many megabytes."""
        place, payload = (
            self.place,
            ["convert_to(payload::text, 'UTF8')"] * bool(self._search.fields),
        )
        query = f"""
            SELECT event_id, event_type, {"NULL::text" if place.bodies else "key"}, {place.at},
                   ({place.stray})::bigint,
                   {", ".join([self._position, *(place.bodies or payload)])}
            FROM {rows} AND {self._filters} {order}
        """
        hits, met, last = [], 0, Position()
        async with db.transaction():
            await db.execute(_SETUP)
            async for row in db.cursor(binary=True).stream(query, self._values):
                hit, met = Hit(*row[:6]), met + 1
                last = hit.position
                if matching := self._matching(hit, [body for body in row[6:] if body is not None]):
                    hits.append(matching)
        return hits, met, last

    def _matching(self, hit: Hit, bodies: list[bytes]) -> Hit | None:
        search = self._search
        if not self.place.bodies:
            return hit if all(search.has_fields(body, read(body)) for body in bodies) else None
        for body in bodies:
            message = read(body)
            envelope = message if isinstance(message, dict) else {}
            key, at = envelope.get("event_key"), _time(envelope.get("occurred_at"), hit.occurred_at)
            data = [envelope["data"]] if "data" in envelope else []
            if (
                (search.key is None or _is_key(key, search.key, hit.event_type))
                and (search.since is None or at >= search.since)
                and (search.until is None or at < search.until)
                and search.has_fields(body, *data, *([message] if hit.stray or not data else []))
            ):
                return hit._replace(key=key if isinstance(key, str) else None, occurred_at=at)
        return None


def _is_key(written: Any, key: str, event_type: str | None) -> bool:
    _, has_source, source = (event_type or "").rpartition(FROM)
    return written == key or (bool(has_source) and written == key + FROM + source)


def _time(written: Any, otherwise: datetime) -> datetime:
    try:
        at = datetime.fromisoformat(written)
        return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except (TypeError, ValueError, OverflowError):
        return otherwise
