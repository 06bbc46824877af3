"""What became of one event, from the outbox to each consumer."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from psycopg.rows import namedtuple_row

from fanline.dead_letters import Details, Selection, details, snapshot
from fanline.errors import FanlineError, UsageError
from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.maintenance.monitoring.holds import HeldKey, held_keys
from fanline.postgres.database import Connection
from fanline.text import one_line

MAX_ROWS = 200
"""The most rows that are shown of the outbox, of the log and of the failures."""

# A row that is not published yet also reaches those who subscribed after it was written.
_COPIES = f"""
    SELECT *, ARRAY(
        SELECT consumer FROM fanline.subscriptions WHERE event_type = copies.event_type
        AND coalesce(target = consumer, what <> 'published' OR at >= since)) AS owed_to
    FROM (
        (SELECT 'published' AS what, published_at AS at, occurred_at, event_type, target, vip,
                key, NULL AS timer FROM (
            SELECT *, row_number() OVER (ORDER BY published_at, id) AS n, count(*) OVER () AS total
            FROM fanline.event_log WHERE event_id = %(id)s
         ) log WHERE n = 1 OR n > total - {MAX_ROWS - 1} ORDER BY n)
        UNION ALL
        (SELECT CASE WHEN available_at > now() THEN 'deferred' ELSE 'in outbox' END,
                available_at, occurred_at, event_type, target, vip, key, timer
         FROM fanline.outbox WHERE event_id = %(id)s ORDER BY available_at LIMIT {MAX_ROWS})
    ) copies ORDER BY what <> 'published', at
"""
_ITS_ROWS = "consumer = ANY(%(consumers)s) AND event_id = %(id)s"
_ATTEMPTS = f"""
    SELECT * FROM fanline.attempts WHERE {_ITS_ROWS} ORDER BY last_at DESC LIMIT {MAX_ROWS}
"""
_STATES = f"""
    SELECT consumer, NULL AS event_type, 'retrying' AS what, due_at AS at, NULL AS why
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
"""

_HELD_FOR = {
    None: "held until a worker has room for it",
    "key": "held behind earlier events of its key",
    "rate": "held by its handler's rate",
    "max_running": "held by its handler's max_running",
    "retry_after": "held because the other side asked for a wait",
}

State = Literal["waiting", "done", "dead", "discarded"]


class UnknownEvent(FanlineError):
    """No table knows the id."""


@dataclass(frozen=True)
class Step:
    at: datetime
    consumer: str | None
    """None for what concerns every subscriber."""
    what: str
    """emitted, in outbox, deferred, published, failed, parked, lost, held, dead, done, or a
    person's action."""
    detail: str = ""


@dataclass(frozen=True)
class Standing:
    consumer: str | None
    """None for a dead letter that names no consumer."""
    state: State
    detail: str = ""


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


@dataclass
class _Rows:
    """All that the tables have about one id."""

    copies: list[Any]
    attempts: list[Any]
    states: list[Any]
    letters: list[Details]

    def __post_init__(self) -> None:
        typed = [*self.copies, *self.letters, *self.states]
        self.types = list(dict.fromkeys(row.event_type for row in typed if row.event_type))

    def detail(self, event_type: str | None, text: str = "") -> str:
        if event_type is None or len(self.types) < 2:
            return text
        return f"{event_type}: {text}" if text else event_type


async def trace(db: Connection, event_id: str) -> Trace:
    try:
        its_letters = Selection(event_ids=(event_id,), state="any")
    except UsageError:
        raise UsageError("An event's id is 1 to 128 bytes of UTF-8 text.") from None
    async with snapshot(db):
        known = {each.name: each for each in await list_consumers(db, retired=True)}
        cursor = db.cursor(row_factory=namedtuple_row)
        copies, attempts, states = [
            await (await cursor.execute(query, {"id": event_id, "consumers": [*known]})).fetchall()
            for query in (_COPIES, _ATTEMPTS, _STATES)
        ]
        rows = _Rows(copies, attempts, states, [each async for each in details(db, its_letters)])
        key = next((copy.key for copy in rows.copies if copy.key), None)
        ordered = [name for name, each in known.items() if each.ordered and key]
        held = [found for name in ordered for found in await held_keys(db, name, key=key)]
    if not (copies or attempts or states or rows.letters):
        raise UnknownEvent(
            f"There is no event {one_line(event_id, 140)!r}. Its transaction did not commit, it "
            "was a timer's that was replaced or cancelled, it has expired, or the id is mistyped."
        )
    first_type = next(iter(rows.types), None)
    standings: dict[tuple[str | None, str | None], Standing] = {}
    for name, event_type, state, text in _evidence(rows, known):
        # A row without a type speaks for all that its consumer has under this id.
        types = [event_type] if event_type else [of for who, of in standings if who == name]
        for each in types or [first_type]:
            standings[name, each] = Standing(name, state, rows.detail(each, text))
    by_name = sorted(standings.values(), key=lambda standing: standing.consumer or "")
    return Trace(
        event_id, first_type, by_name, sorted(_steps(rows), key=lambda step: step.at), key, held
    )


