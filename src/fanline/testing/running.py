"""Runs events through a consumer's handlers, and says what a worker would do with each."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, Literal, assert_never

import msgspec
from msgspec.structs import replace

from fanline.consumer import Consumer
from fanline.diagnosis import diagnose
from fanline.errors import UsageError
from fanline.event import Event, InvalidData
from fanline.handler import Handler
from fanline.outcome import Again, Dead, Park, Policy, decide
from fanline.payload import encode_payload
from fanline.postgres import drivers
from fanline.retry_state import Journey, Reason
from fanline.settings import Settings
from fanline.splitting import split, suspect_among
from fanline.testing.savepoints import savepoint

# It fails if the handler has swallowed a database error, as the worker's commit would.
_IS_INTACT = "SELECT 1"


@dataclass(frozen=True)
class Result:
    outcome: Literal["done", "retried", "parked", "dead"]
    error: Exception | None = None
    delay: float | None = None
    """Seconds until it comes back, if it is retried or parked."""
    reason: Reason | None = None
    """Why it is dead."""


def run_event(consumer: Consumer, event: Event, db: object = None) -> Result:
    """For a plain `def` handler. A transactional one gets `db`, inside a savepoint."""
    return run_batch(consumer, [event], db)[0]


async def run_event_async(consumer: Consumer, event: Event, db: object = None) -> Result:
    """For an `async def` handler."""
    return (await run_batch_async(consumer, [event], db))[0]


def run_batch(consumer: Consumer, events: Iterable[Event], db: object = None) -> list[Result]:
    """One result for each event. A failed batch is split until the bad event stands alone."""
    plan = _Plan(consumer, events, db, plain=True)
    for handler, batch in plan.calls():
        try:
            if handler.transactional:
                with savepoint(db):
                    handler.function(batch, db)
                    drivers.execute(db, _IS_INTACT, {})
            else:
                handler.function(*batch)
        except Exception as error:
            plan.failure = error
    return plan.results


async def run_batch_async(
    consumer: Consumer, events: Iterable[Event], db: object = None
) -> list[Result]:
    plan = _Plan(consumer, events, db, plain=False)
    for handler, batch in plan.calls():
        try:
            if handler.transactional:
                async with savepoint(db):
                    await handler.function(batch, db)
                    await drivers.execute_async(db, _IS_INTACT, {})
            else:
                await handler.function(*batch)
        except Exception as error:
            plan.failure = error
    return plan.results


_Calls = Generator[tuple[Handler, list[Event]], None, None]


class _Plan:
    """Says which calls to make. Whoever makes one that fails sets `failure`."""

    def __init__(self, consumer: Consumer, events: Iterable[Event], db: Any, plain: bool) -> None:
        self.failure: Exception | None = None
        self._consumer = consumer
        self._events = list(events)
        self._payloads = [msgspec.Raw(encode_payload(event.data)) for event in self._events]
        self.results = [Result("done")] * len(self._events)
        self._positions: dict[Handler, list[int]] = {}
        for position, event in enumerate(self._events):
            handler = _handler_for(consumer, event, db, plain)
            self._positions.setdefault(handler, []).append(position)

    def calls(self) -> _Calls:
        for handler, positions in self._positions.items():
            size = handler.capacity if handler.transactional else 1
            for start in range(0, len(positions), size):
                yield from self._sift(handler, positions[start : start + size])

    def _sift(self, handler: Handler, positions: list[int], guess: bool = True) -> _Calls:
        decoded = {}
        for position in positions:
            try:
                data = handler.read(self._payloads[position])
            except InvalidData as invalid:
                self._fail(handler, position, invalid)
            else:
                decoded[position] = replace(self._events[position], data=data)
        if not (positions := list(decoded)):
            return
        yield handler, list(decoded.values())
        failure, self.failure = self.failure, None
        if failure is not None and len(positions) == 1:
            self._fail(handler, positions[0], failure)
        elif failure is not None:
            suspect = suspect_among(list(decoded.values()), failure) if guess else None
            for part, worth_a_guess in split(positions, suspect):
                yield from self._sift(handler, part, worth_a_guess)

    def _fail(self, handler: Handler, position: int, error: Exception) -> None:
        default = Settings.model_construct().default_retry
        policy = Policy(handler.retry, default, sorted(self._consumer.retry_tiers_ms(default)))
        journey = Journey(attempt=self._events[position].attempt)
        match outcome := decide(diagnose(error), journey, policy):
            case Again(delay_ms):
                self.results[position] = Result("retried", error, delay_ms / 1000)
            case Park(delay_ms):
                self.results[position] = Result("parked", error, delay_ms / 1000)
            case Dead(reason):
                self.results[position] = Result("dead", error, reason=reason)
            case _:
                assert_never(outcome)


def _handler_for(consumer: Consumer, event: Event, db: object, plain: bool) -> Handler:
    if not isinstance(consumer, Consumer):
        raise UsageError("Pass the Consumer first. The event's type picks its handler.")
    if (handler := consumer.handlers.get(event.event_type)) is None:
        raise UsageError(
            f"{consumer!r} has no handler for {event.event_type!r}. It handles "
            f"{', '.join(consumer.handlers) or 'nothing'}."
        )
    if plain != bool(handler.threads):
        form, call = ("`async def`", "run_event_async") if plain else ("plain `def`", "run_event")
        raise UsageError(f"{handler.name} is {form}. Use {call}, or its form for a batch.")
    if handler.transactional and db is None:
        raise UsageError(f"{handler.name} is transactional. Pass its connection or session as db=.")
    return handler
