"""Turns the rows that the tables have about one id into its steps and its standings. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import msgspec

from fanline.dead_letters import Details
from fanline.maintenance.monitoring.consumers import ConsumerState
from fanline.maintenance.monitoring.holds import HELD_FOR
from fanline.maintenance.monitoring.services import Whereabouts
from fanline.store.attempts import GIVEN_UP_BY
from fanline.store.erasing import NOBODY
from fanline.text import one_line

_AFTER_ITS_ATTEMPT = timedelta(microseconds=1)
_ABROAD = {
    "waiting": "it has yet to be sent",
    "sent": "the service has not confirmed it yet",
    "stored": "trace it there for its consumers",
    "removed": "it was removed before it had confirmed this event",
    "unknown": "the record of its sending has expired",
}

State = Literal["waiting", "done", "dead", "discarded", "sent", "stored", "removed", "unknown"]
"""The last four are only another service's."""


@dataclass(frozen=True)
class Step:
    at: datetime
    consumer: str | None
    """None for what concerns every subscriber."""
    what: str
    """emitted, in outbox, deferred, published, failed, parked, lost, held, next try, dead, done,
    sent (to a service), erased, or a person's action."""
    detail: str = ""


@dataclass(frozen=True)
class Standing:
    consumer: str | None
    """None for a dead letter that names no consumer. Another service is `service NAME`."""
    state: State
    detail: str = ""


@dataclass
class Rows:
    copies: list[Any]
    attempts: list[Any]
    """The latest first."""
    states: list[Any]
    letters: list[Details]
    abroad: list[Whereabouts]

    def __post_init__(self) -> None:
        typed = [*self.copies, *self.letters, *self.states]
        self.types = list(dict.fromkeys(row.event_type for row in typed if row.event_type))
        self.erased_at = next((row.at for row in self.states if row.what == "erased"), None)

    def detail(self, event_type: str | None, text: str = "") -> str:
        if event_type is None or len(self.types) < 2:
            return text
        return f"{event_type}: {text}" if text else event_type


def standings(rows: Rows, known: Mapping[str, ConsumerState]) -> list[Standing]:
    found: dict[tuple[str | None, str | None], Standing] = {}
    for name, event_type, state, text in _evidence(rows, known):
        # A row without a type speaks for all that its consumer has under this id.
        types = [event_type] if event_type else [of for who, of in found if who == name]
        for each in types or [next(iter(rows.types), None)]:
            found[name, each] = Standing(name, state, rows.detail(each, text))
    abroad = [Standing(f"service {e.service}", e.state, _ABROAD[e.state]) for e in rows.abroad]
    return sorted(found.values(), key=lambda standing: standing.consumer or "") + abroad


def _evidence(
    rows: Rows, known: Mapping[str, ConsumerState]
) -> Iterator[tuple[str | None, str | None, State, str]]:
    """A consumer, a type, and the state and detail that a row shows. The later one holds."""
    for copy in rows.copies:
        for name in copy.owed_to if copy.what == "published" else ():
            yield name, copy.event_type, "waiting", _why_waiting(known[name])
    for row in rows.attempts:
        yield row.consumer, None, "waiting", _why_waiting(known[row.consumer])
    latest = {row.consumer: row for row in reversed(rows.attempts) if row.outcome != "lost"}
    for row in latest.values():
        if row.outcome == "dead" and _is_newer_than_letter(row, rows):
            yield row.consumer, None, "dead", "no archiver has stored its letter yet"
    for row in rows.states:
        if row.what == "next try":
            yield row.consumer, None, "waiting", f"next try at {_clock(row.at)}"
        elif row.what == "held":
            yield row.consumer, row.event_type, "waiting", _held(row.why)
        elif row.what == "withdrawn":
            yield row.consumer, row.event_type, "discarded", ""
    for copy in rows.copies:
        is_retry = copy.what == "deferred" and copy.is_retry
        text = f"next try at {_clock(copy.at)}" if is_retry else "in the outbox"
        for name in copy.owed_to if copy.what != "published" else ():
            yield name, copy.event_type, "waiting", text
    for letter in rows.letters:
        if letter.state in ("open", "discarded"):
            state: State = "dead" if letter.state == "open" else "discarded"
            yield letter.consumer, letter.event_type, state, f"letter {letter.id}"
    for row in rows.states:
        if row.what in ("done", "discarded"):
            yield row.consumer, row.event_type, row.what, "erased" if rows.erased_at else ""


def _why_waiting(consumer: ConsumerState) -> str:
    if consumer.state != "active":
        return f"the consumer is {consumer.state}"
    if consumer.breaker != "closed":
        return f"the breaker is {consumer.breaker}"
    return "queued or running" if consumer.workers else "no worker runs"