def _evidence(
    rows: _Rows, known: dict[str, ConsumerState]
) -> Iterator[tuple[str | None, str | None, State, str]]:
    """A consumer, a type, and the state and detail that a row shows. The later one holds."""
    for copy in rows.copies:
        for name in copy.owed_to if copy.what == "published" else ():
            yield name, copy.event_type, "waiting", _why_waiting(known[name])
    for row in rows.attempts:
        yield row.consumer, None, "waiting", _why_waiting(known[row.consumer])
    for row in rows.states:
        if row.what == "retrying":
            yield row.consumer, None, "waiting", f"next try at {_clock(row.at)}"
        elif row.what == "held":
            yield row.consumer, row.event_type, "waiting", _HELD_FOR[row.why]
        elif row.what == "withdrawn":
            yield row.consumer, row.event_type, "discarded", ""
    for copy in rows.copies:
        for name in copy.owed_to if copy.what != "published" else ():
            yield name, copy.event_type, "waiting", "in the outbox"
    for letter in rows.letters:
        if letter.state in ("open", "discarded"):
            state: State = "dead" if letter.state == "open" else "discarded"
            yield letter.consumer, letter.event_type, state, f"letter {letter.id}"
    for row in rows.states:
        if row.what in ("done", "discarded"):
            yield row.consumer, row.event_type, row.what, ""


def _why_waiting(consumer: ConsumerState) -> str:
    if consumer.state != "active":
        return f"the consumer is {consumer.state}"
    if consumer.breaker != "closed":
        return f"the breaker is {consumer.breaker}"
    return "queued or running" if consumer.workers else "no worker runs"


def _steps(rows: _Rows) -> Iterator[Step]:
    for first in {copy.event_type: copy for copy in reversed(rows.copies)}.values():
        yield Step(first.occurred_at, first.target, "emitted", rows.detail(first.event_type))
    for copy in rows.copies:
        notes = [copy.vip and "vip lane", copy.timer and f"timer {copy.timer}"]
        lane = rows.detail(copy.event_type, ", ".join(filter(None, notes)))
        yield Step(copy.at, copy.target, copy.what, lane)
    for row in reversed(rows.attempts):
        notes = [f"{row.times} times, last at {_clock(row.last_at)}"] if row.times > 1 else []
        notes += [f"next try at {_clock(row.next_try_at)}"] if row.next_try_at else []
        text = f"attempt {row.attempt}: {one_line(row.error)}"
        text += f" ({'; '.join(notes)})" if notes else ""
        what = "failed" if row.outcome in ("retried", "dead") else row.outcome
        yield Step(row.first_at, row.consumer, what, text)
    for letter in rows.letters:
        yield from _steps_of_letter(letter, rows)
    for row in rows.states:
        if row.what in ("held", "done"):
            yield Step(row.at, row.consumer, row.what, rows.detail(row.event_type))


def _steps_of_letter(letter: Details, rows: _Rows) -> Iterator[Step]:
    """Its history adds the failures that have no row, as when PostgreSQL was away."""
    name, time_of = letter.consumer, datetime.fromisoformat
    recorded = {r.attempt for r in rows.attempts if r.consumer == name and r.outcome != "lost"}
    for failure in msgspec.json.decode(letter.history):
        if failure["attempt"] not in recorded:
            text = f"attempt {failure['attempt']}: {failure['error']}"
            yield Step(time_of(failure["at"]), name, "failed", text)
    death = f"letter {letter.id}, {letter.reason}: {one_line(letter.error)}"
    yield Step(letter.dead_at, name, "dead", rows.detail(letter.event_type, death))
    for action in msgspec.json.decode(letter.actions):
        text = f"by {action['actor']} {action['note']}".rstrip()
        yield Step(time_of(action["at"]), name, action["action"], text)


def _clock(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
