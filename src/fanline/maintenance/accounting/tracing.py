"""One event's story, from the outbox to each consumer."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import msgspec

from fanline.dead_letters import Details, Selection, details, snapshot
from fanline.errors import FanlineError, UsageError
from fanline.maintenance.monitoring.consumers import ConsumerState, list_consumers
from fanline.postgres.database import Connection
from fanline.text import one_line

MAX_ROWS = 200
"""The most rows that are shown of the outbox, of the log and of the failures."""

_OUTBOX = f"""
    SELECT available_at, occurred_at, event_type, target, vip, available_at > now()
    FROM fanline.outbox WHERE event_id = %s ORDER BY available_at LIMIT {MAX_ROWS}
"""
_PUBLISHES = f"""
    SELECT published_at, occurred_at, event_type, target, vip FROM (
        SELECT published_at, occurred_at, event_type, target, vip,
               row_number() OVER (ORDER BY published_at, id) AS place, count(*) OVER () AS total
        FROM fanline.event_log WHERE event_id = %s
    ) log WHERE place = 1 OR place > total - {MAX_ROWS - 1} ORDER BY place
"""
_INBOX = """
    SELECT consumer, done_at, discarded FROM fanline.inbox
    WHERE consumer = ANY(%s) AND event_id = %s
"""
_ATTEMPTS = f"""
    SELECT consumer, attempt, outcome, times, first_at, last_at, next_try_at, error
    FROM fanline.attempts WHERE consumer = ANY(%s) AND event_id = %s
    ORDER BY last_at DESC LIMIT {MAX_ROWS}
"""
_HELD = "SELECT consumer, held_at FROM fanline.held WHERE consumer = ANY(%s) AND event_id = %s"
_RETRYING = """
    SELECT consumer, due_at FROM fanline.expected
    WHERE consumer = ANY(%s) AND event_id = %s AND due_at > now()
