"""Runs events through a consumer's handlers, and says what a worker would do with each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from fanline.consumer import Consumer
from fanline.diagnosis import diagnose
from fanline.errors import UsageError
from fanline.event import Event, InvalidData
from fanline.handler import Handler
from fanline.outcome import Again, Dead, Policy, decide
from fanline.payload import encode_payload
from fanline.postgres import drivers
from fanline.retry_state import Reason, RetryState
from fanline.settings import Settings
from fanline.splitting import culprit_among, split
from fanline.testing.events import savepoint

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
    try:
        # Plain handlers never suspend it, and Django refuses to run inside an event loop.
        _run(consumer, list(events), db, plain=True).send(None)
    except StopIteration as ended:
        return list(ended.value)
    raise AssertionError("A plain handler has awaited something.")


async def run_batch_async(
    consumer: Consumer, events: Iterable[Event], db: object = None
) -> list[Result]:
    return await _run(consumer, list(events), db, plain=False)


async def _run(consumer: Consumer, events: list[Event], db: object, plain: bool) -> list[Result]:
    payloads = [msgspec.Raw(encode_payload(event.data)) for event in events]
    handlers = [_handler_for(consumer, event, db, plain) for event in events]
    results = [Result("done")] * len(events)

    async def attempt(handler: Handler, positions: list[int], guess: bool = True) -> None:
        batch = {}
        for at in positions:
            try:
                batch[at] = replace(events[at], data=handler.read(payloads[at]))
            except InvalidData as invalid:
                results[at] = _result_of(invalid, consumer, events[at])
        error = await _call(handler, list(batch.values()), db) if batch else None
        if error is not None and len(batch) == 1:
            [at] = batch
            results[at] = _result_of(error, consumer, events[at])
        elif error is not None:
            culprit = culprit_among(list(batch.values()), error) if guess else None
            for part, worth_a_guess in split(list(batch), culprit):
                await attempt(handler, part, worth_a_guess)

    for handler in dict.fromkeys(handlers):
        positions = [at for at, each in enumerate(handlers) if each is handler]
        size = handler.capacity if handler.transactional else 1
        for start in range(0, len(positions), size):
            await attempt(handler, positions[start : start + size])
    return results


async def _call(handler: Handler, batch: list[Event], db: object) -> Exception | None:
    try:
        if handler.transactional and handler.threads:
            with savepoint(db):
                with handler.around(batch, db):
                    handler.function(batch, db)
                drivers.execute(db, _IS_INTACT, {})
        elif handler.transactional:
            async with savepoint(db):
                with handler.around(batch, db):
                    await handler.function(batch, db)
                await drivers.execute_async(db, _IS_INTACT, {})
        else:
            with handler.around(batch, None):
                called = handler.function(*batch)
                if not handler.threads:
                    await called
    except Exception as error:
        return error
    return None


def _result_of(error: Exception, consumer: Consumer, event: Event) -> Result:
    default = Settings.model_construct().default_retry
    rules = consumer.handlers[event.event_type].retry
    policy = Policy(rules, default, sorted(consumer.retry_tiers_ms(default)))
    outcome = decide(diagnose(error), RetryState(attempt=event.attempt), policy)
    if isinstance(outcome, Dead):
        return Result("dead", error, reason=outcome.reason)
    if isinstance(outcome, Again):
        return Result("retried", error, outcome.delay_ms / 1000)
    return Result("parked", error, outcome.delay_ms / 1000)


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