def steps(rows: Rows) -> Iterator[Step]:
    yield from _steps_of_copies(rows)
    yield from _steps_of_attempts(rows)
    for letter in rows.letters:
        yield from _steps_of_letter(letter, rows)
    for each in rows.abroad:
        if each.at:
            confirmed = "confirmed" if each.state == "stored" else "not confirmed yet"
            yield Step(each.at, f"service {each.service}", "sent", confirmed)
    ended = {row.consumer for row in rows.states if row.what in ("done", "discarded")}
    for row in rows.states:
        if row.what == "held":
            yield Step(row.at, row.consumer, "held", rows.detail(row.event_type, _held(row.why)))
        elif row.what == "waited":
            why = f"waited behind {one_line(row.why, 140)}, an earlier event of its key that failed"
            yield Step(row.at, row.consumer, "held", why)
        elif row.what in ("retry now", "erased"):
            yield Step(row.at, row.consumer, row.what, f"by {row.why}")
        elif row.what == "done" or (row.what == "next try" and row.consumer not in ended):
            yield Step(row.at, row.consumer, row.what, rows.detail(row.event_type))


def _steps_of_copies(rows: Rows) -> Iterator[Step]:
    for first in {copy.event_type: copy for copy in reversed(rows.copies)}.values():
        target = None if first.target == NOBODY else first.target
        yield Step(first.occurred_at, target, "emitted", rows.detail(first.event_type))
    for copy in rows.copies:
        if copy.target != NOBODY:
            notes = [copy.vip and "vip lane", copy.timer and f"timer {copy.timer}"]
            lane = rows.detail(copy.event_type, ", ".join(filter(None, notes)))
            what = "next try" if copy.what == "deferred" and copy.is_retry else copy.what
            yield Step(copy.at, copy.target, what, lane)


def _steps_of_attempts(rows: Rows) -> Iterator[Step]:
    """A letter has only its latest death. The earlier ones are here."""
    told_by_letter = {letter.consumer for letter in rows.letters}
    for row in rows.attempts:
        is_given_up = row.outcome == "dead" and row.error.startswith(GIVEN_UP_BY)
        if is_given_up:
            yield Step(row.first_at, row.consumer, "give up", row.error.removeprefix("Given up "))
        else:
            notes = [f"{row.times} times, last at {_clock(row.last_at)}"] if row.times > 1 else []
            notes += [f"next try at {_clock(row.next_try_at)}"] if row.next_try_at else []
            text = f"attempt {row.attempt}: {one_line(row.error)}"
            text += f" ({'; '.join(notes)})" if notes else ""
            what = "failed" if row.outcome in ("retried", "dead") else row.outcome
            yield Step(row.first_at, row.consumer, what, text)
        if row.outcome != "dead":
            continue
        if row.consumer in told_by_letter and not _is_newer_than_letter(row, rows):
            told_by_letter.remove(row.consumer)
        else:
            yield Step(row.first_at + _AFTER_ITS_ATTEMPT, row.consumer, "dead", one_line(row.error))


def _is_newer_than_letter(row: Any, rows: Rows) -> bool:
    """As when no archiver has taken in the death that followed a replay."""
    its = [letter for letter in rows.letters if letter.consumer == row.consumer]
    return all(e.state == "replayed" and (e.resolved_at or e.dead_at) < row.first_at for e in its)


def _steps_of_letter(letter: Details, rows: Rows) -> Iterator[Step]:
    """It adds the failures and the first death that have no row, as when PostgreSQL was away."""
    name, time_of = letter.consumer, datetime.fromisoformat
    its = [row for row in rows.attempts if row.consumer == name and row.outcome != "lost"]
    for failure in msgspec.json.decode(letter.history):
        if all(row.attempt != failure["attempt"] for row in its):
            text = f"attempt {failure['attempt']}: {failure['error']}"
            yield Step(time_of(failure["at"]), name, "failed", text)
    deaths = [r.first_at for r in its if r.outcome == "dead" and not _is_newer_than_letter(r, rows)]
    if letter.first_dead_at < letter.dead_at and len(deaths) < 2:
        yield Step(letter.first_dead_at, name, "dead", f"letter {letter.id}")
    # The letter's time is by the worker's clock, and the attempt's by the database's.
    at = max([letter.dead_at, *(each + _AFTER_ITS_ATTEMPT for each in deaths)])
    death = f"letter {letter.id}, {letter.reason}: {one_line(letter.error)}"
    yield Step(at, name, "dead", rows.detail(letter.event_type, death))
    for action in msgspec.json.decode(letter.actions):
        text = f"by {action['actor']} {action['note']}".rstrip()
        yield Step(time_of(action["at"]), name, action["action"], text)


def _clock(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def _held(why: str | None) -> str:
    return "held behind earlier events of its key" if why == "key" else f"held for {HELD_FOR[why]}"