"""
_SUBSCRIPTIONS = "SELECT consumer, event_type, since FROM fanline.subscriptions"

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
    consumers: list[Standing]
    steps: list[Step]


@dataclass(frozen=True)
class _Copy:
    """A row of the outbox or the log."""

    at: datetime
    occurred_at: datetime
    event_type: str
    target: str | None
    vip: bool
    deferred: bool = False

    def as_step(self, what: str) -> Step:
        return Step(self.at, self.target, what, "vip lane" if self.vip else "")

    def is_for(self, consumer: str, subscribed: dict[tuple[str, str], datetime]) -> bool:
        since = subscribed.get((consumer, self.event_type))
        return since is not None and (self.target == consumer if self.target else self.at >= since)


@dataclass(frozen=True)
class _Attempt:
    """A row of `attempts`."""

    consumer: str
    attempt: int
    outcome: str
    times: int
    first_at: datetime
    last_at: datetime
    next_try_at: datetime | None
    error: str

    def as_step(self) -> Step:
        notes = [f"{self.times} times, last at {_clock(self.last_at)}"] * (self.times > 1)
        notes += [f"next try at {_clock(self.next_try_at)}"] if self.next_try_at else []
        detail = f"attempt {self.attempt}: {one_line(self.error)}"
        what = "failed" if self.outcome in ("retried", "dead") else self.outcome
        return Step(
            self.first_at,
            self.consumer,
            what,
            f"{detail} ({'; '.join(notes)})" if notes else detail,
        )


class _Failure(msgspec.Struct):
    attempt: int
    at: datetime
    error: str


class _Action(msgspec.Struct):
    action: str
    actor: str
    at: datetime
    note: str


async def trace(db: Connection, event_id: str) -> Trace:
    try:
        letters_of_event = Selection(event_ids=(event_id,), state="any")
    except UsageError:
        raise UsageError("An event's id is 1 to 128 bytes of UTF-8 text.") from None
    async with snapshot(db):
        known = await list_consumers(db, retired=True)
        queued = [_Copy(*row) async for row in await db.execute(_OUTBOX, [event_id])]
        sent = [_Copy(*row) async for row in await db.execute(_PUBLISHES, [event_id])]
        key = [[consumer.name for consumer in known], event_id]
        attempts = [_Attempt(*row) async for row in await db.execute(_ATTEMPTS, key)]
        held = dict(await (await db.execute(_HELD, key)).fetchall())
        retrying = dict(await (await db.execute(_RETRYING, key)).fetchall())
        cursor = await db.execute(_INBOX, key)
        inbox = {name: (at, discarded) async for name, at, discarded in cursor}
        subscribed = {row[:2]: row[2] async for row in await db.execute(_SUBSCRIPTIONS)}
        letters = [letter async for letter in details(db, letters_of_event)]
    if not (queued or sent or inbox or letters or attempts or held):
        raise UnknownEvent(
            f"There is no event {one_line(event_id, 140)!r}. Its transaction did not commit, it "
            "has expired from the event log, or the id is mistyped."
        )

    copies = [*sent, *queued]
    steps = [Step(first.occurred_at, first.target, "emitted") for first in copies[:1]]
    steps += [copy.as_step("published") for copy in sent]
    steps += [copy.as_step("deferred" if copy.deferred else "in outbox") for copy in queued]
    steps += [attempt.as_step() for attempt in reversed(attempts)]
    steps += [Step(at, name, "held") for name, at in held.items()]
    steps += [step for letter in letters for step in _steps_of(letter, attempts)]
    steps += [Step(at, name, "done") for name, (at, discarded) in inbox.items() if not discarded]

    standings: dict[str | None, Standing] = {}
    for consumer in known:
        name = consumer.name
        if any(copy.is_for(name, subscribed) or _will_reach(copy, consumer) for copy in queued):
            standings[name] = Standing(name, "waiting", "in the outbox")
        elif name in held:
            standings[name] = Standing(name, "waiting", "held until a worker has room for it")
        elif name in retrying:
            standings[name] = Standing(name, "waiting", f"next try at {_clock(retrying[name])}")
        elif any(copy.is_for(name, subscribed) for copy in sent) or any(
            attempt.consumer == name for attempt in attempts
        ):
            standings[name] = Standing(name, "waiting", _why_waiting(consumer))
    for letter in letters:
        if letter.state in ("open", "discarded"):
            state: State = "dead" if letter.state == "open" else "discarded"
            standings[letter.consumer] = Standing(letter.consumer, state, f"letter {letter.id}")
    for name, (_, discarded) in inbox.items():
        standings[name] = Standing(name, "discarded" if discarded else "done")
    types = [copy.event_type for copy in copies] + [letter.event_type for letter in letters]
    return Trace(
        event_id,
        next(iter(types), None),
        sorted(standings.values(), key=lambda standing: standing.consumer or ""),
        sorted(steps, key=lambda step: step.at),
    )


def _will_reach(copy: _Copy, consumer: ConsumerState) -> bool:
    """A row that is not published yet reaches those who subscribed after it was written, too."""
    return copy.target is None and copy.event_type in consumer.event_types


def _why_waiting(consumer: ConsumerState) -> str:
    if consumer.state != "active":
        return f"the consumer is {consumer.state}"
    if consumer.breaker != "closed":
        return f"the breaker is {consumer.breaker}"
    return "queued or running" if consumer.workers else "no worker runs"


def _clock(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def _steps_of(letter: Details, attempts: list[_Attempt]) -> list[Step]:
    """Its history adds the failures that have no row, as when PostgreSQL was away."""
    name = letter.consumer
    recorded = {row.attempt for row in attempts if row.consumer == name and row.outcome != "lost"}
    history = msgspec.json.decode(letter.history, type=list[_Failure])
    failures = [failure for failure in history if failure.attempt not in recorded]
    actions = msgspec.json.decode(letter.actions, type=list[_Action])
    death = f"letter {letter.id}, {letter.reason}: {one_line(letter.error)}"
    return [
        *(Step(f.at, name, "failed", f"attempt {f.attempt}: {f.error}") for f in failures),
        Step(letter.dead_at, name, "dead", death),
        *(Step(a.at, name, a.action, f"by {a.actor} {a.note}".rstrip()) for a in actions),
    ]
